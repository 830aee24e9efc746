"""Locates points in a Kuhn mesh on the CPU."""

import numpy as np
import torch
from numba.cpython.unsafe.tuple import tuple_setitem
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.cpu.runtime import inlined, kernel
from torchrl_fe.kernels.rows import MOVE_BITS, Grid, code_unit
from torchrl_fe.support.threads import run_all, spans


@inlined
def _split(coordinate: float, ends: NDArray, counts: NDArray, axis: int) -> tuple[int, float]:
    position = (coordinate - ends[0, axis]) * ends[1, axis]
    if counts[0, axis] == counts[1, axis] and not 0 <= position < counts[0, axis]:
        position -= counts[0, axis] * np.floor(position / counts[0, axis])
    position = position if position > 0 else 0.0
    position = position if position < counts[0, axis] else float(counts[0, axis])
    cell = min(int(position), counts[0, axis] - 1)
    return cell, position - cell


@kernel
def _locate(
    points: NDArray, ends: NDArray, counts: NDArray, unit: int, axes: tuple, first: NDArray, codes: NDArray
) -> None:
    fractions = axes
    for point in range(len(points)):
        vertex = 0
        seams = 0
        for axis in range(len(axes)):
            cell, fraction = _split(points[point, axis], ends, counts, axis)
            fractions = tuple_setitem(fractions, axis, fraction)  # a tuple stays in registers
            vertex += cell * counts[2, axis]
            seams |= (cell + 1 == counts[1, axis]) << axis
        for axis in range(len(axes)):
            rank = 0  # counting sorts a few numbers without a branch
            for other in range(len(axes)):
                rank += (
                    fractions[other] >= fractions[axis]
                    if other < axis
                    else fractions[other] > fractions[axis]
                )
            move = axis + len(axes) * (seams >> axis & 1)
            codes[point, np.uint64(rank)] = int(fractions[axis] * unit + 0.5) << MOVE_BITS | move
        first[point] = vertex


def locate(grid: Grid, points: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As `reference.locate`."""
    coordinates = points.double().contiguous().numpy()
    first = np.empty(len(coordinates), np.int32)
    codes = np.empty(coordinates.shape, np.int32 if dtype == torch.int32 else np.int64)
    fixed = grid.ends.numpy(), grid.counts.numpy(), code_unit(dtype), (0.0,) * coordinates.shape[1]

    def work(span: tuple[int, int]) -> None:
        part = slice(*span)
        _locate(coordinates[part], *fixed, first[part], codes[part])

    run_all(work, spans(len(coordinates), least=1 << 14, per_thread=1))
    return torch.from_numpy(first), torch.from_numpy(codes)


@kernel
def _corners(
    first: NDArray, codes: NDArray, moves: NDArray, unit: int, vertices: NDArray, weights: NDArray
) -> None:
    for point in range(len(first)):
        vertex = np.int64(first[point])
        above = unit
        for corner in range(vertices.shape[1]):
            code = codes[point, corner] if corner < codes.shape[1] else 0
            vertices[point, corner] = vertex
            weights[point, corner] = (above - (code >> MOVE_BITS)) / unit
            vertex = vertex + moves[code & (1 << MOVE_BITS) - 1]
            above = code >> MOVE_BITS


def corners(first: Tensor, codes: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
    """As `reference.corners`."""
    shape = codes.shape[0], codes.shape[1] + 1
    vertices = np.empty(shape, np.int64)
    weights = np.empty(shape)
    _corners(first.numpy(), codes.numpy(), moves.numpy(), code_unit(codes.dtype), vertices, weights)
    return torch.from_numpy(vertices), torch.from_numpy(weights)
