"""What every feedback law offers, and the one wrapper that puts constraints on it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.models.constraints import Allowed, permitted, rule_out
from torchrl_fe.support.tracing import seldom_any

Time = float | Tensor  # since the start: one for all states, or one for each
_EQUAL = 9  # roundings of a value


class Law:
    """Scores each action at checked states `[B, d]`. It is immutable, and never waits for the device."""

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        """`[B, m]`. An action that is ruled out has -inf."""
        raise NotImplementedError

    def values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        """`[B]`: the value of the best action, or of the best `among` those in a mask `[B, m]`."""
        return self.q_values_among(states, t, among).amax(1)

    def finite_values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        """`values`, but with a low finite one where the task cannot be done, so that actions still compare."""
        return self.values(states, t, among)

    def q_values_among(self, states: Tensor, t: Time, among: Tensor | None) -> Tensor:
        """`q_values`, with -inf outside a mask."""
        q = self.q_values(states, t)
        if among is None:
            return q
        relaxed = self.relaxed
        if relaxed is None:
            return rule_out(q, among, None)
        return rule_out(q, among, lambda: relaxed.q_values(states, t))

    def scores(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        """`[B, m]`, in the order of `q_values_among`. A law may have a shorter way to that."""
        return self.q_values_among(states, t, among)

    def for_float32(self) -> "Law":
        """One that decides alike, with numbers that suit that type. Its values may mean nothing."""
        return self

    def final_values(self, states: Tensor) -> Tensor:
        """What is paid at the horizon."""
        return states.new_zeros(len(states), dtype=torch.float64)

    def choose(self, states: Tensor, q: Tensor, running: Tensor | None = None) -> Tensor:
        """The column of the best action. Equal values go to the first."""
        return q.argmax(1)

    @property
    def relaxed(self) -> "Law | None":
        """If this law rules out actions that it knows little about, the same law without that rule."""
        return None


@dataclass(frozen=True)
class ConstrainedLaw(Law):
    """A law that takes only `allowed` actions. It waits for the device, to check the user's function."""

    law: Law
    allowed: Allowed
    action_count: int

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        return self.law.q_values_among(states, t, permitted(self.allowed, states, self.action_count, t))

    def scores(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        return self.law.scores(states, t, permitted(self.allowed, states, self.action_count, t))

    def values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        mask = permitted(self.allowed, states, self.action_count, t)
        mask = mask if among is None else mask & among
        return self.law.values(states, t, mask).where(mask.any(1), -math.inf)

    def final_values(self, states: Tensor) -> Tensor:
        return self.law.final_values(states)

    def choose(self, states: Tensor, q: Tensor, running: Tensor | None = None) -> Tensor:
        stuck = q.amax(1) == -math.inf
        stuck = stuck if running is None else stuck & running
        if seldom_any(stuck):
            raise ValueError(
                f"no action is allowed at the state {states[stuck][0].tolist()}; allow at least one there"
            )
        return self.law.choose(states, q, running)


def first_of_the_best(q: Tensor, rounding: float = torch.finfo(torch.float64).eps) -> Tensor:
    """The column. Two means of the same numbers differ by rounding, and count as equal."""
    best = q.amax(1, keepdim=True)
    return q.minimum(best.sub(best.abs(), alpha=_EQUAL * rounding)).argmax(1)


def times_of(t: Time, rows: Tensor | slice) -> Time:
    """The times of some of the states."""
    return t[rows] if isinstance(t, Tensor) else t
