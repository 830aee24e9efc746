"""Exact k nearest neighbours in Triton. A lane walks one tree for one query, and keeps the best in registers."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.kernels import metric as rule
from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.kernels.cuda.tree import LEAF, build_tree
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.devices import constant

NO_ROW = tl.constexpr(rule.NO_ROW)
_WARP = 32  # a program is one warp, so that its lanes can agree to go on without shared memory
_SORT_ABOVE = 1 << 12  # queries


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
def _to_site(
    query: tl.tensor,
    site: tl.tensor,
    axes: tl.tensor,
    D: tl.constexpr,
    NORM: tl.constexpr,
    WRAPS: tl.constexpr,
) -> tl.tensor:
    """The separation. `axes` points at the d weights and then the d periods."""
    total = tl.zeros(query.shape, axes.dtype.element_ty)
    for axis in tl.static_range(D):
        gap = tl.abs(tl.load(query + axis) - tl.load(site + axis).to(total.dtype))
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
    total = tl.zeros(query.shape, axes.dtype.element_ty)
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
    return (separation < other_separation) | ((separation == other_separation) & (row < other_row))


@triton.jit
def _admit(
    separation: tl.tensor, row: tl.tensor, best: tl.tuple, best_rows: tl.tuple, K: tl.constexpr
) -> tuple:
    """Insert a site into the sorted best. Whichever of two comes later is carried on to the next place."""
    kept = ()
    kept_rows = ()
    for slot in tl.static_range(K):
        swaps = _precedes(separation, row, best[slot], best_rows[slot])
        kept = kept + (tl.where(swaps, separation, best[slot]),)  # type: ignore[assignment]  # noqa: RUF005
        kept_rows = kept_rows + (tl.where(swaps, row, best_rows[slot]),)  # type: ignore[assignment]  # noqa: RUF005
        separation = tl.where(swaps, best[slot], separation)
        row = tl.where(swaps, best_rows[slot], row)
    return kept, kept_rows


@triton.jit
def _skip(step: tl.tensor, above: tl.tensor, moving: tl.tensor) -> tl.tensor:
    """Move past a subtree in depth-first order. `above` is the node's height; step 0 marks a finished lane."""
    following = step + 1
    # The lowest set bit, as a float, holds the number of trailing zeros in its exponent.
    climb = ((following & -following).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    step = tl.where(moving, following >> climb, step)
    above = tl.where(moving, above + climb, above)
    return tl.where(moving & (step == 1), 0, step), above


@triton.jit
def _home(query: tl.tensor, cut_axes: tl.tensor, cut_values: tl.tensor, height: tl.tensor) -> tl.tensor:
    """The leaf whose cell holds each query."""
    node = tl.full(query.shape, 1, tl.int32)
    depth = height * 0
    while depth < height:  # Triton 3.6's interpreter cannot take `range` of a tensor
        node = 2 * node + (tl.load(query + tl.load(cut_axes + node)) > tl.load(cut_values + node)).to(
            tl.int32
        )
        depth += 1
    return node - (1 << height)


@triton.jit(do_not_specialize=["count"])
def home_kernel(
    queries: tl.tensor,
    layout: tl.tensor,
    cut_axes: tl.tensor,
    cut_values: tl.tensor,
    homes: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In the first group's tree."""
    number = tl.minimum(tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), count - 1)
    tl.store(homes + number, _home(queries + number * D, cut_axes, cut_values, tl.load(layout).to(tl.int32)))


@triton.jit(do_not_specialize=["groups", "query_count", "count"])
def walk_kernel(
    queries: tl.tensor,
    order: tl.tensor,
    layout: tl.tensor,
    sites: tl.tensor,
    site_rows: tl.tensor,
    boxes: tl.tensor,
    box_rows: tl.tensor,
    cut_axes: tl.tensor,
    cut_values: tl.tensor,
    axes: tl.tensor,
    found: tl.tensor,
    separations: tl.tensor,
    groups: tl.tensor,
    query_count: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    NORM: tl.constexpr,
    WRAPS: tl.constexpr,
    IS_SORTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Walk the heap with no stack, nearest side first: the node at a step is the step XOR the home path."""
    group = tl.program_id(0) % groups
    number = (tl.program_id(0) // groups).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = number < query_count
    place = tl.load(order + number, live, 0) if IS_SORTED else tl.where(live, number, 0)
    query = queries + place * D
    height = tl.load(layout + 4 * group).to(tl.int32)
    leaf_size = tl.load(layout + 4 * group + 1)
    first_site = tl.load(layout + 4 * group + 2)
    first_leaf = tl.load(layout + 4 * group + 3)
    home = _home(query, cut_axes + first_leaf, cut_values + first_leaf, height)
    best = ()
    best_rows = ()
    for _ in tl.static_range(K):
        best = best + (tl.full([BLOCK], float("inf"), axes.dtype.element_ty),)  # type: ignore[assignment]  # noqa: RUF005
        best_rows = best_rows + (tl.full([BLOCK], NO_ROW, tl.int32),)  # type: ignore[assignment]  # noqa: RUF005
    step = live.to(tl.int32)
    above = tl.zeros([BLOCK], tl.int32) + height
    while tl.max(step) > 0:
        seeking = step > 0
        # Lanes wait for each other at the leaves, so that they read them together.
        while tl.max(seeking.to(tl.int32)) > 0:
            node = 2 * first_leaf + tl.where(seeking, step ^ (home >> above), 1)
            gap = _to_box(query, boxes + node * (2 * D), axes, D, NORM, WRAPS)
            enters = seeking & _precedes(gap, tl.load(box_rows + node), best[K - 1], best_rows[K - 1])
            descends = enters & (above > 0)
            step, above = _skip(step, above, seeking & ~enters)
            step = tl.where(descends, 2 * step, step)
            above = tl.where(descends, above - 1, above)
            seeking = descends | (seeking & ~enters & (step > 0))
        leaf = first_site + tl.where(step > 0, (step ^ home) - (1 << height), 0).to(tl.int64) * leaf_size
        member = leaf_size * 0
        while member < leaf_size:
            row = tl.load(site_rows + leaf + member, step > 0, NO_ROW)
            separation = tl.where(
                row < NO_ROW, _to_site(query, sites + (leaf + member) * D, axes, D, NORM, WRAPS), float("inf")
            )
            if tl.max(_precedes(separation, row, best[K - 1], best_rows[K - 1]).to(tl.int32)) > 0:
                best, best_rows = _admit(separation, row, best, best_rows, K)
            member += 1
        step, above = _skip(step, above, step > 0)
    for slot in tl.static_range(K):
        target = (place * groups + group) * K + slot
        tl.store(found + target, tl.where(best_rows[slot] < NO_ROW, best_rows[slot], -1), live)
        tl.store(separations + target, best[slot], live)


class Index:
    """As `reference.Index`. The trees of all groups lie one after another, and one launch searches them all."""

    def __init__(self, sites: Tensor, members: list[Tensor], metric: Metric) -> None:
        self.metric = metric
        # A tree of one leaf is a scan.
        trees = [
            build_tree(sites[rows], rows, metric, LEAF if tree_pays(len(rows), sites.shape[1]) else len(rows))
            for rows in members
        ]
        layout = []
        first_site = first_leaf = 0
        for tree in trees:
            layout.append((tree.height, tree.sites.shape[1], first_site, first_leaf))
            first_site += tree.site_rows.numel()
            first_leaf += len(tree.sites)
        self._layout = sites.new_tensor(layout, dtype=torch.int64)
        self._forest = [
            torch.cat([field.flatten() for field in fields]) for fields in zip(*trees, strict=True)
        ]

    def search(self, queries: Tensor, k: int, ordered: bool) -> tuple[Tensor, Tensor]:
        count, dimension = queries.shape
        metric = self.metric
        groups = len(self._layout)
        found = queries.new_empty(count, groups, k, dtype=torch.int32)
        separations = queries.new_empty(count, groups, k)
        is_sorted = count > _SORT_ABOVE and not ordered
        order = self._layout
        if is_sorted:  # so that the lanes of a warp take nearly the same way
            homes = found.new_empty(count)
            launch(
                home_kernel,
                count,
                queries,
                self._layout,
                *self._forest[4:],
                homes,
                D=dimension,
                BLOCK=256,
                warps=4,
            )
            order = homes.argsort()
        axes = constant(metric.weights + metric.periods, queries.device, queries.dtype)
        launch(
            walk_kernel,
            groups * triton.cdiv(count, _WARP) * _WARP,
            *(queries, order, self._layout, *self._forest, axes, found, separations, groups, count),
            D=dimension,
            K=k,
            NORM=int(metric.norm) if metric.norm <= 2 else 0,
            WRAPS=metric.wraps,
            IS_SORTED=is_sorted,
            BLOCK=_WARP,
            warps=1,
        )
        return found, separations
