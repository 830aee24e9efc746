"""What following a policy gives, in its own model or in the user's system."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.support.memory import require_memory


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


class Recorder:
    """Accumulates a batch of trajectories step by step, without ever waiting for the device."""

    def __init__(self, starts: Tensor, action_set: Tensor, steps: int) -> None:
        count = len(starts)
        per_step = 8 * (starts.shape[1] + action_set[0].numel() + 1)
        work = f"recording {count:,} trajectories of {steps:,} steps"
        require_memory(count * steps * per_step, starts.device, work, "pass the initial states in parts")
        self._states = starts.new_empty(steps + 1, *starts.shape)
        self._actions = action_set.new_empty(steps, count, *action_set.shape[1:])
        self._rewards = starts.new_zeros(steps, count, dtype=torch.float64)
        self._returns = starts.new_zeros(count, dtype=torch.float64)
        self._discounts = torch.ones_like(self._returns)
        self._lengths = starts.new_zeros(count, dtype=torch.long)
        self._states[0] = starts
        self._taken = 0
        self.running = starts.new_ones(count, dtype=torch.bool)

    @property
    def current(self) -> Tensor:
        return self._states[self._taken]

    def add(
        self, actions: Tensor, arrivals: Tensor, paid: Tensor, worth: Tensor, discounts: Tensor, ends: Tensor
    ) -> None:
        """Record one step. `worth` and `discounts` are as `step_worth` gives them."""
        running = self.running
        step = self._taken
        self._states = self._states.to(torch.promote_types(self._states.dtype, arrivals.dtype))
        self._states[step + 1] = arrivals.where(running[:, None], self._states[step])
        per_action = running if actions.ndim == 1 else running[:, None]
        self._actions[step] = actions.where(per_action, self._actions[step - 1]) if step else actions
        self._rewards[step] = paid.where(running, 0)
        self._returns += (self._discounts * worth).where(running, 0)
        self._discounts *= discounts
        self._lengths += running
        self.running = running & ~ends
        self._taken = step + 1

    def pay_at_the_end(self, rewards: Tensor) -> None:
        """Add a final reward to the last step of the trajectories that are still running."""
        self._rewards[self._taken - 1] += rewards.where(self.running, 0)
        self._returns += (self._discounts * rewards).where(self.running, 0)

    def finish(self, batch: torch.Size) -> Trajectories:
        self._states[self._taken + 1 :] = self.current
        self._actions[self._taken :] = self._actions[self._taken - 1]
        paths = (path.transpose(0, 1) for path in (self._states, self._actions, self._rewards))
        fields = (*paths, self._returns, self._lengths, ~self.running)
        return Trajectories(*(field.reshape(batch + field.shape[1:]) for field in fields))
