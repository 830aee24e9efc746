"""Runs a policy one step after another."""

from typing import Any, Protocol

import torch
from torch import Tensor

from torchrl_fe.laws.memory import Memory
from torchrl_fe.support.checks import as_flags, as_floats, as_states, as_tensor


class Actor(Protocol):
    """What a runner and the adapters need of a policy."""

    actions: Tensor
    action_names: list[str] | None
    action_space: Any
    observed: int
    memory: Memory | None
    horizon: float | None

    @property
    def steps(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def is_continuous(self) -> bool: ...

    def act(self, x: Any, t: Any = 0) -> Tensor: ...


def time_of_step(policy: Actor, steps: Any) -> Any:
    """The policy's time after so many steps of an environment."""
    return 0 if policy.horizon is None else steps * (policy.horizon / policy.steps)


class Runner:
    """A policy with what it must keep between steps: its history, and the clock of a horizon."""

    def __init__(self, policy: Actor, kept: tuple[Any, ...] | None = None) -> None:
        self.policy = policy
        self._steps: Tensor | None = None
        self._remembered = torch.empty(0)
        self._asked: Tensor | None = None
        if kept is not None:
            self._steps, self._remembered = (as_tensor("state", each, policy.device) for each in kept)

    def kept(self) -> tuple[Any, ...]:
        """All that it keeps, as arrays, from which another runner can go on."""
        assert self._steps is not None
        return self._steps.cpu().numpy(), self._remembered.cpu().numpy()

    def reset(self, which: Any = None) -> None:
        """Start a new episode: in all of the batch, or where the mask `which` is true."""
        if which is None or self._steps is None:
            self._steps = self._asked = None
            return
        fresh = as_flags("which", which, self.policy.device).flatten().expand(self._steps.numel())
        self._steps = self._steps.masked_fill(fresh.view_as(self._steps), 0)
        self._remembered = self._remembered.masked_fill(fresh[:, None], 0)

    def act(self, x: Any, applied: Any = None) -> Tensor:
        """The action for the next observation `[d]`, or for a batch of them from episodes side by side.

        Args:
            applied: the action that the system really got at the last step, if it was not this policy's. On the
                first call it is the action in force, from which a policy with a history takes over without a bump.
        """
        policy = self.policy
        memory = policy.memory
        observations, batch = as_states("x", x, policy.observed, policy.device)
        if self._steps is None:
            self._steps = torch.zeros(batch, dtype=torch.float64, device=policy.device)
            self._remembered = self._steps.new_zeros(len(observations), 1 if memory is None else memory.size)
        if batch != self._steps.shape:
            raise ValueError(
                f"x is a batch of {list(batch)}, after one of {list(self._steps.shape)}; call reset"
            )
        if memory is not None and applied is not None:
            self._remember_applied(memory, observations, applied)
        states = observations if memory is None else memory.state(observations, self._remembered)
        steps = self._steps.flatten()
        actions = policy.act(states, time_of_step(policy, steps[0] if len(steps) == 1 else steps))
        if memory is not None:
            self._remembered = memory.after(observations, actions, self._remembered)
            self._asked = actions.reshape(len(actions), -1).clone()
        self._steps = self._steps + 1
        return actions.reshape(batch + actions.shape[1:])

    __call__ = act

    def _remember_applied(self, memory: Memory, observations: Tensor, applied: Any) -> None:
        taken = as_floats("applied", applied, observations.device).double()
        count, width = len(observations), len(memory.rest)
        if taken.numel() not in (width, count * width):
            raise ValueError(f"applied has shape {list(taken.shape)}; give one action, or one for each of x")
        taken = taken.reshape(-1, width).expand(count, width)
        last = self._remembered[:, 1 + memory.observed : 1 + memory.width]
        # An integrator remembers more than it asked for, which only another action may overwrite.
        is_own = torch.zeros_like(taken, dtype=torch.bool)
        if self._asked is not None and memory.integrator is not None:
            is_own = taken.float() == self._asked.float()
        last.copy_(last.where(is_own, taken))
        has_begun = self._remembered[:, :1] > 0
        self._remembered = self._remembered.where(has_begun, memory.resting_at(observations, taken))
