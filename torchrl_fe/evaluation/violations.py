"""Whether trajectories kept to a problem's hard constraints."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.flows import Equation
from torchrl_fe.models.limits import FAR, Limits
from torchrl_fe.models.time_steps import TimeStep
from torchrl_fe.models.user_functions import clearance_function
from torchrl_fe.models.watching import least_clearance
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.problems.control import ControlProblem, equation_of
from torchrl_fe.problems.system import System

_VERTICES = 1 << 14  # of the mesh whose cells are the unit of clearance
_ROUNDING = 1e-4  # cells
_PAIRS = 1 << 16  # of a trajectory and a step, at a time
_LOOKS = 8  # in each step of an equation


@dataclass(frozen=True)
class Inspector:
    """Looks at the end of each step, and for an equation on the way too."""

    problem: ControlProblem | System
    limits: Limits
    dt: float
    horizon: float | None

    @classmethod
    def of(
        cls, policy: Policy, problem: ControlProblem | System, dt: float, final_clearance: Any
    ) -> Self | None:
        """None if there is no constraint."""
        domain = problem.domain
        dtype = getattr(problem, "dtype", torch.float64)
        mesh = KuhnMesh(domain, min(64, int(_VERTICES ** (1 / domain.dimension))), policy.device)
        always = clearance_function("clearance", problem.clearance, dtype)
        limits = Limits.on(
            mesh, always, clearance_function("final_clearance", final_clearance, dtype), policy.horizon
        )
        return None if limits is None else cls(problem, limits, dt, policy.horizon)

    def finds_a_violation(self, run: Trajectories) -> Tensor:
        """`[B]`, for trajectories from time 0."""
        states = run.states.double()
        least = self.limits.at(states[:, 0], 0.0)
        problem = self.problem if self.problem.adversary is None else self.problem.jointly()
        equation = equation_of(problem) if isinstance(problem, ControlProblem) else None
        is_timed = self.limits.clearance.takes_time or (equation is not None and equation.is_timed)
        taken = torch.arange(run.actions.shape[1], device=states.device) < run.lengths[:, None]
        rooms = torch.full_like(run.rewards, torch.inf)
        size = 1 if is_timed else _PAIRS // len(states) + 1
        for first in range(0, int(run.lengths.max()), size):
            part = slice(first, first + size)
            steps = (field[:, part][taken[:, part]] for field in (states[:, :-1], run.actions, states[:, 1:]))
            rooms[:, part][taken[:, part]] = self._rooms(equation, first * self.dt, *steps)
        least = least.minimum(rooms.amin(1))
        if self.horizon is not None:
            last = self.problem.domain.confine_(states[:, -1].clone())
            least = least.where(run.terminated, least.minimum(self.limits.at_the_end(last, self.horizon)))
        return (least < -_ROUNDING) | (run.returns == -torch.inf)

    def _rooms(
        self, equation: Equation | None, t: float, starts: Tensor, actions: Tensor, ends: Tensor
    ) -> Tensor:
        rooms = self.limits.at(ends, t + self.dt)
        if equation is None:
            return rooms
        adversary = self.problem.adversary
        if adversary is None:
            return rooms.minimum(self._on_the_way(equation, t, starts, actions))
        pairs = adversary.joint(actions[:, None]).flatten(0, 1)  # any of them could have come
        under_each = self._on_the_way(equation, t, starts.repeat_interleave(len(adversary), 0), pairs)
        return rooms.minimum(under_each.view(-1, len(adversary)).amin(1))

    def _on_the_way(self, equation: Equation, t: float, starts: Tensor, actions: Tensor) -> Tensor:
        rooms = torch.full_like(starts[:, 0], FAR)
        starts = equation.at(t).switched(equation.domain.confine_(starts), actions)[0]
        if (
            equation.jumps.function is not None
        ):  # any that could have come, since the simulator holds them back
            rates, landings = equation.at(t).jumps_from(equation.domain.confine_(starts.clone()), actions)
            rooms = rooms.minimum(
                self.limits.at(landings.flatten(0, 1), t).view_as(rates).where(rates > 0, FAR).amin(1)
            )
        return rooms.minimum(
            least_clearance(equation, self.limits, starts, actions, t, TimeStep(self.dt, _LOOKS))[0]
        )
