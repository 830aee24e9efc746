"""A system known only through a batched step function."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box, require_box
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.simulation.stepper import Stepper
from torchrl_fe.statement.disturbances import Disturbances
from torchrl_fe.statement.interval import Interval, as_actions
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.shocks import Shocks
from torchrl_fe.statement.steps import StepFunction, take_step
from torchrl_fe.statement.user_functions import require_function
from torchrl_fe.support.checks import Device, as_device, as_states
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.options import as_count, as_names


class System:
    """A step function, with what is needed to sample it and to score a policy on it.

    Args:
        step: `(x [B, d], u) -> (next x, reward, terminated)`, or a `fe.Step`. With `shocks` it takes `(x, u, w)`.
            A parameter named `t` gets the time. A reward of -inf rules the action out.
        actions: `[m]` or `[m, c]`, or a `fe.Interval`.
        domain: where to draw states. `solve_dp` and `simulator` also apply its faces.
        gamma: the discount per unit of time.
        discount_rate: in place of `gamma`, which is then exp(-discount_rate).
        shocks: what is random in a step. The attribute `step` then draws them, as `simulator()` does.
        clearance: `x -> [B]`, at least 0 wherever the state may be.
        disturbances: `[k]` or `[k, q]`, of which the worst answers each action. The step then takes `(x, u, d)`,
            or `(x, u, d, w)`. The attribute `step` and `simulator` take the one in the middle.
        starts: `[B, d]` initial states to score a policy from.
    """

    def __init__(
        self,
        step: StepFunction,
        actions: Any,
        domain: Box,
        gamma: float | None = None,
        *,
        discount_rate: float | None = None,
        shocks: Shocks | None = None,
        clearance: Callable[..., Tensor] | None = None,
        disturbances: Any = None,
        starts: Any = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        require_function("step", step)
        require_box(domain)
        if not isinstance(shocks, Shocks | None):
            raise ValueError(f"shocks must be a fe.Shocks(values, probabilities), got {shocks!r:.80}")
        if clearance is not None:
            require_function("clearance", clearance)
        self.actions = as_actions(actions)
        Disturbances(disturbances).require_felt_by("step", step, 2 + (shocks is not None))
        self._stated = step
        self.disturbances = disturbances
        self.domain = domain
        self.shocks = shocks
        self.clearance = clearance
        self.is_random = shocks is not None
        self.state_names = as_names("state_names", state_names, domain.dimension)
        self.discount = Discount.stated(gamma, discount_rate)
        self.gamma = self.discount.gamma
        self.starts = None if starts is None else as_states("starts", starts, domain.dimension, "cpu")[0]
        self.step = step
        if shocks is not None:
            self.step = self.simulator()
        elif disturbances is not None:
            self.step = self.as_problem().step

    @property
    def timed_functions(self) -> list[str]:
        """The names of those that take `t`."""
        return self.as_problem().timed_functions

    def require_plain(self, method: str, remedy: str) -> None:
        """Raise if it has what a log of its steps cannot show."""
        self.as_problem().require_plain(method, remedy)

    def simulator(self, seed: int = 0) -> Stepper:
        """A step function for `fe.rollout`, which draws the shocks and applies the faces of the box."""
        return Stepper(copy.copy(self).as_problem, seed)

    def as_problem(self, backend: str = "auto", horizon: float | None = None) -> Problem:
        """The record that the library reads, with nothing traced yet."""
        disturbances = None if self.disturbances is None else Disturbances(self.disturbances)
        functions: dict[str, Any] = {"step": self._stated, "clearance": self.clearance}
        return Problem.of(
            self.domain,
            self.actions,
            self.discount,
            disturbances,
            self.shocks,
            backend=backend,
            horizon=horizon,
            **functions,
        )

    @ignoring_the_default_device
    def sample(self, count: int, seed: int = 0, device: Device = None) -> Transitions:
        """One step from each of `count` uniform states, taking the actions in turn, or drawn from an interval.

        Steps whose action is ruled out are left out.
        """
        if timed := self.timed_functions:
            raise ValueError(f"{timed[0]} takes the time, which a sample has none of; use fe.rollout")
        count = as_count("count", count)
        device = as_device(device or "cpu")
        require_memory(count * 80 * self.domain.dimension, device, f"sampling {count:,} steps", "take fewer")
        generator = torch.Generator().manual_seed(as_count("seed", seed, least=0))
        states = self.domain.sample(count, generator).to(device)
        if isinstance(self.actions, Interval):
            actions = self.actions.sample(count, generator).to(device)
        else:
            actions = self.actions[torch.arange(count) % len(self.actions)].to(device)
        step = take_step(self.step if self.shocks is None else self.simulator(seed + 1), states, actions)
        possible = step.rewards != -math.inf
        fields: Any = [
            field if field is None or possible.all() else field[possible]
            for field in (states, actions, *step)
        ]
        named = dict(zip(step._fields, fields[2:], strict=True))
        return Transitions(*fields[:2], **named, state_names=self.state_names)
