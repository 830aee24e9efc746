"""Credits amounts to the corners of simplices in Triton. Atomics add integers, so their order cannot matter."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.kernels.rows import LEAST_WEIGHT, MOVE_BITS, code_unit


@triton.jit(do_not_specialize=["count"])
def accumulate_kernel(
    first: tl.tensor,
    codes: tl.tensor,
    moves: tl.tensor,
    columns: tl.tensor,
    amounts: tl.tensor,
    scales: tl.tensor,
    totals: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    M: tl.constexpr,
    F: tl.constexpr,
    UNIT: tl.constexpr,
    LEAST: tl.constexpr,
    SHIFT: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The device side of `accumulate`."""
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    feature = tl.arange(0, SLOTS)[None, :]
    live = point < count
    real = live[:, None] & (feature < F)
    scaled = tl.load(amounts + feature.to(tl.int64) * count + point[:, None], real, 0)
    scaled *= tl.load(scales + feature, feature < F, 0)
    vertex = tl.load(first + point, live, 0).to(tl.int64)
    column = tl.load(columns + point, live, 0)
    above = tl.full([BLOCK], UNIT, tl.int64)
    for corner in tl.static_range(D + 1):
        code = tl.load(codes + point * D + corner, live & (corner < D), 0).to(tl.int64)
        weight = ((above - (code >> SHIFT)).to(tl.float64) * (1 / UNIT))[:, None]
        target = totals + (vertex * M + column)[:, None] * F + feature
        tl.atomic_add(target, (weight * scaled).to(tl.int64), real & (weight > LEAST), sem="relaxed")
        vertex += tl.load(moves + (code & (1 << SHIFT) - 1))
        above = code >> SHIFT


def accumulate(
    first: Tensor, codes: Tensor, moves: Tensor, columns: Tensor, amounts: Tensor, sums: Tensor
) -> None:
    """As `reference.accumulate`."""
    features, count = amounts.shape
    scales = 2.0**61 / amounts.abs().sum(1).clamp(min=1e-200)  # so that no total can overflow
    totals = torch.zeros_like(sums, dtype=torch.int64)
    slots = triton.next_power_of_2(features)
    launch(
        accumulate_kernel,
        count,
        *(first, codes, moves, columns.contiguous(), amounts, scales, totals),
        D=codes.shape[1],
        M=sums.shape[1],
        F=features,
        UNIT=code_unit(codes.dtype),
        LEAST=LEAST_WEIGHT,
        SHIFT=MOVE_BITS,
        SLOTS=slots,
        BLOCK=max(1, 512 // slots),
        warps=4,
    )
    sums.addcdiv_(totals.double(), scales)
