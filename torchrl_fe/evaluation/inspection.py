"""What a check observes of each trajectory: whether it keeps the hard constraints, and how often a wall holds it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchrl_fe.evaluation.adversary import worst_case
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.trees import Vector
from torchrl_fe.simulation.closed_loop import Observer, Trajectory
from torchrl_fe.simulation.integrator import Integrator
from torchrl_fe.simulation.limits import FAR, Limits
from torchrl_fe.simulation.plants import Move
from torchrl_fe.simulation.time_steps import TimeStep
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import UserFunction

_VERTICES = 1 << 14  # of the mesh whose cells are the unit of clearance
_ROUNDING = 1e-4  # cells
_LOOKS = 8  # in each step of an equation


class Findings(NamedTuple):
    """The notes of a trajectory."""

    least_clearance: Any
    steps_on_a_wall: Any = 0.0


def limits_of(
    problem: Problem, device: torch.device, final: UserFunction | None = None, horizon: float | None = None
) -> Limits | None:
    """Its hard constraints, in units that do not hang on any solver's mesh."""
    mesh = KuhnMesh(problem.domain, min(64, int(_VERTICES ** (1 / problem.domain.dimension))), device)
    return Limits.on(problem, mesh, final or UserFunction("final_clearance", None), horizon)


@dataclass(frozen=True)
class Inspector(Observer):
    """Reads the clearance at the end of each step, and for an equation on the way too."""

    limits: Limits | None
    dt: float
    horizon: float | None

    @classmethod
    def of(
        cls, problem: Problem, dt: float, horizon: float | None, final: UserFunction, device: torch.device
    ) -> Self:
        return cls(limits_of(problem, device, final, horizon), dt, horizon)

    def begin(self, x: Vector, t: Node) -> Findings:
        return Findings(FAR if self.limits is None else self.limits.at(x, t))

    def update(self, notes: Findings, at: Inputs, move: Move) -> Findings:
        least = notes.least_clearance
        if self.limits is not None:
            problem = self.limits.problem
            least = least.minimum(self.limits.at(move.next_state, at.t + self.dt))
            if problem.dynamics.is_given:  # any of the disturbances could have come
                least = least.minimum(worst_case(problem, at, self._on_the_way)[0])
        return Findings(least, notes.steps_on_a_wall + move.touched_a_wall)

    def finds_a_violation(self, trajectory: Trajectory) -> Tensor:
        """`[B]`, for trajectories that have run to any horizon."""
        least = trajectory.notes.least_clearance
        if self.limits is not None and self.horizon is not None:
            at_the_end = self.limits.at_the_end(
                self.limits.problem.domain.confined(trajectory.x), self.horizon
            )
            least = least.where(trajectory.ended, least.minimum(at_the_end))
        return (least < -_ROUNDING) | (trajectory.total == -torch.inf)

    def _on_the_way(self, at: Inputs) -> Node:
        limits = self.limits
        assert limits is not None
        problem = limits.problem
        at = at._replace(x=problem.domain.confined(at.x))
        if problem.switch.is_given:
            at = at._replace(x=problem.switch.through(problem.switched, at)[0])
        least = Integrator(problem, watch=limits).follow(at, TimeStep(self.dt, _LOOKS)).notes.least
        if problem.jumps.is_given:  # any that could have come, since the simulator holds them back
            inside = at._replace(x=problem.domain.confined(at.x))
            for rate, landing in zip(*problem.jumps.through(problem.jumps_from, inside), strict=True):
                least = least.minimum(limits.at(landing, at.t).where(rate > 0, FAR))
        return least
