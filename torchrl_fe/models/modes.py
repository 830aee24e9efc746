"""Changes of mode in continuous time: those that an action makes at once, and those that come at random."""

from dataclasses import dataclass

import torch

from torchrl_fe.models.base import Barrier, Outcomes
from torchrl_fe.models.ode import EquationModel
from torchrl_fe.simulation.limits import FAR, LEAST_CLEARANCE, OVERSHOOT, Limits
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.support.tracing import seldom_any


@dataclass(frozen=True, eq=False)
class Switching(EquationModel):
    """The action first switches the state, at a price."""

    model: EquationModel

    @property
    def outcome_count(self) -> int:
        return self.model.outcome_count

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        x, paid = self.problem.switched(at)
        outcomes = self.model.of_each(at._replace(x=self.problem.domain.held(x)), barrier)
        return outcomes._replace(rewards=outcomes.rewards + paid)


@dataclass(frozen=True, eq=False)
class Jumping(EquationModel):
    """A jump comes at the start of the step or at its end, with half its chance each, which is right on average."""

    model: EquationModel
    kinds: int
    limits: Limits | None = None

    @property
    def outcome_count(self) -> int:
        return (1 + 2 * self.kinds) * self.model.outcome_count

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        problem = self.problem
        dt = self.time_step.dt
        halfway = at._replace(t=at.t + dt / 2)
        rates, landings = problem.jumps_from(halfway._replace(x=problem.domain.confined(at.x)))
        total = rates.sum(1, keepdim=True)
        halves = -torch.expm1(-total * dt) * rates / total.clamp(min=1e-300) / 2
        calm = self.model.of_each(at, barrier)
        count = calm.arrivals.shape[1]
        after_the_flow = halfway.repeated(count)._replace(x=calm.arrivals.flatten(0, 1))
        rates_later, later = (each.unflatten(0, (-1, count)) for each in problem.jumps_from(after_the_flow))
        branches = [(1 - 2 * halves.sum(1), calm)]
        for kind in range(self.kinds):
            landed = at._replace(x=problem.domain.held(landings[:, kind]))
            branches.append((halves[:, kind], self.model.of_each(landed, barrier)))
            notes = dict(calm.notes)
            if self.limits is not None:
                rooms = self.limits.at(later[:, :, kind].flatten(0, 1), at.t + dt).view(-1, count)
                room = rooms.where(rates_later[..., kind] > 0, FAR).amin(1)
                notes[LEAST_CLEARANCE] = notes[LEAST_CLEARANCE].minimum(room)
            branches.append((halves[:, kind], calm._replace(arrivals=later[:, :, kind], notes=notes)))
        return Outcomes(
            torch.stack([(chance * each.rewards).where(chance > 0, 0) for chance, each in branches]).sum(0),
            torch.cat([chance[:, None] * each.weights for chance, each in branches], 1),
            torch.cat([each.arrivals for _, each in branches], 1),
            torch.cat([each.ended for _, each in branches if each.ended is not None], 1),
            notes={
                name: torch.stack(
                    [each.notes[name].where(chance > 0, FAR) for chance, each in branches]
                ).amin(0)
                for name in calm.notes
            },
        )


@dataclass(frozen=True, eq=False)
class JumpChain(EquationModel):
    """Where nothing flows, a step lasts until the next jump, which is exact. So that none lasts for ever, a state
    also jumps to itself: once in the time step, or if it `is_uniform`, so often that each step lasts just that."""

    kinds: int
    limits: Limits | None = None
    is_uniform: bool = False

    @property
    def outcome_count(self) -> int:
        return self.kinds + 1

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        problem = self.problem
        inside = at._replace(x=problem.domain.confined(at.x))
        rates, landings = problem.jumps_from(inside)
        own = 1 / self.time_step.dt - rates.sum(1, keepdim=True) * self.is_uniform
        if seldom_any(own < 0):
            raise ValueError(
                "the rate of jumps peaks sharply between the levels of the interval; list the actions"
            )
        rates = torch.cat([rates, own], 1)
        total = rates.sum(1) + problem.discount.rate
        ended = problem.is_terminal(*inside)
        rewards = problem.running_reward(*inside) / total
        rewards[ended] = problem.terminal_reward(inside.x[ended])
        weights = rates / total[:, None] * ~ended[:, None]
        arrivals = torch.cat([landings, at.x[:, None]], 1)
        notes = {}
        if self.limits is not None:
            rooms = self.limits.at(arrivals.flatten(0, 1), at.t).view_as(weights).where(weights > 0, FAR)
            notes = {LEAST_CLEARANCE: rooms.amin(1), OVERSHOOT: 0 * rooms[:, 0]}
        return Outcomes(rewards, weights, arrivals, ended[:, None].expand_as(weights), notes=notes)
