"""Q-values on the vertices of a mesh."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.laws.base import Law, Time
from torchrl_fe.simulation.limits import TOUCHING
from torchrl_fe.statement.interval import Interval

_REACH = 0.3  # of the interval
NO_SAY = 1e-9  # the weight of a corner that counts only if no other does


class Steering(NamedTuple):
    """The best continuous action at each vertex."""

    commands: Tensor  # [layers, vertices, c]
    values: Tensor  # [layers, vertices]
    limits: Tensor  # [2, c]
    periods: Tensor  # [c]: the width of the interval where its ends are the same action, and otherwise 0
    ended: Tensor | None = None  # [vertices]: in the terminal set, where every action is as good

    @property
    def reach(self) -> Tensor:
        return _REACH * (self.limits[1] - self.limits[0])

    def shorter_way(self, offsets: Tensor) -> Tensor:
        """Round the circle, for the numbers that are angles."""
        return offsets - self.periods * (offsets / (self.limits[1] - self.limits[0])).round()


class Corners(NamedTuple):
    """What each of B states leans on, in space and time."""

    places: Tensor  # [B, k]: layer * vertices + vertex
    weights: Tensor  # [B, k]

    def read(self, field: Tensor) -> Tensor:
        """`[B, k, ...]`, from `[layers, vertices, ...]`."""
        return field.flatten(0, 1)[self.places]

    def mean(self, found: Tensor) -> Tensor:
        """`[B, ...]`, from `[B, k]` or `[B, k, n]`."""
        return (found * (self.weights if found.ndim == 2 else self.weights.unsqueeze(2))).sum(1)

    def interpolate(self, field: Tensor) -> Tensor:
        if field.ndim == 2 or field.dtype != self.weights.dtype:
            return self.mean(self.read(field))
        return torch.nn.functional.embedding_bag(
            self.places, field.flatten(0, 1), per_sample_weights=self.weights, mode="sum"
        )


def corners_in_time(mesh: Mesh, states: Tensor, t: Time, horizon: float | None, steps: int) -> Corners:
    """Those of each state's simplex, in the two layers around its time."""
    vertices, weights = mesh.corners(states)
    if horizon is None:
        return Corners(vertices, weights)
    times = torch.as_tensor(t, dtype=torch.float64, device=states.device).reshape(-1, 1)
    to_go = (steps * (1 - times / horizon)).clamp(0, steps)
    layer = to_go.long().clamp(0, steps - 1)
    fewer = vertices + layer * mesh.size
    more = weights * (to_go - layer)
    return Corners(torch.cat([fewer, fewer + mesh.size], 1), torch.cat([weights - more, more], 1))


@dataclass(frozen=True)
class MeshLaw(Law):
    """Q, and V = max Q, are interpolated linearly in each simplex and in time."""

    mesh: Mesh
    q: Tensor  # [layers, vertices, m]: with a horizon, layer s has s steps to go; otherwise there is one
    horizon: float | None
    permitted: Tensor | None = None  # [vertices, m]: the pairs that count towards V
    steering: Steering | None = None
    clearance: Tensor | None = None  # [layers, vertices]: negative where the task cannot be done

    def steered(
        self, commands: Tensor, interval: Interval, periods: Tensor | None = None, ended: Tensor | None = None
    ) -> "MeshLaw":
        """For continuous actions, from a law whose last column of Q is that of the `commands`."""
        limits = interval.limits.to(commands.device)
        periods = torch.zeros_like(limits[0]) if periods is None else periods
        steering = Steering(commands, self.q.amax(2), limits, periods, ended)
        return dataclasses.replace(self, q=self.q[..., :-1].contiguous(), steering=steering)

    @property
    def steps(self) -> int:
        return len(self.q) - 1

    def corners(self, states: Tensor, t: Time) -> Corners:
        return corners_in_time(self.mesh, states, t, self.horizon, self.steps)

    def commands(self, states: Tensor, t: Time) -> Tensor:
        """`[B, c]`: the mean of the actions at the corners, kept within reach of the nearest corner's.

        Where two ways are equally good, that takes one of them and not the middle.
        """
        steering = self.steering
        assert steering is not None
        places, weights = corners = self.corners(states, t)
        if steering.ended is not None:
            weights = weights.where(~steering.ended[places % self.mesh.size], NO_SAY * weights)
        found = corners.read(steering.commands)
        nearest = found.take_along_dim(weights.argmax(1)[:, None, None], 1)
        offsets = steering.shorter_way(found - nearest)
        offset = (offsets * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)
        middle = steering.limits.mean(0)
        mean = nearest[:, 0] + offset.clamp(-steering.reach, steering.reach)
        return (middle + steering.shorter_way(mean - middle)).clamp(*steering.limits)

    def is_feasible(self, states: Tensor, t: Time) -> Tensor:
        if self.clearance is None:
            return torch.ones_like(states[:, 0], dtype=torch.bool)
        return self.corners(states, t).interpolate(self.clearance) >= TOUCHING

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        return self.corners(states, t).interpolate(self.q)

    def values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        values = self.finite_values(states, t, among)
        return values if self.clearance is None else values.where(self.is_feasible(states, t), -math.inf)

    def finite_values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        corners = self.corners(states, t)
        if self.steering is not None and among is None:
            return corners.interpolate(self.steering.values)
        mask = None if among is None else among[:, None]
        if self.permitted is not None:
            own = self.permitted[corners.places % self.mesh.size]
            both = own if mask is None else own & mask
            # A corner may permit none of the state's actions. Their Q is still the best guess there.
            mask = both if mask is None else both.where(both.any(2, keepdim=True), mask)
        q = corners.read(self.q)
        return corners.mean((q if mask is None else q.where(mask, -math.inf)).amax(2))

    def final_values(self, states: Tensor) -> Tensor:
        return self.mesh.interpolate(self.q[0, :, 0], states)
