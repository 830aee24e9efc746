"""Set points: states that earn the highest rate of all, and at which the system can stay.

Between vertices it could not be held, since interpolation would keep scattering the state. That costs a little at
every step, and so a lot under a slow discount. The mesh therefore gets a vertex on one of them. Any others
are held at their nearest vertices.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.methods.hjb.goals import usual_action
from torchrl_fe.models.base import every_pair
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem

_FIRST_SAMPLES = 256
_DENSE_SAMPLES = 1 << 15
_SAMPLES = 384
_ELITE = 32
_MOST_ROUNDS = 60
_EXACT = 1e-7  # of the range of the rates, and of the top speeds
_STILL = 1e-4
_MIXING_STEPS = 200
_SLOW = 0.01  # a discount rate, in crossings of the box, under which every set point is looked for
_DESCENTS = 512
_TRIES = 8  # in each round of a descent
_LEEWAY = 0.1  # of the range of the rates


class Rest(NamedTuple):
    """The set points. The first gets a vertex."""

    states: Tensor  # [n, d]
    actions: Tensor  # that hold them there; of a finite set, the one that is used most
    rate: float
    leeway: float  # by how much less a vertex may earn, and still stand for a set point beside it

    @property
    def state(self) -> Tensor:
        return self.states[0]


def find_rest(equation: Problem, device: torch.device) -> Rest | None:
    """By random searches, which ask nothing of the functions but their values."""
    if not equation.running_reward.is_given or equation.domain.integer:
        return None
    search = _Search(equation, device)
    first = _first_rest(search, device) if search.rate_range else None
    if first is None or not search.is_quiet(first.states, first.actions):
        return None
    if equation.discount.rate > _SLOW * search.crossing_rate:
        return first
    states, actions = search.held(_descended(search))
    quiet = search.is_quiet(states, actions)
    return first._replace(
        states=torch.cat([first.states, states[quiet]]), actions=torch.cat([first.actions, actions[quiet]])
    )


def _descended(search: "_Search") -> Tensor:
    """The ends of many separate descents that reach a set point."""
    device = search.first_points.device
    shape = (_DESCENTS, _TRIES, search.first_points.shape[1])
    points = torch.rand(shape[::2], generator=search.generator, dtype=torch.float64).to(device)
    faults = search.faults(points)
    strides = torch.full_like(faults, 0.1)
    for _ in range(_MOST_ROUNDS):
        moves = torch.randn(shape, generator=search.generator).to(device)
        tried = (points[:, None] + strides[:, None, None] * moves).clamp(0, 1)
        least, best = search.faults(tried.flatten(0, 1)).view(shape[:2]).min(1)
        gains = least < faults
        points = tried.take_along_dim(best[:, None, None], 1)[:, 0].where(gains[:, None], points)
        faults = faults.minimum(least)
        strides = strides * torch.where(gains, 1.1, 0.5)
    return points[faults <= _EXACT]


def _first_rest(search: "_Search", device: torch.device) -> Rest | None:
    """By the cross-entropy method."""
    points = search.first_points
    search.look_beside(points[:2])
    faults = search.faults(points)
    if faults[:2].min() <= 0:  # the origin or the middle, as it mostly is
        return search.rest_at(points[faults[:2].argmin()])
    for _ in range(_MOST_ROUNDS):
        plateau = points[faults <= 0]
        if len(plateau) >= _ELITE:  # a goal of some width is best held at its centre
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

    def __init__(self, equation: Problem, device: torch.device) -> None:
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
        is_flat = (rates.amax(1) == rates.max()) | rates.isinf().all(1)
        if is_flat.all():  # a small goal may lie between them
            self.first_points = torch.cat([self.first_points, self._rare_points(ends.shape[1], device)])
            velocities, rates = self._rates(self.first_points)
        known = rates[rates.isfinite()]
        self._best_rate = float(known.max()) if len(known) else 0.0
        self.rate_range = self._best_rate - float(known.min()) if len(known) else 0.0
        self._top_speeds = velocities.abs().amax((0, 1)).clamp(min=1e-300)
        if equation.interval is not None:  # the cost of its far ends would make all else look negligible
            calm = self.first_points.clone()
            calm[:, self._dimension :] = calm[0, self._dimension :].clone()
            rates = self._rates(calm)[1]
            known = rates[rates.isfinite()]
            calm_range = float(known.max() - known.min()) if len(known) else 0.0
            self.rate_range = min(self.rate_range, calm_range or math.inf)
        self._widths = (self._high - self._low)[: self._dimension]
        self.crossing_rate = float((self._top_speeds / self._widths).max())

    def look_beside(self, points: Tensor) -> None:
        """Learn of any better rate close to them. With many axes, no point drawn from the whole box may have one."""
        shape = (len(points), _SAMPLES // 4, points.shape[1])
        sizes = torch.logspace(-4, -1, shape[1], dtype=torch.float64)[:, None]
        moves = sizes * torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        self.faults((points[:, None] + moves.to(points.device)).clamp(0, 1).flatten(0, 1))

    def is_quiet(self, states: Tensor, actions: Tensor) -> Tensor:
        """Whether no noise, jump, switch or disturbance moves the state there, or changes its reward."""
        equation = self._equation
        variances = (equation.noise(states, actions) / self._widths[:, None]).square().sum((1, 2))
        is_quiet = variances <= _EXACT * self.crossing_rate
        if not len(states):
            return is_quiet
        at = Inputs(states, actions)
        if equation.jumps.is_given:
            is_quiet &= (equation.jumps_from(at)[0] == 0).all(1)
        if equation.switch.is_given:  # holding it may take every action in turn
            pairs = Inputs(*every_pair(states, equation.actions))
            switched, paid = equation.switched(pairs)
            is_quiet &= ((switched == pairs.x).all(1) & (paid == 0)).view(len(states), -1).all(1)
        pushed = equation.under_each_disturbance(at)
        answers = torch.column_stack(
            [
                equation.dynamics(*pushed) / self._top_speeds,
                equation.running_reward(*pushed) / self.rate_range,
            ]
        )
        spreads = answers.unflatten(0, (len(states), -1)).diff(dim=1).abs()
        return is_quiet & (spreads <= _EXACT).flatten(1).all(1)

    def held(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The states, and for each the stillest of its best actions."""
        places = self._place(points)
        states = places[:, : self._dimension]
        levels = self._equation.actions.to(points.device)
        if self._equation.interval is not None or not len(points):
            return states, places[:, self._dimension :].reshape(len(points), *levels.shape[1:]).to(
                levels.dtype
            )
        velocities, rates = self._rates(points)
        speeds = (velocities / self._top_speeds).norm(dim=2).where(self._best_actions(rates), math.inf)
        return states, levels[speeds.argmin(1)]

    def _rare_points(self, width: int, device: torch.device) -> Tensor:
        points = torch.rand(_DENSE_SAMPLES, width, generator=self.generator, dtype=torch.float64).to(device)
        states = self._place(points)[:, : self._dimension]
        free = ~self._equation.is_terminal(states)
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
        free = ~equation.is_terminal(states)
        if equation.interval is None:
            pairs = every_pair(states[free], equation.actions)
        else:
            pairs = states[free], places[free, self._dimension :].reshape(-1, *equation.actions.shape[1:])
        m = len(equation.actions) if equation.interval is None else 1
        velocities = states.new_zeros(len(states), m, self._dimension)
        rates = states.new_full((len(states), m), -math.inf)
        moving = equation.dynamics(*pairs)
        velocities[free] = moving.masked_fill(equation.domain.pushes_on("wall", pairs[0], moving), 0).view(
            -1, m, self._dimension
        )
        rates[free] = equation.running_reward(*pairs).view(-1, m)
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
        rate = rate if abs(rate) > _EXACT**1.5 * self.rate_range else 0.0
        return Rest(place[None, : self._dimension], action[None], rate, _LEEWAY * self.rate_range)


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
