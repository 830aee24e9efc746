"""The curved interpolant in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.kernels.rows import KEPT_FALL, MOVE_BITS, SLIGHT_WEIGHT, code_unit


@triton.jit(do_not_specialize=["count"])
def curved_kernel(
    first: tl.tensor,
    codes: tl.tensor,
    moves: tl.tensor,
    field: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    PER_UNIT: tl.constexpr,
    SHIFT: tl.constexpr,
    KEPT: tl.constexpr,
    SLIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One point to a lane."""
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = point < count
    vertex = tl.load(first + point, live, 0).to(tl.int64)
    above = tl.full([BLOCK], 1, tl.float64)
    total = tl.zeros([BLOCK], tl.float64)
    slight_weight = tl.zeros([BLOCK], tl.float64)
    slight_total = tl.zeros([BLOCK], tl.float64)
    least = tl.load(field + vertex * (D + 1), live, 0)
    most = least
    for corner in tl.static_range(D + 1):
        row = field + vertex * (D + 1)
        value = tl.load(row, live, 0)
        own = value
        least = tl.minimum(least, value)
        most = tl.maximum(most, value)
        fraction = tl.zeros([BLOCK], tl.float64)
        for place in tl.static_range(D):
            code = tl.load(codes + point * D + place, live, 0)
            move = code & (1 << SHIFT) - 1
            share = (code >> SHIFT).to(tl.float64) * PER_UNIT
            value += 0.5 * tl.load(row + 1 + move % D, live, 0) * (share - 1 if place < corner else share)
            if place == corner:
                fraction = share
                vertex += tl.load(moves + move)
        total += (above - fraction) * value
        slight = tl.where(above - fraction < SLIGHT, above - fraction, 0.0)
        slight_weight += slight
        slight_total += slight * own
        above = fraction
    most += KEPT * (slight_total - slight_weight * most)
    tl.store(out + point, tl.maximum(tl.minimum(total, most), least), live)


def curved(first: Tensor, codes: Tensor, moves: Tensor, field: Tensor) -> Tensor:
    """As `reference.curved`."""
    out = field.new_empty(len(first))
    constants = {
        "D": codes.shape[1],
        "PER_UNIT": 1 / code_unit(codes.dtype),
        "SHIFT": MOVE_BITS,
        "KEPT": KEPT_FALL,
        "SLIGHT": SLIGHT_WEIGHT,
        "BLOCK": 256,
    }
    launch(curved_kernel, len(first), first, codes, moves, field, out, warps=4, **constants)
    return out
