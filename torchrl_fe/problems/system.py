"""A system known only through a batched step function."""

from collections.abc import Sequence
from typing import Any

import torch

from torchrl_fe.geometry.box import Box, require_box
from torchrl_fe.models.interval import Interval, as_actions
from torchrl_fe.models.steps import StepFunction, take_step
from torchrl_fe.models.user_functions import require_function
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.support.checks import Device, as_count, as_device, as_names, as_states
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.memory import require_memory


class System:
    """A step function, with what is needed to sample it and to score a policy on it.

    Args:
        step: `(x [B, d], u) -> (next x, reward, terminated)`, or a `fe.Step`.
        actions: `[m]` or `[m, c]`, or a `fe.Interval`.
        domain: where to draw states.
        gamma: the discount per unit of time.
        discount_rate: in place of `gamma`, which is then exp(-discount_rate).
        starts: `[B, d]` initial states to score a policy from.
    """

    is_random = False

    def __init__(
        self,
        step: StepFunction,
        actions: Any,
        domain: Box,
        gamma: float | None = None,
        *,
        discount_rate: float | None = None,
        starts: Any = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        require_function("step", step)
        require_box(domain)
        self.step = step
        self.domain = domain
        self.state_names = as_names("state_names", state_names, domain.dimension)
        self.actions = as_actions(actions)
        self.discount = Discount.stated(gamma, discount_rate)
        self.gamma = self.discount.gamma
        self.starts = None if starts is None else as_states("starts", starts, domain.dimension, "cpu")[0]

    def sample(self, count: int, seed: int = 0, device: Device = None) -> Transitions:
        """One step from each of `count` uniform states, taking the actions in turn, or drawn from an interval."""
        count = as_count("count", count)
        device = as_device(device or "cpu")
        require_memory(count * 80 * self.domain.dimension, device, f"sampling {count:,} steps", "take fewer")
        generator = torch.Generator().manual_seed(as_count("seed", seed, least=0))
        states = self.domain.sample(count, generator).to(device)
        if isinstance(self.actions, Interval):
            actions = self.actions.sample(count, generator).to(device)
        else:
            actions = self.actions[torch.arange(count) % len(self.actions)].to(device)
        step = take_step(self.step, states, actions)
        return Transitions(states, actions, **step._asdict(), state_names=self.state_names)
