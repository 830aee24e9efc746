"""The model of an ordinary differential equation: each action is held for one time step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.models.base import Actions, Barrier, Branch, Branches, Model, Outcomes, every_pair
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

    def integrator(self, barrier: Barrier | None) -> Integrator:
        integrator = super().integrator(barrier)
        return (
            integrator if self.limits is None else replace(integrator, rule=RUNGE_KUTTA_4, watch=self.limits)
        )

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        arrival, clearances = self.integrator(barrier).advance(at, self.time_step)
        return as_outcomes([(1.0, arrival)], self.problem.discount)._replace(notes=_notes(clearances))

    @property
    def largest_discount(self) -> float:
        return math.exp(-self.problem.discount.rate * self.time_step.dt)

    def on_nodes(self, states: Tensor) -> Branches:
        self.problem.compilation.offer(states)
        integrator = self.integrator(None)

        def branch(at: Inputs, number: Node) -> Branch:
            path = integrator.follow(at, self.time_step)
            arrival = integrator.finish(at, self.time_step, path)
            decay = self.problem.discount.after(number.graph.operand(arrival.durations))
            weight = decay.where(~number.graph.operand(arrival.ended), 0.0)
            reward = arrival.rewards + decay * arrival.terminal_rewards
            return Branch(reward, weight, arrival.states, _notes(path.notes))

        return branch


def _notes(clearances: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip((LEAST_CLEARANCE, OVERSHOOT), clearances, strict=False))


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
