"""What following a policy gives, in its own model or in the user's system."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.support.memory import require_memory

_USUAL = (0, 0, 0, 0, 1, 0)  # of what is noted for a step; the fifth is its duration
_BLOCK = 32  # steps
_ENTRIES_PER_CPU_BLOCK = 1 << 15  # so that a block stays in the cache


@dataclass(frozen=True)
class Returns:
    """The returns of some episodes."""

    returns: Tensor  # one for each episode

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std(correction=0))


@dataclass(frozen=True)
class Trajectories:
    """One trajectory for each initial state. Past its end it keeps its last state and action, and earns 0."""

    states: Tensor  # [..., T + 1, d]
    actions: Tensor  # [..., T] or [..., T, c]
    rewards: Tensor  # [..., T]: what each step paid, its terminal reward included
    returns: Tensor  # [...]
    lengths: Tensor  # [...]: steps taken
    terminated: Tensor  # [...]


def _stacked(column: tuple[Tensor | None, ...], usual: float) -> Any:
    """None if no step gave it. Otherwise one that did not has the usual value."""
    given = next((each for each in column if each is not None), None)
    if given is None:
        return None
    return torch.stack([torch.full_like(given, usual) if each is None else each for each in column])


class Recorder:
    """Accumulates a batch of trajectories without ever waiting for the device.

    A step only notes where it led. What it earned is added up later, for a block of steps at once.
    """

    def __init__(self, starts: Tensor, action_set: Tensor, steps: int) -> None:
        count = len(starts)
        per_step = 8 * (starts.shape[1] + action_set[0].numel() + 1)
        work = f"recording {count:,} trajectories of {steps:,} steps"
        require_memory(count * steps * per_step, starts.device, work, "pass the initial states in parts")
        self.states = starts.new_empty(steps + 1, *starts.shape)
        self._actions = action_set.new_empty(steps, count, *action_set.shape[1:])
        self._rewards = starts.new_zeros(steps, count, dtype=torch.float64)
        self._returns = starts.new_zeros(count, dtype=torch.float64)
        self._discounts = torch.ones_like(self._returns)
        self._lengths = starts.new_zeros(count, dtype=torch.long)
        self.states[0] = starts
        self.taken = 0
        self.running = starts.new_ones(count, dtype=torch.bool)
        self._block = min(_BLOCK, _ENTRIES_PER_CPU_BLOCK // (count or 1) + 1) if starts.is_cpu else _BLOCK
        self._pending: list[tuple[Any, ...]] = []

    @property
    def current(self) -> Tensor:
        return self.states[self.taken]

    @property
    def is_block_full(self) -> bool:
        return len(self._pending) >= self._block or self.taken == len(self._actions)

    def add(self, actions: Tensor, arrivals: Tensor, ends: Tensor, *details: Tensor | None) -> None:
        """Record one step. Its tensors are kept until `block`, and must not change."""
        if arrivals.dtype != self.states.dtype:
            self.states = self.states.to(torch.promote_types(self.states.dtype, arrivals.dtype))
            arrivals = arrivals.to(self.states.dtype)
        torch.where(self.running[:, None], arrivals, self.current, out=self.states[self.taken + 1])
        self._pending.append((actions, self.running, ends, *details))
        self.running = self.running > ends
        self.taken += 1

    def block(self) -> list[Any]:
        """For the steps since the last block, `[steps, B]`: who was running, who ended, and each detail."""
        actions, *fields = map(_stacked, zip(*self._pending, strict=True), _USUAL)
        self._pending = []
        self._actions[self.taken - len(actions) : self.taken] = actions
        return fields

    def credit(self, was_running: Tensor, paid: Tensor, worth: Tensor, discounts: Tensor) -> None:
        """Of the last block. `worth` and `discounts` are as `step_worth` gives them."""
        self._rewards[self.taken - len(paid) : self.taken] = paid.where(was_running, 0)
        so_far = torch.cat([self._discounts[None], discounts]).cumprod(0)
        self._returns += (so_far[:-1] * worth).where(was_running, 0).sum(0)
        self._discounts = so_far[-1]
        self._lengths += was_running.sum(0)

    def pay_at_the_end(self, rewards: Tensor) -> None:
        """Add a final reward to the last step of the trajectories that are still running."""
        self._rewards[self.taken - 1] += rewards.where(self.running, 0)
        self._returns += (self._discounts * rewards).where(self.running, 0)

    def finish(self, batch: torch.Size) -> Trajectories:
        self.states[self.taken + 1 :] = self.current
        each = torch.arange(len(self._lengths), device=self._lengths.device)
        is_past = torch.arange(len(self._actions), device=each.device)[:, None] >= self._lengths
        last = self._actions[self._lengths - 1, each]
        torch.where(is_past if last.ndim == 1 else is_past[..., None], last, self._actions, out=self._actions)
        paths = (path.transpose(0, 1) for path in (self.states, self._actions, self._rewards))
        fields = (*paths, self._returns, self._lengths, ~self.running)
        return Trajectories(*(field.reshape(batch + field.shape[1:]) for field in fields))
