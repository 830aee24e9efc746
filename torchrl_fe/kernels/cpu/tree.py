"""A tree whose nodes hold WIDTH boxes and whose leaves hold WIDTH sites, so each is one SIMD operation."""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchrl_fe.kernels.cpu.lanes import WIDTH
from torchrl_fe.kernels.cpu.ordering import kd_order
from torchrl_fe.kernels.cpu.runtime import kernel
from torchrl_fe.kernels.metric import NO_ROW
from torchrl_fe.support.threads import run_all


class Forest(NamedTuple):
    """One tree for each group of sites. Unused lanes have the row NO_ROW."""

    sites: NDArray  # [leaves, d, WIDTH]
    site_rows: NDArray  # [leaves, WIDTH]
    boxes: NDArray  # [nodes, 2 d, WIDTH]: low and high end on each axis
    box_rows: NDArray  # [nodes, WIDTH]: the lowest row in each box, which settles ties without entering it
    children: NDArray  # [nodes]: the node under lane 0, or ~leaf; the other lanes follow it
    roots: NDArray  # [groups]
    first_leaves: NDArray  # [groups + 1]


def _aligned(shape: tuple[int, ...], dtype: np.dtype | type) -> NDArray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


@kernel
def _fill_leaves(points: NDArray, rows: NDArray, sites: NDArray, site_rows: NDArray) -> None:
    for leaf in range(len(sites)):
        for lane in range(WIDTH):
            point = min(leaf * WIDTH + lane, len(rows) - 1)
            site_rows[leaf, lane] = rows[point] if point == leaf * WIDTH + lane else NO_ROW
            for axis in range(points.shape[1]):
                sites[leaf, axis, lane] = points[point, axis]


@kernel
def _enclose(below: NDArray, below_rows: NDArray, boxes: NDArray, box_rows: NDArray) -> None:
    """Fill one level of nodes with the bounds of the leaves or nodes below it."""
    ends = boxes.shape[1] // below.shape[1]  # a site's coordinate is both its ends
    for place in range(len(boxes) * WIDTH):
        node = place // WIDTH
        lane = place % WIDTH
        child = min(place, len(below) - 1)
        first_row = NO_ROW
        for part in range(WIDTH if child == place else 0):
            first_row = min(first_row, below_rows[child, part])
        box_rows[node, lane] = first_row
        for end in range(0, boxes.shape[1], 2):
            lows = below[child, end // ends]
            highs = below[child, (end + 1) // ends]
            low = lows[0]
            high = highs[0]
            for part in range(WIDTH):
                low = min(low, lows[part])
                high = max(high, highs[part])
            boxes[node, end, lane] = low
            boxes[node, end + 1, lane] = high


def _level_sizes(sites: int) -> list[int]:
    """The number of leaves, then of nodes on each level up to the root."""
    sizes = [-(-sites // WIDTH)]
    while len(sizes) == 1 or sizes[-1] > 1:
        sizes.append(-(-sizes[-1] // WIDTH))
    return sizes


def build_forest(sites: NDArray, members: list[NDArray], weights: tuple[float, ...], sort: bool) -> Forest:
    """Without `sort` the leaves keep the sites' own order, which is all that a scan needs."""
    runs = list(itertools.pairwise(itertools.accumulate(map(len, members), initial=0)))
    points, rows = kd_order(sites, np.concatenate(members), runs if sort else [], weights, WIDTH)
    levels = [_level_sizes(len(group)) for group in members]
    first_leaves = np.cumsum([0, *(sizes[0] for sizes in levels)])
    first_nodes = np.cumsum([0, *(sum(sizes[1:]) for sizes in levels)])
    leaves = first_leaves[-1]
    nodes = first_nodes[-1]
    dimension = sites.shape[1]
    forest = Forest(
        _aligned((leaves, dimension, WIDTH), sites.dtype),
        _aligned((leaves, WIDTH), np.int32),
        _aligned((nodes, 2 * dimension, WIDTH), sites.dtype),
        _aligned((nodes, WIDTH), np.int32),
        np.empty(nodes, np.int64),
        first_nodes[1:] - 1,
        first_leaves,
    )

    def grow(group: int) -> None:
        run = slice(*runs[group])
        level = slice(*first_leaves[group : group + 2])
        below = forest.sites[level], forest.site_rows[level]
        _fill_leaves(points[run], rows[run], *below)
        start = first_nodes[group]
        for height, size in enumerate(levels[group][1:]):
            children = level.start + WIDTH * np.arange(size)
            level = slice(start, start + size)
            start = start + size
            forest.children[level] = children if height else ~children
            _enclose(*below, forest.boxes[level], forest.box_rows[level])
            below = forest.boxes[level], forest.box_rows[level]

    run_all(grow, range(len(members)))
    return forest
