"""The search for neighbours in ONNX: a scan, under the same rule and in the same float type."""

import math

import numpy as np
from torch import Tensor

from torchrl_fe.export.onnx.graph import Value
from torchrl_fe.geometry.neighbours import Search
from torchrl_fe.graph.looping import Variable
from torchrl_fe.kernels.metric import Metric


def searched(search: Search, queries: Value, form: Variable) -> tuple[Value, Value]:
    """The rows and the separations, each `[B, queries * groups * count]`, for queries `[B, queries * d]`."""
    among = search.among
    count = search.count
    members = among.members()
    points = among.metric.wrap(among.points).to(form.dtype)

    def nearest(query: Value) -> list[Value]:
        graph = query.graph
        found, separations = [], []
        for rows in members:
            least, places = _separations(query, points[rows], among.metric).topk(min(count, len(rows)))
            lacking = max(0, count - len(rows))
            found += [graph.table(rows.int()).take(places), graph.constant(np.full(lacking, -1, np.int32))]
            separations += [least, graph.constant(np.full(lacking, math.inf, query.dtype))]
        return [graph.op("Concat", *parts, axis=0) for parts in (found, separations)]

    dimension = points.shape[1]
    each = queries.reshape(-1, dimension).to(form.numpy_type)
    found, separations = queries.graph.for_each_row(each, nearest)
    size = form.size // dimension * len(members) * count
    return found.long().reshape(-1, size), separations.double().reshape(-1, size)


def _separations(query: Value, points: Tensor, metric: Metric) -> Value:
    graph = query.graph
    terms = []
    for axis, (weight, period) in enumerate(zip(metric.weights, metric.periods, strict=True)):
        gap = graph.table(points[:, axis]) - query.take(axis)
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
