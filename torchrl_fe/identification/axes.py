"""What each state variable of a log is like: its scale, and the walls and circles that it keeps to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torchrl_fe.geometry.metrics import choose_metric
from torchrl_fe.kernels.metric import Metric

_PILE = 2e-3  # of the states at the very end of an axis make it a wall
_HITS = 10  # a reading that merely sticks at its extreme gets there less often
_ROUND = 1e-4  # how nearly two squares must add up to a constant
_BEYOND = 1.0  # widths of the logged range, past which a state is held so that it cannot overflow
_LEAST_JUMP = 0.1  # standard deviations
_WRAP = 0.75  # of the range; a longer move may be an angle going round


@dataclass(frozen=True)
class Axes:
    """The state variables of a log."""

    metric: Metric  # by standard deviations
    low: Tensor  # [d], with room beyond the log except at a wall
    high: Tensor
    centres: Tensor  # [d]: of the range of each axis
    whole: Tensor  # [d]: which hold only whole numbers
    has_wall: Tensor  # [d]: that the state often runs into
    least_jumps: Tensor  # [d]: a smaller surprise is no disturbance, but may be a tick of the sensor
    circles: tuple[tuple[int, int, float], ...]  # pairs such as a cosine and a sine, and their radius

    @classmethod
    def of(cls, states: Tensor, next_states: Tensor, periods: Sequence[float]) -> Self:
        """From steps that did not terminate. An angle that wraps is found even if `periods` does not name it."""
        visited = torch.cat([states, next_states]).double()
        low, high = visited.aminmax(dim=0)
        widths = high - low
        moves = next_states.double() - states
        ticks = moves.abs().where(moves != 0, widths).amin(0)
        # Where the reading mostly stands, its rare changes are all the motion that there is.
        moves_often = (moves != 0).double().mean(0) > 0.5
        found = _periods(moves, widths, (visited == visited.round()).all(0))
        periods = [given if math.isfinite(given) else own for given, own in zip(periods, found, strict=True)]
        is_wall = [(visited == end).double().mean(0) >= _PILE for end in (low, high)]
        hits = (((next_states == low) | (next_states == high)) & (moves != 0)).sum(0)
        room = _BEYOND * widths
        wraps = widths.new_tensor(periods).isfinite()
        return cls(
            choose_metric(states, "std", periods, 2),
            low.where(is_wall[0], low - room).where(~wraps, -math.inf),
            high.where(is_wall[1], high + room).where(~wraps, math.inf),
            (low + high) / 2,
            (visited == visited.round()).all(0),
            (is_wall[0] | is_wall[1]) & ~wraps & (hits >= _HITS),
            (_LEAST_JUMP * visited.std(0)).maximum(2 * ticks).where(moves_often, widths),
            _circles(visited),
        )

    def confine(self, states: Tensor) -> Tensor:
        """The nearest states that the system could be in."""
        states = states.clamp(self.low, self.high)
        if self.metric.wraps:
            states = self.metric.wrap(states - self.centres) + self.centres
        for first, second, radius in self.circles:
            stretch = radius / torch.hypot(states[:, first], states[:, second]).clamp(min=1e-9 * radius)
            states[:, first] *= stretch
            states[:, second] *= stretch
        return states


def _periods(moves: Tensor, widths: Tensor, whole: Tensor) -> list[float]:
    """An axis wraps if some moves cross nearly all of it, and few are of middling length, as those of resets are."""
    lengths = moves.abs() / widths
    middling = ((lengths > 1 - _WRAP) & (lengths <= _WRAP)).sum(0)
    wraps = ((lengths > _WRAP).sum(0) >= 3 + middling / 2) & ~whole
    usual = (math.tau, 360.0)  # the log never quite reaches the ends, so its width falls a little short

    def period(width: float) -> float:
        return next((each for each in usual if 0.95 * each < width <= 1.001 * each), math.inf)

    return [
        period(width) if wrapped else math.inf
        for width, wrapped in zip(widths.tolist(), wraps.tolist(), strict=True)
    ]


def _circles(states: Tensor) -> tuple[tuple[int, int, float], ...]:
    squares = states.square()
    covariance = torch.atleast_2d(squares.T.cov())
    variances = covariance.diagonal()
    together = variances[:, None] + variances
    constant = (together + 2 * covariance < _ROUND**2 * together).triu(1) & (states != states.round()).any(0)
    means = squares.mean(0).tolist()
    return tuple((i, j, math.sqrt(means[i] + means[j])) for i, j in constant.nonzero().tolist())
