"""Action constraints, `allowed(x [B, d]) -> bool [B, m]`, and the one wrapper that puts them on a model."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.models.base import Barrier, Model, ModelWrapper, Outcomes
from torchrl_fe.statement.actions import places_in
from torchrl_fe.statement.user_functions import call_on_batch, require_function, with_time
from torchrl_fe.support.checks import as_tensor
from torchrl_fe.support.tracing import seldom_any

Allowed = Callable[..., Tensor]

# Notes of a constrained model.
PERMITTED = "permitted"
UNCONSTRAINED_REWARDS = "unconstrained rewards"


@dataclass(frozen=True, eq=False)
class Constrained(ModelWrapper):
    """A model in which actions that are not `allowed` are ruled out.

    With `on_the_way`, so is an action that passes through a state where it is not allowed.
    """

    model: Model
    allowed: Allowed
    on_the_way: bool = False

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        outcomes = self.model.outcomes(states, actions, t, self._forbids if self.on_the_way else barrier)
        mask = permitted(self.allowed, states, len(self.actions), t)[:, self._columns(actions, states.device)]
        mask = mask.repeat_interleave(self.disturbance_count, 1)
        relaxed = self.model.relaxed
        fallback = None if relaxed is None else lambda: relaxed.outcomes(states, actions, t).rewards
        notes = {**outcomes.notes, PERMITTED: mask, UNCONSTRAINED_REWARDS: outcomes.rewards}
        return outcomes._replace(rewards=rule_out(outcomes.rewards, mask, fallback), notes=notes)

    def _columns(self, actions: Tensor, device: torch.device) -> Tensor:
        return places_in(self.actions.to(device), actions.to(device))

    def _forbids(self, states: Tensor, held: Tensor) -> Tensor:
        mask = permitted(self.allowed, states, len(self.actions))
        levels = self.actions.to(held).reshape(len(self.actions), -1)
        return ((held.reshape(len(held), 1, -1) == levels).all(2) & ~mask).any(1)


def permitted(allowed: Allowed, states: Tensor, action_count: int, t: float | Tensor = 0.0) -> Tensor:
    """The user's mask at these states, checked."""
    require_function("allowed", allowed)
    answer = call_on_batch("allowed", with_time(allowed, 1, t), states.contiguous().clone())
    mask = as_tensor("the result of allowed", answer, states.device)
    if mask.dtype != torch.bool or mask.shape != (len(states), action_count):
        raise ValueError(
            f"allowed returned {mask.dtype} of shape {list(mask.shape)}; it must return booleans of shape "
            f"[{len(states)}, {action_count}], with columns in the order of the actions"
        )
    return mask


def rule_out(scores: Tensor, mask: Tensor, relaxed: Callable[[], Tensor] | None) -> Tensor:
    """`scores` `[B, m]`, with -inf outside the mask.

    A model's own rule gives way where it would leave no allowed action: `relaxed` gives the scores without it.
    """
    scores = scores.where(mask, -math.inf)
    if relaxed is None:
        return scores
    is_stuck = (scores.amax(1, keepdim=True) == -math.inf) & mask.any(1, keepdim=True)
    return relaxed().where(is_stuck & mask, scores) if seldom_any(is_stuck, is_an_error=False) else scores


def on_observations(allowed: Allowed | None, observed: int) -> Allowed | None:
    """The user's function, for states in which a history follows so many observed variables."""
    return None if allowed is None else lambda states: allowed(states[:, :observed])
