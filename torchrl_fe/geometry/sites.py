"""A log as a model: sites that each know their outcome, and the Bellman rows they give to any state."""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.geometry.trend import own_moves, raw_features
from torchrl_fe.kernels import Neighbours
from torchrl_fe.kernels.averaging import Averaging, Trend
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.kernels.rows import Rows


@dataclass
class Sites:
    """Each site is a logged state-action pair. The first seven tensors have one entry for each.

    A state either jumps to its neighbours' next states, or, if there are `moves`, is displaced as they were
    and reads its value from the nodes around where it arrives.
    """

    states: Tensor
    columns: Tensor  # the place of its action in the action set
    log_rows: Tensor  # its first row in the log
    rewards: Tensor
    discounts: Tensor  # on what follows; 0 where nothing does
    next_states: Tensor
    successors: Tensor  # the node, or the mixture of nodes, that holds the value of what follows
    metric: Metric
    averaging: Averaging  # over sites
    backend: str
    moves: Tensor | None = None  # y - x, less the trend
    trend_frame: Tensor | None = None
    trend_coefficients: Tensor | None = None
    node_states: Tensor | None = None
    arriving: Averaging | None = None  # over nodes

    def tensors(self) -> dict[str, Tensor]:
        return {
            name: getattr(self, name)
            for name in self.__dataclass_fields__
            if torch.is_tensor(getattr(self, name))
        }

    @cached_property
    def index(self) -> Neighbours:
        return Neighbours(self.states, self.columns, self.metric, self.backend)

    @cached_property
    def node_index(self) -> Neighbours:
        assert self.node_states is not None
        return Neighbours(self.node_states, None, self.metric, self.backend)

    @cached_property
    def trend(self) -> Trend:
        assert self.trend_frame is not None
        assert self.trend_coefficients is not None
        return Trend(self.trend_frame, self.trend_coefficients)

    @property
    def is_plain(self) -> bool:
        """Whether the nearest site alone decides, as in the paper."""
        neighbours, _, penalty, support, _ = self.averaging
        return neighbours == 1 and penalty == 0 and support == torch.inf and self.moves is None

    @property
    def _kernels(self) -> ModuleType:
        return kernels.select(self.backend, self.states.device)

    @cached_property
    def outcomes(self) -> Tensor:
        """The reward, the discount and the discounted move, side by side so that one pass averages them."""
        assert self.moves is not None
        return torch.cat(
            [self.rewards[:, None], self.discounts[:, None], self.discounts[:, None] * self.moves], 1
        )

    def search(self, states: Tensor, ordered: bool = False) -> tuple[Tensor, Tensor]:
        """The nearest sites of each action, and their separations: `[B, m, k]`."""
        return self.index.search(states, self.averaging.neighbours, ordered)

    def weigh(
        self, found: Tensor, separations: Tensor, averaging: Averaging, permitted: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Weights and costs. The support rule gives way where it would leave no `permitted` action."""
        if permitted is None:
            return self._kernels.weigh(found, separations, self.metric, averaging)
        lenient = self.weigh(found.clone(), separations, averaging._replace(support=torch.inf))[1]
        weights, costs = self.weigh(found, separations, averaging)
        return weights, costs.where((costs.isfinite() & permitted).any(1, True), lenient).where(
            permitted, torch.inf
        )

    def rows(
        self, states: Tensor, found: Tensor, separations: Tensor, permitted: Tensor | None = None
    ) -> Rows:
        """The rows of `states`, from their `search`. With one neighbour these are equations 18 and 19."""
        if self.arriving is not None:
            rewards, discounts, arrivals = self.displace(states, found, separations, permitted)
            nodes, gaps = self.node_index.search(arrivals, self.arriving.neighbours)
            weights, costs = self.weigh(nodes, gaps, self.arriving)
            # A step that ends pays nothing for where it would have arrived.
            rewards.addcmul_(costs.view(discounts.shape), discounts, value=-1)
            return Rows(
                rewards, nodes.view(found.shape), weights.view(found.shape).mul_(discounts.unsqueeze(2))
            )
        weighed = (
            None
            if self.is_plain and permitted is None
            else self.weigh(found, separations, self.averaging, permitted)
        )
        rewards, discounts, successors = (
            column.index_select(0, found.flatten()).view(found.shape)
            for column in (self.rewards, self.discounts, self.successors)
        )
        if weighed is None:
            return Rows(rewards[..., 0], successors, discounts)
        return Rows(rewards.mul_(weighed[0]).sum(-1).sub_(weighed[1]), successors, discounts.mul_(weighed[0]))

    def follow(self, states: Tensor, columns: Tensor, site: Tensor) -> Tensor:
        """Where each state goes if it does as one site did, under that site's action."""
        if self.moves is None:
            return self.next_states[site]
        return states + own_moves(self.trend, states, columns, self.metric) + self.moves[site]

    def displace(
        self, states: Tensor, found: Tensor, separations: Tensor, permitted: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The reward and the discount `[B, m]`, and where each pair arrives `[B * m, d]`."""
        weights, costs = self.weigh(found, separations, self.averaging, permitted)
        known = states, raw_features(states, self.metric), self.trend, found, weights, self.outcomes
        rewards, discounts, arrivals = self._kernels.displace(*known)
        return rewards - costs, discounts, arrivals
