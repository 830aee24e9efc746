"""Locates points in a Kuhn mesh in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.kernels.rows import MOVE_BITS, Grid, code_unit


@triton.jit
def _split(points: tl.tensor, live: tl.tensor, ends: tl.tensor, counts: tl.tensor, D: tl.constexpr) -> tuple:
    """The cell and the fraction on the axis that the three pointers are at."""
    cells = tl.load(counts)
    position = (tl.load(points, live, 0).to(tl.float64) - tl.load(ends)) * tl.load(ends + D)
    turns = tl.where(cells == tl.load(counts + D), tl.floor(position / cells.to(tl.float64)), 0)
    position -= cells.to(tl.float64) * turns
    position = tl.minimum(tl.maximum(position, 0), cells.to(tl.float64))
    cell = tl.minimum(position.to(tl.int64), cells - 1)
    return cell, position - cell.to(tl.float64)


@triton.jit(do_not_specialize=["count"])
def locate_kernel(
    points: tl.tensor,
    ends: tl.tensor,
    counts: tl.tensor,
    first: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    SHIFT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The device side of `locate`."""
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = point < count
    vertex = tl.zeros([BLOCK], tl.int64)
    for axis in tl.static_range(D):
        cell, fraction = _split(points + point * D + axis, live, ends + axis, counts + axis, D)
        vertex += cell * tl.load(counts + 2 * D + axis)
        rank = tl.zeros([BLOCK], tl.int32)
        for other in tl.static_range(D):
            _, rival = _split(points + point * D + other, live, ends + other, counts + other, D)
            rank += (rival >= fraction if other < axis else rival > fraction).to(tl.int32)
        move = tl.where(cell + 1 == tl.load(counts + D + axis), axis + D, axis)
        tl.store(codes + point * D + rank, (fraction * UNIT + 0.5).to(tl.int64) << SHIFT | move, live)
    tl.store(first + point, vertex, live)


def locate(grid: Grid, points: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As `reference.locate`."""
    count, dimension = points.shape
    first = points.new_empty(count, dtype=torch.int32)
    codes = points.new_empty(count, dimension, dtype=dtype)
    constants = {"D": dimension, "UNIT": float(code_unit(dtype)), "SHIFT": MOVE_BITS, "BLOCK": 256}
    launch(locate_kernel, count, points.contiguous(), *grid, first, codes, warps=4, **constants)
    return first, codes


@triton.jit(do_not_specialize=["count"])
def corners_kernel(
    first: tl.tensor,
    codes: tl.tensor,
    moves: tl.tensor,
    vertices: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    UNIT: tl.constexpr,
    SHIFT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The device side of `corners`."""
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = point < count
    vertex = tl.load(first + point, live, 0).to(tl.int64)
    above = tl.full([BLOCK], UNIT, tl.int64)
    for corner in tl.static_range(D + 1):
        code = tl.load(codes + point * D + corner, live & (corner < D), 0).to(tl.int64)
        tl.store(vertices + point * (D + 1) + corner, vertex, live)
        tl.store(
            weights + point * (D + 1) + corner, (above - (code >> SHIFT)).to(tl.float64) * (1 / UNIT), live
        )
        vertex += tl.load(moves + (code & (1 << SHIFT) - 1))
        above = code >> SHIFT


def corners(first: Tensor, codes: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
    """As `reference.corners`."""
    count, dimension = codes.shape
    vertices = moves.new_empty(count, dimension + 1)
    weights = torch.empty_like(vertices, dtype=torch.float64)
    constants = {"D": dimension, "UNIT": code_unit(codes.dtype), "SHIFT": MOVE_BITS, "BLOCK": 256}
    launch(corners_kernel, count, first, codes, moves, vertices, weights, warps=4, **constants)
    return vertices, weights
