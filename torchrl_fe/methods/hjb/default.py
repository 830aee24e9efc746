"""The default method, as a row of named stages."""

import dataclasses

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.fixed_point import solve_fixed_point
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.methods.hjb.coarse_start import coarse_start
from torchrl_fe.methods.hjb.obstacles import cautious_table, with_cautious_ranking
from torchrl_fe.methods.hjb.refinement import refine
from torchrl_fe.methods.hjb.schemes import semi_lagrangian
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.tables import (
    Scheme,
    Solved,
    Task,
    build_checked_table,
    solve_over_time,
    stationary,
)

_SAMPLED_VERTICES = 512
_NEGLIGIBLE_GAIN = 0.005  # on average, as a share of the range of the values


def solve(task: Task, roots: KuhnMesh, settings: HjbSettings) -> Solved:
    """Refine the mesh if asked to, choose the time steps, and solve."""
    mesh: Mesh = roots
    start = None
    if settings.max_vertices is not None:
        mesh, start = refine(task, roots, settings.max_vertices, settings.dt)
    scheme = semi_lagrangian(task, mesh, settings.dt, settings.horizon)
    if scheme.steps:
        return solve_over_time(task, scheme, settings)
    return _solve_for_ever(task, scheme, settings, start)


def _solve_for_ever(task: Task, offered: Scheme, settings: HjbSettings, start: Tensor | None) -> Solved:
    """The short time step doubles the table, so where nothing ends it must earn its place."""
    equation = task.equation
    limits = (settings.tol, settings.max_sweeps)
    scheme = offered if equation.can_end or task.allowed else offered.first(1)
    table = build_checked_table(task, scheme)
    if start is None:
        count = len(scheme.models)
        start = coarse_start(task, scheme.mesh, lambda coarse: semi_lagrangian(task, coarse).first(count))
    solution = solve_fixed_point(table.operator(), *limits, start)
    if len(scheme.models) < len(offered.models) and _shorter_step_pays(offered, solution.values[0]):
        del table
        scheme = offered
        table = build_checked_table(task, scheme)
        solution = solve_fixed_point(table.operator(), *limits, solution.values[0])

    cautious = None
    if equation.has_terminal_set and task.allowed is None and len(scheme.models) > 1:
        cautious = cautious_table(scheme, table, solution.values[0])
    solved = stationary(scheme, table, solution)
    if cautious is None:
        return solved
    second = solve_fixed_point(cautious.operator(), *limits, solution.values[0])
    q = with_cautious_ranking(solved.law.q[0], cautious.q_values(second.values[0], last_use=True))
    report = solved.report | {
        "error_bound": max(solution.error_bound, second.error_bound),
        "obstacle_sweeps": second.sweeps,
    }
    return Solved(dataclasses.replace(solved.law, q=q[None]), report)


def _shorter_step_pays(scheme: Scheme, values: Tensor) -> bool:
    """It does where one long step overshoots what it aims for, as in regulation to a point."""
    mesh = scheme.mesh
    vertices = torch.randint(mesh.size, (_SAMPLED_VERTICES,), generator=torch.Generator().manual_seed(0))
    own = values[vertices]
    rows = assemble(scheme.models[1:], mesh, mesh.states(vertices.to(mesh.device)))
    gains = rows.q_values(values).flatten(1).amax(1) - own
    negligible = _NEGLIGIBLE_GAIN * (own.max() - own.min()) + 1e-5 * own.abs().max()
    return bool(gains.clamp(min=0).mean() > negligible)
