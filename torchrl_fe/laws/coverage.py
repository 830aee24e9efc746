"""Which states a policy knows: those in its box, or those near its log."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.devices import constant

_NEAREST = 4
_SAMPLE = 2048
_LEEWAY = 1.5  # times the distance within which 99% of logged states have their neighbours
_SAME_SETTING = 1e-5  # of a variable that never varied
_MOST_CANDIDATES = 1 << 14  # of the logged states, for the centres of balls
_PROBES = 1 << 13


class Coverage:
    """A region of checked states `[B, d]`."""

    def covers(self, states: Tensor) -> Tensor:
        """`[B]`"""
        raise NotImplementedError

    def in_outline(self, numbers: int) -> tuple["Coverage", float]:
        """A form that holds about so many numbers at most, and the share of states on which it agrees."""
        return self, 1.0


@dataclass(frozen=True)
class InTheBox(Coverage):
    """Of the first variables of a state, if that has more."""

    domain: Box

    def covers(self, states: Tensor) -> Tensor:
        dimension = self.domain.dimension
        return self.domain.holds(states[:, :dimension], torch.zeros(dimension))


@dataclass(frozen=True)
class Both(Coverage):
    """Where a policy and the filter on it both know the state."""

    own: Coverage
    box: InTheBox

    def covers(self, states: Tensor) -> Tensor:
        return self.own.covers(states) & self.box.covers(states)

    def in_outline(self, numbers: int) -> tuple[Coverage, float]:
        outline, agreement = self.own.in_outline(numbers)
        return Both(outline, self.box), agreement


@dataclass(frozen=True)
class Settings(Coverage):
    """The metric ignores an axis that never varied, but the log says nothing of other values there."""

    metric: Metric
    usual_state: Tensor

    def covers(self, states: Tensor) -> Tensor:
        states = states[:, : len(self.usual_state)]
        varies = constant(self.metric.weights, states.device) > 0
        leeway = (_SAME_SETTING * self.usual_state.abs()).where(~varies, math.inf)
        return ((states.double() - self.usual_state).abs() <= leeway).all(1)


@dataclass(frozen=True)
class InBalls(Coverage):
    """Round some of the logged states."""

    settings: Settings
    centres: Tensor
    reach: float  # as a separation

    def separations(self, states: Tensor) -> Tensor:
        metric = self.settings.metric
        return metric.separation(
            metric.wrap(states[:, : self.centres.shape[1]].double())[:, None], self.centres
        ).amin(1)

    def covers(self, states: Tensor) -> Tensor:
        return (self.separations(states) <= self.reach) & self.settings.covers(states)


@dataclass(frozen=True)
class NearTheLog(Coverage):
    """Of a law's sites, which may have only the first variables of a state.

    Attributes:
        has_copies: whether every action has one at each state, as where a model made them.
        searched: how many the law itself looks for. An export can then serve both with one search.
    """

    sites: Neighbours
    bounds: Tensor
    has_copies: bool
    searched: int

    @cached_property
    def usual_distance(self) -> float:
        points = self.sites.points
        return float(self._distances(points[:: len(points) // _SAMPLE + 1], 1).nan_to_num().quantile(0.99))

    def remoteness(self, states: Tensor) -> Tensor:
        """How far each state is from the log, where above 1 counts as outside it."""
        far = (self._distances(states, 0) / (_LEEWAY * self.usual_distance)).nan_to_num(0, math.inf)
        return far.where(self._settings.covers(states), math.inf)

    def covers(self, states: Tensor) -> Tensor:
        return (self._distances(states, 0) <= _LEEWAY * self.usual_distance) & self._settings.covers(states)

    def in_outline(self, numbers: int) -> tuple[Coverage, float]:
        """Balls round states that are spread over the log, as wide as agrees best near it and in its box."""
        generator = torch.Generator().manual_seed(0)
        points = self.sites.points
        logged = points[torch.randperm(len(points), generator=generator)[:_MOST_CANDIDATES]].double()
        centres = self._spread_out(logged[self.covers(logged)], max(1, numbers // points.shape[1]))
        low, _, high = self.bounds
        shares = 1.2 * torch.rand(_PROBES, len(low), generator=generator).to(low) - 0.1
        probes = torch.cat([logged[:_PROBES], torch.lerp(low, high, shares)])
        separations, order = InBalls(self._settings, centres, 0).separations(probes).sort()
        is_covered = self.covers(probes)
        gains = (2 * is_covered[order].double() - 1).cumsum(0)
        last_of_equals = separations.diff(append=separations[:1] + math.inf) > 0
        balls = InBalls(
            self._settings, centres, float(separations[gains.where(last_of_equals, -math.inf).argmax()])
        )
        return balls, float((balls.covers(probes) == is_covered).double().mean())

    @property
    def _settings(self) -> Settings:
        return Settings(self.sites.metric, self.bounds[1])

    def _distances(self, queries: Tensor, skipped: int) -> Tensor:
        sites = self.sites
        separations = sites.search(queries[:, : sites.points.shape[1]], max(self.searched, _NEAREST + 1))[1][
            ..., : _NEAREST + 1
        ]
        separations = separations[:, 0] if self.has_copies else separations.flatten(1)
        separations = separations.topk(_NEAREST + skipped, largest=False).values
        return sites.metric.distance(
            separations[:, skipped : min(_NEAREST + skipped, len(sites.points))]
        ).mean(1)

    def _spread_out(self, states: Tensor, count: int) -> Tensor:
        """Each is the farthest from those before it."""
        metric = self.sites.metric
        states = metric.wrap(states)
        chosen = [states[:1]]
        gaps = metric.separation(states, chosen[0])
        while len(chosen) < min(count, len(states)):
            chosen.append(states[gaps.argmax()[None]])
            gaps = gaps.minimum(metric.separation(states, chosen[-1]))
        return torch.cat(chosen)
