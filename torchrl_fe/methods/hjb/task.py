"""What `solve_hjb` is asked to solve."""

from typing import NamedTuple

from torch import Tensor

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.methods.hjb.rest import Rest
from torchrl_fe.methods.regulation.regulator import Regulator
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import UserFunction


class EquationTask(NamedTuple):
    """An equation with the options that state its aim, and what has been found out about it so far."""

    equation: Problem
    final_reward: UserFunction
    final_clearance: UserFunction
    allowed: Allowed | None
    is_mask_timed: bool
    starts: Tensor | None
    has_own_ticks: bool = False  # whether the user placed them, perhaps for a thin obstacle
    is_average: bool = False
    rest: Rest | None = None
    regulator: Regulator | None = None
    coarser: MeshPolicy | None = None  # the solution on another mesh or of a like problem, to begin from
    usual_actions: Tensor | None = None  # of an interval that is far wider than what is used of it

    @property
    def anchor(self) -> Tensor | None:
        """The state that a mesh should have a vertex on."""
        if self.regulator is not None:
            return self.regulator.linear.centre
        return None if self.rest is None else self.rest.state

    @property
    def timed_functions(self) -> list[str]:
        return self.equation.timed_functions + ["allowed"] * self.is_mask_timed

    @property
    def has_limits(self) -> bool:
        return self.equation.has_limits or self.final_clearance.is_given

    def final_values(self, mesh: Mesh, horizon: float) -> Tensor:
        """At each vertex."""
        equation = self.equation
        states = mesh.states()
        final = self.final_reward(states, t=horizon).clone()
        ended = equation.is_terminal(states, t=horizon)
        final[ended] = equation.terminal_reward(states[ended], t=horizon)
        return final
