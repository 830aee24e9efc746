"""How safe each state and action is."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.laws.base import Law, Time
from torchrl_fe.laws.flow import StoredFlow
from torchrl_fe.laws.mesh import corners_in_time

ABSENT = 1e30  # stands for the clearance where there is none, and its negative for the target's function
DOUBT = 0.6  # of the second differences, by which a sharp bend may be misread
JUMP = 10.0  # margins; a second difference beyond this is a jump, which may lie anywhere in its cell
_DOUBT_IF_TRIED = (
    0.25  # of it, for what lies between the starts of the attack. All would cost a pendulum a fifth
)


class SafetyReading(NamedTuple):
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
    flow: StoredFlow | None = None
    shown: Tensor | None = None  # `table` in the user's units, if that is in others
    is_tried: bool = True  # whether V has survived an attack from half the margin

    def read(self, states: Tensor, t: Time, is_held: bool = False, only_q: bool = False) -> SafetyReading:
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
        beyond = (states - inside) / mesh.widths_at(inside)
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
        return SafetyReading(values + losses, DOUBT * bend + (bend - JUMP * self.margin).clamp(min=0))

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        q = self.scores(states, t)
        return q if self.shown is None else _with_the_sign_of(q, self._as_shown.scores(states, t))

    def scores(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        q = self.read(states, t, only_q=True).values
        return q if among is None else q.where(among, -math.inf)

    def values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        values = combined(self.read(states, t).values, among)
        return (
            values
            if self.shown is None
            else _with_the_sign_of(values, self._as_shown.values(states, t, among))
        )

    def contains(self, states: Tensor, t: Time) -> Tensor:
        """Beyond an open face nothing is known."""
        found, doubts = self.read(states, t)
        is_known = self.mesh.domain.holds(states, torch.zeros(self.mesh.dimension))
        return (combined(found - self._doubt_of_v * doubts) >= self.margin) & is_known

    def sure_values(self, states: Tensor, times: Tensor) -> Tensor:
        """V less its doubt, which is the least that it may be."""
        return self._compiled_sure_values.as_a_subroutine(states, times)[0]

    def safest_actions(self, states: Tensor, times: Tensor, is_held: bool) -> Tensor:
        """`[B, c]`."""
        return self.actions[self._compiled_q[is_held].as_a_subroutine(states, times)[0].argmax(1)]

    def sure_q(self, states: Tensor, times: Tensor, is_held: bool) -> Tensor:
        """`[B, m]`: Q less its doubt."""
        found, doubts = self._compiled_q[is_held].as_a_subroutine(states, times)
        return found - doubts

    @cached_property
    def _compiled_sure_values(self) -> RowFunction:
        best = dataclasses.replace(self, table=combined(self.table)[..., None])

        def sure(states: Tensor, t: Tensor) -> list[Tensor]:
            found, doubts = best.read(states, t)
            return [(found - self._doubt_of_v * doubts)[:, 0]]

        return self._compiled("sure value", sure)

    @property
    def _doubt_of_v(self) -> float:
        return _DOUBT_IF_TRIED if self.is_tried else 1.0

    @cached_property
    def _compiled_q(self) -> dict[bool, RowFunction]:
        return {
            is_held: self._compiled(
                "q values", lambda states, t, is_held=is_held: [*self.read(states, t, is_held, only_q=True)]
            )
            for is_held in (False, True)
        }

    def _compiled(self, name: str, reading: Callable[..., list[Tensor]]) -> RowFunction:
        states = self.mesh.some_states()
        times = torch.linspace(0, self.horizon or 0, len(states), dtype=torch.float64, device=states.device)
        return RowFunction(name, reading, lambda: [states, times])

    @cached_property
    def _as_shown(self) -> "SafetyLaw":
        assert self.shown is not None
        return dataclasses.replace(self, table=self.shown, shown=None)

    @cached_property
    def widths(self) -> Tensor:
        """`[c]`: the unit of each number of an action."""
        low, high = self.actions.aminmax(dim=0)
        return (high - low).where(high > low, 1)

    @cached_property
    def from_the_start(self) -> "SafetyLaw":
        """The law that always looks the whole horizon ahead."""
        shown = None if self.shown is None else self.shown[-1:]
        return dataclasses.replace(self, table=self.table[-1:], shown=shown, horizon=None)


def combined(columns: Tensor, among: Tensor | None = None) -> Tensor:
    """V = min(clearance, max(target, the best Q))."""
    q = columns[..., :-2] if among is None else columns[..., :-2].where(among, -math.inf)
    return q.amax(-1).maximum(columns[..., -1]).minimum(columns[..., -2])


def _with_the_sign_of(deciding: Tensor, shown: Tensor) -> Tensor:
    return shown.clamp(min=0).where(deciding >= 0, shown.clamp(max=-math.ulp(1.0)))
