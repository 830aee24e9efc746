"""Q-values on the vertices of a mesh."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.laws.base import Law, Time
from torchrl_fe.models.interval import Interval

_REACH = 0.3  # of the interval


class Steering(NamedTuple):
    """The best continuous action at each vertex."""

    commands: Tensor  # [layers, vertices, c]
    values: Tensor  # [layers, vertices]
    limits: Tensor  # [2, c]

    @property
    def reach(self) -> Tensor:
        return _REACH * (self.limits[1] - self.limits[0])


@dataclass(frozen=True)
class MeshLaw(Law):
    """Q, and V = max Q, are interpolated linearly in each simplex and in time."""

    mesh: Mesh
    q: Tensor  # [layers, vertices, m]: with a horizon, layer s has s steps to go; otherwise there is one
    horizon: float | None
    permitted: Tensor | None = None  # [vertices, m]: the pairs that count towards V
    steering: Steering | None = None
    clearance: Tensor | None = None  # [layers, vertices]: negative where the task cannot be done

    def steered(self, commands: Tensor, interval: Interval) -> "MeshLaw":
        """For continuous actions, from a law whose last column of Q is that of the `commands`."""
        steering = Steering(commands, self.q.amax(2), interval.limits.to(commands.device))
        return dataclasses.replace(self, q=self.q[..., :-1].contiguous(), steering=steering)

    def commands(self, states: Tensor, t: Time) -> Tensor:
        """`[B, c]`: the mean of the actions at the corners, kept within reach of the nearest corner's.

        Where two ways are equally good, that takes one of them and not the middle.
        """
        assert self.steering is not None
        commands, _, limits = self.steering
        reach = self.steering.reach
        vertices, weights = self.mesh.corners(states)
        nearest = vertices.gather(1, weights.argmax(1, keepdim=True))
        own = self._interpolate(commands, (nearest, torch.ones_like(weights[:, :1])), t)
        return (
            self._interpolate(commands, (vertices, weights), t).clamp(own - reach, own + reach).clamp(*limits)
        )

    def is_feasible(self, states: Tensor, t: Time) -> Tensor:
        if self.clearance is None:
            return torch.ones_like(states[:, 0], dtype=torch.bool)
        return self._interpolate(self.clearance[..., None], self.mesh.corners(states), t)[:, 0] >= 0

    @property
    def steps(self) -> int:
        return len(self.q) - 1

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        return self._interpolate(self.q, self.mesh.corners(states), t)

    def values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        values = self.finite_values(states, t, among)
        return values if self.clearance is None else values.where(self.is_feasible(states, t), -math.inf)

    def finite_values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        if self.steering is not None and among is None:
            return self._interpolate(self.steering.values[..., None], self.mesh.corners(states), t)[:, 0]

        def best(q: Tensor, vertices: Tensor) -> Tensor:
            mask = None if among is None else among[:, None]
            if self.permitted is not None:
                own = self.permitted[vertices]
                both = own if mask is None else own & mask
                # A corner may permit none of the state's actions. Their Q is still the best guess there.
                mask = both if mask is None else both.where(both.any(2, keepdim=True), mask)
            return (q if mask is None else q.where(mask, -math.inf)).amax(2, keepdim=True)

        return self._interpolate(self.q, self.mesh.corners(states), t, best)[:, 0]

    def final_values(self, states: Tensor) -> Tensor:
        return self.mesh.interpolate(self.q[0, :, 0], states)

    def _interpolate(
        self,
        field: Tensor,
        located: tuple[Tensor, Tensor],
        t: Time,
        read: Callable[[Tensor, Tensor], Tensor] = lambda found, _: found,
    ) -> Tensor:
        """`field` is `[layers, vertices, k]`, and `located` the corners of the states."""
        vertices, weights = located
        if self.horizon is None:
            at_corners = read(field[0, vertices], vertices)
        else:
            times = torch.as_tensor(t, dtype=torch.float64, device=field.device).reshape(-1, 1)
            to_go = (self.steps * (1 - times / self.horizon)).clamp(0, self.steps)
            layer = to_go.long().clamp(max=self.steps - 1)
            fewer = read(field[layer, vertices], vertices)
            more = read(field[layer + 1, vertices], vertices)
            at_corners = torch.lerp(fewer, more, (to_go - layer)[..., None])
        return (at_corners * weights.unsqueeze(2)).sum(1)
