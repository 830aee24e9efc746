"""The check of a safe set: a guarded controller against the worst disturbance."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.evaluation.adversary import worst_case
from torchrl_fe.evaluation.check_results import PATHS_KEPT, SafetyCheck
from torchrl_fe.evaluation.rollout import closed_loop
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.randomness import Stream
from torchrl_fe.graph.trees import Vector
from torchrl_fe.laws.safety import SafetyLaw
from torchrl_fe.models.safety import ReachAvoid, SafetyModel
from torchrl_fe.policies.safety import Guarded, SafeSet
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.simulation.closed_loop import Observer
from torchrl_fe.simulation.paths import Path
from torchrl_fe.simulation.plants import Move, Plant, Seeding
from torchrl_fe.simulation.time_steps import time_step
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.discounting import NO_DISCOUNT
from torchrl_fe.support.options import as_number

_STARTS = 512
_MOST_STEPS = 3000
_FINER = 4  # substeps, for each of the solver's
_FOLLOWED = 0.1  # of the box, beyond an open face


def check_safety(policy: Any, stated: SafetyProblem, starts: Any, dt: float | None, seed: int) -> SafetyCheck:
    """By default from states that the set contains, for as long as it was solved."""
    problem = stated.as_problem()
    safe: Any = policy.safe if isinstance(policy, Guarded) else policy
    if not isinstance(safe, SafeSet) or safe.dimension != problem.domain.dimension:
        raise ValueError(
            "the worst disturbance is known only from this problem's safe set; pass safe.guard(policy)"
        )
    starts = stated.starts if starts is None else starts
    if starts is None:
        starts = problem.domain.sample(64 * _STARTS, torch.Generator().manual_seed(seed)).to(safe.device)
        inside = safe.contains(starts)
        starts = (starts[inside] if inside.any() else starts)[:_STARTS]
    states = as_states("starts", starts, safe.dimension, safe.device)[0].double()
    period = policy.settings.get("guard_period") or safe.settings["dt"]
    period = period if dt is None else as_number("dt", dt)
    duration = min(safe.horizon or safe.settings["sweeps"] * safe.settings["dt"], policy.horizon or math.inf)
    steps = max(1, int(duration / period + 1e-6))
    steps = steps if safe.horizon else min(steps, _MOST_STEPS)
    problem.compilation.offer(states)
    functions = ReachAvoid(problem, safe.settings["limit_units"], safe.settings["target_scale"])
    plant = _Attacked(functions, safe, period)
    loop = closed_loop(policy.obeying(None), plant, states, NO_DISCOUNT, _Judge(functions))
    trajectory, records = loop.run(states, steps, min(len(states), PATHS_KEPT))
    assert records is not None
    least, reached = trajectory.notes
    arrived = reached >= 0
    failed = (least < 0) & ~arrived
    return SafetyCheck(
        starts=states,
        promised=safe.value(states),
        earned=reached if problem.target.is_given else least,
        ended=arrived,
        unfinished=~arrived & ~failed & problem.target.is_given,
        violated=failed,
        on_a_wall=torch.zeros_like(least),
        standard_error=0.0,
        dt=period,
        paths=records.states,
        untraced=loop.untraced,
    )


class _Attacked(Plant):
    """Each period, the disturbance that leaves the safe set's best Q lowest. A move's notes are its `Extremes`."""

    def __init__(self, functions: ReachAvoid, safe: SafeSet, dt: float) -> None:
        problem = functions.problem
        super().__init__(problem.compilation.untraced, Seeding(0))
        self.action_shape = problem.actions.shape[1:]
        self._problem = problem
        step = time_step(dt, _FINER * safe.settings["substeps"] / safe.settings["dt"])
        self._model = SafetyModel(problem, step, functions)
        law = safe.free_law
        assert isinstance(law, SafetyLaw)
        law = law if safe.is_timed else law.from_the_start
        self._best = dataclasses.replace(law, table=law.table[..., :-2].amax(2, keepdim=True))

    def begin(self, at: Inputs, stream: Stream) -> Move:
        path = self._followed(worst_case(self._problem, at, self._outlook)[1])
        return Move(path.x, 0.0, False, self._model.time_step.dt, 0.0, False, notes=path.notes)

    def _followed(self, at: Inputs) -> Path:
        return self._model.integrator().follow(at, self._model.time_step)

    def _outlook(self, at: Inputs) -> Node:
        path = self._followed(at)
        best_q = self._problem.compilation.on_nodes("the safe set", self._best_q, "xt", "all")
        return best_q(path.x, at.t + self._model.time_step.dt)[0].where(path.notes.least >= 0, -math.inf)

    def _best_q(self, states: Tensor, t: Tensor) -> list[Tensor]:
        return [self._best.read(states, t).values[:, 0]]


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
        domain = self.functions.problem.domain
        return (notes[1] < 0) & domain.holds(x, _FOLLOWED * (domain.high - domain.low))
