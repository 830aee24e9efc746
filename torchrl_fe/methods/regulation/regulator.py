"""A problem's linear law, tried in its simulator: round the set point, and from the vertices of a mesh."""

import dataclasses
import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from torchrl_fe.evaluation.controllers import FunctionFeedback
from torchrl_fe.evaluation.inspection import limits_of
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.linear import BORNE_OUT, LinearLaw
from torchrl_fe.methods.on_mesh.scheme import Rests
from torchrl_fe.methods.regulation.reach import room_of
from torchrl_fe.methods.regulation.runs import (
    BLOCKS,
    MOST_STEPS,
    RegulatorCourse,
    RegulatorRunner,
    RegulatorRuns,
)
from torchrl_fe.methods.regulation.set_point import linear_law
from torchrl_fe.methods.regulation.statement import local_form, plant_for, suits_a_regulator
from torchrl_fe.simulation.closed_loop import Feedback
from torchrl_fe.simulation.limits import TOUCHING
from torchrl_fe.simulation.simulator import EquationPlant
from torchrl_fe.statement.problem import Problem

# Of the fastest mode's time constant. Holding an action so long costs about a quarter of a percent.
_PERIOD = 0.12
_PATIENCE = 12  # time constants of the slowest mode, for a run to arrive
_FEWEST_STEPS = 48  # of a run
_DIRECTIONS = 64
_SHELLS = 20  # each at half the level of the last
_NEARLY_THERE = 1e-2  # of its first level, at which a run from a shell is over
_WORK_FOR_AN_AXIS = 0.2
_WORK_OF_A_SUBSTEP = 1.0
_UNTRACED = 10
_OF_THE_SLOPE = 2e-3  # of the linear term, which holding an action blurs
_FLAT = 1e-9  # beside the largest curvature


class Regulator:
    """It is made once for a problem, and serves all its meshes.

    Attributes:
        level: within which the quadratic value is borne out, and every limit kept.
        period: of its trials.
        is_discrete: whether it was designed for that period, and no other.
    """

    def __init__(self, problem: Problem, course: RegulatorCourse, period: float, is_discrete: bool) -> None:
        self.course = course
        self.linear = course.linear
        self.period = period
        self.patience = BLOCKS * course.block_steps * period
        self.is_discrete = is_discrete
        self._problem = problem
        self._shells = _shells(self.linear)
        self.runner = RegulatorRunner(course, self.feedback(self.linear.commands), persists=True)
        self.level = self._level_borne_out(self._shells)
        self._last_room: tuple[KuhnMesh, Tensor] | None = None
        self._last: tuple[KuhnMesh, RegulatorRuns] | None = None

    @classmethod
    def of(
        cls,
        problem: Problem,
        device: torch.device,
        dtype: torch.dtype = torch.float64,
        dt: float | None = None,
        guesses: Tensor | None = None,
    ) -> Self | None:
        """None if the problem has no such law. With `dt`, it is designed for actions that are held so long."""
        if not suits_a_regulator(problem, device):
            return None
        local = local_form(problem, device, dtype, dt)
        found = linear_law(local, guesses, device)
        if found is None:
            return None
        linear, riccati = found
        period = (dt or 1.0) if local.is_discrete else _PERIOD / riccati.fastest_pole
        steps = _PATIENCE / riccati.slowest_decay / (1.0 if local.is_discrete else period)
        block_steps = math.ceil(min(max(steps, _FEWEST_STEPS), MOST_STEPS) / BLOCKS)
        limits = limits_of(problem, device)
        plant = plant_for(problem, period, device, limits)
        course = RegulatorCourse(plant, problem.discount, limits, linear, block_steps)
        regulator = cls(problem, course, period, local.is_discrete)
        return regulator if regulator.level else None

    @property
    def work_of_a_step(self) -> float:
        """In the units of `work_of`."""
        plant = self.course.plant
        substeps = plant.time_step.substeps if isinstance(plant, EquationPlant) else 0
        work = _WORK_FOR_AN_AXIS * (self.linear.domain.dimension + 1) + _WORK_OF_A_SUBSTEP * substeps
        return work * (_UNTRACED if plant.untraced else 1)

    def feedback(self, commands: Callable[[Tensor], Tensor]) -> Feedback:
        """Of a function from states to `[B, c]`."""
        shape = self._problem.actions.shape[1:]
        return FunctionFeedback(lambda x: commands(x).view(-1, *shape), self._shells)

    def course_in_shorter_steps(self, times: int) -> RegulatorCourse:
        if times == 1:
            return self.course
        plant = plant_for(self._problem, self.period / times, self._shells.device, self.course.limits)
        return dataclasses.replace(self.course, plant=plant, block_steps=times * self.course.block_steps)

    def _is_borne_out(self, states: Tensor, runs: RegulatorRuns, tolerance: float) -> Tensor:
        linear = self.linear
        levels = linear.levels(states)
        slack = tolerance * levels + _OF_THE_SLOPE * (linear.offsets(states) * linear.slope).abs().sum(1)
        is_true = (runs.returns - linear.values(states)).abs() <= slack
        return (is_true | (levels <= _FLAT * levels.max())) & runs.arrives & (runs.room >= TOUCHING)

    def _level_borne_out(self, states: Tensor) -> float:
        levels = self.linear.levels(states)
        runs = self.runner.runs(states, _NEARLY_THERE * levels)
        counts = ~self._is_borne_out(states, runs, BORNE_OUT) & (levels > _FLAT * levels.max())
        level = float(levels.where(counts, 2 * levels.max()).min()) / 2
        return level if level > levels.max() / 2 ** (_SHELLS - 1) else 0.0

    def runs_from(self, mesh: KuhnMesh) -> RegulatorRuns:
        """From its vertices. They may show an obstacle that the shells missed, and the level then keeps clear of it."""
        if self._last is not None and self._last[0] is mesh:
            return self._last[1]
        states = mesh.states()
        levels = self.linear.levels(states)
        while True:
            runs = self.runner.runs(states, self.level)
            is_within = (levels <= self.level) & (levels > _FLAT * self.level)
            fails = is_within & ~self._is_borne_out(states, runs, 2 * BORNE_OUT)
            if not fails.any():
                break
            self.level = float(levels[fails].min()) / 2
        self._last = mesh, runs
        return runs

    def room_on(self, mesh: KuhnMesh) -> Tensor:
        """`[vertices]`: the law does the task wherever the mean of this is at least 0."""
        if self._last_room is None or self._last_room[0] is not mesh:
            self._last_room = mesh, room_of(self.runs_from(mesh), mesh, self.runner, self.level)
        return self._last_room[1]

    def rests(self, mesh: KuhnMesh) -> Rests:
        """The vertices from which the law does the task, so that the mesh need only bring the state there."""
        runs = self.runs_from(mesh)
        vertices = (runs.arrives & (runs.room >= TOUCHING)).nonzero()[:, 0]
        states = mesh.states(vertices)
        # The rounding of its return would set the tolerance.
        is_the_centre = self.linear.levels(states) <= _FLAT * self.level
        returns = runs.returns[vertices].where(~is_the_centre, self.linear.value)
        return Rests(vertices, self.linear.commands(states), returns, stays=False)


def _shells(linear: LinearLaw) -> Tensor:
    """States on its level sets, from one round the whole box inwards. Those outside the box are moved onto it."""
    domain = linear.domain
    widths = domain.high - domain.low
    sizes, axes = torch.linalg.eigh(linear.curvature.cpu() * widths.outer(widths))
    generator = torch.Generator().manual_seed(0)
    ways = torch.randn(_SHELLS, _DIRECTIONS, domain.dimension, generator=generator, dtype=torch.float64)
    radii = 0.5 ** (torch.arange(_SHELLS, dtype=torch.float64) / 2)[:, None, None]
    lengths = (sizes.sum() / sizes.clamp(min=_FLAT * sizes.max())).sqrt()
    offsets = (radii * ways / ways.norm(dim=2, keepdim=True) * lengths) @ axes.T * widths
    return domain.confined(linear.centre.cpu() + offsets.flatten(0, 1)).to(linear.centre.device)
