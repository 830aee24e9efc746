"""A mesh law that is acted on at the solver's own step, and that may rule actions out or keep to limits."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.laws.base import Time
from torchrl_fe.laws.mesh import Corners, MeshLaw
from torchrl_fe.simulation.limits import TOUCHING

IMPOSSIBLE = -1e300  # finite, so that a weight of 0 leaves it out
ROUNDING = 1e-9  # a smaller weight counts as 0
TAINTED = IMPOSSIBLE * ROUNDING / 2  # a mean below this has an impossible corner in it
CLOCK_ROUNDING = 1e-4  # of a step


class Guard(NamedTuple):
    """Clearances, in cells. They are interpolated for each action, since two ways may be safe and their mean not."""

    clearances: Tensor  # [layers, vertices, m]: the least that the best behaviour keeps after each action
    values: Tensor | None  # [layers, vertices]: V over a list of actions, among those that keep clear
    retreat: (
        Tensor | None
    )  # [layers, vertices, c + 2]: the safest command, its clearance, and that of the best one
    margin: float


@dataclass(frozen=True)
class StepwiseLaw(MeshLaw):
    """A layer holds for a whole step. Q is `IMPOSSIBLE` where the reward was -inf."""

    guard: Guard | None = None
    levels: Tensor | None = None  # [m, c], of an interval
    is_strict: bool = True

    def corners(self, states: Tensor, t: Time) -> Corners:
        vertices, weights = self.mesh.corners(states)
        weights = weights * (weights > ROUNDING)
        weights /= weights.sum(1, keepdim=True)
        if self.horizon is None:
            return Corners(vertices, weights)
        times = torch.as_tensor(t, dtype=torch.float64, device=states.device).reshape(-1, 1)
        done = (times * (self.steps / self.horizon) + CLOCK_ROUNDING).long().clamp(0, self.steps - 1)
        return Corners(vertices + (self.steps - done) * self.mesh.size, weights)

    @property
    def relaxed(self) -> "StepwiseLaw":
        return dataclasses.replace(self, is_strict=False)

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        """An action counts only if it is possible at every corner. If none is, the least impossible ranks first."""
        corners = self.corners(states, t)
        q = corners.interpolate(self.q)
        if not self.is_strict:
            return q
        if self.guard is not None:
            clearances = corners.interpolate(self.guard.clearances)
            q = q.where(
                clearances >= clearances.amax(1, keepdim=True).clamp(max=self.guard.margin), -math.inf
            )
        return q.where(q >= q.amax(1, keepdim=True).clamp(max=TAINTED), -math.inf)

    def finite_values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        return self.corners(states, t).interpolate(self.vertex_values)

    @cached_property
    def vertex_values(self) -> Tensor:
        """V, `[layers, vertices]`. Where no action is possible, it is the least of the others."""
        if self.steering is not None:
            return self.steering.values
        if self.guard is not None and self.guard.values is not None:
            return self.guard.values
        values = self.q.amax(2)
        is_alive = values > IMPOSSIBLE
        return values.where(
            is_alive, values.where(is_alive, math.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
        )

    def is_feasible(self, states: Tensor, t: Time) -> Tensor:
        feasible = super().is_feasible(states, t)
        if self.guard is None:
            return feasible
        feasible &= self.mesh.domain.room_to_limits(states, self.mesh.widths) >= TOUCHING
        if self.steering is not None:
            return feasible
        return feasible & (self.corners(states, t).interpolate(self.guard.clearances).amax(1) >= TOUCHING)

    def commands(self, states: Tensor, t: Time) -> Tensor:
        """The best command gives way to the safest as far as it must. Where corners disagree, a level is taken."""
        guard = self.guard
        if guard is None or guard.retreat is None:
            return super().commands(states, t)
        assert self.steering is not None
        assert self.levels is not None
        corners = self.corners(states, t)
        found = corners.read(self.steering.commands)
        best = corners.mean(found)
        safest, most, kept = corners.interpolate(guard.retreat).split([best.shape[1], 1, 1], 1)
        share = ((guard.margin - kept) / (most - kept).clamp(min=1e-300)).clamp(0, 1)
        is_far = ((found - best[:, None]).abs() > self.steering.reach).any(2) & (corners.weights > 0)
        takes_level = is_far.any(1) & (corners.interpolate(guard.clearances).amax(1) >= TOUCHING)
        level = self.levels[self.q_values(states, t).argmax(1)]
        return level.where(takes_level[:, None], torch.lerp(best, safest, share).clamp(*self.steering.limits))
