"""A Voronoi policy in ONNX. Neighbours are found by a scan, under the same rule and in the same float type."""

import math

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.export.graph import Graph, Value
from torchrl_fe.kernels.averaging import FARTHEST, SOFTENING, Averaging, Trend
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.policies.voronoi import VoronoiPolicy


def voronoi_values(
    graph: Graph, policy: VoronoiPolicy, states: Value, times: Value | None, allowed: Value | None
) -> tuple[Value, Value]:
    """Q `[B, m]` and V `[B]`, as `Sites.rows` gives them."""
    sites, averaging = policy.sites, policy.sites.averaging
    states = states if sites.states.dtype == torch.float32 else states.double()
    found, distances, present = _search(
        states, sites.states, sites.columns, sites.metric, averaging.neighbours
    )
    weights = _weights(averaging, distances, present)
    rewards = (graph.constant(sites.rewards).take(found) * weights).sum(2)
    rewards = rewards - _costs(averaging, distances, present, weights, allowed)
    weights = weights * graph.constant(sites.discounts).take(found)
    if sites.moves is None or sites.node_states is None or sites.arriving is None:
        nodes = graph.constant(sites.successors).take(found).long()
    else:
        discounts, m = weights.sum(2, keepdim=True), len(policy.actions)
        moves = (weights.unsqueeze(3) * graph.constant(sites.moves).take(found)).sum(2) / discounts.maximum(
            1e-300
        )
        moves = moves + _trend(sites.trend, states.double(), sites.metric).reshape(-1, m, policy.dimension)
        arrivals = (states.double().unsqueeze(1) + moves).reshape(-1, policy.dimension)
        groups, k = sites.columns.new_zeros(len(sites.node_states)), averaging.neighbours
        nodes, distances, present = _search(arrivals, sites.node_states, groups, sites.metric, k)
        weights = _weights(sites.arriving, distances, present)
        rewards = rewards - _costs(sites.arriving, distances, present, weights).reshape(
            -1, m
        ) * discounts.sum(2)
        nodes, weights = nodes.reshape(-1, m, k), weights.reshape(-1, m, k) * discounts
    if times is not None and policy.horizon is not None:
        done = (times * (policy.steps / policy.horizon) + 0.5).floor().minimum(policy.steps - 1)
        nodes = nodes + ((policy.steps - 1 - done).long() * policy.values.shape[1]).reshape(-1, 1, 1)
    q = rewards + (graph.constant(policy.values.flatten()).take(nodes) * weights).sum(2)
    return q, q.amax(1)


def _trend(trend: Trend, states: Value, metric: Metric) -> Value:
    graph, wraps = states.graph, np.isfinite(metric.periods)
    angles = (states * (math.tau / np.array(metric.periods))).take(np.flatnonzero(wraps), 1)
    parts = [states.take(np.flatnonzero(~wraps), 1)] if not wraps.all() else []
    if wraps.any():  # runtimes have a sine for float64, but few a cosine
        parts += [graph.op("Sin", angles), graph.op("Sin", angles + math.pi / 2)]
    low, high, scale, offset = trend.frame.cpu().numpy()
    features = (
        graph.op("Concat", *parts, states.take([0], 1) * 0 + 1, axis=1).maximum(low).minimum(high) * scale
        + offset
    )
    products = (features.unsqueeze(2) * features.unsqueeze(1)).reshape(-1, len(low) ** 2)
    return graph.op("MatMul", products, graph.constant(trend.coefficients))


def _search(
    queries: Value, points: Tensor, groups: Tensor, metric: Metric, k: int
) -> tuple[Value, Value, np.ndarray]:
    """Rows and distances `[B, m, k]`, and which `[m, k]` are real; a small group repeats its last."""
    members = [(groups == group).nonzero()[:, 0] for group in range(int(groups.max()) + 1)]
    points = metric.wrap(points)
    if metric.wraps:
        periods = np.nan_to_num(metric.periods, posinf=0)
        turns = (queries.double() / np.where(periods > 0, periods, math.inf) + 0.5).floor()
        queries = (queries.double() - turns * periods).to(queries.dtype)

    def nearest(query: Value) -> list[Value]:
        graph, results = query.graph, []
        for rows in members:
            count = min(k, len(rows))
            separations, places = _separations(query, points[rows], metric).topk(count, largest=False)
            padded = np.minimum(np.arange(k), count - 1)[None]
            results.append((graph.constant(rows.int()).take(places).take(padded), separations.take(padded)))
        return [graph.op("Concat", *parts, axis=0) for parts in zip(*results, strict=True)]

    found, separations = queries.graph.for_each_row(queries, nearest)
    distances = queries.graph.op("Sqrt", separations.double()) if metric.norm == 2 else separations.double()
    present = np.arange(k) < np.array([[len(rows)] for rows in members])
    return found.long(), distances.minimum(FARTHEST), present


def _separations(query: Value, points: Tensor, metric: Metric) -> Value:
    graph, terms = query.graph, []
    for axis, (weight, period) in enumerate(zip(metric.weights, metric.periods, strict=True)):
        gap = graph.constant(points[:, axis]).to(query.dtype) - query.take(axis)
        if math.isfinite(period) or metric.norm != 2:
            gap = graph.op("Abs", gap)
        if math.isfinite(period):
            gap = gap.minimum((period - gap).maximum(0))
        gap = gap * weight
        terms.append(gap * gap if metric.norm == 2 else gap)
    total = terms[0]
    for term in terms[1:]:
        total = total.maximum(term) if metric.norm == math.inf else total + term
    return total


def _weights(averaging: Averaging, distances: Value, present: np.ndarray) -> Value:
    if averaging.uniform:
        weights = distances * 0 + present
    else:
        logged = distances.take([0], 2).amax(1, keepdim=True).equals(0)
        weights = (
            distances.equals(0).double().where(logged, 1 / (distances + SOFTENING * averaging.spacing))
            * present
        )
    return weights / weights.sum(2, keepdim=True)


def _costs(
    averaging: Averaging, distances: Value, present: np.ndarray, weights: Value, allowed: Value | None = None
) -> Value:
    costs = (weights * distances).sum(2) * (averaging.penalty / averaging.spacing)
    if averaging.support == math.inf:
        return costs if allowed is None else costs.where(allowed, math.inf)
    counts = present.sum(1)
    means = (distances * present).sum(2) / counts
    standard = means.take(np.flatnonzero(counts == counts.max()), 1).amin(1, keepdim=True)
    supported = costs.graph.op("Or", ~(means > standard * averaging.support), distances.take(0, 2).equals(0))
    if allowed is not None:
        both = costs.graph.op("And", supported, allowed)
        supported = (allowed.double().where(both.double().sum(1, keepdim=True).equals(0), both.double())) > 0
    return costs.where(supported, math.inf)
