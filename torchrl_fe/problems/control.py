"""The problem of Munos (1996), section 2."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box, require_box
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.simulation.simulator import Simulator
from torchrl_fe.statement.disturbances import Disturbances
from torchrl_fe.statement.interval import Interval, as_actions
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import require_function
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.copying import rebuilt
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.options import as_names, require_choice

_OPTIONAL_FUNCTIONS = (
    "running_reward",
    "terminal_reward",
    "is_terminal",
    "noise",
    "allowed",
    "clearance",
    "switch",
    "jumps",
)


class ControlProblem:
    """Maximise the integral of gamma**t r(x, u), plus gamma**t R(x) if the trajectory ends.

    The functions take batches, `x` `[B, d]` and `u` `[B]` or `[B, c]`, always with `x` inside the box.
    One that has a parameter named `t` also gets the time, `[B]`.

    Args:
        dynamics: `(x, u) -> dx/dt [B, d]`.
        actions: `[m]` or `[m, c]`, or a `fe.Interval`.
        domain: the box, and what its faces do.
        gamma: the discount per unit of time. 1 is for a horizon, or for problems that end or come to rest.
        running_reward: r, `(x, u) -> [B]`, per unit of time; 0 if not given.
        terminal_reward: R, `x -> [B]`, paid at an exit or in the terminal set; 0 if not given.
        is_terminal: `x -> bool [B]`, true inside targets and obstacles.
        discount_rate: in place of `gamma`, which is then exp(-discount_rate).
        noise: sigma, `(x, u) -> [B, d, q]`, for dx = f dt + sigma dW.
        allowed: `x -> bool [B, m]`, the actions that may be taken. Acting then needs it too.
        clearance: `x -> [B]`, at least 0 wherever the state may be.
        switch: `(x, u) -> (states [B, d], rewards [B])`, what an action changes at once, such as a mode.
        jumps: `(x, u) -> (states [B, J, d], rates [B, J])`, where the state jumps at random, and how often.
        disturbances: `[k]` or `[k, q]`, of which the worst answers each action. `dynamics` then takes `(x, u, d)`,
            and so may the other functions of `(x, u)`.
        dtype: the float type that the functions get.
        starts: `[B, d]` initial states to score a policy from.
    """

    def __init__(
        self,
        dynamics: Callable[[Tensor, Tensor], Tensor],
        actions: Any,
        domain: Box,
        gamma: float | None = None,
        running_reward: Callable[[Tensor, Tensor], Tensor] | None = None,
        terminal_reward: Callable[[Tensor], Tensor] | None = None,
        is_terminal: Callable[[Tensor], Tensor] | None = None,
        *,
        discount_rate: float | None = None,
        noise: Callable[[Tensor, Tensor], Tensor] | None = None,
        allowed: Allowed | None = None,
        clearance: Callable[..., Tensor] | None = None,
        switch: Callable[..., tuple[Tensor, Any]] | None = None,
        jumps: Callable[..., tuple[Tensor, Any]] | None = None,
        disturbances: Any = None,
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
        self.clearance = clearance
        self.switch = switch
        self.jumps = jumps
        for name in _OPTIONAL_FUNCTIONS:
            if getattr(self, name) is not None:
                require_function(name, getattr(self, name))
        self.actions = as_actions(actions)
        if allowed is not None and isinstance(self.actions, Interval):
            raise ValueError("allowed masks a list of actions; with an Interval, list some levels instead")
        self.disturbances = disturbances
        Disturbances(disturbances).require_felt_by("dynamics", dynamics)
        self.domain = domain
        self.dtype = dtype
        self.discount = Discount.stated(gamma, discount_rate)
        self.gamma = self.discount.gamma
        self.starts = None if starts is None else as_states("starts", starts, domain.dimension, "cpu")[0]
        self.state_names = as_names("state_names", state_names, domain.dimension)

    @property
    def is_random(self) -> bool:
        return self.noise is not None or self.jumps is not None

    def replace(self, **changes: Any) -> Self:
        """A copy with some constructor arguments changed."""
        if changes.keys().isdisjoint(["gamma", "discount_rate"]):
            changes["gamma"] = self.discount if self.gamma == self.discount.gamma else self.gamma
        changes.setdefault("gamma", None)
        return rebuilt(self, ControlProblem, changes)

    def simulator(self, dt: float, substeps: int | None = None, seed: int = 0) -> Simulator:
        """A step function for `fe.rollout` that holds each action for `dt`, or until the trajectory ends.

        Of any disturbances it takes the one in the middle. `fe.check` takes the worst.
        """
        return Simulator(copy.copy(self).as_problem, dt, substeps, seed)

    def as_problem(self, backend: str = "auto", horizon: float | None = None) -> Problem:
        """The record that the library reads, with nothing traced yet."""
        names = ("dynamics", *(name for name in _OPTIONAL_FUNCTIONS if name != "allowed"))
        return Problem.of(
            self.domain,
            self.actions,
            self.discount if self.gamma == self.discount.gamma else Discount.of(self.gamma),
            None if self.disturbances is None else Disturbances(self.disturbances),
            dtype=self.dtype,
            backend=backend,
            horizon=horizon,
            **{name: getattr(self, name) for name in names},
        )
