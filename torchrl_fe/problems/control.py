"""The problem of Munos (1996), section 2."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box, require_box
from torchrl_fe.models.actions import as_action_set
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.models.flows import Equation
from torchrl_fe.models.simulator import Simulator
from torchrl_fe.models.user_functions import UserFunction, require_function
from torchrl_fe.support.checks import as_names, as_states, require_choice
from torchrl_fe.support.copying import rebuilt
from torchrl_fe.support.discounting import Discount


class ControlProblem:
    """Maximise the integral of gamma**t r(x, u), plus gamma**t R(x) if the trajectory ends.

    The functions take batches, `x` `[B, d]` and `u` `[B]` or `[B, c]`, always with `x` inside the box.

    Args:
        dynamics: `(x, u) -> dx/dt [B, d]`.
        actions: `[m]` or `[m, c]`.
        domain: the box, and what its faces do.
        gamma: the discount per unit of time. 1 needs a horizon when solving.
        running_reward: r, `(x, u) -> [B]`, per unit of time; 0 if not given.
        terminal_reward: R, `x -> [B]`, paid at an exit or in the terminal set; 0 if not given.
        is_terminal: `x -> bool [B]`, true inside targets and obstacles.
        noise: sigma, `(x, u) -> [B, d, q]`, for dx = f dt + sigma dW.
        allowed: `x -> bool [B, m]`, the actions that may be taken. Acting then needs it too.
        dtype: the float type that the functions get.
        starts: `[B, d]` initial states to score a policy from.
    """

    def __init__(
        self,
        dynamics: Callable[[Tensor, Tensor], Tensor],
        actions: Any,
        domain: Box,
        gamma: float,
        running_reward: Callable[[Tensor, Tensor], Tensor] | None = None,
        terminal_reward: Callable[[Tensor], Tensor] | None = None,
        is_terminal: Callable[[Tensor], Tensor] | None = None,
        *,
        noise: Callable[[Tensor, Tensor], Tensor] | None = None,
        allowed: Allowed | None = None,
        dtype: torch.dtype = torch.float64,
        starts: Any = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        require_box(domain)
        require_choice("dtype", dtype, (torch.float32, torch.float64))
        require_function("dynamics", dynamics)
        self.dynamics = dynamics
        self.running_reward = running_reward
        self.terminal_reward = terminal_reward
        self.is_terminal = is_terminal
        self.noise = noise
        self.allowed = allowed
        for name in ("running_reward", "terminal_reward", "is_terminal", "noise", "allowed"):
            if getattr(self, name) is not None:
                require_function(name, getattr(self, name))
        self.actions = as_action_set(actions, "cpu")
        self.domain = domain
        self.dtype = dtype
        self.gamma = Discount.of(gamma).gamma
        self.starts = None if starts is None else as_states("starts", starts, domain.dimension, "cpu")[0]
        self.state_names = as_names("state_names", state_names, domain.dimension)

    def replace(self, **changes: Any) -> Self:
        """A copy with some constructor arguments changed."""
        return rebuilt(self, ControlProblem, changes)

    def simulator(self, dt: float, substeps: int | None = None, seed: int = 0) -> Simulator:
        """A step function for `fe.rollout` that holds each action for `dt`, or until the trajectory ends."""
        return Simulator(equation_of(self), dt, substeps, seed)


def equation_of(problem: ControlProblem) -> Equation:
    """The problem as the models take it."""
    dimension = problem.domain.dimension

    def checked(name: str, *shape: int | None) -> UserFunction:
        return UserFunction(name, getattr(problem, name), shape, problem.dtype, name == "is_terminal")

    return Equation(
        problem.domain,
        problem.actions,
        Discount.of(problem.gamma),
        dynamics=checked("dynamics", dimension),
        running_reward=checked("running_reward"),
        terminal_reward=checked("terminal_reward"),
        is_terminal=checked("is_terminal"),
        noise=checked("noise", dimension, None),
    )
