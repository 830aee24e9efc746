"""What following a policy gives, in its own model or in the user's system."""

from dataclasses import dataclass, field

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
    """One trajectory for each initial state. Past its end it keeps its last state and action, and earns 0.

    The first three fields are None if they were not recorded.
    """

    states: Tensor  # [..., T + 1, d]
    actions: Tensor  # [..., T] or [..., T, c]
    rewards: Tensor  # [..., T]: what each step paid, its terminal reward included
    returns: Tensor  # [...]
    lengths: Tensor  # [...]: steps taken
    terminated: Tensor  # [...]
    final_states: Tensor  # [..., d]
    untraced: dict[str, str] = field(default_factory=dict)  # the functions that were not compiled, and why


class PlanRecorder:
    """Accumulates the steps of a plan without ever waiting for the device."""

    def __init__(self, starts: Tensor, action_set: Tensor, steps: int) -> None:
        count = len(starts)
        per_step = 8 * (starts.shape[1] + action_set[0].numel() + 4)
        work = f"recording {count:,} trajectories of {steps:,} steps"
        require_memory(count * steps * per_step, starts.device, work, "pass the initial states in parts")
        self._states = [starts]
        self._steps: list[tuple[Tensor, ...]] = []
        self.running = starts.new_ones(count, dtype=torch.bool)

    @property
    def current(self) -> Tensor:
        return self._states[-1]

    def add(self, actions: Tensor, arrivals: Tensor, rewards: Tensor, discounts: Tensor) -> None:
        """One step, which ends where its discount is 0."""
        self._states.append(arrivals.where(self.running[:, None], self.current))
        self._steps.append((actions, rewards, discounts, self.running))
        self.running = self.running & (discounts != 0)

    def finish(self, batch: torch.Size) -> Trajectories:
        actions, rewards, discounts, was_running = (
            torch.stack(each, 1) for each in zip(*self._steps, strict=True)
        )
        lengths = was_running.sum(1)
        rewards = rewards.double().where(was_running, 0)
        returns = rewards[:, 0] + (discounts[:, :-1].cumprod(1) * rewards[:, 1:]).sum(1)
        latest = (was_running.cumsum(1) - 1).view(*was_running.shape, *[1] * (actions.ndim - 2))
        paths = torch.stack(self._states, 1), actions.take_along_dim(latest, 1), rewards
        fields = (*paths, returns, lengths, ~self.running, self.current)
        return Trajectories(*(each.reshape(batch + each.shape[1:]) for each in fields))  # type: ignore[arg-type]
