"""The arithmetic of a Runge-Kutta stage in Triton, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchrl_fe.kernels.cuda.launch import launch
from torchrl_fe.kernels.stages import Stage, Substep

_ENTRIES_PER_PROGRAM = 512


@triton.jit
def _confined(x: tl.tensor, face: tl.tensor, real: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """`face` points at the first row of the faces."""
    low = tl.load(face, real, 0)
    high = tl.load(face + D, real, 0)
    period = tl.load(face + 2 * D, real, 0)
    x = tl.where(tl.load(face + 3 * D, real, 0) > 0, tl.floor(x + 0.5), x)
    wraps = (period > 0) & ((x <= low) | (x >= high))
    x = tl.where(wraps, x - period * tl.floor((x - low) / tl.where(period > 0, period, 1)), x)
    return tl.where(x > low, tl.minimum(x, high), low)


@triton.jit(do_not_specialize=["count"])
def stage_kernel(
    faces: tl.tensor,
    starts: tl.tensor,
    steps: tl.tensor,
    ends: tl.tensor,
    rewards: tl.tensor,
    slopes: tl.tensor,
    rates: tl.tensor,
    shares: tl.tensor,
    worths: tl.tensor,
    points: tl.tensor,
    new_ends: tl.tensor,
    new_rewards: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    OWN_STEP: tl.constexpr,
    OWN_WORTH: tl.constexpr,
    EARNS: tl.constexpr,
    IS_LAST: tl.constexpr,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The device side of `stage`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    axis = tl.arange(0, AXES)[None, :]
    live = row < count
    real = live[:, None] & (axis < D)
    place = row[:, None] * D + axis
    move = tl.load(slopes + place, real, 0) * tl.load(steps + row * OWN_STEP, live, 0)[:, None]
    end = tl.load(ends + place, real, 0) + tl.load(shares) * move
    point = end if IS_LAST else tl.load(starts + place, real, 0) + tl.load(shares + 1) * move
    reward = tl.load(rewards + row, live, 0)
    if EARNS:
        reward += (
            tl.load(rates + row, live, 0) * tl.load(worths + row * OWN_WORTH, live, 0) * tl.load(shares + 2)
        )
    tl.store(new_ends + place, end, real)
    tl.store(points + place, _confined(point, faces + axis, axis < D, D), real)
    tl.store(new_rewards + row, reward + tl.sum(move - move, 1), live)


def stage(
    faces: Tensor, substep: Substep, slopes: Tensor, rates: Tensor | None, weights: Stage
) -> tuple[Tensor, Substep]:
    """As `reference.stage`."""
    points, ends, rewards = (
        torch.empty_like(like) for like in (substep.starts, substep.ends, substep.rewards)
    )
    launch(
        stage_kernel,
        len(slopes),
        *(faces, *substep, slopes.contiguous(), rewards if rates is None else rates.contiguous()),
        *(*weights[:2], points, ends, rewards),
        OWN_STEP=int(len(substep.steps) > 1),
        OWN_WORTH=int(len(weights.worths) > 1),
        EARNS=rates is not None,
        IS_LAST=weights.is_last,
        **_tile(faces),
    )
    return points, Substep(*substep[:2], ends, rewards)


@triton.jit(do_not_specialize=["trajectories", "count"])
def probe_kernel(
    faces: tl.tensor,
    starts: tl.tensor,
    steps: tl.tensor,
    ends: tl.tensor,
    slopes: tl.tensor,
    shares: tl.tensor,
    ticks: tl.tensor,
    points: tl.tensor,
    has_left: tl.tensor,
    trajectories: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    OWN_STEP: tl.constexpr,
    OWN_SHARE: tl.constexpr,
    AXES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The device side of `probe`. A lane is one look at one trajectory."""
    look = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    axis = tl.arange(0, AXES)[None, :]
    row = look % trajectories
    live = look < count
    real = live[:, None] & (axis < D)
    place = row[:, None] * D + axis
    share = (tl.load(shares + row * OWN_SHARE, live, 0) - tl.load(ticks + look // trajectories, live, 0))[
        :, None
    ]
    move = tl.load(slopes + place, real, 0) * tl.load(steps + row * OWN_STEP, live, 0)[:, None]
    start = tl.load(starts + place, real, 0)
    end = tl.load(ends + place, real, 0)
    x = tl.where(share == 1, end, start + share * (move + share * (end - start - move)))
    is_out = (x < tl.load(faces + 4 * D + axis, axis < D, 0)) | (
        x > tl.load(faces + 5 * D + axis, axis < D, 0)
    )
    tl.store(has_left + look, tl.max(is_out.to(tl.int32), 1) > 0, live)
    tl.store(points + look[:, None] * D + axis, _confined(x, faces + axis, axis < D, D), real)


def probe(
    faces: Tensor, substep: Substep, slopes: Tensor, shares: Tensor, ticks: Tensor
) -> tuple[Tensor, Tensor]:
    """As `reference.probe`."""
    count, dimension = slopes.shape
    points = slopes.new_empty(len(ticks) * count, dimension)
    has_left = slopes.new_empty(len(ticks), count, dtype=torch.bool)
    launch(
        probe_kernel,
        len(points),
        *(faces, *substep[:3], slopes.contiguous(), shares, ticks, points, has_left, count),
        OWN_STEP=int(len(substep.steps) > 1),
        OWN_SHARE=int(len(shares) > 1),
        **_tile(faces),
    )
    return points, has_left


def _tile(faces: Tensor) -> dict[str, int]:
    axes = triton.next_power_of_2(faces.shape[1])
    return {"D": faces.shape[1], "AXES": axes, "BLOCK": _ENTRIES_PER_PROGRAM // axes, "warps": 4}
