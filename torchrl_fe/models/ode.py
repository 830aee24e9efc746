"""The model of an ordinary differential equation: each action is held for one time step."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchrl_fe.models.base import Actions, Barrier, Model, Outcomes, every_pair
from torchrl_fe.simulation.integrator import Integrator
from torchrl_fe.simulation.limits import LEAST_CLEARANCE, OVERSHOOT, Limits
from torchrl_fe.simulation.paths import Arrival
from torchrl_fe.simulation.runge_kutta import MIDPOINT, RUNGE_KUTTA_4
from torchrl_fe.simulation.time_steps import TimeStep
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem
from torchrl_fe.support.discounting import Discount

_ROUGH_BITS = 12  # of half a cell, which is finer than a long substep knows the path


@dataclass(frozen=True, eq=False)
class ProblemModel(Model):
    """A model of a stated problem. It gives a row for each action and disturbance."""

    problem: Problem

    @property
    def actions(self) -> Tensor:  # type: ignore[override]
        return self.problem.actions

    @property
    def disturbance_count(self) -> int:
        return len(self.problem.disturbances)

    @property
    def outcome_count(self) -> int:
        return 1

    @property
    def work_per_state(self) -> int:
        return 4 * len(self.actions) * self.disturbance_count

    def outcomes(
        self, states: Tensor, actions: Actions, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        at = self.problem.under_each_disturbance(Inputs(*every_pair(states, actions), t=t))
        return self.of_each(at, barrier).map(lambda field: field.unflatten(0, (len(states), -1)))

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        """What follows each row of the inputs, with no axis for the action."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class EquationModel(ProblemModel):
    """What the models of an equation share."""

    time_step: TimeStep

    def integrator(self, barrier: Barrier | None) -> Integrator:
        """One that locates ends no more finely than its substeps know the path."""
        integrator = Integrator(self.problem, MIDPOINT, self.problem.discount, barrier)
        return integrator if self.time_step.looks == 1 else replace(integrator, bits=_ROUGH_BITS)


@dataclass(frozen=True, eq=False)
class OdeModel(EquationModel):
    """The semi-Lagrangian step: through the real flow by the midpoint rule, with the reward on the way.

    Under `limits` it takes the simulator's rule, so that both see the same clearances, and notes those.
    """

    limits: Limits | None = None

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        integrator = self.integrator(barrier)
        if self.limits is not None:
            integrator = replace(integrator, rule=RUNGE_KUTTA_4, watch=self.limits)
        arrival, clearances = integrator.advance(at, self.time_step)
        notes = dict(zip((LEAST_CLEARANCE, OVERSHOOT), clearances, strict=False))
        return as_outcomes([(1.0, arrival)], self.problem.discount)._replace(notes=notes)


def as_outcomes(branches: Sequence[tuple[Tensor | float, Arrival]], discount: Discount) -> Outcomes:
    """From the chance and the arrival of each branch."""
    rewards = []
    weights = []
    for chance, arrival in branches:
        decay = discount.after(arrival.durations)
        rewards.append(torch.addcmul(arrival.rewards, decay, arrival.terminal_rewards).mul_(chance))
        weights.append(decay.masked_fill_(arrival.ended, 0).mul_(chance))

    def joined(parts: list[Tensor]) -> Tensor:
        return parts[0][:, None] if len(parts) == 1 else torch.stack(parts, 1)

    return Outcomes(
        sum(rewards[1:], rewards[0]),
        joined(weights),
        joined([arrival.states for _, arrival in branches]),
        joined([arrival.ended for _, arrival in branches]),
    )
