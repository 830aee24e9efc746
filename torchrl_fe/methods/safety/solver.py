"""`solve_safety`: its options, and the choice of the time step and of the margin."""

import dataclasses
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
from torchrl_fe.methods.safety.measures import cells_per_substep, limit_units, pace_of_the_functions, units
from torchrl_fe.methods.safety.sweeps import Sweeps
from torchrl_fe.models.safety import SafetyModel
from torchrl_fe.models.scales import measure_scales, widest
from torchrl_fe.models.time_steps import STRIDE, TimeStep, longer_steps, steps_in, time_step
from torchrl_fe.models.user_functions import require_horizon, takes_time
from torchrl_fe.policies.safety import HOLDS, SafeSet
from torchrl_fe.problems.safety import SafetyProblem, model_of
from torchrl_fe.support.checks import Device, as_device
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.monitoring import entry_point
from torchrl_fe.support.options import as_count, as_number

_STRIDE = 0.55  # the time step, in sqrt(cells) cells at top speed
_STRIDE_TO_A_TARGET = 2.0  # cells; a longer one could not turn round an obstacle
_ARGUMENTS = {"dynamics": 2, "clearance": 1, "target": 1}
_TIMES = (0.0, 0.13, 0.37, 0.62, 0.88)  # shares of the horizon, at which functions of the time are measured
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
    timed = [name for name, count in _ARGUMENTS.items() if takes_time(getattr(problem, name), count)]
    require_horizon(timed, horizon)
    times = [share * (horizon or 0) for share in _TIMES] if timed else [0.0]
    _require_room(problem, mesh, 0)
    of_limits = limit_units(problem, mesh, times)
    model = model_of(problem, TimeStep(1, 1), of_limits)
    unit, target_scale = units(model, mesh, times)
    model = dataclasses.replace(model, target_scale=target_scale)
    longest, speed = _longest_step(model, mesh, times)
    dt = longest if dt is None else as_number("dt", dt)
    steps = 0 if horizon is None else steps_in(horizon, dt)
    speed += pace_of_the_functions(model, mesh, horizon, unit)
    substeps_per_time = (1 - 1e-9) * speed / cells_per_substep(model, mesh, times, unit)
    step = time_step(dt if horizon is None else horizon / steps, substeps_per_time)
    _require_room(problem, mesh, steps)
    require_sweeps(steps, max_sweeps)

    def solve(model: SafetyModel) -> tuple[Tensor, Table, int]:
        sweeps = Sweeps(problem, model, mesh)
        return (
            (*sweeps.over_time(steps), steps) if steps else sweeps.for_ever(unit, max_sweeps or _MOST_SWEEPS)
        )

    model = dataclasses.replace(model, time_step=step)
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
        "limit_units": of_limits,
        "depth_scale": deeper,
        "safe_share": float((combined(layers[-1]) >= 0).double().mean()),
        "sweeps": sweeps,
        **table.footprint(),
        "backend": mesh.backend,
        "device": str(mesh.device),
        "seconds": time.perf_counter() - started,
    }
    return SafeSet.from_law(law, actions, step.dt, problem.state_names, report)


def _longest_step(model: SafetyModel, mesh: KuhnMesh, times: list[float]) -> tuple[float, float]:
    """The default `dt`, and the top speed in cells."""
    cells = mesh.resolution
    scales = widest([measure_scales(model.flow.at(t), cells, mesh.device) for t in times])
    cells_per_time = float((scales.speeds * torch.tensor(cells)).max()) or 1.0
    (dt,) = longer_steps(scales, cells, scales.variation / 4, (_STRIDE / STRIDE,))
    if model.target.function is not None or model.is_timed:
        dt = min(dt, _STRIDE_TO_A_TARGET / cells_per_time)
    return dt, cells_per_time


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
