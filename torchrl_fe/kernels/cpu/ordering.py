"""Puts points in k-d order: every aligned run of `cell * 2**j` points is one cell of a k-d tree.

Cutting at powers of two, rather than at the median, fills every leaf and leaves the tree implicit.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.cpu.runtime import inlined, kernel
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.threads import run_all

_SAMPLE = 32  # points looked at to choose the axis of a cut
_QUERY_CELL = 256  # queries this close together already share their cache lines
_TASK = 1 << 13


@inlined
def _widest_axis(points: NDArray, weights: tuple) -> int:
    stride = (len(points) + _SAMPLE - 1) // _SAMPLE
    widest = -1.0
    best = 0
    for axis in range(len(weights)):
        low = high = points[0, axis]
        for point in range(0, len(points), stride):
            low = min(low, points[point, axis])
            high = max(high, points[point, axis])
        width = (high - low) * weights[axis]
        if width > widest:
            widest = width
            best = axis
    return best


@inlined
def _select(keys: NDArray, rank: Any) -> tuple[float, Any]:
    """The key of a given rank and how many of its equals rank before it. Destroys `keys`."""
    count = len(keys)
    state = 1
    while True:
        # Pseudo-random pivots, so that sorted or periodic logs are no slower.
        state = (state * 1103515245 + 12345) & 0x7FFFFFFF
        a = keys[(state * count) >> 31]
        b = keys[count >> 1]
        c = keys[rank]
        pivot = max(min(a, b), min(max(a, b), c))
        below = above = np.uint32(0)
        for position in range(np.uint64(count)):
            below = np.uint32(below + (keys[position] < pivot))
            above = np.uint32(above + (keys[position] > pivot))
        if below <= rank < count - above:
            return pivot, rank - below
        keep_low = rank < below
        kept = np.uint64(0)
        for position in range(np.uint64(count)):
            key = keys[position]
            keys[kept] = key
            kept += np.uint64(key < pivot if keep_low else key > pivot)
        rank -= 0 if keep_low else count - above
        count = int(np.int64(kept))


@kernel
def _cut(points: NDArray, rows: NDArray, keys: NDArray, weights: tuple, pending: NDArray, cell: int) -> int:
    """Cut the run in `pending[0]` (start, stop, side) down to cells, or only once if `cell` is 0.

    `points` and `rows` have two sides, and each cut moves a run to the other one. Cells end on side 0.
    """
    depth = 1
    while depth:
        depth -= 1
        start = pending[depth, 0]
        stop = pending[depth, 1]
        side = pending[depth, 2]
        source = points[side, start:stop]
        target = points[1 - side, start:stop]
        source_rows = rows[side, start:stop]
        target_rows = rows[1 - side, start:stop]
        count = np.uint64(stop - start)
        if stop - start <= cell:
            for point in range(count if side else np.uint64(0)):
                target_rows[point] = source_rows[point]
                for axis in range(len(weights)):
                    target[point, axis] = source[point, axis]
            continue
        half = 1
        while 2 * half < stop - start:
            half *= 2
        across = np.uint64(_widest_axis(source, weights))
        scratch = keys[start:stop]
        for point in range(count):
            scratch[point] = source[point, across]
        pivot, equals = _select(scratch, half)
        left = np.uint64(0)
        right = np.uint64(half)
        for point in range(count):
            key = source[point, across]
            goes_left = np.uint64(key < pivot)
            if key == pivot and equals:
                goes_left = np.uint64(1)
                equals = equals - 1
            place = right + (left - right) * goes_left  # a branch here would be a coin toss
            left = left + goes_left
            right = right + np.uint64(1) - goes_left
            target_rows[place] = source_rows[point]
            for axis in range(len(weights)):
                target[place, axis] = source[point, axis]
        if cell == 0:
            return start + half
        pending[depth, 0] = start + half
        pending[depth, 1] = stop
        pending[depth, 2] = 1 - side
        pending[depth + 1, 0] = start
        pending[depth + 1, 1] = start + half
        pending[depth + 1, 2] = 1 - side
        depth += 2
    return 0


def kd_order(
    points: NDArray, rows: NDArray, runs: list[tuple[int, int]], weights: tuple[float, ...], cell: int
) -> tuple[NDArray, NDArray]:
    """`points[rows]` and `rows`, with each run of them rearranged into k-d order."""
    both_points = np.empty((2, len(rows), points.shape[1]), points.dtype)
    both_rows = np.empty((2, len(rows)), np.int32)
    keys = np.empty(len(rows), points.dtype)
    both_rows[0] = rows
    np.take(points, rows, axis=0, out=both_points[0], mode="clip")
    tasks = [(start, stop, 0) for start, stop in runs]
    share = max(_TASK, len(rows) // (4 * torch.get_num_threads()))

    def cut(task: tuple[int, int, int]) -> None:
        start, stop, side = task
        pending = np.empty((64, 3), np.int64)
        pending[0] = task
        if middle := _cut(both_points, both_rows, keys, weights, pending, cell * (stop - start <= share)):
            tasks.extend([(start, middle, 1 - side), (middle, stop, 1 - side)])

    while tasks:
        wave = sorted(tasks, key=lambda task: task[0] - task[1])
        tasks = []
        run_all(cut, wave)
    return both_points[0], both_rows[0]


def order_queries(points: NDArray, metric: Metric) -> tuple[NDArray, NDArray]:
    """The points with near ones together, and where each came from."""
    return kd_order(points, np.arange(len(points)), [(0, len(points))], metric.weights, _QUERY_CELL)


def spatial_order(points: Tensor, metric: Metric) -> Tensor:
    """A permutation that brings near points together."""
    return torch.from_numpy(order_queries(points.numpy(), metric)[1]).long()
