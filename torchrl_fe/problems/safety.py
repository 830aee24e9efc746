"""Staying clear, and reaching a target, whatever a disturbance does."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor

from torchrl_fe.geometry.box import Box, require_box
from torchrl_fe.models.disturbances import Disturbances
from torchrl_fe.models.point_sets import as_points
from torchrl_fe.models.safety import SafetyModel
from torchrl_fe.models.time_steps import TimeStep
from torchrl_fe.models.user_functions import clearance_function, require_function
from torchrl_fe.problems.control import ControlProblem, equation_of
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.copying import rebuilt
from torchrl_fe.support.options import as_names


class SafetyProblem:
    """The controller acts first, and the disturbance answers. Any function may take the time `t`.

    Args:
        dynamics: `(x, u, d) -> dx/dt [B, n]`, or `(x, u)` if there is no disturbance.
        actions: `[m]` or `[m, c]`; see `fe.points_in_box` and `fe.points_in_ball`.
        domain: a face that is "open" only ends the mesh, and a "limit" is also a failure.
        clearance: `x -> [B]`, a signed distance or the like, which must stay at 0 or more.
        disturbances: listed as the actions are. They need their centre as well as their extremes.
        target: `x -> [B]`, at least 0 in the set that must be reached.
        starts: `[B, n]` initial states to check from.
    """

    def __init__(
        self,
        dynamics: Callable[..., Tensor],
        actions: Any,
        domain: Box,
        clearance: Callable[..., Tensor] | None = None,
        disturbances: Any = None,
        target: Callable[..., Tensor] | None = None,
        *,
        starts: Any = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        require_box(domain, may_be_open=True)
        require_function("dynamics", dynamics)
        if domain.has_exits:
            raise ValueError('an "exit" is neither safe nor unsafe; make that face "open", or a "limit"')
        if clearance is None and target is None and not domain.has_limits:
            raise ValueError("give a clearance to keep, a target to reach, or both")
        self.dynamics = dynamics
        self.actions = as_points("actions", actions).double()
        self.domain = domain
        self.clearance = clearance
        self.disturbances = disturbances
        self.target = target
        self.starts = None if starts is None else as_states("starts", starts, domain.dimension, "cpu")[0]
        self.state_names = as_names("state_names", state_names, domain.dimension)
        self.adversary = Disturbances(disturbances, self.actions.shape[1:])
        self.adversary.require_felt_by("dynamics", dynamics)

    def replace(self, **changes: Any) -> Self:
        """A copy with some constructor arguments changed."""
        return rebuilt(self, SafetyProblem, changes)


def model_of(problem: SafetyProblem, time_step: TimeStep, limit_units: Sequence[float]) -> SafetyModel:
    """Of joint actions. On each axis, the room to a "limit" face is measured in `limit_units`."""
    domain = problem.domain
    walled = Box(domain.low, domain.high, "wall", domain.integer)
    adversary = problem.adversary
    moving = ControlProblem(
        adversary.on_joint_actions(problem.dynamics), adversary.joint(problem.actions), walled, 1
    )
    stated = clearance_function("clearance", problem.clearance)

    def with_limits(x: Tensor, t: Tensor | None = None) -> Tensor:
        room = domain.room_to_limits(x, limit_units)
        return (
            room if stated.function is None else room.minimum(stated.at(0.0 if t is None else float(t[0]))(x))
        )

    with_limits.takes_time = stated.takes_time  # type: ignore[attr-defined]
    return SafetyModel(
        dataclasses.replace(equation_of(moving), domain=domain),
        clearance_function("clearance", with_limits) if domain.has_limits else stated,
        clearance_function("target", problem.target),
        time_step,
    )
