"""A controller that is a small function of the state: a copy of the one that made a log, or a Riccati law."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.laws.base import Law, Time
from torchrl_fe.laws.between_levels import as_actions_like
from torchrl_fe.laws.network import Network
from torchrl_fe.laws.voronoi import VoronoiLaw
from torchrl_fe.models.predictors import Predictor


@dataclass(frozen=True)
class Imitation:
    """A network that gives a score for each of `levels`, or else the numbers of an action."""

    network: Network
    levels: Tensor
    limits: Tensor | None = None  # [2, c]: the range of the numbers, if it gives those
    is_continuous: bool = False  # whether they are used as they are, and not as the nearest level

    def commands(self, states: Tensor) -> Tensor:
        """`[B, c]`, in float64."""
        assert self.limits is not None
        return self.network(states).clamp(*self.limits)

    def preferences(self, states: Tensor) -> Tensor:
        """`[B, m]`: the higher, the more like the controller."""
        if self.limits is None:
            return self.network(states)
        gaps = (
            self.commands(states)[:, None] - self.levels.reshape(len(self.levels), -1).double()
        ) / self.widths
        return -gaps.square().sum(2)

    @property
    def widths(self) -> Tensor:
        assert self.limits is not None
        return (self.limits[1] - self.limits[0]).clamp(min=1e-150)

    def actions(self, states: Tensor) -> Tensor:
        """Shaped and typed as the log's."""
        if not self.is_continuous:
            return self.levels.index_select(0, self.preferences(states).argmax(1))
        return as_actions_like(self.levels, self.commands(states))


@dataclass(frozen=True)
class CloneLaw(Law):
    """The preferred action has the value of following the clone. Others lie below it by their preference."""

    imitation: Imitation
    critic: VoronoiLaw  # holds the values of following the clone, in a model of the log

    @property
    def predictor(self) -> Predictor:
        return self.critic.predictor

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        return self.q_values_among(states, t, None)

    def scores(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        preferences = self.imitation.preferences(states)
        return preferences if among is None else preferences.where(among, -math.inf)

    def q_values_among(self, states: Tensor, t: Time, among: Tensor | None) -> Tensor:
        preferences = self.scores(states, t, among)
        best, columns = preferences.max(1, keepdim=True)
        q = self.critic.q_values(self.predictor.known_part(states), t).gather(1, columns) + (
            preferences - best
        )
        return torch.where(best.isfinite(), q, -math.inf)
