"""The default method, as a row of named stages."""

from functools import partial

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.methods.hjb.best_rows_only import solve_with_best_rows
from torchrl_fe.methods.hjb.coarse_start import coarse_start
from torchrl_fe.methods.hjb.for_ever import ForEver
from torchrl_fe.methods.hjb.ranking import ranked
from torchrl_fe.methods.hjb.refinement import refine
from torchrl_fe.methods.hjb.schemes import semi_lagrangian
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.tables import Scheme, Solved, Task, rows_to_keep, solve_over_time
from torchrl_fe.methods.hjb.usual_actions import Pilot, with_usual_actions

_SAMPLED_VERTICES = 512
_NEGLIGIBLE_GAIN = 0.005  # on average, as a share of the range of the values


def solve(task: Task, roots: KuhnMesh, settings: HjbSettings) -> Solved:
    """Refine the mesh if asked to, choose the time steps, and solve."""
    if settings.dt is None:
        task = with_usual_actions(task, roots, pilot(settings))
    return _solve_as_stated(task, roots, settings)


def pilot(settings: HjbSettings) -> Pilot:
    """A plain solver, for a first look at a problem."""
    return partial(_solve_as_stated, settings=HjbSettings(horizon=settings.horizon))


def _solve_as_stated(task: Task, roots: KuhnMesh, settings: HjbSettings) -> Solved:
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
    needs_both = equation.can_end or task.allowed or equation.switch.is_given or offered.one_cell is not None
    scheme = offered if needs_both else offered.first(1)
    is_too_large = rows_to_keep(task, scheme) is not None
    if start is None and equation.discount.rate:
        count = len(scheme.models)
        start = coarse_start(task, scheme.mesh, lambda coarse: semi_lagrangian(task, coarse).first(count))
    if not is_too_large:  # otherwise both steps are taken at once, which costs less than solving twice
        problem = ForEver.solve(task, scheme, settings, start)
        if len(scheme.models) == len(offered.models) or not _shorter_step_pays(offered, problem.values):
            return ranked(problem, settings)
        start = problem.values
        del problem
    kept = rows_to_keep(task, offered)
    if kept is None:
        return ranked(ForEver.solve(task, offered, settings, start), settings)
    return solve_with_best_rows(task, offered, kept, settings, start)


def _shorter_step_pays(scheme: Scheme, values: Tensor) -> bool:
    """It does where one long step overshoots what it aims for, as in regulation to a point."""
    mesh = scheme.mesh
    vertices = torch.randint(mesh.size, (_SAMPLED_VERTICES,), generator=torch.Generator().manual_seed(0))
    own = values[vertices]
    rows = assemble(scheme.models[1:], mesh, mesh.states(vertices.to(mesh.device)))
    gains = rows.q_values(values).flatten(1).amax(1) - own
    negligible = _NEGLIGIBLE_GAIN * (own.max() - own.min()) + 1e-5 * own.abs().max()
    return bool(gains.clamp(min=0).mean() > negligible)
