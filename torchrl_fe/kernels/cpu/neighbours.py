"""Exact k nearest neighbours on the CPU: a best-first walk of the wide tree, or a scan of its leaves.

`weights` is a tuple so that its length, the dimension, is known to the compiler. `periods` is None when no
axis wraps and `norm` is None for norm 2, which removes that arithmetic too.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.cpu import lanes
from torchrl_fe.kernels.cpu.lanes import WIDTH, first_bit, load, maximum, minimum, store, to_bits, where
from torchrl_fe.kernels.cpu.ordering import order_queries
from torchrl_fe.kernels.cpu.runtime import inlined, kernel
from torchrl_fe.kernels.cpu.tree import Forest, build_forest
from torchrl_fe.kernels.metric import NO_ROW, Metric
from torchrl_fe.support.threads import run_all, spans

_MAX_DEPTH = 8  # 16**8 sites is more than int32 rows can number
_SORT_ABOVE = 1 << 12  # queries
_SCAN_TILE = 8  # queries that share each leaf while it is in the cache
Vector = Any


def tree_pays(sites: int, dimension: int) -> bool:
    """Whether boxes prune enough to beat a scan. The crossover was measured on Gaussian points."""
    return dimension <= max(6, math.log2(sites) - 3)


@inlined
def _combine(total: Vector, gap: Vector, axis: int, norm: float | None) -> Vector:
    if norm is None:
        return total + gap * gap if axis else gap * gap
    gap = maximum(gap, 0 - gap)
    if axis == 0:
        return gap
    return total + gap if norm == 1 else maximum(total, gap)


@inlined
def _to_sites(
    sites: NDArray, leaf: int, query: NDArray, weights: tuple, periods: tuple | None, norm: float | None
) -> Vector:
    total = load(sites, 0) - query[0]
    for axis in range(len(weights)):
        gap = load(sites, leaf * len(weights) + axis) - query[axis]
        if periods is not None:
            gap = maximum(gap, 0 - gap)
            gap = minimum(gap, maximum(periods[axis] - gap, 0))
        total = _combine(total, gap * weights[axis], axis, norm)
    return total


@inlined
def _to_boxes(
    boxes: NDArray, node: int, query: NDArray, weights: tuple, periods: tuple | None, norm: float | None
) -> Vector:
    """Never more than the separation of a site inside, since every rounding here is monotone."""
    total = load(boxes, 0) - query[0]
    for axis in range(len(weights)):
        place = 2 * (node * len(weights) + axis)
        low = load(boxes, place)
        high = load(boxes, place + 1)
        gap = maximum(low - query[axis], query[axis] - high)
        if periods is not None:
            gap = minimum(gap, periods[axis] - maximum(query[axis] - low, high - query[axis]))
        total = _combine(total, maximum(gap, 0) * weights[axis], axis, norm)
    return total


@inlined
def _precedes(separation: Any, row: Any, other_separation: Any, other_row: Any) -> Vector:
    return (separation < other_separation) | ((separation == other_separation) & (row < other_row))


@inlined
def _first_lane(separations: Vector, rows: Vector, among: int) -> int:
    least = lanes.lowest(where(lanes.from_bits(among), separations, np.float32(np.inf)))
    tied = among & to_bits(separations == least)
    if tied & (tied - 1):
        tied &= to_bits(rows == lanes.lowest(where(lanes.from_bits(tied), rows, NO_ROW)))
    return first_bit(tied)


@inlined
def _admit(separations: Vector, rows: Vector, best: NDArray, best_rows: NDArray, k: int) -> None:
    """Merge a leaf's sites into the sorted list of the k best."""
    better = to_bits(_precedes(separations, rows, best[k - 1], best_rows[k - 1]) & (rows < NO_ROW))
    if k == 1:
        if better:
            lane = _first_lane(separations, rows, better)
            best[0] = lanes.lane(separations, lane)
            best_rows[0] = lanes.lane(rows, lane)
        return
    while better:
        lane = first_bit(better)
        better &= better - 1
        separation = lanes.lane(separations, lane)
        row = lanes.lane(rows, lane)
        before = minimum(separations, -1)
        before_rows = rows
        for part in range((k + WIDTH - 1) // WIDTH):
            held = load(best, part)
            held_rows = load(best_rows, part)
            prior = lanes.shifted(before, held)
            prior_rows = lanes.shifted(before_rows, held_rows)
            displaced = _precedes(separation, row, held, held_rows)
            moved_up = _precedes(separation, row, prior, prior_rows)
            store(best, part, where(displaced, maximum(prior, separation), held))
            store(best_rows, part, where(displaced, where(moved_up, prior_rows, row), held_rows))
            before = held
            before_rows = held_rows


@inlined
def _clear(best: NDArray, best_rows: NDArray) -> None:
    for part in range(len(best) // WIDTH):
        store(best, part, np.inf)
        store(best_rows, part, NO_ROW)


@inlined
def _report(best: NDArray, best_rows: NDArray, separations: NDArray, rows: NDArray) -> None:
    for rank in range(len(rows)):
        separations[rank] = best[rank]
        rows[rank] = -1 if best_rows[rank] == NO_ROW else best_rows[rank]


@kernel
def _walk(
    forest: tuple,
    weights: tuple,
    periods: tuple | None,
    norm: float | None,
    queries: NDArray,
    places: NDArray,
    rows: NDArray,
    separations: NDArray,
    floats: NDArray,
    integers: NDArray,
) -> None:
    sites, site_rows, boxes, box_rows, children, roots, _ = forest
    best = floats[0]
    best_rows = integers[0]
    k = rows.shape[2]
    path_gaps = floats[1:]
    path = integers[1:]
    for group in range(len(roots)):
        for number in range(len(queries)):
            query = queries[number]
            node = roots[group]
            depth = 0
            _clear(best, best_rows)
            gaps = _to_boxes(boxes, node, query, weights, periods, norm)
            unseen = to_bits(load(box_rows, node) < NO_ROW)
            while True:
                first_rows = load(box_rows, node)
                unseen &= to_bits(_precedes(gaps, first_rows, best[k - 1], best_rows[k - 1]))
                if not unseen:
                    if depth == 0:
                        break
                    depth -= 1
                    node = path[depth, 0]
                    unseen = path[depth, 1]
                    gaps = load(path_gaps, depth)
                    continue
                lane = _first_lane(gaps, first_rows, unseen)
                unseen ^= 1 << lane
                child = children[np.uint64(node)]
                if child < 0:
                    found = _to_sites(sites, ~child + lane, query, weights, periods, norm)
                    _admit(found, load(site_rows, ~child + lane), best, best_rows, k)
                else:
                    path[depth, 0] = node
                    path[depth, 1] = unseen
                    store(path_gaps, depth, gaps)
                    node = child + lane
                    depth = depth + 1
                    gaps = _to_boxes(boxes, node, query, weights, periods, norm)
                    unseen = to_bits(load(box_rows, node) < NO_ROW)
            _report(best, best_rows, separations[places[number], group], rows[places[number], group])


@kernel
def _scan(
    forest: tuple,
    weights: tuple,
    periods: tuple | None,
    norm: float | None,
    queries: NDArray,
    places: NDArray,
    rows: NDArray,
    separations: NDArray,
    floats: NDArray,
    integers: NDArray,
) -> None:
    sites = forest[0]
    site_rows = forest[1]
    first_leaves = forest[-1]
    for group in range(len(first_leaves) - 1):
        for start in range(0, len(queries), _SCAN_TILE):
            tile = min(_SCAN_TILE, len(queries) - start)
            for slot in range(tile):
                _clear(floats[slot], integers[slot])
            for leaf in range(first_leaves[group], first_leaves[group + 1]):
                for slot in range(tile):
                    found = _to_sites(sites, leaf, queries[start + slot], weights, periods, norm)
                    _admit(found, load(site_rows, leaf), floats[slot], integers[slot], rows.shape[2])
            for slot in range(tile):
                place = places[start + slot]
                _report(floats[slot], integers[slot], separations[place, group], rows[place, group])


@lru_cache
def _constants(metric: Metric, real: type) -> tuple:
    periods = tuple(map(real, metric.periods)) if metric.wraps else None
    return tuple(map(real, metric.weights)), periods, None if metric.norm == 2 else float(metric.norm)


class Index:
    """As `reference.Index`."""

    def __init__(self, sites: Tensor, members: list[Tensor], metric: Metric) -> None:
        self.metric = metric
        self.is_tree = tree_pays(max(map(len, members)), sites.shape[1])
        groups = [rows.numpy() for rows in members]
        self.forest: Forest = build_forest(sites.numpy(), groups, metric.weights, sort=self.is_tree)

    def search(self, queries: Tensor, k: int, ordered: bool) -> tuple[Tensor, Tensor]:
        rows, separations = self.search_arrays(queries.numpy(), k, ordered)
        return torch.from_numpy(rows), torch.from_numpy(separations)

    def search_arrays(self, points: NDArray, k: int, ordered: bool = False) -> tuple[NDArray, NDArray]:
        metric = self.metric
        if self.is_tree and not ordered and len(points) > _SORT_ABOVE:
            points, places = order_queries(points, metric)
        else:
            places = np.arange(len(points), dtype=np.int32)
        shape = (len(points), len(self.forest.roots), k)
        real: Any = points.dtype.type
        rows = np.empty(shape, np.int32)
        separations = np.empty(shape, real)
        fixed = tuple(self.forest), *_constants(metric, real)
        scratch = (max(1 + _MAX_DEPTH, _SCAN_TILE), -(-k // WIDTH) * WIDTH)
        search = _walk if self.is_tree else _scan

        def work(span: tuple[int, int]) -> None:
            part = slice(*span)
            floats = np.empty(scratch, real)
            integers = np.empty(scratch, np.int32)
            search(*fixed, points[part], places[part], rows, separations, floats, integers)

        run_all(work, spans(len(points), least=256 // k + 16, per_thread=8))
        return rows, separations
