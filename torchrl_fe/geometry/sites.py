"""A log as a model: sites that each know their outcome, and the Bellman rows they give to any state."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchrl_fe.geometry.voronoi import Averaging
from torchrl_fe.kernels import Neighbours
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.kernels.rows import Rows


@dataclass
class Sites:
    """Each site is a logged state-action pair. The tensors have one entry for each."""

    states: Tensor
    columns: Tensor  # the place of its action in the action set
    log_rows: Tensor  # its first row in the log
    rewards: Tensor
    discounts: Tensor  # on what follows; 0 where nothing does
    next_states: Tensor
    successors: Tensor  # the node, or the mixture of nodes, that holds the value of what follows
    metric: Metric
    averaging: Averaging
    backend: str
    # To predict by displacement: each site's mean y - x, and the nodes between which V is then read.
    moves: Tensor | None = None
    node_states: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @cached_property
    def index(self) -> Neighbours:
        return Neighbours(self.states, self.columns, self.metric, self.backend)

    @cached_property
    def node_index(self) -> Neighbours:
        assert self.node_states is not None
        return Neighbours(self.node_states, None, self.metric, self.backend)

    def search(self, states: Tensor, ordered: bool = False) -> tuple[Tensor, Tensor]:
        """The nearest sites of each action, and their separations: `[B, m, k]`."""
        return self.index.search(states, self.averaging.neighbours, ordered)

    def rows(self, states: Tensor, found: Tensor, separations: Tensor) -> Rows:
        """The rows of `states`, from their `search`. With one neighbour these are equations 18 and 19."""
        rewards, discounts, successors = (
            column.index_select(0, found.clamp(min=0).flatten()).view(found.shape)
            for column in (self.rewards, self.discounts, self.successors)
        )
        if self.averaging.is_plain:
            rows = Rows(rewards[..., 0], successors, discounts)
        else:
            distances, present = self.distances(separations), found >= 0
            weights = self.averaging.weights(distances, present)
            costs = self.averaging.costs(distances, present, weights)
            rows = Rows(rewards.mul_(weights).sum(-1).sub_(costs), successors, discounts.mul_(weights))
        return rows if self.moves is None else self._displace(rows, states, self.moves[found])

    def distances(self, separations: Tensor) -> Tensor:
        """Kept finite, so that a state too far away for its float type still has weights."""
        return self.metric.distance(separations).clamp_(max=math.sqrt(torch.finfo(torch.float64).max))

    def _displace(self, rows: Rows, states: Tensor, moves: Tensor) -> Rows:
        """Point the rows at the nodes around x + (y - x) of the neighbours, rather than at their y."""
        discounts = rows.weights.sum(-1, keepdim=True)
        move = (rows.weights[..., None] * moves).sum(2) / discounts.where(discounts > 0, 1)
        arrivals = (states[:, None] + move).flatten(0, 1).to(torch.promote_types(states.dtype, moves.dtype))
        found, separations = self.node_index.search(arrivals, self.averaging.neighbours)
        weights = self.averaging.weights(self.distances(separations), found >= 0).view(rows.weights.shape)
        return Rows(rows.rewards, found.clamp(min=0).view(rows.nodes.shape), weights * discounts)
