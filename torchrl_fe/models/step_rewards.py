"""A user's reward function of (x, u, next x), for steps that a model predicts."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from torchrl_fe.models.base import Barrier, Model, Outcomes
from torchrl_fe.models.predictors import Displacement, Predictor, at_sites
from torchrl_fe.statement.user_functions import call_on_batch
from torchrl_fe.support.checks import as_tensor
from torchrl_fe.support.discounting import Discount


@dataclass(frozen=True)
class StepReward:
    """What one usual step pays."""

    function: Callable[[Tensor, Tensor, Tensor], Any]
    observed: int  # the function gets only so many variables, and not a history
    takes_places: bool  # whether actions stand for words, and so stay whole numbers
    duration: float = 1.0  # on a clock, the function is a rate

    def __call__(self, states: Tensor, actions: Tensor, arrivals: Tensor, otherwise: Tensor) -> Tensor:
        """`otherwise` stands in where the function has no finite value, as it may not beyond the log."""
        x, y = (each[:, : self.observed].double().clone() for each in (states, arrivals))
        u = (actions.long() if self.takes_places else actions.double()).clone()
        answer = call_on_batch("reward", self.function, x, u, y)
        rewards = (
            as_tensor("the result of reward", answer, states.device).reshape(-1).double() * self.duration
        )
        return rewards.where(rewards.isfinite(), otherwise).expand(len(states))


@dataclass(frozen=True)
class Rewarded(Model):
    """A predictor whose steps earn what the function gives for them, and not what their neighbours earned."""

    predictor: Predictor
    reward: StepReward
    action_set: Tensor
    discount: Discount
    pays_at_once: bool

    @property
    def actions(self) -> Tensor:  # type: ignore[override]
        return self.predictor.actions

    @property
    def work_per_state(self) -> int:
        return self.predictor.work_per_state

    @property
    def relaxed(self) -> Self | None:
        predictor = self.predictor.relaxed
        return None if predictor is None else dataclasses.replace(self, predictor=predictor)

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        predictor = self.predictor
        steps = predictor.steps
        found, separations = predictor.sites.search(states, predictor.in_order)
        weights = predictor.sites.weigh(found.clone(), separations.clone())[0]
        every = predictor.predict(states, found, separations)
        # A step that ended may have been paid for that, so it keeps its own reward.
        weights = weights * (at_sites(steps.discounts, found) > 0)
        borrowed = (weights * at_sites(steps.rewards, found)).sum(2)
        weights = weights * self._worth(at_sites(steps.discounts, found))
        if isinstance(predictor, Displacement):
            arrivals = every.arrivals
            weights = weights.sum(2, keepdim=True)
        else:
            arrivals = steps.next_states[found]
        shape = weights.shape
        starts = states[:, None, None].expand_as(arrivals).flatten(0, 2)
        taken = self.action_set[self.actions[None, :, None].expand(shape).flatten()]
        paid = self.reward(starts, taken, arrivals.flatten(0, 2), weights.new_tensor(math.nan)).view(shape)
        change = (weights * paid).sum(2) - borrowed
        rewards = every.rewards + change.nan_to_num(nan=0.0)
        return Outcomes(rewards[:, actions], every.weights[:, actions], every.arrivals[:, actions])

    def _worth(self, discounts: Tensor) -> Tensor | float:
        """Of a reward of 1 for a usual step, over steps that last as long as their discounts say."""
        if self.pays_at_once or not self.discount.rate:
            return 1.0
        return (1 - discounts) / (self.discount.rate * self.reward.duration)
