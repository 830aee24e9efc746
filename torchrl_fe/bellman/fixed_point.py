"""Infinite horizons: the fixed point of an operator, with a proven bound on the error."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_fe.bellman.anderson import MEMORY, Anderson
from torchrl_fe.bellman.driver import Iteration
from torchrl_fe.bellman.operators import Operator
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.bellman.tolerance import Error, Tolerance, discounted_steps, ordinary_size
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.errors import NotConverged

MOST_SWEEPS = 1_000_000
WORKING_VECTORS = 2 * MEMORY + 8
MOST_EXTRAPOLATED_NODES = 1 << 23  # beyond which its vectors would take more memory than all else
_NEAR_ROUNDING = 32  # a bound within this many roundings may never improve
_PATIENT_ROUNDS = 2 * MEMORY  # without a smaller error, after which extrapolation starts afresh
# Pairs of sweeps in a round. Plain backups gain less, and a round ends by waiting for the device.
_PAIRS_IN_PLACE = 3
_PLAIN_PAIRS = {"cpu": 6}
_PLAIN_PAIRS_ON_A_DEVICE = 16

ExactSolver = Callable[[Tensor], Tensor | None]  # the fixed point from a guess, or None if it fails


def solve_fixed_point(
    operator: Operator, tol: float | None = None, max_sweeps: int | None = None
) -> Solution:
    """Values within `tol` of the fixed point of a discounted operator."""
    tolerance = Tolerance(tol, discounted_steps(operator.contraction()), reward_size(operator))
    iteration = FixedPoint(operator, zeros_for(operator), tolerance, max_sweeps)
    iteration.run()
    return Solution(iteration.values[None], iteration.sweeps, iteration.error.bound)


def zeros_for(operator: Operator) -> Tensor:
    """A value for each of its nodes."""
    return torch.zeros(operator.size, dtype=torch.float64, device=operator.device)


def reward_size(operator: Operator) -> float:
    """`Tolerance.reward_size`."""
    rewards = zeros_for(operator)
    operator.apply(zeros_for(operator), rewards)
    return float(ordinary_size(rewards))


class FixedPoint(Iteration):
    """A round is some sweeps and then one plain backup, whose change gives the bound.

    Rounds are extrapolated, which is a Krylov method, and removes the slow error that a discount near 1 leaves. The
    bound does not rely on that. When it stops improving, the best values so far are restored and rounds get twice
    as long, so at worst this is value iteration.

    Args:
        enough: an error at which to stop, short of the tolerance.
        exactly: takes over after `rounds_before_exactly`.
        sweeps: those already spent, of `max_sweeps`.
    """

    description = "Solving for the values"
    error = Error(math.inf, 0.0, math.inf, 0.0)

    def __init__(
        self,
        operator: Operator,
        start: Tensor,
        tolerance: Tolerance,
        max_sweeps: int | None = None,
        enough: float = 0.0,
        exactly: ExactSolver | None = None,
        rounds_before_exactly: int = 0,
        sweeps: int = 0,
    ) -> None:
        self.values = self._next_start = start
        self.sweeps = sweeps
        self._operator = operator
        self._tolerance = tolerance
        self._max_sweeps = max_sweeps or MOST_SWEEPS
        self._enough = enough
        self._exactly = exactly
        self._rounds_before_exactly = rounds_before_exactly
        self._anderson = Anderson(start) if len(start) <= MOST_EXTRAPOLATED_NODES else None
        plain_pairs = _PLAIN_PAIRS.get(operator.device.type, _PLAIN_PAIRS_ON_A_DEVICE)
        self._pairs = _PAIRS_IN_PLACE if operator.sweeps_in_place else plain_pairs
        self._first_excess = 0.0
        self._rounds = self._idle_rounds = 0

    def signature(self) -> Tensor:
        return self._operator.signature()

    def state(self) -> Archive:
        return Archive("discounted values", {"values": self.values}, {})

    def restore(self, saved: Archive) -> None:
        self.values = self._next_start = saved.tensors["values"].to(self._operator.device)

    def advance(self) -> float:
        if (
            self._exactly is not None
            and self._rounds == self._rounds_before_exactly
            and self._solved_exactly()
        ):
            return 1.0
        start = self._next_start
        result, error = self._round(start, min(self._pairs, (self._max_sweeps - self.sweeps - 1) // 2))
        self._rounds += 1
        self._idle_rounds += 1
        self.is_done = error.excess <= max(error.goal, self._enough)
        if self.is_done or error.excess < self.error.excess:
            self.values = result
            self.error = error
            self._idle_rounds = 0
        if self.is_done:
            self._anderson = None
            return 1.0
        self._require_progress(error)
        self._next_start = self._extrapolated(start, result)
        self._first_excess = self._first_excess or error.excess
        if not self._first_excess > error.goal > 0:
            return 0.0
        return math.log(self._first_excess / self.error.excess) / math.log(self._first_excess / error.goal)

    def _round(self, start: Tensor, pairs: int) -> tuple[Tensor, Error]:
        swept = start.clone()
        result = torch.empty_like(start)
        self._operator.sweep(swept, result, pairs)
        self._operator.apply(swept, result)
        self.sweeps += 2 * pairs + 1
        error = self._tolerance.measure(result, swept.sub_(result).abs_())
        if not math.isfinite(error.bound):
            raise NotConverged("the values overflowed; scale the rewards down")
        return result, error

    def _solved_exactly(self) -> bool:
        assert self._exactly is not None
        values = self._exactly(self.values)
        if values is None:
            return False
        self.values = self._next_start = values
        error = self._round(values, 0)[1]
        # What is left is the rounding of the backup, which only a user's own tol must cover.
        self.error = error._replace(excess=0.0) if self._tolerance.asked is None else error
        self.is_done = self.error.is_met
        return self.is_done

    def _require_progress(self, error: Error) -> None:
        is_out_of_reach = self._tolerance.asked is not None and error.floor > error.goal
        is_stalled = self._idle_rounds >= _PATIENT_ROUNDS and self._pairs > _PLAIN_PAIRS_ON_A_DEVICE
        if error.bound <= _NEAR_ROUNDING * error.floor and (is_out_of_reach or is_stalled):
            raise NotConverged(
                f"float64 cannot prove an error below {self.error.bound:.3g} for values of "
                f"{float(self.values.abs().max()):.3g} over {self._tolerance.steps:.3g} steps, but tol is "
                f"{error.goal:.3g}; raise tol or lower gamma"
            )
        if self.sweeps >= self._max_sweeps:
            raise NotConverged(
                f"after {self.sweeps} sweeps the error may still be {self.error.bound:.3g}, above "
                f"tol = {error.goal:.3g}; raise max_sweeps or tol"
            )

    def _extrapolated(self, start: Tensor, result: Tensor) -> Tensor:
        if self._anderson is None:
            return result
        if self._idle_rounds < _PATIENT_ROUNDS:
            return self._anderson.extrapolate(start, result)
        self._anderson.forget()
        self._pairs *= 2
        self._idle_rounds = 0
        return self.values
