"""Staying clear, and reaching a target, whatever a disturbance does."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from torch import Tensor

from torchrl_fe.geometry.box import Box, require_box
from torchrl_fe.statement.disturbances import Disturbances
from torchrl_fe.statement.point_sets import as_points
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import require_function
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.copying import rebuilt
from torchrl_fe.support.discounting import NO_DISCOUNT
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
        Disturbances(disturbances).require_felt_by("dynamics", dynamics)
        Disturbances(disturbances).require_listed_for("dynamics", dynamics)

    def replace(self, **changes: Any) -> Self:
        """A copy with some constructor arguments changed."""
        return rebuilt(self, SafetyProblem, changes)

    def as_problem(self, backend: str = "auto") -> Problem:
        """The record that the library reads, with nothing traced yet."""
        functions = {name: getattr(self, name) for name in ("dynamics", "clearance", "target")}
        disturbances = Disturbances(self.disturbances)
        return Problem.of(self.domain, self.actions, NO_DISCOUNT, disturbances, backend=backend, **functions)
