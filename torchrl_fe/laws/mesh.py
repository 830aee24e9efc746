"""Q-values on the vertices of a mesh."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.laws.base import Law, Time


@dataclass(frozen=True)
class MeshLaw(Law):
    """Q, and V = max Q, are interpolated linearly in each simplex and in time."""

    mesh: Mesh
    q: Tensor  # [layers, vertices, m]: with a horizon, layer s has s steps to go; otherwise there is one
    horizon: float | None
    permitted: Tensor | None = None  # [vertices, m]: the pairs that count towards V

    @property
    def steps(self) -> int:
        return len(self.q) - 1

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        return self._interpolate(states, t, lambda q, vertices: q)

    def values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        def best(q: Tensor, vertices: Tensor) -> Tensor:
            mask = None if among is None else among[:, None]
            if self.permitted is not None:
                own = self.permitted[vertices]
                both = own if mask is None else own & mask
                # A corner may permit none of the state's actions. Their Q is still the best guess there.
                mask = both if mask is None else both.where(both.any(2, keepdim=True), mask)
            return (q if mask is None else q.where(mask, -math.inf)).amax(2, keepdim=True)

        return self._interpolate(states, t, best)[:, 0]

    def final_values(self, states: Tensor) -> Tensor:
        return self.mesh.interpolate(self.q[0, :, 0], states)

    def _interpolate(self, states: Tensor, t: Time, read: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        vertices, weights = self.mesh.corners(states)
        if self.horizon is None:
            at_corners = read(self.q[0, vertices], vertices)
        else:
            times = torch.as_tensor(t, dtype=torch.float64, device=states.device).reshape(-1, 1)
            to_go = (self.steps * (1 - times / self.horizon)).clamp(0, self.steps)
            layer = to_go.long().clamp(max=self.steps - 1)
            fewer = read(self.q[layer, vertices], vertices)
            more = read(self.q[layer + 1, vertices], vertices)
            at_corners = torch.lerp(fewer, more, (to_go - layer)[..., None])
        return (at_corners * weights.unsqueeze(2)).sum(1)
