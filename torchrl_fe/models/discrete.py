"""The model of a system that moves in steps: one outcome for each shock."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.nodes import Node
from torchrl_fe.models.base import Barrier, Branch, Branches, Outcomes
from torchrl_fe.models.chain import Chain
from torchrl_fe.models.ode import ProblemModel
from torchrl_fe.simulation.limits import FAR, LEAST_CLEARANCE, OVERSHOOT, Limits
from torchrl_fe.statement.inputs import Inputs, cycled
from torchrl_fe.statement.steps import Step
from torchrl_fe.support.discounting import step_worth
from torchrl_fe.support.tracing import current_tracer, seldom_any

_WHOLE = 1e-6


@dataclass(frozen=True, eq=False)
class StepModel(ProblemModel):
    """With a `chain`, it takes one shock for all, and leaves the chain's axis where it was."""

    limits: Limits | None = None
    chain: Chain | None = None

    @property
    def outcome_count(self) -> int:
        shocks = self.problem.shocks
        return 1 if shocks is None or self.chain is not None else len(shocks.values)

    @property
    def work_per_state(self) -> int:
        return super().work_per_state * self.outcome_count

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        chances = self.problem.chances(at) if self.outcome_count > 1 else None
        return self._weighed(at, self.stepped(at, self.outcome_count), chances)

    def on_nodes(self, states: Tensor) -> Branches | None:
        """None for a step that cannot be traced, since one call for all the shocks is then far quicker."""
        compilation = self.problem.compilation
        compilation.offer(states)

        def examples() -> list[Tensor]:
            given = compilation.examples("xudt")
            return [*given, cycled(torch.arange(self.outcome_count), given[0])]

        function = RowFunction(
            "step", self._of_one_shock, examples, compilation.untraced, device=states.device
        )

        def branch(at: Inputs, number: Node) -> Branch:
            disturbance = self.problem.step.calm_nodes if at.d is None else at.d
            reward, weight, arrival, *notes = function(at.x, at.u, disturbance, at.t, number)
            return Branch(
                reward, weight, arrival, dict(zip((LEAST_CLEARANCE, OVERSHOOT), notes, strict=False))
            )

        return None if function.trace is None else branch

    def _of_one_shock(self, x: Tensor, u: Tensor, d: Tensor, t: Tensor, numbers: Tensor) -> list[Tensor]:
        """The part of `of_each` that is due to the shock with that number, in each row."""
        at = Inputs(x, u, d, t=t)
        shocks = self.problem.shocks
        chances = self.problem.chances(at).gather(1, numbers[:, None]) if self.outcome_count > 1 else None
        taken = self._taken(at._replace(w=shocks and shocks.values.to(numbers.device)[numbers]))
        found = self._weighed(at, taken, chances)
        return [found.rewards, found.weights[:, 0], found.arrivals[:, 0], *found.notes.values()]

    def _weighed(self, at: Inputs, taken: Step, chances: Tensor | None) -> Outcomes:
        shape = (len(at.x), 1 if chances is None else chances.shape[1])
        worth, decay = (field.view(shape) for field in self._worth(taken))
        arrivals = taken.next_states
        if self.chain is not None:
            arrivals[:, self.chain.axis] = at.x[:, self.chain.axis]
        if chances is not None:  # what cannot happen may be anything
            worth = (chances * worth).where(chances > 0, 0)
            decay = decay * chances
        rewards = worth.sum(1) if chances is not None else worth[:, 0]
        arrivals = self._checked(arrivals.view(*shape, -1), rewards, decay, at)
        notes = {}
        if self.limits is not None:
            points = arrivals.flatten(0, 1)
            found = {
                LEAST_CLEARANCE: self.limits.at(points, at.t + 1),
                OVERSHOOT: self.limits.of_faces(points).clamp_(max=0),
            }
            for name, room in found.items():
                notes[name] = (
                    room.view(shape) if chances is None else room.view(shape).where(chances > 0, FAR)
                ).amin(1)
        return Outcomes(rewards, decay, arrivals, notes=notes)

    def stepped(self, at: Inputs, count: int) -> Step:
        """Each row under each of the first `count` shocks in turn."""
        shocks = self.problem.shocks
        at = at.repeated(count)
        return self._taken(at._replace(w=shocks and cycled(shocks.values[:count], at.x)))

    def _taken(self, at: Inputs) -> Step:
        taken = self.problem.step(*at)
        return taken._replace(next_states=taken.next_states.double().contiguous())

    def _worth(self, taken: Step) -> tuple[Tensor, Tensor]:
        domain = self.problem.domain
        ended = (
            taken.terminated | domain.has_left(taken.next_states) if domain.has_exits else taken.terminated
        )
        return step_worth(
            taken.rewards, ended, taken.durations, taken.terminal_rewards, self.problem.discount
        )

    def _checked(self, arrivals: Tensor, rewards: Tensor, weights: Tensor, at: Inputs) -> Tensor:
        """Where a step is ruled out, ends or cannot happen, its arrival is of no account."""
        integer = self.problem.domain.integer
        whole = arrivals[..., integer]
        fractions = (whole - whole.round()).abs_()
        if current_tracer.get() is None:  # two sums are far quicker than the search below
            is_whole = not integer or bool(fractions.max() <= _WHOLE)
            if is_whole and math.isfinite(arrivals.sum() + rewards.clamp(min=0).sum()):
                return arrivals
        counts = (weights > 0) & (rewards > -math.inf)[:, None]
        is_finite = arrivals.isfinite().all(2)
        has_fractions = (fractions > _WHOLE).any(2)
        faults = {
            "a reward of NaN or +inf; return -inf, with torch.where, for an action that is not possible": ~(
                rewards < math.inf
            ),
            "a next state that is not finite": (counts & ~is_finite).any(1),
            f"a fraction on the whole-number axes {integer}; round it": (counts & has_fractions).any(1),
        }
        for fault, where in faults.items():
            if seldom_any(where):
                row = int(where.nonzero()[0])
                raise ValueError(
                    f"at the state {at.x[row].tolist()} under the action {at.u[row].tolist()}, step returned {fault}"
                )
        return arrivals.where((is_finite & ~has_fractions)[..., None], at.x[:, None])
