"""What the `stage` and `probe` kernels need to follow B trajectories through a box."""

from typing import NamedTuple

from torch import Tensor

# The rows of `faces` `[6, d]`. A period is 0 where an axis does not wrap, and an exit is infinite where there is none.
LOW, HIGH, PERIOD, IS_WHOLE, LOW_EXIT, HIGH_EXIT = range(6)


class Substep(NamedTuple):
    """One Runge-Kutta substep, part of the way through its stages. All is float64 and contiguous."""

    starts: Tensor  # [B, d]
    steps: Tensor  # [B] or [1]: its length in time
    ends: Tensor  # [B, d]: the start, plus what the stages so far add. They are not brought back into the box
    rewards: Tensor  # [B]: NaN once a slope was not finite


class Stage(NamedTuple):
    """How much one slope counts."""

    shares: Tensor  # [3]: of the step, for the end and for the next stage's point; and of `worths`
    worths: Tensor  # [B] or [1]: what a reward rate of 1 adds
    is_last: bool  # if so, the next point is the end
