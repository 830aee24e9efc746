"""A system known only through a batched step function."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box, require_box
from torchrl_fe.models.disturbances import adversary_of
from torchrl_fe.models.interval import Interval, as_actions, levels_and_interval
from torchrl_fe.models.shocks import Shocks
from torchrl_fe.models.stepper import Stepper
from torchrl_fe.models.steps import StepFunction, take_step
from torchrl_fe.models.user_functions import require_function, takes_time
from torchrl_fe.problems.transitions import Transitions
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
        self.adversary = adversary_of(disturbances, self.actions)
        if self.adversary is not None:
            self.adversary.require_felt_by("step", step, 2 + (shocks is not None))
        self._stated = step
        self.transition = (
            step if self.adversary is None else self.adversary.when_calm(step, 2 + (shocks is not None))
        )
        self.domain = domain
        self.shocks = shocks
        self.clearance = clearance
        self.is_random = shocks is not None
        self.step = self.transition if shocks is None else self.simulator()
        self.state_names = as_names("state_names", state_names, domain.dimension)
        self.discount = Discount.stated(gamma, discount_rate)
        self.gamma = self.discount.gamma
        self.starts = None if starts is None else as_states("starts", starts, domain.dimension, "cpu")[0]

    @property
    def timed_functions(self) -> list[str]:
        """The names of those that take `t`."""
        counts = {
            "step": (self.transition, 2 + (self.shocks is not None)),
            "probabilities": (self.shocks and self.shocks.probabilities, 2),
            "clearance": (self.clearance, 1),
        }
        return [name for name, (function, count) in counts.items() if takes_time(function, count)]

    @property
    def has_limits(self) -> bool:
        return self.domain.has_limits or self.clearance is not None

    def jointly(self) -> "System":
        """The system whose actions are each action and disturbance side by side."""
        adversary = self.adversary
        assert adversary is not None
        shocks = self.shocks
        if shocks is not None and callable(shocks.probabilities):
            shocks = Shocks(shocks.values, adversary.on_joint_actions(shocks.probabilities))
        step = adversary.on_joint_actions(self._stated, 2 + (shocks is not None))
        actions = adversary.joint(levels_and_interval(self.actions)[0])
        return System(step, actions, self.domain, self.discount, shocks=shocks, clearance=self.clearance)  # type: ignore[arg-type]

    def simulator(self, seed: int = 0) -> Stepper:
        """A step function for `fe.rollout`, which draws the shocks and applies the faces of the box."""
        return Stepper(self.transition, self.domain, self.shocks, bool(self.timed_functions), seed)

    def require_plain(self, method: str, remedy: str) -> None:
        """Raise if it has what a log of its steps cannot show."""
        found = {
            "dependence on t": self.timed_functions,
            "limits": self.has_limits,
            "disturbances": self.adversary,
        }
        for feature in (feature for feature, is_there in found.items() if is_there):
            raise ValueError(f"{method} cannot honour the system's {feature}; {remedy}")

    @ignoring_the_default_device
    def sample(self, count: int, seed: int = 0, device: Device = None) -> Transitions:
        """One step from each of `count` uniform states, taking the actions in turn, or drawn from an interval.

        Steps whose action is ruled out are left out.
        """
        if self.timed_functions:
            raise ValueError(
                f"{self.timed_functions[0]} takes the time, which a sample has none of; use fe.rollout"
            )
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
