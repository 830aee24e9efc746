"""A system's step as a simulator: with its shocks drawn, and with what the faces of its box do."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchrl_fe.graph.kernel import Kernel
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import FLAG
from torchrl_fe.graph.randomness import Stream, stream_of
from torchrl_fe.simulation.plants import Move, Plant, Seeding, as_fields, fields_of_a_move
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.steps import Step
from torchrl_fe.support.checks import as_floats, as_states
from torchrl_fe.support.devices import ignoring_the_default_device

_uniform_draws = Kernel(lambda rows, seed, number: stream_of(seed, number).uniform(0))


def _stepped(problem: Problem, at: Inputs, draws: Tensor | None) -> tuple[Step, Tensor]:
    """The step, and whether a wall held it back. Uniform `draws` choose the shocks, unless those are given."""
    domain = problem.domain
    if problem.shocks is not None and draws is not None:
        chances = problem.chances(at) if problem.probabilities.is_given else None
        at = at._replace(w=problem.shocks.drawn(draws, chances))
    step = problem.step(*at)
    ruled_out = step.rewards == -math.inf
    arrivals = at.x.where(ruled_out[:, None], step.next_states)
    ended = step.terminated | ruled_out | domain.has_left(arrivals)
    return step._replace(next_states=domain.held(arrivals), terminated=ended), domain.passes("wall", arrivals)


@dataclass(frozen=True)
class _Fields:
    """Those of a `Move`. Plants of the same problem share its trace."""

    problem: Problem

    def __call__(self, x: Tensor, u: Tensor, d: Tensor, draws: Tensor, t: Tensor) -> list[Tensor]:
        step, touched_a_wall = _stepped(self.problem, Inputs(x, u, d, t=t), draws)
        return [*as_fields(step), touched_a_wall]


class SystemPlant(Plant):
    """A limit does not hold the state back, so that crossing one shows. An action that is ruled out ends the run."""

    def __init__(self, problem: Problem, seeding: Seeding) -> None:
        super().__init__(problem.compilation.untraced, seeding, problem.compilation.backend)
        self.problem = problem
        self.action_shape = problem.actions.shape[1:]

    def begin(self, at: Inputs, stream: Stream) -> Move:
        return self.under(at, stream.uniform(0))

    def under(self, at: Inputs, draw: Node) -> Move:
        """The shock that this uniform draw stands for."""
        problem = self.problem
        results = [*fields_of_a_move(problem.domain.dimension), (FLAG, ())]
        function = problem.compilation.on_nodes("step", _Fields(problem), "xudrt", results=results)
        disturbance = problem.step.calm_nodes if at.d is None else at.d
        return Move(*function(at.x, at.u, disturbance, draw, at.t))


class Stepper:
    """What `System.simulator` gives.

    Args:
        stated: makes the problem anew, with no traces.
    """

    def __init__(self, stated: Callable[..., Problem], seed: int) -> None:
        self._stated = stated
        self.problem = stated()
        self.takes_time = self.problem.is_timed
        self._seeding = Seeding(seed)

    @ignoring_the_default_device
    def __call__(self, x: Any, u: Any, w: Any = None, t: Any = 0.0) -> Step:
        """`w` takes the place of drawn shocks."""
        states = as_states("x", x, self.problem.domain.dimension, None)[0].double()
        shocks = None if w is None else as_floats("w", w, states.device)
        times = as_floats("t", t, states.device).expand(len(states)) if self.takes_time else 0.0
        at = Inputs(states, as_floats("u", u, states.device), w=shocks, t=times)
        draws = None
        if w is None and self.problem.shocks is not None:
            draws = _uniform_draws(states[:, :0], self._seeding.seed, self._seeding.steps)
            self._seeding.steps += 1
        return _stepped(self.problem, at, draws)[0]

    def plant(self, starts: Tensor, backend: str = "auto") -> SystemPlant:
        """For one public call, in which the functions are traced on these states."""
        problem = self._stated(backend)
        if starts.shape[1] != problem.domain.dimension:
            as_states("x", starts, problem.domain.dimension, None)
        problem.compilation.offer(starts)
        return SystemPlant(problem, self._seeding)
