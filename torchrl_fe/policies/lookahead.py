"""Acting by trying each action in the model, for those who have it at run time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.laws.base import ConstrainedLaw, Law, Time
from torchrl_fe.laws.coverage import Coverage
from torchrl_fe.models.base import Actions, OwnActions, every_pair
from torchrl_fe.policies.base import Policy
from torchrl_fe.simulation.simulator import Simulator
from torchrl_fe.support.discounting import Discount, step_worth

_DEAD_END = -1e300  # finite, so that it is the last choice but still a choice


@dataclass(frozen=True)
class _LookaheadLaw(Law):
    following: Law
    simulator: Simulator
    actions: Tensor
    discount: Discount
    horizon: float | None
    expired: Callable[[Tensor], Tensor]

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        return self.tried(states, t, self.actions)

    def tried(self, states: Tensor, t: Time, actions: Actions) -> Tensor:
        dt = self.simulator.dt
        states = self.simulator.problem.domain.confined(states.double())
        times = torch.as_tensor(t, dtype=torch.float64, device=states.device).expand(len(states))
        times = times.repeat_interleave(len(actions))
        durations = None if self.horizon is None else (self.horizon - times).clamp(0, dt)
        step = self.simulator(*every_pair(states, actions), durations, times)
        worth, discounts = step_worth(*step[1:], self.discount)
        values = self.following.finite_values(step.next_states, times + dt)
        if self.horizon is not None:
            values = self.final_values(step.next_states).where(self.expired(times + dt), values)
        return (worth + discounts * values.clamp(min=_DEAD_END)).view(len(states), len(actions))

    def final_values(self, states: Tensor) -> Tensor:
        return self.following.final_values(states)


class Lookahead(Policy):
    """What `lookahead` gives. It holds the user's functions, so it is neither saved nor exported."""

    kind = "lookahead"

    def __init__(self, policy: Policy, simulator: Simulator, looks_ahead: bool) -> None:
        report = policy.report | {"looks_ahead": looks_ahead}
        super().__init__({"actions": policy.actions, "bounds": policy.bounds}, policy.settings, report)
        self._allowed = policy._allowed
        self._looks_ahead = looks_ahead
        self.policy = policy
        self.simulator = simulator

    @property
    def steps(self) -> int:
        return self.policy.steps

    @property
    def period(self) -> float:
        return self.simulator.dt

    @property
    def _coverage(self) -> Coverage:
        return self.policy._coverage

    @property
    def free_law(self) -> Law:
        following = self.policy.free_law
        if not self._looks_ahead:
            return following
        if self._allowed is not None:
            following = ConstrainedLaw(following, self._allowed, len(self.actions))
        return _LookaheadLaw(
            following, self.simulator, self.actions, self.discount, self.horizon, self.expired
        )

    @property
    def is_continuous(self) -> bool:
        return self.policy.is_continuous and self._allowed is None

    def _decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        """A continuous action competes with the levels."""
        if not self.is_continuous:
            return super()._decide(states, t, running)
        own = self.policy.decide(states, t)
        law = self.free_law
        if not isinstance(law, _LookaheadLaw):
            return own
        options = torch.cat([own[:, None], self.actions.expand(len(states), *self.actions.shape)], 1)
        return options[
            torch.arange(len(states), device=states.device),
            law.tried(states, t, OwnActions(options)).argmax(1),
        ]

    def _load_from_state_dict(self, *torchs_own: Any) -> None:
        raise ValueError("a look-ahead holds your code, so it cannot be loaded; load the policy inside it")

    def _require_only_data(self, use: str) -> None:
        raise ValueError(f"a look-ahead holds your code, so it cannot be {use}; use the policy inside it")
