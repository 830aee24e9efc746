"""Exact k nearest neighbours in Triton: one query to a lane, which walks the tree or scans all sites."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.kernels import metric as rule
from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.kernels.cuda.tree import LEAF, build_tree
from torchrl_fe.kernels.metric import Metric

NO_ROW = tl.constexpr(rule.NO_ROW)
_SCAN_TILE = 32
_WARP = 32  # a program is one warp, so that its lanes can agree to go on without shared memory


def tree_pays(sites: int, dimension: int) -> bool:
    """A tree prunes while it has a few leaves for each orthant. Lanes that diverge make it pay later here."""
    return sites > 256 and dimension + 4 <= math.log2(sites)


@triton.jit
def _combine(total: tl.tensor, gap: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    if NORM == 2:
        total = total + gap * gap
    elif NORM == 1:
        total = total + gap
    else:
        total = tl.maximum(total, gap)
    return total


@triton.jit
def _to_sites(
    query: tl.tensor,
    sites: tl.tensor,
    real: tl.tensor,
    axes: tl.tensor,
    D: tl.constexpr,
    NORM: tl.constexpr,
    WRAPS: tl.constexpr,
) -> tl.tensor:
    """Separations `[BLOCK, tile]`. `axes` points at the d weights and then the d periods."""
    total = tl.zeros([1, 1], axes.dtype.element_ty)
    for axis in tl.static_range(D):
        gap = tl.abs(tl.load(query + axis)[:, None] - tl.load(sites + axis, real, 0).to(total.dtype))
        if WRAPS:
            gap = tl.minimum(gap, tl.maximum(tl.load(axes + D + axis) - gap, 0))
        total = _combine(total, gap * tl.load(axes + axis), NORM)
    return total


@triton.jit
def _to_box(
    query: tl.tensor,
    box: tl.tensor,
    axes: tl.tensor,
    D: tl.constexpr,
    NORM: tl.constexpr,
    WRAPS: tl.constexpr,
) -> tl.tensor:
    """Never more than the separation of a site inside, since every rounding here is monotone."""
    total = tl.zeros([1], axes.dtype.element_ty)
    for axis in tl.static_range(D):
        x = tl.load(query + axis)
        low = tl.load(box + axis).to(x.dtype)
        high = tl.load(box + D + axis).to(x.dtype)
        gap = tl.maximum(low - x, x - high)
        if WRAPS:
            gap = tl.minimum(gap, tl.load(axes + D + axis) - tl.maximum(x - low, high - x))
        total = _combine(total, tl.maximum(gap, 0) * tl.load(axes + axis), NORM)
    return total


@triton.jit
def _precedes(
    separation: tl.tensor, row: tl.tensor, other_separation: tl.tensor, other_row: tl.tensor
) -> tl.tensor:
    return (row < NO_ROW) & (
        (separation < other_separation) | ((separation == other_separation) & (row < other_row))
    )


@triton.jit
def _last(best: tl.tensor, best_rows: tl.tensor) -> tl.tensor:
    bound = tl.max(best, 1)
    return bound, tl.max(tl.where(best == bound[:, None], best_rows, -1), 1)


@triton.jit
def _first(separations: tl.tensor, rows: tl.tensor) -> tl.tensor:
    least = tl.min(tl.where(rows < NO_ROW, separations, float("inf")), 1)
    return least, tl.min(tl.where(separations == least[:, None], rows, NO_ROW), 1)


@triton.jit
def _empty_list(k: tl.tensor, axes: tl.tensor, BLOCK: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """Slots past k are held at -1, so they are never the last. FlatRows are distinct, so they name a slot."""
    slot = tl.broadcast_to(tl.arange(0, SLOTS)[None, :], BLOCK, SLOTS)
    return tl.where(slot < k, float("inf"), -1.0).to(axes.dtype.element_ty), NO_ROW - 1 - slot


@triton.jit
def _admit(separations: tl.tensor, rows: tl.tensor, best: tl.tensor, best_rows: tl.tensor) -> tl.tensor:
    """Let each site that precedes the last of the unsorted k best take its place."""
    bound, bound_row = _last(best, best_rows)
    least, row = _first(separations, rows)
    better = _precedes(least, row, bound, bound_row)
    while tl.max(better.to(tl.int32)) > 0:
        replaced = better[:, None] & (best_rows == bound_row[:, None])
        best = tl.where(replaced, least[:, None], best)
        best_rows = tl.where(replaced, row[:, None], best_rows)
        rows = tl.where(rows == row[:, None], NO_ROW, rows)
        bound, bound_row = _last(best, best_rows)
        least, row = _first(separations, rows)
        better = _precedes(least, row, bound, bound_row)
    return best, best_rows


@triton.jit
def _report(
    found: tl.tensor,
    separations: tl.tensor,
    place: tl.tensor,
    live: tl.tensor,
    best: tl.tensor,
    best_rows: tl.tensor,
    k: tl.tensor,
) -> None:
    slot = tl.arange(0, best.shape[1])[None, :]
    target = place[:, None] * k + slot
    wanted = live[:, None] & (slot < k)
    tl.store(found + target, best_rows, wanted)
    tl.store(separations + target, best, wanted)


@triton.jit
def _skip(step: tl.tensor, above: tl.tensor, moving: tl.tensor) -> tl.tensor:
    """Move past a subtree in depth-first order. `above` is the node's height; the walk ends at step 1."""
    following = step + 1
    # The lowest set bit, as a float, holds the number of trailing zeros in its exponent.
    climb = ((following & -following).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    step = tl.where(moving, following >> climb, step)
    above = tl.where(moving, above + climb, above)
    return tl.where(moving & (step == 1), 0, step), above


@triton.jit(do_not_specialize=["height", "leaf_size", "k", "count"])
def walk_kernel(
    queries: tl.tensor,
    order: tl.tensor,
    homes: tl.tensor,
    sites: tl.tensor,
    site_rows: tl.tensor,
    boxes: tl.tensor,
    box_rows: tl.tensor,
    axes: tl.tensor,
    found: tl.tensor,
    separations: tl.tensor,
    height: tl.tensor,
    leaf_size: tl.tensor,
    k: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    NORM: tl.constexpr,
    WRAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Walk the heap with no stack, nearest side first: the node at a step is the step XOR the home path."""
    number = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = number < count
    place = tl.load(order + number, live, 0)
    query = queries + place * D
    home = tl.load(homes + number, live, 0)
    best, best_rows = _empty_list(k, axes, BLOCK, SLOTS)
    step = live.to(tl.int32)
    above = tl.zeros([BLOCK], tl.int32) + height  # step 0 marks a finished lane
    while tl.max(step) > 0:
        bound, bound_row = _last(best, best_rows)
        seeking = step > 0
        # Lanes wait for each other at the leaves, so that they read them together.
        while tl.max(seeking.to(tl.int32)) > 0:
            node = tl.where(seeking, step ^ (home >> above), 1).to(tl.int64)
            gap = _to_box(query, boxes + node * (2 * D), axes, D, NORM, WRAPS)
            enters = seeking & _precedes(gap, tl.load(box_rows + node), bound, bound_row)
            descends = enters & (above > 0)
            step, above = _skip(step, above, seeking & ~enters)
            step = tl.where(descends, 2 * step, step)
            above = tl.where(descends, above - 1, above)
            seeking = descends | (seeking & ~enters & (step > 0))
        member = tl.arange(0, TILE)[None, :]
        site = ((step ^ home) - (1 << height)).to(tl.int64)[:, None] * leaf_size + member
        real = (step > 0)[:, None] & (member < leaf_size)
        gaps = _to_sites(query, sites + site * D, real, axes, D, NORM, WRAPS)
        best, best_rows = _admit(gaps, tl.load(site_rows + site, real, NO_ROW), best, best_rows)
        step, above = _skip(step, above, step > 0)
    _report(found, separations, place, live, best, best_rows, k)


@triton.jit(do_not_specialize=["site_count", "k", "count"])
def scan_kernel(
    queries: tl.tensor,
    sites: tl.tensor,
    site_rows: tl.tensor,
    axes: tl.tensor,
    found: tl.tensor,
    separations: tl.tensor,
    site_count: tl.tensor,
    k: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    NORM: tl.constexpr,
    WRAPS: tl.constexpr,
    SLOTS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compare each query with every site."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = place < count
    query = queries + tl.where(live, place, 0) * D
    best, best_rows = _empty_list(k, axes, BLOCK, SLOTS)
    start = site_count * 0
    while start < site_count:  # Triton 3.6's interpreter cannot take `range` of an argument
        site = start.to(tl.int64) + tl.arange(0, TILE)[None, :]
        gaps = _to_sites(query, sites + site * D, site < site_count, axes, D, NORM, WRAPS)
        rows = tl.broadcast_to(tl.load(site_rows + site, site < site_count, NO_ROW), BLOCK, TILE)
        best, best_rows = _admit(gaps, rows, best, best_rows)
        start += TILE
    _report(found, separations, place, live, best, best_rows, k)


class Index:
    """As `reference.Index`."""

    def __init__(self, sites: Tensor, members: list[Tensor], metric: Metric) -> None:
        self.metric = metric
        self.sizes = [len(rows) for rows in members]
        self.axes = sites.new_tensor(metric.weights + metric.periods, dtype=torch.float64)
        # A scan reads a tree of one leaf.
        self.trees = [
            build_tree(sites[rows], rows, metric, LEAF if tree_pays(len(rows), sites.shape[1]) else len(rows))
            for rows in members
        ]

    def search(self, queries: Tensor, k: int, ordered: bool) -> tuple[Tensor, Tensor]:
        shape = (len(queries), len(self.trees), k)
        found = torch.full(shape, -1, dtype=torch.int32, device=queries.device)
        separations = queries.new_full(shape, math.inf)
        for group, size in enumerate(self.sizes):
            count = min(k, size)
            found[:, group, :count], separations[:, group, :count] = self._search_group(group, queries, count)
        return found, separations

    def _search_group(self, group: int, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        tree = self.trees[group]
        (count, dimension) = queries.shape
        norm = self.metric.norm
        found = queries.new_empty(count, k, dtype=torch.int32)
        separations = queries.new_empty(count, k)
        shared = self.axes.to(queries.dtype), found, separations
        constants: dict[str, Any] = {
            "D": dimension,
            "NORM": int(norm) if norm <= 2 else 0,
            "WRAPS": self.metric.wraps,
            "SLOTS": triton.next_power_of_2(k),
            "BLOCK": _WARP,
        }
        if tree.height:
            homes, order = tree.home_leaves(queries).sort()
            arguments: tuple = *tree[:4], *shared, tree.height, tree.sites.shape[1], k
            launch(walk_kernel, count, queries, order, homes, *arguments, TILE=LEAF, warps=1, **constants)
        else:
            arguments = *tree[:2], *shared, self.sizes[group], k
            launch(scan_kernel, count, queries, *arguments, TILE=_SCAN_TILE, warps=4, **constants)
        if k > 1:
            found, by_row = found.sort()
            separations, by_separation = separations.gather(1, by_row).sort(stable=True)
            found = found.gather(1, by_separation)
        return found, separations
