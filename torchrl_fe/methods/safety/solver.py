"""`solve_safety`: its options, and the choice of the time step and of the margin."""

import dataclasses
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.induction import require_sweeps
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.safety import SafetyLaw, combined
from torchrl_fe.methods.on_mesh.scheme import Scheme, require_room
from torchrl_fe.methods.safety.cliffs import depth_scale
from torchrl_fe.methods.safety.flows import flow_of
from torchrl_fe.methods.safety.measures import cells_per_substep, limit_units, pace_of_the_functions, units
from torchrl_fe.methods.safety.repair import Repair
from torchrl_fe.methods.safety.sweeps import SafeSetIteration, Sweeps
from torchrl_fe.models.safety import ReachAvoid, SafetyModel
from torchrl_fe.policies.safety import SafeSet
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.simulation.distances import evened
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.simulation.time_steps import STRIDE, TimeStep, longer_steps, steps_in, time_step
from torchrl_fe.statement.inputs import sampled_times
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import require_horizon
from torchrl_fe.support.checks import Device, as_device
from torchrl_fe.support.discounting import NO_DISCOUNT
from torchrl_fe.support.monitoring import entry_point
from torchrl_fe.support.options import as_count, as_number

_STRIDE = 0.55  # the time step, in sqrt(cells) cells at top speed
_STRIDE_TO_A_TARGET = 2.0  # cells; a longer one could not turn round an obstacle
_STRIDE_OF_AN_OBSTACLE = 1.0  # cells, between layers, which a filter reads linearly in time
_ROUGHLY = 1.01
_MARGIN = 0.4  # of the change of the clearance over a cell
_SLOW_MOVE = 1e-4  # cells in a step
_SLOWEST_MOVE = 1e-9
_MOST_SWEEPS = 1 << 13


@entry_point
def solve_safety(
    problem: SafetyProblem,
    cells: Any,
    horizon: float | None = None,
    *,
    dt: float | None = None,
    max_sweeps: int | None = None,
    device: Device = None,
    backend: str = "auto",
    group: Any = None,
    checkpoint: Any = None,
) -> SafeSet:
    """The states from which the system can stay clear, and reach any target, under the worst disturbance.

    Args:
        cells: along each axis; one number, or a number or the rising ticks for each.
        horizon: for how long; by default for ever.
        dt: how long each action is held; by default 0.55 sqrt(cells) cells at top speed, or 2 with a target.
        max_sweeps, device, backend, group, checkpoint: as in `solve_hjb`.
    """
    started = time.perf_counter()
    if not isinstance(problem, SafetyProblem):
        raise ValueError(f"problem must be a fe.SafetyProblem, got {type(problem).__name__}")
    horizon = None if horizon is None else as_number("horizon", horizon)
    max_sweeps = None if max_sweeps is None else as_count("max_sweeps", max_sweeps)
    mesh = KuhnMesh(problem.domain, cells, as_device(device or "cpu"), backend)
    stated = problem.as_problem(backend)
    require_horizon(stated.timed_functions, horizon)
    times = sampled_times(horizon, stated.is_timed)
    _require_room(stated, mesh, 0)
    as_stated = _measured(stated, mesh, times)
    clearance, target = (evened(each, stated, mesh, horizon) for each in (stated.clearance, stated.target))
    deciding = as_stated
    if clearance is not stated.clearance or target is not stated.target:
        deciding = _measured(dataclasses.replace(stated, clearance=clearance, target=target), mesh, times)
    timing = _timing(deciding, mesh, horizon, None if dt is None else as_number("dt", dt))
    _require_room(stated, mesh, timing.steps)
    require_sweeps(timing.steps, max_sweeps)
    solution = _on_the_safe_side(deciding, mesh, timing, max_sweeps)
    shown = None if deciding is as_stated else _Solution(as_stated, mesh, timing, max_sweeps).layers
    is_lasting = not stated.is_timed and problem.target is None
    actions = problem.actions.to(mesh.device)
    # A filter that flies takes the disturbance to last, which it may not through several of the model's steps.
    may_fly = timing.holds == 1 and not timing.skips_moves
    flow = flow_of(stated, mesh, timing.step.dt / timing.step.substeps) if may_fly else None
    held = solution.q_of_holding(1) if is_lasting else None
    listed = actions.view(len(actions), -1)
    law = SafetyLaw(mesh, solution.layers, horizon, listed, _MARGIN * deciding.unit, held, flow, shown)
    # What an attack on the set, and its filter, need to know of its solve.
    settings = {
        "dt": timing.dt,
        "substeps": timing.step.substeps * timing.holds,
        "holds": timing.holds,
        "sweeps": solution.sweeps,
        "target_scale": as_stated.functions.target_scale,
        "limit_units": as_stated.functions.limit_units,
    }
    settings |= {"is_stepwise": True} if timing.skips_moves else {}
    untried = SafeSet.from_law(law, actions, settings, problem.state_names, {})

    def lower(layers: slice, vertices: Tensor) -> None:
        solution.lower(layers, vertices, -law.margin)
        law.table.copy_(solution.layers)

    repair = Repair(stated, untried, lower)
    repair.until_none_is_lost()
    held_steps = 1
    if is_lasting:
        held_steps, held = repair.longest_hold(solution.q_of_holding)
    law = dataclasses.replace(law, held=held)
    settings |= {"sweeps": solution.sweeps, "longest_period": held_steps * timing.dt}
    report = {
        "algorithm": "safety",
        "cells": mesh.cells,
        "vertices": mesh.size,
        **settings,
        "margin": law.margin,
        "depth_scale": solution.backup.functions.depth_scale,
        "safe_share": float((combined(law.table[-1]) >= 0).double().mean()),
        "trial": repair.trial,
        "filter": "gives only listed actions" if flow is None else "follows each proposal",
        **solution.table.footprint(),
        "backend": mesh.backend,
        "device": str(mesh.device),
        "untraced": dict(stated.compilation.untraced),
        "seconds": time.perf_counter() - started,
    }
    return SafeSet.from_law(law, actions, settings, problem.state_names, report)


class _Measured(NamedTuple):
    """The functions of a problem, and what they change over a cell."""

    functions: ReachAvoid
    unit: float


class _Timing(NamedTuple):
    """An action is held for `dt`, which is so many `holds` of the `step` in which a disturbance is."""

    dt: float
    holds: int
    step: TimeStep
    steps: int  # of `dt` in the horizon, or 0 for none
    is_slow: bool  # whether some axis moves so little that rows need all their digits
    skips_moves: (
        bool  # whether an obstacle moves so far between the layers that they say nothing of the times between
    )


class _Solution:
    """The layers of a law, which a repair may lower."""

    def __init__(self, measured: _Measured, mesh: KuhnMesh, timing: _Timing, max_sweeps: int | None) -> None:
        problem = measured.functions.problem
        mesh = mesh.exact() if timing.is_slow else mesh
        models = [SafetyModel(problem, timing.step, measured.functions)]
        options: dict[str, Any] = {"is_sampled": True, "is_timed": problem.is_timed}
        scheme = Scheme(mesh, models, NO_DISCOUNT, dt=timing.dt, steps=timing.steps, **options)
        self.backup = Sweeps(scheme, mesh, measured.functions, timing.holds)
        self.sweeps = timing.steps
        self._iteration = None
        if timing.steps:
            self.layers, self.table = self.backup.over_time()
        else:
            self._iteration = SafeSetIteration(self.backup, measured.unit, max_sweeps or _MOST_SWEEPS)
            self._run(self._iteration)

    def _run(self, iteration: SafeSetIteration) -> None:
        iteration.run()
        self.layers, self.table, self.sweeps = iteration.layers, iteration.table, iteration.sweeps

    def lower(self, layers: slice, vertices: Tensor, cap: float) -> None:
        """With no horizon, the sweeps then spread that to whatever leads there."""
        if self._iteration is None:
            q = self.layers[layers, vertices, :-2]
            self.layers[layers, vertices, :-2] = q - (q.amax(2, keepdim=True) - cap).clamp(min=0)
        else:
            self._iteration.lower(vertices, cap)
            self._run(self._iteration)

    def q_of_holding(self, steps: int) -> Tensor:
        """`[1, vertices, m]`, with the whole horizon to go."""
        tables = [self.table] * ((steps - 1) * self.backup.holds)
        return self.backup.held_before(tables, self.layers[-1, :, :-2])[None]


def _measured(problem: Problem, mesh: KuhnMesh, times: list[float]) -> _Measured:
    functions = ReachAvoid(problem, limit_units(problem, mesh, times))
    unit, target_scale = units(functions, mesh, times)
    return _Measured(dataclasses.replace(functions, target_scale=target_scale), unit)


def _timing(measured: _Measured, mesh: KuhnMesh, horizon: float | None, dt: float | None) -> _Timing:
    functions, unit = measured
    problem = functions.problem
    times = sampled_times(horizon, problem.is_timed)
    usual, speed, slowest = _longest_step(problem, mesh, times)
    pace = pace_of_the_functions(functions, mesh, horizon, unit)
    usual = 1 / max(1 / usual, pace / _STRIDE_OF_AN_OBSTACLE)
    dt = dt or usual
    steps = 0 if horizon is None else steps_in(horizon, dt)
    dt = dt if horizon is None else horizon / steps
    if 0 < slowest * dt < _SLOWEST_MOVE:
        raise ValueError(
            f"in a step of {dt:g}, one axis moves by only {slowest * dt:.2g} cells, which the mesh cannot resolve; "
            "raise dt, or state the slow part as a disturbance"
        )
    holds = steps_in(dt, usual) if len(problem.disturbances) > 1 else 1
    speed += pace
    step = time_step(dt / holds, (1 - 1e-9) * speed / cells_per_substep(functions, mesh, times, unit))
    return _Timing(
        dt, holds, step, steps, 0 < slowest * dt < _SLOW_MOVE, pace * dt > _ROUGHLY * _STRIDE_OF_AN_OBSTACLE
    )


def _on_the_safe_side(
    measured: _Measured, mesh: KuhnMesh, timing: _Timing, max_sweeps: int | None
) -> _Solution:
    """Solved again with deeper failures, if the value has cliffs."""
    solution = _Solution(measured, mesh, timing, max_sweeps)
    functions = measured.functions
    deeper = (
        depth_scale(mesh, combined(solution.layers[-1]), measured.unit)
        if functions.problem.has_limits
        else 1.0
    )
    if deeper == 1:
        return solution
    del solution
    return _Solution(
        measured._replace(functions=dataclasses.replace(functions, depth_scale=deeper)),
        mesh,
        timing,
        max_sweeps,
    )


def _longest_step(problem: Problem, mesh: KuhnMesh, times: list[float]) -> tuple[float, float, float]:
    """The default `dt`; the top speed in the narrowest cells; and in mean ones, that of the slowest moving axis."""
    cells = mesh.resolution
    scales = Survey(problem, mesh.device).scales(cells, times)
    cells_per_time = float((scales.speeds * torch.tensor(cells)).max()) or 1.0
    (dt,) = longer_steps(scales, cells, scales.variation / 4, (_STRIDE / STRIDE,))
    if problem.target.is_given or problem.is_timed:
        dt = min(dt, _STRIDE_TO_A_TARGET / cells_per_time)
    speeds = scales.speeds * torch.tensor(cells)
    fastest = float((scales.speeds * torch.tensor(mesh.finest)).max()) or 1.0
    return dt, fastest, float(speeds.where(speeds > 0, cells_per_time).min())


def _require_room(problem: Problem, mesh: KuhnMesh, steps: int) -> None:
    require_room(
        mesh.size,
        4 * (len(problem.actions) + 2) if not steps else len(problem.actions),
        0,
        mesh.device,
        steps,
    )
