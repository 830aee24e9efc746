"""A law's decisions, written down at the vertices of a mesh in a few bits each."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.base import Time
from torchrl_fe.laws.between_levels import as_actions_like
from torchrl_fe.laws.linear import LinearLaw

FULL_SCALE = 65535  # the entry that stands for the top of a continuous range


@dataclass(frozen=True)
class ActionTable:
    """An entry is a place in `actions`; or under a mask each action's rank; or a share of the `limits`.

    With a horizon, the time is the mesh's last axis. A `linear` law takes over within its `level`, and where most of
    the weight is on vertices whose first entry is odd.
    """

    mesh: KuhnMesh
    words: Tensor  # as `packed` gives them
    fields: int  # the entries of a vertex
    bits: int  # of each
    actions: Tensor
    limits: Tensor | None  # [2, c]
    is_interpolated: bool
    linear: LinearLaw | None = None
    level: float = 0.0

    @property
    def nbytes(self) -> int:
        """In an export."""
        return len(self.words) * max(1, self.bits // 8)

    def on_the_cpu(self) -> "ActionTable":
        tensors: dict[str, Any] = {
            name: each.cpu() for name, each in vars(self).items() if isinstance(each, Tensor)
        }
        linear = self.linear and self.linear.on_the_cpu()
        return dataclasses.replace(
            self, mesh=KuhnMesh(self.mesh.domain, self.mesh.layout), linear=linear, **tensors
        )

    def decide(self, states: Tensor, t: Time, allowed: Tensor | None = None) -> Tensor:
        points = states.double()
        if self.mesh.dimension > states.shape[1]:
            points = torch.column_stack([points, torch.zeros_like(points[:, 0]) + t])
        if self.is_interpolated:
            vertices, weights = self.mesh.corners(points)
        else:
            vertices = self.mesh.nearest_vertex(self.mesh.domain.confined(points))[:, None]
            weights = torch.ones_like(vertices)
        entries = self._entries(vertices)
        found = (entries * weights[..., None]).sum(1) if self.is_interpolated else entries[:, 0]
        if self.limits is None:
            return self.actions[found[:, 0] if allowed is None else found.where(allowed, -1).argmax(1)]
        low, high = self.limits
        commands = torch.lerp(low, high, found.double() / FULL_SCALE)
        if self.linear is not None:
            is_near = self.linear.levels(self.mesh.domain.confined(points)) <= self.level
            applies = is_near | ((entries[..., 0] % 2 * weights).sum(1) >= 0.5)
            commands = self.linear.commands(points).where(applies[:, None], commands)
        return as_actions_like(self.actions, commands)

    def _entries(self, vertices: Tensor) -> Tensor:
        """`[..., fields]`"""
        units = _units(self.bits, vertices.device)
        places = vertices[..., None] * self.fields + torch.arange(self.fields, device=vertices.device)
        words = self.words[places // len(units)].long()
        return words if len(units) == 1 else words // units[places % len(units)] % (1 << self.bits)


def packed(entries: Tensor, bits: int) -> Tensor:
    """Entries of under 8 bits share bytes, with the first in the lowest bits."""
    units = _units(bits, entries.device)
    padded = torch.nn.functional.pad(entries.flatten(), (0, -entries.numel() % len(units)))
    return (padded.view(-1, len(units)) * units).sum(1)


def _units(bits: int, device: torch.device) -> Tensor:
    return 1 << torch.arange(0, 8, bits, device=device)
