"""The set point: a state that earns the highest rate of all, and at which the system can stay.

Between vertices it could not be held, since interpolation would keep scattering the state. That costs a little at
every step, and so a lot under a slow discount. The mesh is therefore bent to have a vertex there.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.methods.hjb.goals import usual_action
from torchrl_fe.models.base import every_pair
from torchrl_fe.models.flows import Equation

_FIRST_SAMPLES = 256
_DENSE_SAMPLES = 1 << 15
_SAMPLES = 384
_ELITE = 32
_MOST_ROUNDS = 60
_EXACT = 1e-7  # of the range of the rates, and of the top speeds
_STILL = 1e-4
_MIXING_STEPS = 200


class Rest(NamedTuple):
    """A set point."""

    state: Tensor  # [d]
    action: Tensor  # that holds it there; of a finite set, the one that is used most
    rate: float


def find_rest(equation: Equation, device: torch.device) -> Rest | None:
    """By the cross-entropy method, which asks nothing of the functions but their values."""
    if equation.has_noise or equation.running_reward.function is None:
        return None
    search = _Search(equation, device)
    if not search.rate_range:
        return None
    points = search.first_points
    faults = search.faults(points)
    if faults[:2].min() <= 0:  # the origin or the middle, as it mostly is
        return search.rest_at(points[faults[:2].argmin()])
    for _ in range(_MOST_ROUNDS):
        if (plateau := points[faults <= 0]).shape[
            0
        ] >= _ELITE:  # a goal of some width is best held at its centre
            centre = plateau.mean(0, keepdim=True)
            return search.rest_at(centre[0] if search.faults(centre) <= 0 else plateau[0])
        elite = points[faults.topk(_ELITE, largest=False).indices]
        spread = elite - elite[0]
        if spread.abs().max() < _EXACT**2 or faults.max() - faults.min() < 0.01 * faults.min():
            break
        mixing = torch.randn(_SAMPLES, _ELITE, generator=search.generator, dtype=torch.float64).to(device)
        points = torch.cat([elite[:1], (elite[0] + mixing @ spread / math.sqrt(_ELITE)).clamp(0, 1)])
        faults = search.faults(points)
    return search.rest_at(points[faults.argmin()])


class _Search:
    """Its points are shares of the box, and then of the interval of actions if there is one."""

    def __init__(self, equation: Equation, device: torch.device) -> None:
        self._equation = equation
        self._dimension = equation.domain.dimension
        ends = torch.stack([equation.domain.low, equation.domain.high])
        ends = ends if equation.interval is None else torch.cat([ends, equation.interval.limits], 1)
        self._low, self._high = ends.to(device)
        self.generator = torch.Generator().manual_seed(0)
        drawn = torch.rand(_FIRST_SAMPLES, ends.shape[1], generator=self.generator, dtype=torch.float64)
        drawn[0] = (ends[0] / (ends[0] - ends[1])).clamp(0, 1)
        drawn[1] = 0.5
        self.first_points = drawn.to(device)
        self._last: tuple[Tensor | None, tuple[Tensor, Tensor]] = (None, (drawn, drawn))
        velocities, rates = self._rates(self.first_points)
        if (
            (rates.amax(1) == rates.max()).logical_or(rates.isinf().all(1)).all()
        ):  # a small goal may lie between them
            self.first_points = torch.cat([self.first_points, self._rare_points(ends.shape[1], device)])
            velocities, rates = self._rates(self.first_points)
        known = rates[rates.isfinite()]
        self._best_rate = float(known.max()) if len(known) else 0.0
        self.rate_range = self._best_rate - float(known.min()) if len(known) else 0.0
        self._top_speeds = velocities.abs().amax((0, 1)).clamp(min=1e-300)

    def _rare_points(self, width: int, device: torch.device) -> Tensor:
        points = torch.rand(_DENSE_SAMPLES, width, generator=self.generator, dtype=torch.float64).to(device)
        states = self._place(points)[:, : self._dimension]
        free = ~self._equation.in_terminal_set(states)
        rates = self._equation.running_reward(
            states[free], usual_action(self._equation, int(free.sum()), device)
        )
        return points[free][rates.topk(min(_ELITE, len(rates))).indices]

    def _place(self, points: Tensor) -> Tensor:
        places = torch.lerp(self._low, self._high, points)
        return places.where(places.abs() > 1e-15 * (self._high - self._low), 0)

    def _rates(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """`[B, m, d]` and `[B, m]`. Nothing rests in the terminal set."""
        if self._last[0] is points:
            return self._last[1]
        equation = self._equation
        places = self._place(points)
        states = places[:, : self._dimension]
        free = ~equation.in_terminal_set(states)
        if equation.interval is None:
            pairs = every_pair(states[free], equation.actions)
        else:
            pairs = states[free], places[free, self._dimension :].reshape(-1, *equation.actions.shape[1:])
        m = len(equation.actions) if equation.interval is None else 1
        velocities = states.new_zeros(len(states), m, self._dimension)
        rates = states.new_full((len(states), m), -math.inf)
        moving, earning = equation.rates(*pairs)
        velocities[free] = moving.masked_fill(equation.domain.pushes_on("wall", pairs[0], moving), 0).view(
            -1, m, self._dimension
        )
        rates[free] = earning.view(-1, m)
        self._last = points, (velocities, rates)
        return velocities, rates

    def _best_actions(self, rates: Tensor) -> Tensor:
        return rates >= rates.amax(1, keepdim=True) - _EXACT * self.rate_range

    def faults(self, points: Tensor) -> Tensor:
        """0 at a set point. Switching fast between equally good actions can hold a state too."""
        velocities, rates = self._rates(points)
        self._best_rate = max(self._best_rate, float(rates.max()))
        usable = self._best_actions(rates)[..., None]
        least = velocities.where(usable, math.inf).amin(1)
        most = velocities.where(usable, -math.inf).amax(1)
        drift = (least.clamp(min=0) - most.clamp(max=0)) / self._top_speeds
        return (self._best_rate - rates.amax(1)) / self.rate_range + drift.square().sum(1)

    def rest_at(self, point: Tensor) -> Rest | None:
        velocities, rates = (field[0] for field in self._rates(point[None]))
        if rates.max() < self._best_rate - _EXACT * self.rate_range:
            return None
        usable = self._best_actions(rates[None])[0].nonzero()[:, 0]
        shares, drift = _stillest_mixture((velocities[usable] / self._top_speeds).cpu())
        if drift > _STILL:
            return None
        place = self._place(point)
        action = self._equation.actions.to(point.device)[usable[shares.argmax()]]
        if self._equation.interval is not None:
            action = place[self._dimension :].view_as(action)
        rate = float(rates.max())
        return Rest(
            place[: self._dimension], action, rate if abs(rate) > _EXACT**1.5 * self.rate_range else 0.0
        )


def _stillest_mixture(velocities: Tensor) -> tuple[Tensor, float]:
    """The shares of the actions whose mean velocity is least, and its size, by pairwise Frank-Wolfe steps."""
    shares = torch.zeros_like(velocities[:, 0])
    shares[velocities.norm(dim=1).argmin()] = 1
    for _ in range(_MIXING_STEPS):
        mean = shares @ velocities
        along = velocities @ mean
        better = along.argmin()
        worse = along.where(shares > 0, -math.inf).argmax()
        if mean.norm() <= _STILL / 2 or along[worse] - along[better] <= _EXACT**2:
            break
        step = (
            (along[worse] - along[better]) / (velocities[worse] - velocities[better]).square().sum()
        ).minimum(shares[worse])
        shares[better] += step
        shares[worse] -= step
    return shares, float((shares @ velocities).norm())
