"""One simplex at a time along an observed velocity, as in equation 4 of Munos (1996)."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.models.base import Barrier, Model, Outcomes, every_pair
from torchrl_fe.models.flow_statistics import Endings, FlowStatistics
from torchrl_fe.simulation.time_steps import FORGOTTEN


class Crossing(NamedTuple):
    """Q = rewards + discounts * (the values at `corners`, averaged by `corner_weights`), for B pairs."""

    rewards: Tensor
    discounts: Tensor
    arrivals: Tensor  # [B, d]
    corners: Tensor  # [B, d + 1]
    corner_weights: Tensor

    def q_values(self, values: Tensor) -> Tensor:
        return self.rewards + self.discounts * (self.corner_weights * values[self.corners]).sum(1)

    def as_outcomes(self, action_count: int) -> Outcomes:
        return as_pairs(self.rewards, self.discounts, self.arrivals, self.corner_weights, action_count)


def cross_simplex(
    statistics: FlowStatistics,
    endings: Endings,
    vertices: Tensor,
    columns: Tensor,
    reward_rates: Tensor,
    velocities: Tensor,
) -> Crossing:
    """Move each vertex onto the far face of the simplex that its velocity enters.

    Where Hypothesis 6 holds this is rule (6). Unlike that rule it is always a convex combination.
    """
    mesh = statistics.mesh
    discount = statistics.discount
    states = mesh.states(vertices)
    hazards, terminal_rewards, exits, exit_rewards = (field[vertices, columns] for field in endings[:4])
    # A face counts as an exit only where one was seen: a flow that converges on it also averages outwards.
    outwards = mesh.domain.pushes_on("exit", states, velocities)
    leaves = exits & (outwards.any(1) | ~velocities.any(1))
    velocities = velocities.masked_fill(outwards | mesh.domain.pushes_on("wall", states, velocities), 0)
    tau = mesh.crossing_time(states, velocities).minimum(1 / hazards).clamp(max=FORGOTTEN / discount.rate)
    arrivals = torch.addcmul(states, velocities, tau[:, None])
    corners, weights = mesh.corners(arrivals)
    # Next to an end, a corner where nothing was ever seen lies beyond it.
    weights.masked_fill_((hazards > 0)[:, None] & ~endings.known[corners], 0)
    reached = weights.sum(1)
    going_on = (1 - (hazards * tau).nan_to_num(nan=1)).minimum(reached).clamp(min=0)
    decay = discount.after(tau)
    rewards = discount.during(tau) * reward_rates + decay * (1 - going_on) * terminal_rewards
    weights /= reached.where(reached > 0, 1)[:, None]
    discounts = (decay * going_on).masked_fill_(leaves, 0)
    return Crossing(rewards.where(~leaves, exit_rewards), discounts, arrivals, corners, weights)


class LearnedCrossing(Model):
    """Scheme (3) on the mean flow, from the vertices of its mesh. A pair that was never seen ends at once."""

    def __init__(self, statistics: FlowStatistics, unvisited_value: Tensor | float) -> None:
        self.statistics = statistics
        self.endings = statistics.endings()
        self.means = statistics.means()
        self.visited = statistics.visited(self.endings)
        self.actions = torch.arange(self.visited.shape[1], device=self.visited.device)
        self._unvisited_value = unvisited_value

    @property
    def work_per_state(self) -> int:
        return 8 * len(self.actions)

    def crossing(self, states: Tensor, columns: Tensor) -> Crossing:
        """Of each state under its own action."""
        vertices = self.statistics.mesh.nearest_vertex(states)
        means = self.means[vertices, columns]
        seen = self.visited[vertices, columns]
        crossing = cross_simplex(self.statistics, self.endings, vertices, columns, means[:, 0], means[:, 1:])
        rewards = crossing.rewards.where(seen, self._unvisited_value)
        return crossing._replace(rewards=rewards, discounts=crossing.discounts * seen)

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        return self.crossing(*every_pair(states, actions)).as_outcomes(len(actions))


def as_pairs(
    rewards: Tensor, discounts: Tensor, arrivals: Tensor, corner_weights: Tensor | None, action_count: int
) -> Outcomes:
    """From the pairs of `every_pair` to states and actions, with one outcome each."""
    shape = (-1, action_count, 1)
    shares = None if corner_weights is None else corner_weights.unflatten(0, shape)
    return Outcomes(
        rewards.view(shape[:2]), discounts.view(shape), arrivals.unflatten(0, shape), corner_weights=shares
    )
