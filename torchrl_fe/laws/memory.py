"""Earlier observations and actions, as part of the state."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.kernels.metric import Metric


@dataclass(frozen=True)
class Memory:
    """What is remembered is `[B, size]`: a 1, then the last observation and action, then those before them.

    It is all zeros at the start of an episode, which is taken to follow a rest.

    The full state is the observation, and for each step back its change over that step and the action. A policy's
    state is the observation and the `kept` columns of the rest.
    """

    steps: int
    periods: tuple[float, ...]  # of the observed variables
    rest: tuple[float, ...]  # the action that is assumed before an episode
    kept: tuple[int, ...]  # places in the full state

    @classmethod
    def from_settings(cls, saved: dict[str, Any]) -> Self:
        return cls(saved["steps"], *(tuple(saved[name]) for name in ("periods", "rest", "kept")))

    @property
    def observed(self) -> int:
        return len(self.periods)

    @property
    def width(self) -> int:
        """Of one remembered step."""
        return self.observed + len(self.rest)

    @property
    def size(self) -> int:
        return 1 + self.steps * self.width

    @cached_property
    def _metric(self) -> Metric:
        return Metric((1.0,) * self.observed, self.periods)

    def state(self, observations: Tensor, remembered: Tensor) -> Tensor:
        """What the policy acts on."""
        past = self._past(observations, remembered)
        path = torch.cat([observations[:, None].double(), past[..., : self.observed]], 1)
        full = torch.cat([self._metric.wrap(-path.diff(dim=1)), past[..., self.observed :]], 2)
        earlier = full.flatten(1)[:, [place - self.observed for place in self.kept]]
        return torch.cat([observations, earlier.to(observations.dtype)], 1)

    def after(self, observations: Tensor, actions: Tensor, remembered: Tensor) -> Tensor:
        """What is remembered once these actions are taken."""
        older = self._past(observations, remembered)[:, :-1].flatten(1)
        taken = actions.reshape(len(actions), -1).double()
        return torch.cat([torch.ones_like(taken[:, :1]), observations.double(), taken, older], 1)

    def names(self, observed: list[str]) -> list[str]:
        """Of the variables of a policy's state."""
        actions = ["action"] if len(self.rest) == 1 else [f"action {c}" for c in range(len(self.rest))]
        full = list(observed)
        for back in range(1, self.steps + 1):
            full += [
                f"{name} ({back} back)" for name in (*(f"change of {each}" for each in observed), *actions)
            ]
        return [*observed, *(full[place] for place in self.kept)]

    def _past(self, observations: Tensor, remembered: Tensor) -> Tensor:
        rest = [torch.full_like(remembered[:, :1], number) for number in self.rest]
        resting = torch.cat([observations.double(), *rest], 1)
        past = remembered[:, 1:].unflatten(1, (self.steps, self.width))
        return past.where(remembered[:, :1, None] > 0, resting[:, None])
