"""Hard constraints on the state: "limit" faces, and the user's clearances. All are measured in cells."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.user_functions import UserFunction

LEAST_CLEARANCE = "least clearance"  # a note [B, m]: the least on the way, under the worst outcome
OVERSHOOT = "overshoot"  # a note [B, m]: 0, or minus how far beyond a limit the step would have ended
FAR = 8.0  # cells; more clearance than this counts no more
TOUCHING = -1e-7  # cells; a state this little beyond a limit is on it
_SAMPLED_TIMES = 5


@dataclass(frozen=True)
class Limits:
    """Each function is divided by how much it changes over a cell, so that one margin suits them all."""

    mesh: KuhnMesh
    clearance: UserFunction
    final_clearance: UserFunction
    units: tuple[float, float]

    @classmethod
    def on(
        cls, mesh: KuhnMesh, clearance: UserFunction, final: UserFunction, horizon: float | None
    ) -> Self | None:
        """None if there is no constraint."""
        if not mesh.domain.has_limits and clearance.function is None and final.function is None:
            return None
        times = [
            (horizon or 0) * n / _SAMPLED_TIMES for n in range(_SAMPLED_TIMES if clearance.takes_time else 1)
        ]
        unit = max(_change_over_a_cell(clearance.at(t), mesh) for t in times) or 1.0
        return cls(mesh, clearance, final, (unit, _change_over_a_cell(final.at(horizon or 0), mesh) or 1.0))

    def of_faces(self, points: Tensor) -> Tensor:
        """`[B]`, for points that may lie beyond them."""
        return self.mesh.domain.room_to_limits(points, self.mesh.widths).clamp_(max=FAR)

    def of_function(self, states: Tensor, t: float) -> Tensor:
        """`[B]`, for states in the box."""
        if self.clearance.function is None:
            return torch.full_like(states[:, 0], FAR)
        return (self.clearance.at(t)(states) / self.units[0]).clamp_(max=FAR)

    def at(self, points: Tensor, t: float) -> Tensor:
        return self.of_faces(points).minimum(self.of_function(self.mesh.domain.confine_(points.clone()), t))

    def at_the_end(self, states: Tensor, t: float) -> Tensor:
        """For states in the box, at the horizon."""
        if self.final_clearance.function is None:
            return self.at(states, t)
        return self.at(states, t).minimum(self.final_clearance.at(t)(states) / self.units[1])


def changes_over_a_cell(function: UserFunction, mesh: KuhnMesh) -> Tensor:
    """Their sizes, on the edges of the mesh where the sign changes, or on all if it never does."""
    field = function(mesh.states()).view(mesh.shape)
    axes = mesh.domain.continuous or range(field.ndim)
    changes = torch.cat([field.diff(dim=axis).abs().flatten() for axis in axes])
    crosses = torch.cat([(field >= 0).diff(dim=axis).flatten() for axis in axes])
    return changes[crosses] if crosses.any() else changes


def _change_over_a_cell(function: UserFunction, mesh: KuhnMesh) -> float:
    return 0.0 if function.function is None else float(changes_over_a_cell(function, mesh).mean())
