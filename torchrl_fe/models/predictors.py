"""A log as a model. Each site is a logged state-action pair, and a state behaves as the sites around it did."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.geometry.neighbours import NeighbourAverage
from torchrl_fe.geometry.reading import Geometry, NodeNumbers
from torchrl_fe.kernels.averaging import Trend
from torchrl_fe.models.base import Barrier, Model, Outcomes
from torchrl_fe.models.trend import own_moves, raw_features


class SiteSteps(NamedTuple):
    """What followed each site."""

    log_rows: Tensor  # its first row in the log
    rewards: Tensor
    discounts: Tensor  # on what follows; 0 where nothing does
    next_states: Tensor
    successors: Tensor  # the node, or the mixture of nodes, that holds the value of what follows


@dataclass(frozen=True, kw_only=True)
class Predictor(Model):
    """Predicts from the nearest sites of each action. Its actions are places in the log's action set."""

    sites: NeighbourAverage  # grouped by action
    steps: SiteSteps
    in_order: bool = False  # a promise that states come in spatial order, which only affects speed

    @cached_property
    def actions(self) -> Tensor:  # type: ignore[override]
        columns = self.sites.neighbours.groups
        assert columns is not None
        return torch.arange(int(columns.max()) + 1, device=columns.device)

    @property
    def geometry(self) -> Geometry:
        """What turns its arrivals into nodes."""
        raise NotImplementedError

    def known_part(self, states: Tensor) -> Tensor:
        """Its sites may lack the history that follows the observation in a policy's state."""
        dimension = self.sites.points.shape[1]
        return states if states.shape[1] == dimension else states[:, :dimension]

    @property
    def work_per_state(self) -> int:
        return len(self.actions) * self.sites.averaging.neighbours

    @property
    def relaxed(self) -> Self | None:
        if self.sites.averaging.support == math.inf:
            return None
        return dataclasses.replace(self, sites=self.sites.changed(support=math.inf))

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        # All actions are predicted together, since the support rule compares them.
        every = self.predict(states, *self.sites.search(states, self.in_order))
        if actions is self.actions:
            return every
        return Outcomes(every.rewards[:, actions], every.weights[:, actions], every.arrivals[:, actions])

    def predict(self, states: Tensor, found: Tensor, separations: Tensor) -> Outcomes:
        """The outcomes of every action, from a search of the sites."""
        raise NotImplementedError

    def follow(self, states: Tensor, columns: Tensor, site: Tensor) -> Tensor:
        """Where each state goes if it does as one site did, under that site's action."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Jumping(Predictor):
    """A state jumps to its neighbours' next states, and pays for their distance."""

    @property
    def geometry(self) -> Geometry:
        return NodeNumbers()

    def predict(self, states: Tensor, found: Tensor, separations: Tensor) -> Outcomes:
        weights, costs = self.sites.weigh(found, separations)
        rewards = at_sites(self.steps.rewards, found).mul_(weights).sum(-1).sub_(costs)
        discounts = at_sites(self.steps.discounts, found)
        return Outcomes(rewards, discounts.mul_(weights), at_sites(self.steps.successors, found))

    def follow(self, states: Tensor, columns: Tensor, site: Tensor) -> Tensor:
        return self.steps.next_states[site]


@dataclass(frozen=True, kw_only=True)
class Displacement(Predictor):
    """A state moves by a trend, plus what that leaves over at its neighbours.

    Its value is read from the `nodes` around where it arrives, and it pays for their distance.
    """

    moves: Tensor  # [sites, d]: y - x, less the trend
    trend: Trend
    nodes: NeighbourAverage

    @property
    def geometry(self) -> Geometry:
        return self.nodes

    @cached_property
    def packed_steps(self) -> Tensor:
        """The reward, the discount and the discounted move, side by side so that one pass averages them."""
        discounts = self.steps.discounts[:, None]
        return torch.cat([self.steps.rewards[:, None], discounts, discounts * self.moves], 1)

    def predict(self, states: Tensor, found: Tensor, separations: Tensor) -> Outcomes:
        weights, costs = self.sites.weigh(found, separations)
        features = raw_features(states, self.sites.metric)
        displace = kernels.select(self.sites.neighbours.backend, states.device).displace
        rewards, discounts, arrivals = displace(
            states, features, self.trend, found, weights, self.packed_steps
        )
        return Outcomes(
            rewards - costs, discounts[..., None], arrivals.view(*costs.shape, 1, states.shape[1])
        )

    def follow(self, states: Tensor, columns: Tensor, site: Tensor) -> Tensor:
        return states + own_moves(self.trend, states, columns, self.sites.metric) + self.moves[site]


def at_sites(column: Tensor, found: Tensor) -> Tensor:
    """`column[found]`, which torch does faster this way."""
    return column.index_select(0, found.flatten()).view(found.shape)
