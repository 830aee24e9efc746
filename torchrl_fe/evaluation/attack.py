"""The check of a safe set: a guarded controller against the worst disturbance."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.judging import traced_corners
from torchrl_fe.evaluation.adversary import worst_case
from torchrl_fe.evaluation.check_results import PATHS_KEPT, SafetyCheck
from torchrl_fe.evaluation.rollout import closed_loop
from torchrl_fe.evaluation.starts import starts_within
from torchrl_fe.graph.control import repeat
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.randomness import Stream
from torchrl_fe.graph.trees import Vector
from torchrl_fe.laws.safety import SafetyLaw
from torchrl_fe.models.safety import Extremes, ReachAvoid, SafetyModel
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.safety import Guarded, SafeSet
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.simulation.closed_loop import ClosedLoop, Observer, Records, Trajectory
from torchrl_fe.simulation.paths import Path
from torchrl_fe.simulation.plants import Move, Plant, Seeding
from torchrl_fe.simulation.time_steps import steps_in, time_step
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem
from torchrl_fe.support.discounting import NO_DISCOUNT
from torchrl_fe.support.options import as_number

_STARTS = 512
MOST_STEPS = 3000  # of an attack with no horizon
_FINER = 4  # substeps, for each of the solver's
_FOLLOWED = 0.1  # of the box, beyond an open face


def check_safety(policy: Any, stated: SafetyProblem, starts: Any, dt: float | None, seed: int) -> SafetyCheck:
    """By default from states that the set contains."""
    safe: Any = policy.safe if isinstance(policy, Guarded) else policy
    if not isinstance(safe, SafeSet) or safe.dimension != stated.domain.dimension:
        raise ValueError(
            "the worst disturbance is known only from this problem's safe set; pass safe.guard(policy)"
        )
    starts = stated.starts if starts is None else starts
    if starts is None:
        starts = stated.domain.sample(64 * _STARTS, torch.Generator().manual_seed(seed)).to(safe.device)
        inside = safe.contains(starts)
        starts = (starts[inside] if inside.any() else starts)[:_STARTS]
    states = starts_within(stated.domain, starts, safe.device)
    period = policy.period if dt is None else as_number("dt", dt)
    attack = Attack(stated.as_problem(), safe)
    trajectory, records = attack.run(policy, states, period, min(len(states), PATHS_KEPT))
    assert records is not None
    least, reached = trajectory.notes
    ending = attack.ending(trajectory)
    return SafetyCheck(
        starts=states,
        promised=safe.value(states),
        earned=least if stated.target is None else reached,
        **ending._asdict(),
        on_a_wall=torch.zeros_like(least),
        standard_error=0.0,
        dt=period,
        paths=records.states,
        untraced=attack.loop(policy, states, period).untraced,
    )


class AttackEnding(NamedTuple):
    """Of each start, `[B]`."""

    ended: Tensor  # in the target
    violated: Tensor
    unfinished: Tensor  # short of the target


class Attack:
    """The true model, under the disturbance that a set's own values show to be the worst."""

    def __init__(self, problem: Problem, safe: SafeSet) -> None:
        self.problem = problem
        self.safe = safe
        self.functions = ReachAvoid(problem, safe.settings["limit_units"], safe.settings["target_scale"])
        law = self._law()
        self._mesh = law.mesh
        self._best = law.table[..., :-2].amax(2)  # [layers, vertices]
        self._loops: dict[tuple[Policy, float], ClosedLoop] = {}

    def follow_a_repair(self) -> None:
        """After the set's table was written in place. Kernels read it where it lies, and need not be built again."""
        self._best.copy_(self._law().table[..., :-2].amax(2))

    def run(
        self, policy: Policy, starts: Tensor, period: float, recorded: int = 0, t: float = 0.0
    ) -> tuple[Trajectory, Records | None]:
        """For as long as the set was solved. The notes are the least clearance, and the best reach."""
        safe = self.safe
        duration = min(safe.horizon or safe.settings["sweeps"] * safe.period, policy.horizon or math.inf)
        steps = max(1, int((duration - t) / period + 1e-6))
        steps = steps if safe.horizon or self.problem.target.is_given else min(steps, MOST_STEPS)
        return self.loop(policy, starts, period).run(starts, steps, recorded, t)

    def defeats(self, policy: Policy, starts: Tensor, period: float, t: float) -> Tensor:
        """`[B]`: whether each start fails, or misses the target."""
        ending = self.ending(self.run(policy, starts, period, t=t)[0])
        return ending.violated | ending.unfinished

    def ending(self, trajectory: Trajectory) -> AttackEnding:
        least, reached = trajectory.notes
        arrived = reached >= 0
        failed = (least < 0) & ~arrived
        return AttackEnding(arrived, failed, ~arrived & ~failed & self.problem.target.is_given)

    def loop(self, policy: Policy, starts: Tensor, period: float) -> ClosedLoop:
        if (policy, period) not in self._loops:
            self.problem.compilation.offer(starts)
            plant = _Attacked(self, period)
            judge = _Judge(self.functions)
            self._loops[policy, period] = closed_loop(policy.obeying(None), plant, starts, NO_DISCOUNT, judge)
        return self._loops[policy, period]

    def best_q(self, x: Vector, t: Node) -> Node:
        """Read linearly, in the nearest layer, which is enough to tell the worst disturbance."""
        last = len(self._best) - 1
        layer = (last - t / self.safe.period).round().clamp(0, last).long() if last else 0
        table = t.graph.table(self._best.view(-1))
        vertices, weights = traced_corners(self._mesh)(x)
        first = layer * self._mesh.size
        terms = [weight * table[first + vertex] for vertex, weight in zip(vertices, weights, strict=True)]
        return sum(terms[1:], terms[0])

    def _law(self) -> SafetyLaw:
        law = self.safe.free_law
        assert isinstance(law, SafetyLaw)
        return law if self.safe.is_timed else law.from_the_start


class _Attacked(Plant):
    """At each of the solver's steps, the disturbance that leaves the best Q lowest. Notes are `Extremes`."""

    def __init__(self, attack: Attack, dt: float) -> None:
        problem = attack.problem
        settings = attack.safe.settings
        super().__init__(problem.compilation.untraced, Seeding(0))
        self.action_shape = problem.actions.shape[1:]
        self._problem = problem
        self._best_q = attack.best_q
        self._period = dt
        self._pieces = steps_in(dt, settings["dt"] / settings.get("holds", 1))
        per_time = (1 - 1e-9) * settings["substeps"] / settings["dt"]
        self._foreseen, self._true = (
            SafetyModel(problem, time_step(dt / self._pieces, finer * per_time), attack.functions)
            for finer in (1, _FINER)
        )

    def begin(self, at: Inputs, stream: Stream) -> Move:
        def opposed(number: Node, so_far: tuple[Vector, Extremes]) -> tuple[Vector, Extremes]:
            x, notes = so_far
            here = at._replace(x=x, t=at.t + number * self._true.time_step.dt)
            path = _followed(self._true, worst_case(self._problem, here, self._outlook)[1])
            least = notes.least.minimum(path.notes.least)
            return path.x, Extremes(
                least, notes.reached.maximum(path.notes.reached.minimum(notes.least)), 0.0
            )

        x, notes = repeat(self._pieces, opposed, (at.x, self._true.functions.begin(at)))
        return Move(x, 0.0, False, self._period, 0.0, False, notes=notes)

    def _outlook(self, at: Inputs) -> Node:
        path = _followed(self._foreseen, at)
        best = self._best_q(path.x, at.t + self._true.time_step.dt) + path.notes.shift
        return best.where(path.notes.least >= 0, -math.inf)


def _followed(model: SafetyModel, at: Inputs) -> Path:
    return model.integrator().follow(at, model.time_step)


@dataclasses.dataclass(frozen=True)
class _Judge(Observer):
    """Notes the least clearance, and the best of the lesser of that and the target."""

    functions: ReachAvoid

    def begin(self, x: Vector, t: Node) -> tuple[Node, Node]:
        least, depth, _ = self.functions.at(x, t)
        return least, depth.minimum(least)

    def update(self, notes: tuple[Node, Node], at: Inputs, move: Move) -> tuple[Node, Node]:
        least, reached = notes
        return least.minimum(move.notes.least), reached.maximum(move.notes.reached.minimum(least))

    def goes_on(self, notes: tuple[Node, Node], x: Vector) -> Node:
        """A path that has left the box may still come to a target."""
        problem = self.functions.problem
        if problem.target.is_given:
            return notes[1] < 0
        domain = problem.domain
        return domain.holds(x, _FOLLOWED * (domain.high - domain.low))
