"""The arithmetic of a Runge-Kutta stage on the CPU, in one pass."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.cpu.runtime import inlined, kernel, run_all, spans
from torchrl_fe.kernels.stages import HIGH, HIGH_EXIT, IS_WHOLE, LOW, LOW_EXIT, PERIOD, Stage, Substep

_LEAST_SPAN = 1 << 12
_TILE = 256  # rows, which stay in the nearest cache while each axis takes its turn


@inlined
def _confined(x: float, low: float, high: float, period: float, is_whole: bool) -> float:
    if is_whole:
        x = np.floor(x + 0.5)
    if not low < x < high:
        if period:
            x -= period * np.floor((x - low) / period)
        x = min(x, high) if x > low else low
    return x


@kernel
def _stage(
    faces: NDArray, inputs: tuple, shares: NDArray, is_last: bool, outputs: tuple, first: int, stop: int
) -> None:
    starts, steps, ends, rewards, slopes, rates, worths = inputs
    points, new_ends, new_rewards = outputs
    d = np.uint64(faces.shape[1])
    has_own_step = np.uint64(len(steps) > 1)
    has_own_worth = np.uint64(len(worths) > 1)
    for tile in range(first, stop, _TILE):
        rows = range(np.uint64(tile), np.uint64(min(tile + _TILE, stop)))
        for row in rows:
            new_rewards[row] = rewards[row] + (
                rates[row] * worths[row * has_own_worth] * shares[2] if len(rates) else 0
            )
        for axis in range(d):
            face = faces[LOW, axis], faces[HIGH, axis], faces[PERIOD, axis], faces[IS_WHOLE, axis] > 0
            for row in rows:
                place = row * d + axis
                move = slopes[place] * steps[row * has_own_step]
                end = ends[place] + shares[0] * move
                new_ends[place] = end
                points[place] = _confined(end if is_last else starts[place] + shares[1] * move, *face)
                new_rewards[row] += move - move


def stage(
    faces: Tensor, substep: Substep, slopes: Tensor, rates: Tensor | None, weights: Stage
) -> tuple[Tensor, Substep]:
    """As `reference.stage`."""
    count = slopes.shape[0]
    flat = [field.numpy().reshape(-1) for field in (*substep, slopes.contiguous())]
    inputs = (*flat, flat[0][:0] if rates is None else rates.contiguous().numpy(), weights.worths.numpy())
    points, ends, rewards = np.empty(slopes.shape), np.empty(slopes.shape), np.empty(count)
    fixed = (
        faces.numpy(),
        inputs,
        weights.shares.numpy(),
        weights.is_last,
        (points.ravel(), ends.ravel(), rewards),
    )
    run_all(lambda span: _stage(*fixed, *span), spans(count, _LEAST_SPAN, per_thread=1))
    return torch.from_numpy(points), Substep(*substep[:2], torch.from_numpy(ends), torch.from_numpy(rewards))


@kernel
def _probe(faces: NDArray, inputs: tuple, points: NDArray, has_left: NDArray, first: int, stop: int) -> None:
    starts, steps, ends, slopes, shares, ticks = inputs
    d = np.uint64(faces.shape[1])
    has_own_step = np.uint64(len(steps) > 1)
    has_own_share = np.uint64(len(shares) > 1)
    for tile in range(first, stop, _TILE):
        rows = range(np.uint64(tile), np.uint64(min(tile + _TILE, stop)))
        for look in range(len(ticks)):
            found = points[look]
            left = has_left[look]
            left[tile : min(tile + _TILE, stop)] = False
            for axis in range(d):
                face = faces[LOW, axis], faces[HIGH, axis], faces[PERIOD, axis], faces[IS_WHOLE, axis] > 0
                exits = faces[LOW_EXIT, axis], faces[HIGH_EXIT, axis]
                for row in rows:
                    place = row * d + axis
                    share = shares[row * has_own_share] - ticks[look]
                    move = slopes[place] * steps[row * has_own_step]
                    x = starts[place] + share * (move + share * (ends[place] - starts[place] - move))
                    x = ends[place] if share == 1 else x
                    left[row] |= (x < exits[0]) | (x > exits[1])
                    found[place] = _confined(x, *face)


def probe(
    faces: Tensor, substep: Substep, slopes: Tensor, shares: Tensor, ticks: Tensor
) -> tuple[Tensor, Tensor]:
    """As `reference.probe`."""
    count, dimension = slopes.shape
    inputs = tuple(field.numpy().reshape(-1) for field in (*substep[:3], slopes.contiguous(), shares, ticks))
    points = np.empty((len(ticks), count * dimension))
    has_left = np.empty((len(ticks), count), np.bool_)
    fixed = faces.numpy(), inputs, points, has_left
    run_all(lambda span: _probe(*fixed, *span), spans(count, _LEAST_SPAN // len(ticks) + 1, per_thread=1))
    return torch.from_numpy(points.reshape(-1, dimension)), torch.from_numpy(has_left)
