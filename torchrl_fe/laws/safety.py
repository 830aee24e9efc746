"""How safe each action is, and the filter that follows from that."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.base import Law, Time
from torchrl_fe.laws.mesh import corners_in_time

ABSENT = 1e30  # stands for the clearance where there is none, and its negative for the target's function
DOUBT = 0.6  # of the second differences, by which a sharp bend may be misread
JUMP = 10.0  # margins; a second difference beyond this is a jump, which may lie anywhere in its cell
SAME_ACTION = 1e-6  # of the actions' range
ROUND_ENOUGH = 0.97  # a polygon of 16 corners reaches this share of its circle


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

    def read(self, states: Tensor, t: Time, is_held: bool = False, only_q: bool = False) -> Reading:
        """Beyond an open face a column goes on falling as it does there, but never rises."""
        mesh = self.mesh
        table = self.held if is_held and self.held is not None else self.table
        corners = corners_in_time(mesh, states, t, None if is_held else self.horizon, len(table) - 1)
        flat = table.flatten(0, 1)[:, : len(self.actions) if only_q else None]
        found = flat[corners.places]
        corrected = found.clone()
        bends = torch.zeros_like(found)
        inside = mesh.domain.confined(states.double())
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
        bend = corners.mean(bends)
        return Reading(values + losses, DOUBT * bend + (bend - JUMP * self.margin).clamp(min=0))

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        return self.read(states, t, only_q=True).values

    def values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        return combined(self.read(states, t).values, among)

    def contains(self, states: Tensor, t: Time) -> Tensor:
        """Beyond an open face nothing is known."""
        found, doubts = self.read(states, t)
        is_known = self.mesh.domain.holds(states, torch.zeros(self.mesh.dimension))
        return (combined(found - doubts) >= self.margin) & is_known

    def filter(self, states: Tensor, proposed: Tensor, t: Time, is_held: bool = False) -> Tensor:
        """`[B, c]`. A proposal is safe if the nearest listed action is, and the next ones on its side of that."""
        found, doubts = self.read(states, t, is_held, only_q=True)
        proposed = self._within_range(proposed)
        scaled = self.actions / self.widths
        gaps = proposed[:, None] / self.widths - scaled
        distances = gaps.norm(dim=2)
        nearest = distances.argmin(1)
        offsets = proposed / self.widths - scaled[nearest]
        is_on_its_side = ((scaled - scaled[nearest, None]) * offsets[:, None]).sum(2) > SAME_ACTION
        counts = (is_on_its_side & (distances < self.spacing)).scatter_(1, nearest[:, None], True)
        is_unsafe = (counts & (found - doubts < self.margin)).any(1, keepdim=True)
        return self.actions[found.argmax(1)].where(is_unsafe, proposed)

    def _within_range(self, proposed: Tensor) -> Tensor:
        """In the box round the list, and no further out than some listed action, which rounds off a ball."""
        proposed = proposed.clamp(*self.actions.aminmax(dim=0))
        centre = self.actions.mean(0)
        offsets = (proposed - centre) / self.widths
        reach = (offsets @ ((self.actions - centre) / self.widths).T).amax(1, keepdim=True)
        size = offsets.square().sum(1, keepdim=True)
        return (centre + (proposed - centre) * reach / size).where(
            reach < ROUND_ENOUGH * size - SAME_ACTION, proposed
        )

    @cached_property
    def widths(self) -> Tensor:
        """`[c]`: the unit of each number of an action."""
        low, high = self.actions.aminmax(dim=0)
        return (high - low).where(high > low, 1)

    @cached_property
    def spacing(self) -> float:
        """The widest gap in the list: the longest edge of its minimum spanning tree, in `widths`."""
        scaled = (self.actions / self.widths).cpu()
        gaps = torch.full_like(scaled[:, 0], math.inf)
        is_joined = torch.zeros_like(gaps, dtype=torch.bool)
        widest = 0.0
        joining = 0
        for _ in range(len(scaled) - 1):
            is_joined[joining] = True
            gaps = gaps.minimum((scaled - scaled[joining]).norm(dim=1)).masked_fill(is_joined, math.inf)
            joining = int(gaps.argmin())
            widest = max(widest, float(gaps[joining]))
        return widest

    @cached_property
    def from_the_start(self) -> "SafetyLaw":
        """The law that always looks the whole horizon ahead."""
        return dataclasses.replace(self, table=self.table[-1:], horizon=None)


def combined(columns: Tensor, among: Tensor | None = None) -> Tensor:
    """V = min(clearance, max(target, the best Q))."""
    q = columns[:, :-2] if among is None else columns[:, :-2].where(among, -math.inf)
    return q.amax(1).maximum(columns[:, -1]).minimum(columns[:, -2])
