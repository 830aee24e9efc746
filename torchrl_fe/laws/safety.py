"""How safe each action is, and the filter that follows from that."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.base import Law, Time
from torchrl_fe.laws.mesh import corners_in_time

ABSENT = 1e30  # stands for the clearance where there is none, and its negative for the target's function
DOUBT = 0.25  # of the second differences, by which a sharp bend may be misread


class Reading(NamedTuple):
    """Of each column of a table, `[B, n]`."""

    values: Tensor
    doubts: Tensor


@dataclass(frozen=True)
class SafetyLaw(Law):
    """Q is what holding an action for `dt`, and then doing one's best, can keep. It is read by curved interpolation."""

    mesh: KuhnMesh
    table: Tensor  # [layers, vertices, m + 2]: Q, the clearance and the target's function
    horizon: float | None
    actions: Tensor  # [m, c]
    margin: float
    held: Tensor | None  # [1, vertices, m]: Q of the first layer, for a longer hold

    def read(self, states: Tensor, t: Time, is_held: bool = False) -> Reading:
        """Beyond an open face a column goes on falling as it does there, but never rises."""
        mesh = self.mesh
        table = self.held if is_held and self.held is not None else self.table
        corners = corners_in_time(mesh, states, t, None if is_held else self.horizon, len(table) - 1)
        flat = table.flatten(0, 1)
        found = flat[corners.places]
        corrected = found.clone()
        bends = torch.zeros_like(found)
        inside = mesh.domain.confine_(states.to(torch.float64, copy=True))
        places = mesh.in_cells(inside)
        beyond = (states - inside) / mesh.widths
        losses = torch.zeros_like(found[:, 0])
        for axis in mesh.domain.continuous:
            count = mesh.shape[axis]
            own = corners.places // mesh.strides[axis] % count
            offsets = places[:, axis, None] - own
            if mesh.domain.periodic[axis]:
                sides = [(own + way) % count for way in (1, -1)]
                offsets -= count * (offsets / count).round()
                span = torch.full_like(offsets, 2)
            else:
                sides = [(own + way).clamp(0, count - 1) for way in (1, -1)]
                span = sides[0] - sides[1]
            above, below = (flat[corners.places + (side - own) * mesh.strides[axis]] for side in sides)
            slopes = (above - below) / span[..., None]
            corrected += slopes * offsets[..., None] / 2
            if axis in mesh.domain.open_axes:
                losses += (corners.mean(slopes) * beyond[:, axis, None]).clamp_(max=0)
            bends += (above + below - 2 * found).abs() * (span == 2)[..., None]
        values = corners.mean(corrected).clamp(*found.aminmax(dim=1))
        return Reading(values + losses, DOUBT * corners.mean(bends))

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        return self.read(states, t).values[:, :-2]

    def values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        return combined(self.read(states, t).values, among)

    def contains(self, states: Tensor, t: Time) -> Tensor:
        """Beyond an open face nothing is known."""
        found, doubts = self.read(states, t)
        is_known = self.mesh.domain.holds(states, torch.zeros(self.mesh.dimension))
        return (combined(found - doubts) >= self.margin) & is_known

    def filter(self, states: Tensor, proposed: Tensor, t: Time, is_held: bool = False) -> Tensor:
        """`[B, c]`. Between the listed actions, Q is taken to fall as fast as it does anywhere among them."""
        found, doubts = (field[:, : len(self.actions)] for field in self.read(states, t, is_held))
        low, high = self.actions.aminmax(dim=0)
        proposed = proposed.clamp(low, high)
        scaled = self.actions / self.widths
        trusted = found - doubts
        slopes = ((found[:, :, None] - found[:, None]) * self.nearness).amax((1, 2))
        distances = (proposed[:, None] / self.widths - scaled).norm(dim=2)
        is_safe = (trusted - slopes[:, None] * distances).amax(1) >= self.margin
        return proposed.where(is_safe[:, None], self.actions[found.argmax(1)])

    @property
    def widths(self) -> Tensor:
        """`[c]`: the unit of each number of an action."""
        low, high = self.actions.aminmax(dim=0)
        return (high - low).where(high > low, 1)

    @property
    def nearness(self) -> Tensor:
        """`[m, m]`: 1 over the distance between two actions, and 0 from one to itself."""
        scaled = self.actions / self.widths
        return (scaled[:, None] - scaled).norm(dim=2).reciprocal().nan_to_num(posinf=0)


def combined(columns: Tensor, among: Tensor | None = None) -> Tensor:
    """V = min(clearance, max(target, the best Q))."""
    q = columns[:, :-2] if among is None else columns[:, :-2].where(among, -math.inf)
    return q.amax(1).maximum(columns[:, -1]).minimum(columns[:, -2])
