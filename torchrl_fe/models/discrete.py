"""The model of a system that moves in steps: one outcome for each shock."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.models.base import Actions, Barrier, Model, Outcomes, every_pair
from torchrl_fe.models.limits import FAR, LEAST_CLEARANCE, OVERSHOOT, Limits
from torchrl_fe.models.shocks import Shocks
from torchrl_fe.models.steps import Step, StepFunction, take_step
from torchrl_fe.support.discounting import Discount, step_worth

_WHOLE = 1e-6


class Chain(NamedTuple):
    """A whole-number axis that moves by itself, and that is all that the shocks move.

    Their expectation can then be taken once for all actions, on the values themselves.
    """

    axis: int
    matrix: Tensor  # [modes, modes]
    shape: list[int]  # of the mesh

    def mean(self, values: Tensor) -> Tensor:
        """For each vertex, over the modes that may follow its own."""
        if self.axis == len(self.shape) - 1:  # one large product is far faster than many small ones
            return (values.view(-1, len(self.matrix)) @ self.matrix.T).flatten()
        return (self.matrix @ self._by_mode(values)).flatten()

    def least(self, values: Tensor) -> Tensor:
        options = self._by_mode(values)[:, None].where(self.matrix[..., None] > 0, math.inf)
        return options.amin(2).flatten()

    def _by_mode(self, values: Tensor) -> Tensor:
        return values.view(math.prod(self.shape[: self.axis]), len(self.matrix), -1)


@dataclass(frozen=True)
class StepModel(Model):
    """With a `chain`, it takes one shock for all, and leaves the chain's axis where it was."""

    step: StepFunction
    actions: Tensor
    domain: Box
    discount: Discount
    shocks: Shocks | None = None
    limits: Limits | None = None
    chain: Chain | None = None

    @property
    def outcome_count(self) -> int:
        return 1 if self.shocks is None or self.chain is not None else len(self.shocks.values)

    @property
    def work_per_state(self) -> int:
        return 4 * len(self.actions) * self.outcome_count

    def outcomes(
        self, states: Tensor, actions: Actions, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        x, u = every_pair(states, actions)
        shape = (len(states), len(actions), self.outcome_count)
        chances = None
        if self.outcome_count > 1:
            assert self.shocks is not None
            chances = self.shocks.chances(x.contiguous(), u, t).view(shape)
        taken = self.stepped(x, u, t, self.outcome_count)
        worth, decay = (field.view(shape) for field in self._worth(taken))
        arrivals = taken.next_states
        if self.chain is not None:
            arrivals[:, self.chain.axis] = x[:, self.chain.axis]
        if chances is not None:  # what cannot happen may be anything
            worth = (chances * worth).where(chances > 0, 0)
            decay = decay * chances
        rewards = worth.sum(2) if chances is not None else worth[..., 0]
        arrivals = self._checked(arrivals.view(*shape, -1), rewards, decay, states, u)
        notes = {}
        if self.limits is not None:
            points = arrivals.flatten(0, 2)
            found = {
                LEAST_CLEARANCE: self.limits.at(points, t + 1),
                OVERSHOOT: self.limits.of_faces(points).clamp_(max=0),
            }
            for name, room in found.items():
                notes[name] = (
                    room.view(shape) if chances is None else room.view(shape).where(chances > 0, FAR)
                ).amin(2)
        return Outcomes(rewards, decay, arrivals, notes=notes)

    def stepped(self, x: Tensor, u: Tensor, t: float, count: int) -> Step:
        """Each pair under each of the first `count` shocks, with the shock changing fastest."""
        w = None
        if self.shocks is not None:
            values = self.shocks.values[:count].to(x.device)
            w = values.repeat(len(x), *[1] * (values.ndim - 1))
        if count > 1:
            x, u = (each.repeat_interleave(count, 0) for each in (x, u))
        taken = take_step(self.step, x.contiguous(), u.double(), t, w)
        return taken._replace(next_states=taken.next_states.double().contiguous())

    def _worth(self, taken: Step) -> tuple[Tensor, Tensor]:
        ended = (
            taken.terminated | self.domain.has_left(taken.next_states)
            if self.domain.has_exits
            else taken.terminated
        )
        return step_worth(taken.rewards, ended, taken.durations, taken.terminal_rewards, self.discount)

    def _checked(
        self, arrivals: Tensor, rewards: Tensor, weights: Tensor, states: Tensor, u: Tensor
    ) -> Tensor:
        """Where a step is ruled out, ends or cannot happen, its arrival is of no account."""
        whole = arrivals[..., self.domain.integer]
        suspicion = arrivals.sum() + rewards.clamp(min=0).sum()
        is_whole = not self.domain.integer or bool((whole - whole.round()).abs_().max() <= _WHOLE)
        if math.isfinite(suspicion) and is_whole:
            return arrivals
        counts = (weights > 0) & (rewards > -math.inf)[..., None]
        faults = {
            "a reward of NaN or +inf; return -inf, with torch.where, for an action that is not possible": ~(
                rewards < math.inf
            ),
            "a next state that is not finite": (counts & ~arrivals.isfinite().all(3)).any(2),
            f"a fraction on the whole-number axes {self.domain.integer}; round it": (
                counts & ((whole - whole.round()).abs() > _WHOLE).any(3)
            ).any(2),
        }
        for fault, where in faults.items():
            for state, action in where.nonzero()[:1].tolist():
                taken = u[state * where.shape[1] + action].tolist()
                raise ValueError(
                    f"at the state {states[state].tolist()} under the action {taken}, step returned {fault}"
                )
        return arrivals.where(counts[..., None], states[:, None, None])
