"""A law's decisions, written down at the vertices of a mesh in a few bits each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.base import Time

FULL_SCALE = 65535  # the entry that stands for the top of a continuous range


@dataclass(frozen=True)
class ActionTable:
    """An entry is a place in `actions`; or under a mask each action's rank; or a share of the `limits`.

    With a horizon, the time is the mesh's last axis.
    """

    mesh: KuhnMesh
    entries: Tensor  # [vertices, fields]
    bits: int
    actions: Tensor
    limits: Tensor | None  # [2, c]
    is_interpolated: bool

    def decide(self, states: Tensor, t: Time, allowed: Tensor | None = None) -> Tensor:
        points = states.double()
        if self.mesh.dimension > states.shape[1]:
            points = torch.column_stack([points, torch.zeros_like(points[:, 0]) + t])
        points = self.mesh.domain.confined(points)
        if self.is_interpolated:
            found = self.mesh.interpolate(self.entries, points)
        else:
            found = self.entries[self.mesh.nearest_vertex(points)]
        if self.limits is None:
            return self.actions[found[:, 0] if allowed is None else found.where(allowed, -1).argmax(1)]
        low, high = self.limits
        commands = torch.lerp(low, high, found.double() / FULL_SCALE).view(-1, *self.actions.shape[1:])
        return (commands if self.actions.is_floating_point() else commands.round()).to(self.actions.dtype)
