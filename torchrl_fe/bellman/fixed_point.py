"""Infinite horizons: the discounted fixed point, with a proven bound on the error."""

import math
from functools import partial

import torch
from torch import Tensor

from torchrl_fe.bellman.anderson import MEMORY, Anderson
from torchrl_fe.bellman.operators import Operator
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.monitoring import Callback, monitored

RELATIVE_TOLERANCE = 1e-6
WORKING_VECTORS = 2 * MEMORY + 8
_ROUNDING = 2.0**-53
_NEAR_ROUNDING = 32  # a bound within this many roundings may never improve
_PATIENCE = 2 * MEMORY  # rounds without a better bound, after which extrapolation starts afresh
# Pairs of sweeps in a round. Plain backups gain less, and a round ends by waiting for the device.
_PAIRS_IN_PLACE = 3
_PLAIN_PAIRS = 16
_ROUGH_ROUNDS = 12
_ROUGHLY = 0.03  # of the first change


def solve_fixed_point(
    operator: Operator, tol: float | None = None, max_sweeps: int | None = None, start: Tensor | None = None
) -> Solution:
    """Values within `tol` of the fixed point; by default, within 1e-6 of the largest |V|."""
    with monitored("Solving for the values", operator.signature) as (resumed, callback):
        if resumed is not None:
            start = resumed.tensors["values"].to(operator.device)
        if start is None:
            start = torch.zeros(operator.size, dtype=torch.float64, device=operator.device)
        return _iterate(operator, start, tol, max_sweeps, callback)


def approach_fixed_point(operator: Operator, values: Tensor, floor: float = -math.inf) -> tuple[Tensor, int]:
    """A better guess, with no bound, and the sweeps that it took. No value falls below `floor`."""
    anderson = Anderson(values)
    pairs = _PAIRS_IN_PLACE if operator.sweeps_in_place else _PLAIN_PAIRS
    first_change = least_change = math.inf
    best = values
    for number in range(1, _ROUGH_ROUNDS + 1):
        result = _round(operator, values, pairs)[0].clamp_(min=floor)
        change = float((result - values).abs().mean())
        first_change = change if number == 1 else first_change
        if change < least_change:
            best = result
            least_change = change
        if change <= _ROUGHLY * first_change:
            break
        values = anderson.extrapolate(values, result)
    return best, number * (2 * pairs + 1)


def _iterate(
    operator: Operator, values: Tensor, tol: float | None, max_sweeps: int | None, callback: Callback
) -> Solution:
    """A round is some sweeps and then one plain backup, whose change gives the bound.

    Rounds are extrapolated, which removes the slow error that a discount near 1 leaves. The bound does not
    rely on that. When it stops improving, the best values so far are restored and rounds get twice as long,
    so at worst this is value iteration.
    """
    beta = operator.contraction()
    if beta >= 1:
        raise ValueError("some step is not discounted at all; use a smaller gamma, or give a horizon")
    anderson = Anderson(values)
    pairs = _PAIRS_IN_PLACE if operator.sweeps_in_place else _PLAIN_PAIRS
    best = values
    best_bound = math.inf
    first_bound = 0.0
    sweeps = idle = 0
    while True:
        if max_sweeps is not None:
            pairs = min(pairs, (max_sweeps - sweeps - 1) // 2)
        result, change, size = _round(operator, values, pairs)
        sweeps += 2 * pairs + 1
        floor = _ROUNDING * size / (1 - beta)
        bound = beta / (1 - beta) * change + floor
        goal = RELATIVE_TOLERANCE * size if tol is None else tol
        if bound <= goal:
            callback(1.0, partial(_state, result))
            return Solution(result[None], sweeps, bound)
        idle += 1
        if bound < best_bound:
            best = result
            best_bound = bound
            idle = 0
        first_bound = first_bound or bound
        callback(_share_of_digits(first_bound, best_bound, goal), partial(_state, best))
        if bound <= _NEAR_ROUNDING * floor and (floor > goal or idle >= _PATIENCE):
            raise NotConverged(
                f"float64 cannot prove an error below {best_bound:.3g} for values of {size:.3g} at a "
                f"discount of {beta:.12g} a step, but tol is {goal:.3g}; raise tol or lower gamma"
            )
        if max_sweeps is not None and sweeps >= max_sweeps:
            raise NotConverged(
                f"after {sweeps} sweeps the error may still be {best_bound:.3g}, above tol = {goal:.3g}; "
                "raise max_sweeps or tol"
            )
        if idle < _PATIENCE:
            values = anderson.extrapolate(values, result)
        else:
            anderson.forget()
            values = best
            pairs *= 2
            idle = 0


def _round(operator: Operator, values: Tensor, pairs: int) -> tuple[Tensor, float, float]:
    """The new values, the largest change in their last backup, and the largest of them."""
    swept = values.clone()
    result = torch.empty_like(values)
    operator.sweep(swept, result, pairs)
    operator.apply(swept, result)
    change, size = torch.stack([swept.sub_(result).abs_().max(), result.abs().max()]).tolist()
    if not math.isfinite(change):
        raise NotConverged("the values overflowed; scale the rewards down")
    return result, change, size


def _state(values: Tensor) -> Archive:
    return Archive("discounted values", {"values": values}, {})


def _share_of_digits(first_bound: float, bound: float, goal: float) -> float:
    return math.log(first_bound / bound) / math.log(first_bound / goal) if first_bound > goal > 0 else 0.0
