"""The commonest goal, as a reward function: hold a state variable at a value, or at another variable."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.metrics import circular_mean
from torchrl_fe.logs.episodes.functions import Log, with_rewards
from torchrl_fe.logs.recording import Recording
from torchrl_fe.logs.table import option

Goals = dict[str, float | str]

_TURNS = (math.tau, 360.0)


@dataclass(frozen=True)
class Holding:
    """Minus the sum of squared errors after the step."""

    axes: tuple[int, ...]
    targets: tuple[float | int, ...]  # a value, or the axis that holds it
    scales: tuple[float, ...]
    periods: tuple[float, ...]

    def __call__(self, x: Tensor, u: Tensor, next_x: Tensor) -> Tensor:
        rewards = torch.zeros_like(x[:, 0])
        for axis, target, scale, period in zip(
            self.axes, self.targets, self.scales, self.periods, strict=True
        ):
            error = next_x[:, axis] - (x[:, target] if isinstance(target, int) else target)
            error = error - period * (error / period).round() if math.isfinite(period) else error
            rewards -= (error / scale).square()
        return rewards


def as_goals(hold: Any) -> Goals:
    """From a mapping of columns to numbers or columns, or from text such as "speed=2.5"."""
    listed = [hold] if isinstance(hold, str) else hold
    if isinstance(listed, list | tuple) and all(isinstance(text, str) and "=" in text for text in listed):
        hold = {
            name.strip(): _number_or_name(goal) for name, _, goal in (text.rpartition("=") for text in listed)
        }
    goals = hold.values() if isinstance(hold, Mapping) else ()
    if not goals or not all(
        isinstance(goal, str) or (isinstance(goal, numbers.Real) and math.isfinite(goal)) for goal in goals
    ):
        raise ValueError(f"{option('hold')} takes COLUMN=VALUE or COLUMN=COLUMN, got {hold!r:.80}")
    return {str(name): goal if isinstance(goal, str) else float(goal) for name, goal in hold.items()}


def _number_or_name(text: str) -> float | str:
    """A column by position is written #3, since 3 would be a value."""
    try:
        return float(text)
    except ValueError:
        return text.strip().removeprefix("#")


def holding(data: Recording, goals: Mapping[int, float | int], stated: Sequence[float] = ()) -> Holding:
    """Several errors are each measured in the spread of their variable. `stated` are periods for all the axes."""
    scales = []
    periods = []
    for axis in goals:
        column = data.states[:, axis].double()
        period = stated[axis] if stated and stated[axis] < math.inf else _period_shown(data, axis)
        if period < math.inf:
            column = (column - circular_mean(column, period) + period / 2) % period
        column = column.sort().values
        spread = float(column[9 * len(column) // 10] - column[len(column) // 10])
        scales.append((spread or 1.0) if len(goals) > 1 else 1.0)
        periods.append(period)
    return Holding(tuple(goals), tuple(goals.values()), tuple(scales), tuple(periods))


def _period_shown(data: Recording, axis: int) -> float:
    low, high = data.states[:, axis].aminmax()
    jump = float((data.next_states - data.states)[:, axis].abs().max())
    return next(
        (turn for turn in _TURNS if 0.9 * turn < jump and 0.97 < (high - low) / turn < 1.001), math.inf
    )


def held_round(data: Log, periods: Sequence[float]) -> Log:
    """If the log's goal is to hold an axis that has a period, its errors go the shorter way round."""
    goal = data.reward_function and data.reward_function.call
    if not isinstance(goal, Holding) or all(
        periods[axis] in (own, math.inf) for axis, own in zip(goal.axes, goal.periods, strict=True)
    ):
        return data
    return with_rewards(data, holding(data, dict(zip(goal.axes, goal.targets, strict=True)), periods))
