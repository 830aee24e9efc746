"""An equation as a step function."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.randomness import Stream, stream_of
from torchrl_fe.graph.trees import graph_of, where
from torchrl_fe.simulation.integrator import Integrator
from torchrl_fe.simulation.paths import Arrival, Path
from torchrl_fe.simulation.plants import Move, Plant, Seeding
from torchrl_fe.simulation.runge_kutta import RUNGE_KUTTA_4
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.simulation.time_steps import TimeStep
from torchrl_fe.statement.compilation import preferring_the_cpu
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.steps import Step
from torchrl_fe.statement.user_functions import NotFinite
from torchrl_fe.support.checks import as_floats, as_states
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count, as_number

_MEASURED_CELLS = 64
_SUBSTEPS_PER_JUMP = 50
_SUBSTEPS_PER_BOX = 32
_SUBSTEPS_PER_BOX_WITHOUT_ENDS = 24
_SUBSTEPS_PER_BOX_AMONG_OBSTACLES = 512
_SUBSTEPS_WORTH_A_TRACE = 1 << 16  # of all rows together, in a single step


class EquationPlant(Plant):
    """Fourth-order Runge-Kutta, with the problem's switch, noise and jumps."""

    def __init__(self, problem: Problem, time_step: TimeStep, seeding: Seeding, watch: Any = None) -> None:
        super().__init__(problem.compilation.untraced, seeding, problem.compilation.backend)
        self.problem = problem
        self.time_step = time_step
        self.action_shape = problem.actions.shape[1:]
        self._integrator = Integrator(problem, RUNGE_KUTTA_4, watch=watch)

    def begin(self, at: Inputs, stream: Stream | None, time_step: TimeStep | None = None) -> Move:
        """Without `stream`, nothing is random."""
        problem = self.problem
        step = time_step or self.time_step
        paid = None
        is_held = False
        if problem.switch.is_given:
            x, paid = problem.switch.through(problem.switched, at._replace(x=problem.domain.confined(at.x)))
            is_held = problem.domain.passes("wall", x)
            at = at._replace(x=problem.domain.held(x))
        is_random = problem.has_noise or problem.jumps.is_given
        path = self._integrator.follow(at, step, stream if is_random else None)
        path = path._replace(touched_a_wall=path.touched_a_wall | is_held)
        so_far = Arrival(path.x, path.reward, graph_of(at).operand(step.dt), path.stops, 0.0)
        return self._as_move(so_far, path, paid)._replace(notes=(at, step.dt, path, paid))

    def finish(self, move: Move, time_step: TimeStep | None = None) -> Move:
        at, dt, path, paid = move.notes
        step = (time_step or self.time_step)._replace(dt=dt)
        return self._as_move(self._integrator.finish(at, step, path), path, paid)._replace(notes=move.notes)

    def _as_move(self, arrival: Arrival, path: Path, paid: Node | None) -> Move:
        x, reward, duration, ended, terminal_reward = arrival
        if paid is not None:
            # A step's reward counts as even over its duration, but this was paid at its start.
            spread = duration / self.problem.discount.during(duration)
            reward = reward + paid * where(duration > 0, spread, 1.0)
        return Move(x, reward, ended, duration, terminal_reward, True, path.touched_a_wall)

    @staticmethod
    def watched(move: Move) -> Any:
        """The notes of its `watch`, on the path of a step."""
        return move.notes[2].notes

    def finer(self) -> bool:
        had_looks = self.time_step.looks > 1
        self.time_step = self.time_step.finest()
        return had_looks

    def step(
        self, x: Tensor, u: Tensor, dt: Tensor | None = None, t: Any = 0.0, may_trace: bool = True
    ) -> Step:
        """For a batch that is known to be valid."""
        compilation = self.problem.compilation
        compilation.offer(x, t)
        kernel = compilation.kernel((self, may_trace), self._step_of_a_row, may_trace)
        own = self.time_step
        self.seeding.steps += 1
        while True:
            try:
                numbers = own.dt if dt is None else dt, own.substeps, own.looks
                return Step(*kernel(x, u, t, self.seeding.seed, self.seeding.steps - 1, *numbers))
            except NotFinite:
                if own.looks == 1:
                    raise
                own = own.finest()

    def _step_of_a_row(
        self, x: Any, u: Any, t: Node, seed: Node, number: Node, *numbers: Any
    ) -> tuple[Any, ...]:
        step = TimeStep(*numbers)
        return tuple(self.finish(self.begin(Inputs(x, u, t=t), stream_of(seed, number), step), step)[:5])


class Simulator:
    """A step that ends early says how long it took, so returns discount rightly.

    By default a substep crosses at most 1/24 of the box, or 1/32 if it can end.
    A terminal set is looked for every 1/512.

    Args:
        stated: makes the problem anew, with no traces.
    """

    def __init__(
        self, stated: Callable[..., Problem], dt: float, substeps: int | None = None, seed: int = 0
    ) -> None:
        self._stated = stated
        self.problem = stated()
        self.dt = as_number("dt", dt)
        self.takes_time = self.problem.is_timed
        self._seeding = Seeding(seed)
        self._given_step = None if substeps is None else TimeStep(self.dt, as_count("substeps", substeps))
        self._untraced: EquationPlant | None = None

    @ignoring_the_default_device
    def __call__(self, x: Any, u: Any, dt: Tensor | None = None, t: Any = 0.0) -> Step:
        """`dt` gives each state a duration of its own, up to the simulator's. `t` is when the step starts."""
        states, batch = as_states("x", x, self.problem.domain.dimension, None)
        actions = as_floats("u", u, states.device)
        shape = self.problem.actions.shape[1:]
        if actions.shape != batch + shape:
            raise ValueError(f"u has shape {list(actions.shape)}; these states need {list(batch + shape)}")
        times = as_floats("t", t, states.device).expand(batch).flatten() if self.takes_time else 0.0
        durations = None if dt is None else as_floats("dt", dt, states.device).flatten().expand(len(states))
        # A trace holds for one call only, so few states are quicker without one.
        if self._untraced is None:
            self._untraced = EquationPlant(self.problem, self._time_step_on(states.device), self._seeding)
        plant = self._untraced
        may_trace = len(states) * plant.time_step.substeps >= _SUBSTEPS_WORTH_A_TRACE
        if may_trace:
            plant = EquationPlant(self._stated(), plant.time_step, self._seeding)
        step = plant.step(states, actions.reshape(len(states), *shape), durations, times, may_trace)
        return step if len(batch) == 1 else Step(*(field.view(batch + field.shape[1:]) for field in step))  # type: ignore[union-attr]

    def plant(self, starts: Tensor, backend: str = "auto") -> EquationPlant:
        """For one public call, in which the functions are traced on these states."""
        problem = self._stated(backend)
        if starts.shape[1] != problem.domain.dimension:
            as_states("x", starts, problem.domain.dimension, None)
        problem.compilation.offer(starts)
        return EquationPlant(problem, self._time_step_on(starts.device), self._seeding)

    def _time_step_on(self, device: torch.device) -> TimeStep:
        return self._given_step or preferring_the_cpu(self._chosen_time_step, device)

    def _chosen_time_step(self, device: torch.device) -> TimeStep:
        problem = self.problem
        scales = Survey(problem, device).scales([_MEASURED_CELLS] * problem.domain.dimension)
        for_noise = _SUBSTEPS_PER_BOX**2 * scales.diffusion
        otherwise = max(8 * scales.variation, for_noise, _SUBSTEPS_PER_JUMP * scales.jump_rate)

        def count(per_box: float) -> int:
            for_speed = min(per_box, _SUBSTEPS_PER_BOX_AMONG_OBSTACLES) * float(scales.speeds.max())
            return max(1 + self.takes_time, math.ceil(self.dt * max(for_speed, otherwise)))

        least = _SUBSTEPS_PER_BOX if problem.can_end else _SUBSTEPS_PER_BOX_WITHOUT_ENDS
        smooth = count(max(least, _MEASURED_CELLS / scales.smooth_cells))
        step = TimeStep(
            self.dt, smooth, math.ceil(count(math.inf) / smooth) if problem.has_terminal_set else 1
        )
        # What changes with the time, or at random, does so from one substep to the next.
        return step.finest() if problem.is_timed or problem.has_noise or problem.jumps.is_given else step
