"""When values are near enough to a fixed point, at every node."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

RELATIVE_TOLERANCE = 1e-6
ROUNDING = 2.0**-53
_ROUNDINGS_OF_A_BACKUP = 8
_LEAST_SPREAD = 1e-4  # of the largest value; values that spread less count as spreading this much
_SAMPLED_NODES = 509


class Error(NamedTuple):
    """What the residuals of a backup prove."""

    excess: float  # the part of the error that more sweeps can remove
    goal: float  # for that
    bound: float  # on the whole error, at the worst node
    floor: float  # the part of that which is rounding

    @property
    def is_met(self) -> bool:
        return self.excess <= self.goal


@dataclass(frozen=True)
class Tolerance:
    """The error at a node is at most the sum of the residuals along the paths from it.

    Attributes:
        asked: the user's `tol`. By default it follows the size of the ordinary values, and a node whose value is
            far larger, as under a penalty, may keep its own rounding.
        steps: the most that the discounts along a path add up to.
        reward_size: of the ordinary rewards, below which no value counts as small.
    """

    asked: float | None
    steps: float
    reward_size: float = 0.0

    def measure(self, values: Tensor, residuals: Tensor) -> Error:
        """From the sizes of the changes in the backup that gave these values. It overwrites the residuals."""
        lowest, highest = values.aminmax()
        largest = residuals.max()
        beyond_rounding = residuals.sub_(values.abs(), alpha=_ROUNDINGS_OF_A_BACKUP * ROUNDING).max()
        figures = torch.stack([largest, beyond_rounding, lowest, highest, ordinary_size(values)]).tolist()
        residual, excess, low, high, ordinary = figures
        size = max(-low, high)
        floor = ROUNDING * size * (1 + self.steps)
        bound = self.steps * residual + floor
        if self.asked is not None:
            return Error(bound, self.asked, bound, floor)
        scale = min(size, max(ordinary, self.reward_size), max(high - low, _LEAST_SPREAD * size))
        return Error(self.steps * max(excess, 0.0), RELATIVE_TOLERANCE * scale, bound, floor)

    def ties(self, values: Tensor, goal: float) -> Tensor:
        """For each value, a gain that is too small to matter."""
        return goal / (2 * max(self.steps, 1.0)) + 2 * _ROUNDINGS_OF_A_BACKUP * ROUNDING * values.abs()


def discounted_steps(contraction: float) -> float:
    """`Tolerance.steps`, from the largest discount."""
    if contraction >= 1:
        raise ValueError("some step is not discounted at all; use a smaller gamma, or give a horizon")
    return contraction / (1 - contraction)


def ordinary_size(numbers: Tensor) -> Tensor:
    """About the largest of them, unless some are far larger than the rest. Zeros do not count.

    It is the least, over the shares q, of the q-quantile of their sizes divided by q.
    """
    sizes = numbers[:: len(numbers) // _SAMPLED_NODES + 1].abs()
    counts = (sizes > 0) & (sizes < math.inf)
    ranks = torch.arange(1, len(sizes) + 1, device=sizes.device)
    least = (sizes.where(counts, math.inf).sort().values / ranks).min()
    return (least * counts.sum()).nan_to_num(nan=0.0)


def typical_size(numbers: Tensor) -> float:
    """The median size of those that are finite and not 0; or 0 if there are none."""
    sizes = numbers.abs()
    return float(sizes.where((sizes > 0) & (sizes < math.inf), math.nan).cpu().nanmedian().nan_to_num())
