"""`solve_safety`: its options, and the choice of the time step and of the margin."""

import dataclasses
import math
import time
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.induction import require_sweeps
from torchrl_fe.bellman.table import Table, bytes_held_here
from torchrl_fe.bellman.worst_case import rows_of_action, safety_q_values
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.safety import SafetyLaw, combined
from torchrl_fe.methods.safety.cliffs import depth_scale
from torchrl_fe.methods.safety.sweeps import Sweeps
from torchrl_fe.models.limits import changes_over_a_cell
from torchrl_fe.models.safety import SafetyModel
from torchrl_fe.models.scales import measure_scales, widest
from torchrl_fe.models.time_steps import STRIDE, TimeStep, longer_steps, steps_in, time_step
from torchrl_fe.models.user_functions import UserFunction, require_horizon
from torchrl_fe.policies.safety import HOLDS, SafeSet
from torchrl_fe.problems.safety import SafetyProblem, model_of
from torchrl_fe.support.checks import Device, as_count, as_device, as_number
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.monitoring import entry_point

_STRIDE = 0.55  # the time step, in sqrt(cells) cells at top speed
_STRIDE_TO_A_TARGET = 2.0  # cells; a longer one could not turn round an obstacle
_SUBSTEP = 2.0  # cells
_TIMES = (0.0, 0.13, 0.37, 0.62, 0.88)  # shares of the horizon, at which functions of the time are measured
_LIKE_UNITS = 3.0  # a target that changes more or less than this many times the clearance is rescaled
_MARGIN = 0.5  # of the change of the clearance over a cell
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
    model = model_of(problem, TimeStep(1, 1))
    functions = model.flow.dynamics, model.clearance, model.target
    require_horizon([function.name for function in functions if function.takes_time], horizon)
    times = [share * (horizon or 0) for share in _TIMES] if model.is_timed else [0.0]
    step, steps = _time_step(model, mesh, times, None if dt is None else as_number("dt", dt), horizon)
    _require_room(problem, mesh, steps)
    unit, target_scale = _units(model, mesh, times)
    require_sweeps(steps, max_sweeps)

    def solve(model: SafetyModel) -> tuple[Tensor, Table, int]:
        sweeps = Sweeps(problem, model, mesh)
        return (
            (*sweeps.over_time(steps), steps) if steps else sweeps.for_ever(unit, max_sweeps or _MOST_SWEEPS)
        )

    model = dataclasses.replace(model, time_step=step, target_scale=target_scale)
    layers, table, sweeps = solve(model)
    deeper = 1.0 if model.clearance.function is None else depth_scale(mesh, combined(layers[-1]), unit)
    if deeper > 1:
        del layers, table
        layers, table, sweeps = solve(dataclasses.replace(model, depth_scale=deeper))
    is_lasting = not model.is_timed and problem.target is None
    held = _held(table, mesh, layers[-1, :, :-2]) if is_lasting else None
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
        "depth_scale": deeper,
        "safe_share": float((combined(layers[-1]) >= 0).double().mean()),
        "sweeps": sweeps,
        **table.footprint(),
        "backend": mesh.backend,
        "device": str(mesh.device),
        "seconds": time.perf_counter() - started,
    }
    return SafeSet.from_law(law, actions, step.dt, problem.state_names, report)


def _time_step(
    model: SafetyModel, mesh: KuhnMesh, times: list[float], dt: float | None, horizon: float | None
) -> tuple[TimeStep, int]:
    """And how many fill the horizon."""
    cells = mesh.resolution
    scales = widest([measure_scales(model.flow.at(t), cells, mesh.device) for t in times])
    cells_per_time = float((scales.speeds * torch.tensor(cells)).max()) or 1 / (horizon or 1.0)
    if dt is None:
        (dt,) = longer_steps(scales, cells, scales.variation / 4, (_STRIDE / STRIDE,))
        if model.target.function is not None or model.is_timed:
            dt = min(dt, _STRIDE_TO_A_TARGET / cells_per_time)
    steps = 0 if horizon is None else steps_in(horizon, dt)
    return time_step(
        dt if horizon is None else horizon / steps, (1 - 1e-9) * cells_per_time / _SUBSTEP
    ), steps


def _units(model: SafetyModel, mesh: KuhnMesh, times: list[float]) -> tuple[float, float]:
    """The most that the functions change over a cell at their zeros, and the factor that makes them alike."""

    def unit(function: UserFunction) -> float:
        if function.function is None:
            return 0.0
        return max(float(changes_over_a_cell(function.at(t), mesh).max()) for t in times)

    of_clearance = unit(model.clearance)
    of_target = unit(model.target)
    if of_clearance and of_target and abs(math.log(of_clearance / of_target)) > math.log(_LIKE_UNITS):
        return of_clearance, of_clearance / of_target
    return max(of_clearance, of_target) or 1.0, 1.0


def _require_room(problem: SafetyProblem, mesh: KuhnMesh, steps: int) -> None:
    m = len(problem.actions)
    rows = bytes_held_here(m * len(problem.adversary) * (mesh.bytes_per_point + 40))
    work = f"a mesh of {mesh.size:,} vertices" + (f" over {steps:,} steps" if steps else "")
    needed = mesh.size * (rows + 8 * (steps + 4) * (m + 2))
    require_memory(needed, mesh.device, work, "use fewer cells, actions or disturbances")


def _held(table: Table, mesh: KuhnMesh, q: Tensor) -> Tensor:
    """Q for holding each action over several steps, while the disturbance still changes at each."""
    columns = []
    for action, values in enumerate(q.T):
        rows = rows_of_action(table.rows, action).map(Tensor.contiguous)
        for _ in range(HOLDS - 1):
            values = table.gathered(safety_q_values(rows, mesh, values.contiguous()))[:, 0]
        columns.append(values)
    return torch.stack(columns, 1)[None]
