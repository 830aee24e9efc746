"""The model of an ordinary differential equation: each action is held for one time step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchrl_fe.models.base import Barrier, Model, Outcomes, every_pair
from torchrl_fe.models.flows import Equation
from torchrl_fe.models.integration import Arrival, Integrator
from torchrl_fe.models.runge_kutta import MIDPOINT, RungeKutta
from torchrl_fe.models.time_steps import TimeStep
from torchrl_fe.support.discounting import Discount

_ROUGH_BITS = 12  # of half a cell, which is finer than a long substep knows the path


@dataclass(frozen=True)
class EquationModel(Model):
    """What the models of an equation share."""

    equation: Equation
    time_step: TimeStep

    @property
    def actions(self) -> Tensor:  # type: ignore[override]
        return self.equation.actions

    @property
    def outcome_count(self) -> int:
        return 1


@dataclass(frozen=True)
class OdeModel(EquationModel):
    """The semi-Lagrangian step: through the real flow by the midpoint rule, with the reward on the way."""

    rule: RungeKutta = MIDPOINT
    looks: int = 1  # as in `Integrator`

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        discount = self.equation.discount
        integrator = mesh_integrator(self.equation, barrier, t, self.looks, self.rule)
        arrival = integrator.advance(*every_pair(states, actions), *self.time_step)
        return as_outcomes([(1.0, arrival)], len(actions), discount)


def mesh_integrator(
    equation: Equation, barrier: Barrier | None, t: float, looks: int, rule: RungeKutta = MIDPOINT
) -> Integrator:
    """An integrator that locates ends no more finely than its substeps know the path."""
    integrator = Integrator(equation, rule, equation.discount, barrier, t, looks)
    return integrator if looks == 1 else replace(integrator, bits=_ROUGH_BITS)


def as_outcomes(
    branches: Sequence[tuple[Tensor | float, Arrival]], action_count: int, discount: Discount
) -> Outcomes:
    """From the chance and the arrival of each branch, for the pairs of `every_pair`."""
    rewards = []
    weights = []
    for chance, arrival in branches:
        decay = discount.after(arrival.durations)
        rewards.append(torch.addcmul(arrival.rewards, decay, arrival.terminal_rewards).mul_(chance))
        weights.append(decay.masked_fill_(arrival.ended, 0).mul_(chance))

    def joined(parts: list[Tensor]) -> Tensor:
        stacked = parts[0][:, None] if len(parts) == 1 else torch.stack(parts, 1)
        return stacked.unflatten(0, (-1, action_count))

    return Outcomes(
        sum(rewards[1:], rewards[0]).view(-1, action_count),
        joined(weights),
        joined([arrival.states for _, arrival in branches]),
        joined([arrival.ended for _, arrival in branches]),
    )
