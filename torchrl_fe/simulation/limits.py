"""Hard constraints on the state: "limit" faces, and the user's clearances. All are measured in cells."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.axis import Column
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.graph.columns import States, filled
from torchrl_fe.simulation.distances import evened
from torchrl_fe.statement.inputs import Inputs, sampled_times
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import UserFunction

LEAST_CLEARANCE = "least clearance"  # a note [B, m]: the least on the way, under the worst outcome
OVERSHOOT = (
    "overshoot"  # a note [B, m]: what the clearance gains from the face that held a step back to its end
)
FAR = 8.0  # cells; more clearance than this counts no more
TOUCHING = -1e-7  # cells; a state this little beyond a limit is on it


class Clearances(NamedTuple):
    """The notes of a path. What a face holds back adds up, so that pushing harder on a limit counts as worse."""

    least: Column
    overshoot: Column


@dataclass(frozen=True, eq=False)
class Limits:
    """Each function is divided by how much it changes over a cell, so that one margin suits them all.

    Its methods take tensors or nodes, and it is the `Watch` that keeps the `Clearances` of a path.
    """

    problem: Problem
    mesh: KuhnMesh
    final_clearance: UserFunction
    units: tuple[float, float]
    clearance: UserFunction  # the problem's, with its parts made alike

    @classmethod
    def on(cls, problem: Problem, mesh: KuhnMesh, final: UserFunction, horizon: float | None) -> Self | None:
        """None if there is no constraint."""
        if not problem.has_limits and not final.is_given:
            return None

        def unit(function: UserFunction, times: list[float]) -> float:
            changes = (changes_over_a_cell(partial(function, t=t), mesh) for t in times if function.is_given)
            return max((float(each.mean()) for each in changes), default=0.0) or 1.0

        clearance = evened(problem.clearance, problem, mesh, horizon)
        always = unit(clearance, sampled_times(horizon, problem.clearance.takes_time))
        return cls(problem, mesh, final, (always, unit(final, [horizon or 0.0])), clearance)

    @cached_property
    def _widths(self) -> list[float]:
        return self.mesh.widest.tolist()

    def of_faces(self, points: States) -> Column:
        """For points that may lie beyond them."""
        return self.mesh.domain.room_to_limits(points, self._widths).clamp(max=FAR)

    def of_function(self, points: States, t: Any) -> Column:
        """At the nearest states in the box."""
        if not self.problem.clearance.is_given:
            return filled(points, FAR)
        return (self.clearance(self.mesh.domain.confined(points), t=t) / self.units[0]).clamp(max=FAR)

    def at(self, points: States, t: Any) -> Column:
        return self.of_faces(points).minimum(self.of_function(points, t))

    def at_the_end(self, states: Tensor, t: float) -> Tensor:
        """For states in the box, at the horizon."""
        if not self.final_clearance.is_given:
            return self.at(states, t)
        return self.at(states, t).minimum(self.final_clearance(states, t=t) / self.units[1])

    def begin(self, at: Inputs) -> Clearances:
        """A switch or a jump may have put the start beyond a limit."""
        least = filled(at.x, FAR)
        if self.problem.has_modes:
            at_the_start = self.at(at.x, at.t)
            least = at_the_start.where(at_the_start < TOUCHING, FAR)
        return Clearances(least, self.of_faces(at.x).clamp(max=0))

    def update(self, notes: Clearances, end: States, t: Any) -> Clearances:
        room = self.of_faces(end)
        overshoot = notes.overshoot + room.clamp(max=0)
        room = room.where(overshoot == 0, overshoot).minimum(self.of_function(end, t))
        return Clearances(notes.least.minimum(room), overshoot)


def changes_over_a_cell(function: Callable[[Tensor], Tensor], mesh: KuhnMesh) -> Tensor:
    """Their sizes, on the edges of the mesh where the sign changes, or on all if it never does."""
    field = function(mesh.states()).view(mesh.shape)
    axes = mesh.domain.continuous or range(field.ndim)
    changes = torch.cat([field.diff(dim=axis).abs().flatten() for axis in axes])
    crosses = torch.cat([(field >= 0).diff(dim=axis).flatten() for axis in axes])
    return changes[crosses] if crosses.any() else changes
