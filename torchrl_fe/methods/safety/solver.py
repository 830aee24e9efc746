"""`solve_safety`: its options, and the choice of the time step and of the margin."""

import dataclasses
import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.induction import require_sweeps
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.safety import SafetyLaw, combined
from torchrl_fe.methods.on_mesh.scheme import Scheme, require_room
from torchrl_fe.methods.safety.cliffs import depth_scale
from torchrl_fe.methods.safety.measures import cells_per_substep, limit_units, pace_of_the_functions, units
from torchrl_fe.methods.safety.sweeps import SafeSetIteration, Sweeps
from torchrl_fe.models.safety import ReachAvoid, SafetyModel
from torchrl_fe.policies.safety import HOLDS, SafeSet
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.simulation.time_steps import STRIDE, longer_steps, steps_in, time_step
from torchrl_fe.statement.inputs import sampled_times
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import require_horizon
from torchrl_fe.support.checks import Device, as_device
from torchrl_fe.support.discounting import NO_DISCOUNT
from torchrl_fe.support.monitoring import entry_point
from torchrl_fe.support.options import as_count, as_number

_STRIDE = 0.55  # the time step, in sqrt(cells) cells at top speed
_STRIDE_TO_A_TARGET = 2.0  # cells; a longer one could not turn round an obstacle
_MARGIN = 0.4  # of the change of the clearance over a cell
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
        cells: along each axis; one number, or one for each.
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
    functions = ReachAvoid(stated, limit_units(stated, mesh, times))
    unit, target_scale = units(functions, mesh, times)
    functions = dataclasses.replace(functions, target_scale=target_scale)
    longest, speed = _longest_step(stated, mesh, times)
    dt = longest if dt is None else as_number("dt", dt)
    steps = 0 if horizon is None else steps_in(horizon, dt)
    speed += pace_of_the_functions(functions, mesh, horizon, unit)
    substeps_per_time = (1 - 1e-9) * speed / cells_per_substep(functions, mesh, times, unit)
    step = time_step(dt if horizon is None else horizon / steps, substeps_per_time)
    _require_room(stated, mesh, steps)
    require_sweeps(steps, max_sweeps)

    def solve(functions: ReachAvoid) -> tuple[Sweeps, Tensor, Table, int]:
        models = [SafetyModel(stated, step, functions)]
        scheme = Scheme(
            mesh, models, NO_DISCOUNT, dt=step.dt, steps=steps, is_sampled=True, is_timed=stated.is_timed
        )
        backup = Sweeps(scheme, mesh, functions)
        if steps:
            return backup, *backup.over_time(), steps
        iteration = SafeSetIteration(backup, unit, max_sweeps or _MOST_SWEEPS)
        iteration.run()
        return backup, iteration.layers, iteration.table, iteration.sweeps

    backup, layers, table, sweeps = solve(functions)
    deeper = depth_scale(mesh, combined(layers[-1]), unit) if stated.has_limits else 1.0
    if deeper > 1:
        del layers, table
        backup, layers, table, sweeps = solve(dataclasses.replace(functions, depth_scale=deeper))
    is_lasting = not stated.is_timed and problem.target is None
    held = _held(backup, table, layers[-1, :, :-2]) if is_lasting else None
    actions = problem.actions.to(mesh.device)
    law = SafetyLaw(mesh, layers, horizon, actions.view(len(actions), -1), _MARGIN * unit, held)
    report = {
        "algorithm": "safety",
        "cells": mesh.cells,
        "vertices": mesh.size,
        "dt": step.dt,
        "substeps": step.substeps,
        "longest_period": step.dt * (HOLDS if is_lasting else 1),
        "margin": law.margin,
        "target_scale": target_scale,
        "limit_units": functions.limit_units,
        "depth_scale": deeper,
        "safe_share": float((combined(layers[-1]) >= 0).double().mean()),
        "sweeps": sweeps,
        **table.footprint(),
        "backend": mesh.backend,
        "device": str(mesh.device),
        "untraced": dict(stated.compilation.untraced),
        "seconds": time.perf_counter() - started,
    }
    # What an attack on the set needs to know of its solve.
    solved_with = {"dt": step.dt, "substeps": step.substeps, "sweeps": sweeps, "target_scale": target_scale}
    solved_with["limit_units"] = functions.limit_units  # type: ignore[assignment]
    return SafeSet.from_law(law, actions, solved_with, problem.state_names, report)


def _longest_step(problem: Problem, mesh: KuhnMesh, times: list[float]) -> tuple[float, float]:
    """The default `dt`, and the top speed in cells."""
    cells = mesh.resolution
    scales = Survey(problem, mesh.device).scales(cells, times)
    cells_per_time = float((scales.speeds * torch.tensor(cells)).max()) or 1.0
    (dt,) = longer_steps(scales, cells, scales.variation / 4, (_STRIDE / STRIDE,))
    if problem.target.is_given or problem.is_timed:
        dt = min(dt, _STRIDE_TO_A_TARGET / cells_per_time)
    return dt, cells_per_time


def _require_room(problem: Problem, mesh: KuhnMesh, steps: int) -> None:
    require_room(
        mesh.size,
        4 * (len(problem.actions) + 2) if not steps else len(problem.actions),
        0,
        mesh.device,
        steps,
    )


def _held(backup: Sweeps, table: Table, q: Tensor) -> Tensor:
    """Q for holding each action over several steps, while the disturbance still changes at each."""
    columns = []
    for action, values in enumerate(q.T):
        held = table.changed(partial(_rows_of_an_action, action))
        for _ in range(HOLDS - 1):
            values = backup.q_values(held, values.contiguous())[:, 0]
        columns.append(values)
    return torch.stack(columns, 1)[None]


def _rows_of_an_action(action: int, rows: Rows, nodes: slice) -> Rows:
    own = slice(action * rows.disturbances, (action + 1) * rows.disturbances)
    return rows.map(lambda field: field[:, :, own].contiguous())
