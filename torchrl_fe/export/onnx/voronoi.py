"""A Voronoi law in ONNX. Neighbours are found by a scan, under the same rule and in the same float type."""

import math

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.geometry.neighbours import NeighbourAverage, Neighbours
from torchrl_fe.kernels.averaging import FARTHEST, SOFTENING, Averaging, Trend
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.laws.voronoi import VoronoiLaw
from torchrl_fe.models.predictors import Displacement


def voronoi_values(
    graph: Graph, law: VoronoiLaw, states: Value, times: Value | None, allowed: Value | None
) -> tuple[Value, Value]:
    """Q `[B, m]` and V `[B]`, as `VoronoiLaw` gives them."""
    predictor = law.predictor
    states = states if predictor.sites.points.dtype == torch.float32 else states.double()
    found, weights, costs = _average(predictor.sites, states, allowed)
    rewards = (graph.constant(predictor.steps.rewards).take(found) * weights).sum(2) - costs
    weights = weights * graph.constant(predictor.steps.discounts).take(found)
    if isinstance(predictor, Displacement):
        nodes, weights, costs = _displace(predictor, states.double(), found, weights)
        rewards = rewards - costs
    else:
        nodes = graph.constant(predictor.steps.successors).take(found).long()
    if times is not None and law.horizon is not None:
        done = (times * (law.steps / law.horizon) + 0.5).floor().minimum(law.steps - 1)
        nodes = nodes + ((law.steps - 1 - done).long() * law.node_values.shape[1]).reshape(-1, 1, 1)
    q = rewards + (graph.constant(law.node_values.flatten()).take(nodes) * weights).sum(2)
    return q, q.amax(1)


def _average(
    average: NeighbourAverage, queries: Value, allowed: Value | None = None
) -> tuple[Value, Value, Value]:
    """The neighbours and their weights `[B, m, k]`, and the costs `[B, m]`."""
    found, distances, present = _search(queries, average.neighbours, average.averaging.neighbours)
    weights = _weights(average.averaging, distances, present)
    return found, weights, _costs(average.averaging, distances, present, weights, allowed)


def _displace(
    predictor: Displacement, states: Value, found: Value, weights: Value
) -> tuple[Value, Value, Value]:
    """The nodes around each arrival, their discounted weights, and the discounted cost of their distance."""
    m = len(predictor.actions)
    dimension = predictor.moves.shape[1]
    k = predictor.nodes.averaging.neighbours
    discounts = weights.sum(2, keepdim=True)
    left_over = (weights.unsqueeze(3) * states.graph.constant(predictor.moves).take(found)).sum(2)
    trend = _trend(predictor.trend, states, predictor.sites.metric).reshape(-1, m, dimension)
    arrivals = states.unsqueeze(1) + (left_over / discounts.maximum(1e-300) + trend)
    nodes, weights, costs = _average(predictor.nodes, arrivals.reshape(-1, dimension))
    return (
        nodes.reshape(-1, m, k),
        weights.reshape(-1, m, k) * discounts,
        costs.reshape(-1, m) * discounts.sum(2),
    )


def raw_features(states: Value, metric: Metric) -> list[Value]:
    """The plain axes, and the sines and cosines of those that wrap."""
    graph = states.graph
    wraps = np.isfinite(metric.periods)
    parts = [states.take(np.flatnonzero(~wraps), 1)] if not wraps.all() else []
    if wraps.any():  # runtimes have a sine for float64, but few a cosine
        angles = (states * (math.tau / np.array(metric.periods))).take(np.flatnonzero(wraps), 1)
        parts += [graph.op("Sin", angles), graph.op("Sin", angles + math.pi / 2)]
    return parts


def _trend(trend: Trend, states: Value, metric: Metric) -> Value:
    graph = states.graph
    parts = raw_features(states, metric)
    low, high, scale, offset = trend.frame.cpu().numpy()
    features = (
        graph.op("Concat", *parts, states.take([0], 1) * 0 + 1, axis=1).maximum(low).minimum(high) * scale
        + offset
    )
    products = (features.unsqueeze(2) * features.unsqueeze(1)).reshape(-1, len(low) ** 2)
    return graph.op("MatMul", products, graph.constant(trend.coefficients))


def _search(queries: Value, neighbours: Neighbours, k: int) -> tuple[Value, Value, np.ndarray]:
    """Rows and distances `[B, m, k]`, and which `[m, k]` are real; a small group repeats its last."""
    members = neighbours.members()
    metric = neighbours.metric
    points = metric.wrap(neighbours.points)
    if metric.wraps:
        periods = np.nan_to_num(metric.periods, posinf=0)
        turns = (queries.double() / np.where(periods > 0, periods, math.inf) + 0.5).floor()
        queries = (queries.double() - turns * periods).to(queries.dtype)

    def nearest(query: Value) -> list[Value]:
        graph = query.graph
        results = []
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
    graph = query.graph
    terms = []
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
    supported = ~(means > standard * averaging.support) | distances.take(0, 2).equals(0)
    return costs.where(supported if allowed is None else allowed.narrowed_by(supported), math.inf)
