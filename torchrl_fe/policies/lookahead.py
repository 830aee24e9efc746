"""Acting by trying each action in the model, for those who have it at run time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.laws.base import ConstrainedLaw, Law, Time
from torchrl_fe.models.base import every_pair
from torchrl_fe.models.simulator import Simulator
from torchrl_fe.policies.base import Policy, require_policy
from torchrl_fe.problems.control import ControlProblem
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
        dt = self.simulator.dt
        states = self.simulator.equation.domain.confine_(states.to(torch.float64, copy=True))
        times = torch.as_tensor(t, dtype=torch.float64, device=states.device).expand(len(states))
        times = times.repeat_interleave(len(self.actions))
        durations = None if self.horizon is None else (self.horizon - times).clamp(0, dt)
        step = self.simulator(*every_pair(states, self.actions), durations)
        worth, discounts = step_worth(*step[1:], self.discount)
        values = self.following.values(step.next_states, times + dt)
        if self.horizon is not None:
            values = self.final_values(step.next_states).where(self.expired(times + dt), values)
        return (worth + discounts * values.clamp(min=_DEAD_END)).view(len(states), len(self.actions))

    def final_values(self, states: Tensor) -> Tensor:
        return self.following.final_values(states)


class Lookahead(Policy):
    """What `lookahead` gives. It holds the user's functions, so it is neither saved nor exported."""

    kind = "lookahead"

    def __init__(self, policy: Policy, simulator: Simulator) -> None:
        super().__init__({"actions": policy.actions, "bounds": policy.bounds}, policy.settings, policy.report)
        self._allowed = policy._allowed
        self.policy = policy
        self.simulator = simulator

    @property
    def steps(self) -> int:
        return self.policy.steps

    @property
    def free_law(self) -> Law:
        following = self.policy.free_law
        if self._allowed is not None:
            following = ConstrainedLaw(following, self._allowed, len(self.actions))
        return _LookaheadLaw(
            following, self.simulator, self.actions, self.discount, self.horizon, self.expired
        )

    def _load_from_state_dict(self, *torchs_own: Any) -> None:
        raise ValueError("a look-ahead holds your code, so it cannot be loaded; load the policy inside it")

    def _require_only_data(self, use: str) -> None:
        raise ValueError(f"a look-ahead holds your code, so it cannot be {use}; use the policy inside it")


def lookahead(policy: Policy, problem: ControlProblem, dt: float) -> Policy:
    """A policy that simulates each action for `dt`, the control period, and then reads `policy`'s value.

    It sees targets and obstacles exactly, where `policy` alone sees them at the resolution of its mesh. It obeys
    the problem's constraints, unless `policy` already obeys a function.
    """
    require_policy(policy)
    if problem.domain.dimension != policy.dimension or problem.actions.shape[1:] != policy.actions.shape[1:]:
        raise ValueError(
            "problem has other states or actions than the policy; pass the one that it was made for"
        )
    simulator = problem.simulator(dt)
    simulator.equation.require_no_noise("lookahead", "use the policy itself")
    if policy._allowed is None and problem.allowed is not None:
        if problem.actions.double().tolist() != policy.actions.double().tolist():
            raise ValueError(
                f"the problem's constraints are on the actions {problem.actions.tolist()}, but the policy has "
                f"{policy.actions.tolist()}; pass policy.obeying(allowed), with a mask in the policy's order"
            )
        policy = policy.obeying(problem.allowed)
    return Lookahead(policy, simulator)
