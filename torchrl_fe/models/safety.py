"""The model of a safety problem: where a held action leads, and how near the path comes to failing or to its target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from torchrl_fe.geometry.axis import Column
from torchrl_fe.graph.columns import States, filled
from torchrl_fe.graph.control import when
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.trees import Vector, vector
from torchrl_fe.models.base import Barrier, Outcomes
from torchrl_fe.models.ode import EquationModel
from torchrl_fe.simulation.integrator import Integrator
from torchrl_fe.simulation.limits import LEAST_CLEARANCE, OVERSHOOT
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem

REACHED = (
    "reached"  # a note [B, m]: the best, on the way, of the lesser of the target and the clearance so far
)


class Extremes(NamedTuple):
    """The notes of a path. Without a clearance, or a target, that note is infinite."""

    least: Column
    reached: Column
    shift: Column  # what the value gains from the nearest state in the box to the end


@dataclass(frozen=True, eq=False)
class ReachAvoid:
    """The clearance and the target's function, and the `Watch` that keeps their `Extremes`.

    Beyond an open face the functions are mirrored. To stop at the face would call much of the box safe that is not.
    """

    problem: Problem
    limit_units: Sequence[float]  # in which the room to a "limit" face is measured, on each axis
    target_scale: float = 1.0
    depth_scale: float = 1.0  # how many times a negative clearance counts

    def clearance(self, states: States, t: Any = 0.0) -> Column:
        """The lesser of the user's and the room to any limit, for tensors or nodes in the box."""
        room = self.problem.domain.room_to_limits(states, self.limit_units)
        return room.minimum(self.problem.clearance(states, t=t)) if self.problem.clearance.is_given else room

    def own(self, states: Tensor, t: Any) -> Tensor:
        """`[B, 2]`: the clearance and the target's function, each infinite if there is none."""
        compilation = self.problem.compilation
        compilation.offer(states, t)
        kernel = compilation.kernel(self, lambda x, t: vector(self.at(x, t)[:2]))
        return kernel(states, t if isinstance(t, Tensor) else float(t))

    def at(self, point: Vector, t: Node) -> Extremes:
        """Of a path that is only this point, but with no regard to the clearance in `reached`."""
        room = filled(point, math.inf)
        depth = filled(point, -math.inf)
        shifts = []
        if self.problem.has_limits:
            room, shift = self._extended_clearance(point, t)
            room = room if self.depth_scale == 1 else room.minimum(self.depth_scale * room)
            shifts.append(shift)
        if self.problem.target.is_given:
            depth, shift = (
                self.target_scale * each for each in self._extended(self.problem.target, point, t)
            )
            shifts.append(shift)
        return Extremes(room, depth, shifts[0].minimum(shifts[-1]))

    def begin(self, at: Inputs) -> Extremes:
        return Extremes(math.inf, -math.inf, 0.0)

    def update(self, notes: Extremes, end: Vector, t: Node) -> Extremes:
        room, depth, shift = self.at(self.problem.domain.held(end), t)
        least = notes.least.minimum(room)
        return Extremes(least, notes.reached.maximum(depth.minimum(least)), shift)

    def _extended_clearance(self, point: Vector, t: Node) -> tuple[Node, Node]:
        """The room to a limit goes on by itself. Its mirror image would be 0 all along a face, beyond the next."""
        domain = self.problem.domain
        room = domain.room_to_limits(point, self.limit_units)
        within = domain.room_to_limits(domain.confined(point), self.limit_units)
        if self.problem.clearance.is_given:
            own, shift = self._extended(self.problem.clearance, point, t)
            if not any("limit" in faces for faces in domain.faces):
                return own, shift
            room = room.minimum(own)
            within = within.minimum(own - shift)
        return room, room - within

    def _extended(self, function: Callable[..., Node], point: Vector, t: Node) -> tuple[Node, Node]:
        """l(y) = 2 l(c) - l(2 c - y), and l(y) - l(c), where c is the nearest state in the box."""
        domain = self.problem.domain
        inside = domain.confined(point)
        found = function(inside, t=t)
        is_beyond = filled(point, 0) > 0
        for axis in domain.open_axes:
            is_beyond |= point[axis] != inside[axis]
        mirrored = domain.confined(2 * inside - point)
        shift = when(is_beyond, lambda _: found - function(mirrored, t=t), filled(point, 0))
        return found + shift, shift


@dataclass(frozen=True, eq=False)
class SafetyModel(EquationModel):
    """Beyond an open face the flow is that of the nearest state in the box."""

    functions: ReachAvoid

    def integrator(self, barrier: Barrier | None = None) -> Integrator:
        return Integrator(self.problem, watch=self.functions, passes_faces=True)

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        arrival, extremes = self.integrator().advance(at, self.time_step)
        notes = {OVERSHOOT: extremes.shift}
        notes |= {LEAST_CLEARANCE: extremes.least} if self.problem.has_limits else {}
        notes |= {REACHED: extremes.reached} if self.problem.target.is_given else {}
        nothing = at.x.new_zeros(1).expand(len(at.x))
        return Outcomes(nothing, 1 + nothing[:, None], arrival.states[:, None], notes=notes)
