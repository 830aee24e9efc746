"""Changes of mode in continuous time: those that an action makes at once, and those that come at random."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.models.base import Actions, Barrier, Outcomes, OwnActions, every_pair
from torchrl_fe.models.flows import Equation
from torchrl_fe.models.integration import Arrival
from torchrl_fe.models.limits import FAR, LEAST_CLEARANCE, OVERSHOOT, Limits
from torchrl_fe.models.ode import EquationModel
from torchrl_fe.support.checks import as_tensor


@dataclass(frozen=True)
class Wrapping(EquationModel):
    """A model that adds something to `model`."""

    model: EquationModel

    @property
    def outcome_count(self) -> int:
        return self.model.outcome_count

    def of_pairs(self, x: Tensor, u: Tensor, t: float, barrier: Barrier | None) -> Outcomes:
        """With one action for each state."""
        return self.model.outcomes(x.contiguous(), OwnActions(u[:, None]), t, barrier)


def _by_state(outcomes: Outcomes, count: int) -> Outcomes:
    def shaped(field: Tensor) -> Tensor:
        return field[:, 0].unflatten(0, (-1, count))

    notes = {name: shaped(note) for name, note in outcomes.notes.items()}
    ended = None if outcomes.ended is None else shaped(outcomes.ended)
    return Outcomes(
        shaped(outcomes.rewards), shaped(outcomes.weights), shaped(outcomes.arrivals), ended, notes=notes
    )


@dataclass(frozen=True)
class Switching(Wrapping):
    """The action first switches the state, at a price."""

    def outcomes(
        self, states: Tensor, actions: Actions, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        x, u = every_pair(states, actions)
        x, paid = self.equation.at(t).switched(x, u)
        outcomes = self.of_pairs(x, u, t, barrier)
        return _by_state(outcomes._replace(rewards=outcomes.rewards + paid[:, None]), len(actions))


@dataclass(frozen=True)
class Jumping(Wrapping):
    """A jump comes at the start of the step or at its end, with half its chance each, which is right on average."""

    kinds: int
    limits: Limits | None = None

    @property
    def outcome_count(self) -> int:
        return (1 + 2 * self.kinds) * self.model.outcome_count

    def outcomes(
        self, states: Tensor, actions: Actions, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        dt = self.time_step.dt
        equation = self.equation.at(t + dt / 2)
        x, u = every_pair(states, actions)
        rates, landings = equation.jumps_from(equation.domain.confine_(x.clone()), u)
        total = rates.sum(1, keepdim=True)
        halves = -torch.expm1(-total * dt) * rates / total.clamp(min=1e-300) / 2
        calm = self.of_pairs(x, u, t, barrier)
        count = calm.arrivals.shape[2]
        rates_later, later = equation.jumps_from(calm.arrivals.flatten(0, 2), u.repeat_interleave(count, 0))
        later = later.view(len(x), 1, count, self.kinds, -1)
        branches = [(1 - 2 * halves.sum(1), calm)]
        for kind in range(self.kinds):
            branches.append((halves[:, kind], self.of_pairs(landings[:, kind], u, t, barrier)))
            notes = dict(calm.notes)
            if self.limits is not None:
                room = (
                    self.limits.at(later[:, :, :, kind].flatten(0, 2), t + dt).view(len(x), 1, count).amin(2)
                )
                notes[LEAST_CLEARANCE] = notes[LEAST_CLEARANCE].minimum(
                    room.where(rates_later[:, None, kind] > 0, FAR)
                )
            branches.append((halves[:, kind], calm._replace(arrivals=later[:, :, :, kind], notes=notes)))
        mixed = Outcomes(
            torch.stack(
                [(chance[:, None] * each.rewards).where(chance[:, None] > 0, 0) for chance, each in branches]
            ).sum(0),
            torch.cat([chance[:, None, None] * each.weights for chance, each in branches], 2),
            torch.cat([each.arrivals for _, each in branches], 2),
            torch.cat([each.ended for _, each in branches if each.ended is not None], 2),
            notes={
                name: torch.stack(
                    [each.notes[name].where(chance[:, None] > 0, FAR) for chance, each in branches]
                ).amin(0)
                for name in calm.notes
            },
        )
        return _by_state(mixed, len(actions))


@dataclass(frozen=True)
class JumpChain(EquationModel):
    """Where nothing flows, a step lasts until the next jump, which is exact. So that none lasts for ever, a state
    also jumps to itself once in the time step."""

    kinds: int
    limits: Limits | None = None

    @property
    def outcome_count(self) -> int:
        return self.kinds + 1

    def outcomes(
        self, states: Tensor, actions: Actions, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        equation = self.equation
        start, u = every_pair(states, actions)
        x = equation.domain.confine_(start.clone())
        rates, landings = equation.jumps_from(x, u)
        rates = torch.nn.functional.pad(rates, (0, 1), value=1 / self.time_step.dt)
        total = rates.sum(1) + equation.discount.rate
        ended = equation.in_terminal_set(x)
        rewards = equation.running_reward(x, u) / total
        rewards[ended] = equation.terminal_rewards(x[ended])
        weights = rates / total[:, None] * ~ended[:, None]
        arrivals = torch.cat([landings, start[:, None]], 1)
        notes = {}
        if self.limits is not None:
            rooms = self.limits.at(arrivals.flatten(0, 1), t).view_as(weights).where(weights > 0, FAR)
            notes = {LEAST_CLEARANCE: rooms.amin(1, keepdim=True), OVERSHOOT: 0 * rooms[:, :1]}
        ends = ended[:, None, None].expand_as(weights[:, None])
        return _by_state(
            Outcomes(rewards[:, None], weights[:, None], arrivals[:, None], ends, notes=notes), len(actions)
        )


def draw_jumps(equation: Equation, actions: Tensor, moved: Arrival, generator: torch.Generator) -> Arrival:
    """At most one, at the end of a short substep."""
    rates, landings = equation.jumps_from(moved.states, actions)
    waits = torch.empty_like(rates).exponential_(generator=generator) / rates
    wait, kind = waits.min(1)
    landed = landings.take_along_dim(kind[:, None, None], 1)[:, 0]
    return moved._replace(
        states=landed.where(((wait < moved.durations) & ~moved.ended)[:, None], moved.states)
    )


def packed_switch(returned: Any, states: Tensor) -> Tensor:
    """`[B, d + 1]`, from the user's pair."""
    landings, paid = _pair("switch", "(states [B, d], rewards [B])", returned, states)
    if landings.shape != states.shape or paid.shape not in ((), (len(states),)):
        raise ValueError(
            f"switch returned shapes {list(landings.shape)} and {list(paid.shape)}; they must be [B, d] and [B]"
        )
    return torch.cat([landings, paid.expand(len(states))[:, None]], 1)


def packed_jumps(returned: Any, states: Tensor) -> Tensor:
    """`[B, J, d + 1]`, from the user's pair, in which J may be left out."""
    landings, rates = _pair("jumps", "(states [B, J, d], rates [B, J])", returned, states)
    if landings.ndim == 2:
        landings = landings[:, None]
        rates = rates[:, None] if rates.ndim == 1 else rates
    if landings.shape[::2] != states.shape or rates.shape not in ((), landings.shape[:2]):
        raise ValueError(
            f"jumps returned shapes {list(landings.shape)} and {list(rates.shape)}; they must be [B, J, d] and [B, J]"
        )
    return torch.cat([landings, rates.expand(landings.shape[:2])[..., None]], 2)


def _pair(name: str, form: str, returned: Any, states: Tensor) -> list[Tensor]:
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise ValueError(f"{name} must return {form}")
    return [as_tensor(f"the result of {name}", field, states.device).double() for field in returned]
