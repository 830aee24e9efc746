"""Acting by trying each action in the model, for those who have it at run time."""

import os

import torch
from torch import Tensor

from torchrl_fe.discounting import step_worth
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.policies.base import Policy, Time


class Lookahead(Policy):
    kind = "lookahead"

    def __init__(self, policy: Policy, problem: ControlProblem, dt: float) -> None:
        super().__init__({"actions": policy.actions, "bounds": policy.bounds}, policy.settings, policy.report)
        vars(self).update(_allowed=policy._allowed)
        self.policy, self.simulator = policy, problem.simulator(dt)

    @property
    def steps(self) -> int:
        return self.policy.steps

    def save(self, path: str | os.PathLike[str]) -> None:
        raise ValueError("a look-ahead holds your code, so it cannot be saved; save the policy inside it")

    def _q_values(self, states: Tensor, t: Time) -> Tensor:
        states = self.simulator.problem.domain.confine_(states.to(torch.float64, copy=True))
        count, m = len(states), len(self.actions)
        times = torch.as_tensor(t, dtype=torch.float64, device=self.device).expand(count).repeat_interleave(m)
        held = self.actions.repeat(count, *[1] * (self.actions.ndim - 1))
        left = None if self.horizon is None else (self.horizon - times).clamp(0, self.simulator.dt)
        arrivals, rewards, ended, durations, prizes = self.simulator(
            states.repeat_interleave(m, 0), held, left
        )
        worth, discounts = step_worth(rewards, ended, durations, prizes, self.gamma)
        following = self.policy.obeying(self._allowed)._value(arrivals, times + self.simulator.dt)
        return (worth + discounts * following.clamp(min=-1e300)).view(
            count, m
        )  # a dead end is the last choice


def lookahead(policy: Policy, problem: ControlProblem, dt: float) -> Policy:
    """A policy that simulates each action for `dt`, the control period, and then reads `policy`'s value.

    It sees targets and obstacles exactly, where `policy` alone sees them at the resolution of its mesh.
    """
    if problem.domain.dimension != policy.dimension or problem.actions.shape[1:] != policy.actions.shape[1:]:
        raise ValueError(
            "problem has other states or actions than the policy; pass the one that it was made for"
        )
    problem.require_no_noise("lookahead", "use the policy itself")
    return Lookahead(policy, problem, dt)
