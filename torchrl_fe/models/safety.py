"""The model of a safety problem: where a held action leads, and how near the path comes to failing or to its target."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.models.base import Actions, Barrier, Model, Outcomes, every_pair
from torchrl_fe.models.flows import Equation
from torchrl_fe.models.limits import LEAST_CLEARANCE
from torchrl_fe.models.time_steps import TimeStep
from torchrl_fe.models.user_functions import UserFunction

REACHED = (
    "reached"  # a note [B, m]: the best, on the way, of the lesser of the target and the clearance so far
)


class Flight(NamedTuple):
    """B paths over one time step."""

    ends: Tensor  # [B, d], which may lie beyond an open face
    least: Tensor | None
    reached: Tensor | None
    shift: Tensor  # what the value gains from the nearest state in the box to the end


@dataclass(frozen=True)
class SafetyModel(Model):
    """Beyond an open face the flow is that of the nearest state in the box, and the functions are mirrored there.

    To stop at the face instead would call much of the box safe that is not.
    """

    flow: Equation
    clearance: UserFunction
    target: UserFunction
    time_step: TimeStep
    target_scale: float = 1.0
    depth_scale: float = 1.0  # how many times a negative clearance counts

    @property
    def actions(self) -> Tensor:  # type: ignore[override]
        return self.flow.actions

    @property
    def is_timed(self) -> bool:
        return self.flow.is_timed or self.clearance.takes_time or self.target.takes_time

    def outcomes(
        self, states: Tensor, actions: Actions, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        flight = self.fly(*every_pair(states, actions), t)
        shape = (len(states), len(actions))
        found = {LEAST_CLEARANCE: flight.least, REACHED: flight.reached}
        notes = {name: field.view(shape) for name, field in found.items() if field is not None}
        arrivals = flight.ends.unflatten(0, (*shape, 1))
        return Outcomes(flight.shift.view(shape), states.new_ones(1).expand(*shape, 1), arrivals, notes=notes)

    def fly(self, states: Tensor, actions: Tensor, t: float) -> Flight:
        """By the midpoint rule."""
        domain = self.flow.domain
        dt, substeps = self.time_step
        step = dt / substeps
        least = reached = None
        inside = domain.confine_(states.clone())
        for number in range(substeps):
            flow = self.flow.at(t + (number + 0.5) * step)
            middle = domain.confine_(torch.add(states, flow.velocities(inside, actions), alpha=step / 2))
            states = domain.stop_at_walls_(torch.add(states, flow.velocities(middle, actions), alpha=step))
            inside = domain.confine_(states.clone())
            shifts = []
            if self.clearance.function is not None:
                room, shift = self._extended(self.clearance.at(t + (number + 1) * step), states, inside)
                room = self._deepened(room)
                least = room if least is None else least.minimum(room)
                shifts.append(shift)
            if self.target.function is not None:
                depth, shift = (
                    self.target_scale * each
                    for each in self._extended(self.target.at(t + (number + 1) * step), states, inside)
                )
                depth = depth if least is None else depth.minimum(least)
                reached = depth if reached is None else reached.maximum(depth)
                shifts.append(shift)
        return Flight(states, least, reached, shifts[0].minimum(shifts[-1]))

    def own(self, states: Tensor, t: float) -> Tensor:
        """`[B, 2]`: the clearance and the target's function, each infinite if there is none."""
        inside = self.flow.domain.confine_(states.clone())
        columns = []
        for function, scale, absent in (
            (self.clearance, 1.0, math.inf),
            (self.target, self.target_scale, -math.inf),
        ):
            found = scale * self._extended(function.at(t), states, inside)[0]
            columns.append(found.fill_(absent) if function.function is None else found)
        return torch.stack([self._deepened(columns[0]), columns[1]], 1)

    def _deepened(self, room: Tensor) -> Tensor:
        return room if self.depth_scale == 1 else room.minimum(self.depth_scale * room)

    def _extended(self, function: UserFunction, states: Tensor, inside: Tensor) -> tuple[Tensor, Tensor]:
        """l(y) = 2 l(c) - l(2 c - y), and l(y) - l(c)."""
        domain = self.flow.domain
        found = function(inside)
        shift = torch.zeros_like(found)
        axes = domain.open_axes
        if not axes:
            return found, shift
        is_beyond = states[:, axes[0]] != inside[:, axes[0]]
        for axis in axes[1:]:
            is_beyond |= states[:, axis] != inside[:, axis]
        rows = is_beyond.nonzero()[:, 0]
        shift[rows] = found[rows] - function(domain.confine_(2 * inside[rows] - states[rows]))
        return found + shift, shift
