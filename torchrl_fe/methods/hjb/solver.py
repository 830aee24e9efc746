"""`solve_hjb`: its options, and the order of the work."""

import dataclasses
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.ending import NO_TOTAL
from torchrl_fe.geometry.kuhn import KuhnMesh, vertex_shape
from torchrl_fe.geometry.ticks import Layout, as_layout
from torchrl_fe.methods.hjb import default, paper
from torchrl_fe.methods.hjb.bang_bang import with_the_ends_listed
from torchrl_fe.methods.hjb.rest import find_rest
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.methods.hjb.usual_actions import narrowed, with_usual_actions
from torchrl_fe.methods.on_mesh.mesh_choice import Wishes, choose_cells
from torchrl_fe.methods.on_mesh.repair import surviving_policy
from torchrl_fe.methods.on_mesh.results import Solved
from torchrl_fe.methods.on_mesh.scheme import Caution, require_room
from torchrl_fe.methods.on_mesh.warm_start import layout_like, require_start
from torchrl_fe.methods.regulation.race import with_a_handover
from torchrl_fe.methods.regulation.regulator import Regulator
from torchrl_fe.models.constraints import Allowed, permitted
from torchrl_fe.policies.files import common_settings
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.statement.problem import Problem, sharing_traces, undiscounted
from torchrl_fe.statement.user_functions import (
    UserFunction,
    final_clearance_function,
    require_horizon,
    takes_time,
)
from torchrl_fe.support.checks import Device, as_device
from torchrl_fe.support.monitoring import entry_point
from torchrl_fe.support.options import as_count, as_switch, refuse_options


@entry_point
def solve_hjb(
    problem: ControlProblem,
    cells: Any = None,
    *,
    average: bool = False,
    start: MeshPolicy | None = None,
    accuracy: float | None = None,
    seconds: float | None = None,
    max_vertices: int | None = None,
    method: str = "default",
    dt: float | None = None,
    horizon: float | None = None,
    final_reward: Callable[[Tensor], Tensor] | None = None,
    final_clearance: Callable[[Tensor], Tensor] | None = None,
    allowed: Allowed | None = None,
    tol: float | None = None,
    max_sweeps: int | None = None,
    device: Device = None,
    backend: str = "auto",
    group: Any = None,
    checkpoint: Any = None,
) -> MeshPolicy:
    """The value function and a feedback law for a problem whose equation is known.

    Args:
        cells: along each axis; one number, or a number or the rising ticks for each. If not given, it places the
            ticks of finer and finer meshes, and `report["accuracy"]` says how far it came.
        average: seek the best reward for each unit of time in the long run, whatever the problem's `gamma`. It is
            `report["gain"]`, and the value is then the bias.
        start: the solution of a like problem, to begin from. Its mesh is kept, unless you ask for another.
        accuracy: without `cells`, how near the return must be to the best, and the value to the return, as a share
            of it; 0.01 by default.
        seconds: without `cells`, about how long it may take. By default the budget is one of work, which is the same
            on any machine.
        max_vertices: start from `cells`, and split cells where it matters until there are this many vertices.
        method: the default follows each action for several cells; "paper" is scheme (3), one simplex.
        dt: how long each action is followed; by default about sqrt(cells) cells at top speed. Constraints
            are then checked only where an action is chosen. For "paper" it caps that time.
        horizon: how long the task lasts. The policy then depends on time.
        final_reward: `x -> [B]`, paid if the trajectory is still running at the horizon.
        final_clearance: `x -> [B]`, which must be at least 0 at the horizon.
        allowed: in place of the problem's own constraints.
        tol: a bound on the distance to the scheme's fixed point; by default 1e-6 of the ordinary values.
            It says nothing of the mesh's own error, which `fe.check` shows.
        max_sweeps: raise `NotConverged` rather than sweep more often.
        device: where to compute; the CPU by default.
        group: a torch.distributed process group whose ranks all make this call, and share the work.
        checkpoint: a path or a `fe.Checkpoint`, to resume from after a kill.
        backend: "torch" selects the reference kernels.
    """
    started = time.perf_counter()
    if not isinstance(problem, ControlProblem):
        raise ValueError(f"problem must be a fe.ControlProblem, got {type(problem).__name__}")
    problem = problem if allowed is None else problem.replace(allowed=allowed)
    require_start(start, problem.domain, horizon)
    if as_switch("average", average):
        refuse_options("does not go with average", horizon=horizon, max_vertices=max_vertices)
        problem = undiscounted(problem)
    if method == "paper":
        refuse_options("is not part of method 'paper'", average=average or None, start=start)
    if start is not None:
        refuse_options("does not go with start", max_vertices=max_vertices)
        is_chosen = accuracy is not None or seconds is not None
        cells = layout_like(start, problem.domain) if cells is None and not is_chosen else cells
    settings = HjbSettings.of(
        method,
        max_vertices=max_vertices,
        dt=dt,
        horizon=horizon,
        tol=tol,
        max_sweeps=max_sweeps,
    )
    for name, function in {"final_reward": final_reward, "final_clearance": final_clearance}.items():
        if horizon is None and function is not None:
            raise ValueError(f"{name} needs a horizon; give horizon=")
    device = as_device(device or "cpu")
    equation = problem.as_problem(backend, settings.horizon)
    equation.require_payable_terminal_reward()
    final = UserFunction("final_reward", final_reward, "x", problem.dtype)
    at_the_end = final_clearance_function(final_clearance, problem.dtype)
    mask = _outside_the_terminal_set(problem, equation)
    task = EquationTask(equation, final, at_the_end, mask, takes_time(problem.allowed, 1), problem.starts)
    task = task._replace(is_average=average)
    cells = 1 if cells is None and not problem.domain.continuous else cells
    _require_suitable(task, settings, cells)
    if cells is not None:
        refuse_options("applies only without cells", accuracy=accuracy, seconds=seconds)
        given = as_layout(cells, problem.domain)
        settings = _require_room(task, given, settings, device)
        task = task._replace(has_own_ticks=not all(isinstance(spacing, int) for spacing in given))
        if task.has_own_ticks and method == "paper":
            raise ValueError("method 'paper' needs even cells; give counts, or use the default")
    if method == "default":
        task = narrowed(task, device, backend, default.pilot(settings))
        task = _with_rest(task, settings, device)
        task = with_the_ends_listed(task, device)
        task = _with_a_regulator(task, settings, device, problem.dtype)
    problem = sharing_traces(problem, equation)
    anchor = None if max_vertices is not None else task.anchor

    def solve_on(layout: Layout, coarser: MeshPolicy | None = None) -> MeshPolicy:
        nonlocal task
        _require_room(task, layout, settings, device)
        mesh = KuhnMesh(problem.domain, layout, device, backend)
        if method == "default" and dt is None and coarser is None:
            task = with_usual_actions(task, mesh, default.pilot(settings))
        task = task._replace(coarser=coarser or start)

        def with_caution(caution: Caution) -> tuple[MeshPolicy, Solved]:
            solved = _solve(task, mesh, settings, caution)
            policy = _as_policy(problem, task, settings, solved)
            if task.regulator is not None:
                policy = with_a_handover(policy, task.regulator, problem.starts)
            return policy, solved

        return surviving_policy(with_caution, problem, final_clearance)

    if cells is None:
        policy = choose_cells(
            solve_on, problem, anchor, Wishes(accuracy, seconds, final_reward, final_clearance)
        )
    else:
        policy = solve_on(as_layout(cells, problem.domain, anchor))
    policy.report["untraced"] = dict(equation.compilation.untraced)
    policy.report["seconds"] = time.perf_counter() - started
    return policy


def _require_suitable(task: EquationTask, settings: HjbSettings, cells: Any) -> None:
    require_horizon(task.timed_functions, settings.horizon)
    if settings.method == "paper":
        task.equation.require_plain("method 'paper'", "leave it out")
        if task.has_limits or task.is_mask_timed:
            raise ValueError(
                "method 'paper' cannot honour final_clearance, or an allowed that takes t; leave it out"
            )
    if settings.max_vertices is not None and (task.has_limits or task.equation.has_modes):
        raise ValueError("max_vertices cannot honour the problem's limits or modes; leave it out")
    is_total = settings.horizon is None and not task.equation.discount.rate
    wants = {
        "cells": cells is None,
        "a list of actions": task.equation.interval,
        "a gamma below 1 or a horizon": is_total,
    }
    for need in (need for need, is_missing in wants.items() if is_missing):
        if settings.method == "paper":
            raise ValueError(f"method 'paper' needs {need}; give that, or use the default")
        if settings.max_vertices is not None and need != "a list of actions":
            raise ValueError(f"max_vertices needs {need}; give that, or leave it out")


def _with_rest(task: EquationTask, settings: HjbSettings, device: torch.device) -> EquationTask:
    rest = find_rest(task.equation, device)
    is_total = not (settings.horizon is not None or task.equation.discount.rate or task.is_average)
    if rest is None or not rest.rate or not is_total:
        return task._replace(rest=rest)
    if rest.rate > 0 and task.allowed is None and not task.has_limits:
        raise ValueError(NO_TOTAL.format(f"resting at {rest.state.tolist()} earns {rest.rate:g} for ever"))
    return task  # to rest there would cost for ever


def _with_a_regulator(
    task: EquationTask, settings: HjbSettings, device: torch.device, dtype: torch.dtype
) -> EquationTask:
    if settings.horizon is not None or settings.max_vertices is not None or task.is_average:
        return task
    guesses = task.rest and torch.column_stack([task.rest.states[:1], task.rest.actions[:1]])
    return task._replace(regulator=Regulator.of(task.equation, device, dtype, settings.dt, guesses))


def _as_policy(
    problem: ControlProblem, task: EquationTask, settings: HjbSettings, solved: Solved
) -> MeshPolicy:
    mesh = solved.law.mesh
    report = {
        "algorithm": "hjb",
        "method": settings.method,
        "cells": mesh.cells,
        "vertices": mesh.size,
        "accuracy": "not measured; fe.check shows what the policy earns",
        **solved.report,
        "backend": mesh.backend,
        "device": str(mesh.device),
    }
    constrained = problem.allowed is not None
    stored = common_settings(
        task.equation.discount, settings.horizon, problem.state_names, constrained=constrained
    )
    return MeshPolicy.from_law(solved.law, task.equation.actions, stored, report)


def _solve(task: EquationTask, mesh: KuhnMesh, settings: HjbSettings, caution: Caution) -> Solved:
    solve: Any = paper.solve if settings.method == "paper" else partial(default.solve, caution=caution)
    if task.allowed is None or task.is_mask_timed or not task.allowed(mesh.states()).all():
        return solve(task, mesh, settings)
    # Constraints that bind nowhere must change nothing, and planning under them would shorten the time steps.
    solved = solve(task._replace(allowed=None), mesh, settings)
    if settings.max_vertices is not None and not task.allowed(solved.law.mesh.states()).all():
        return solve(task, mesh, settings)
    return solved._replace(report=solved.report | {"dead_ends": 0})


def _outside_the_terminal_set(problem: ControlProblem, equation: Problem) -> Allowed | None:
    """The problem's constraints. Where a trajectory has ended, they forbid nothing."""
    allowed = problem.allowed
    if allowed is None:
        return None

    def mask(states: Tensor, t: Tensor | float = 0.0) -> Tensor:
        own = permitted(allowed, states.to(problem.dtype), len(equation.actions), t)
        return own if equation.is_terminal.takes_time else own | equation.is_terminal(states)[:, None]

    return mask


def _require_room(
    task: EquationTask, cells: Layout, settings: HjbSettings, device: torch.device
) -> HjbSettings:
    """Before any work, by the least that a solve can take. It also checks `max_vertices` against `cells`."""
    dimension = len(cells)
    m = len(task.equation.actions)
    vertices = math.prod(vertex_shape(task.equation.domain, cells))
    if settings.max_vertices is None:
        require_room(vertices, m, 20 + 4 * dimension, device)
        return settings
    budget = as_count("max_vertices", settings.max_vertices, least=vertices)
    require_room(budget, m, 2 * m * (20 + 12 * dimension), device)  # two time steps, and whole
    return dataclasses.replace(settings, max_vertices=budget)
