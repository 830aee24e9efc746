"""The default method, as a row of named stages."""

from functools import partial

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.policy_iteration import Stopping
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.methods.hjb.coarse_start import coarse_start
from torchrl_fe.methods.hjb.discretisation import Discretisation, checked_table, completed
from torchrl_fe.methods.hjb.ranking import ranked
from torchrl_fe.methods.hjb.refinement import refine
from torchrl_fe.methods.hjb.schemes import semi_lagrangian
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.methods.hjb.usual_actions import Pilot
from torchrl_fe.methods.hjb.visibility import meets_the_terminal_set
from torchrl_fe.methods.on_mesh.finite_horizon import solve_finite_horizon
from torchrl_fe.methods.on_mesh.infinite_horizon import InfiniteHorizon
from torchrl_fe.methods.on_mesh.results import Solved
from torchrl_fe.methods.on_mesh.scheme import NO_CAUTION, Caution, Scheme
from torchrl_fe.methods.on_mesh.warm_start import Start

_SAMPLED_VERTICES = 512
_NEGLIGIBLE_GAIN = 0.005  # on average, as a share of the range of the values


def pilot(settings: HjbSettings) -> Pilot:
    """A plain solver, for a first look at a problem."""
    return partial(solve, settings=HjbSettings(horizon=settings.horizon))


def solve(
    task: EquationTask, roots: KuhnMesh, settings: HjbSettings, caution: Caution = NO_CAUTION
) -> Solved:
    """Refine the mesh if asked to, choose the time steps, and solve."""
    mesh: Mesh = roots
    start = None
    if settings.max_vertices is not None:
        mesh, values = refine(task, roots, settings.max_vertices, settings)
        start = Start(values)
    elif task.coarser is not None and settings.horizon is None:
        start = Start.on(mesh, task.coarser)
    discretisation = semi_lagrangian(task, mesh, settings.dt, settings.horizon, caution)
    if task.equation.has_terminal_set and not meets_the_terminal_set(task.equation, discretisation.scheme):
        checked_table(task, discretisation)  # which refuses a target that the mesh has missed
        task = task._replace(equation=task.equation.without_a_terminal_set())
        discretisation = semi_lagrangian(task, mesh, settings.dt, settings.horizon, caution)
    scheme = discretisation.scheme
    if settings.horizon is not None:
        final = task.final_values(mesh, settings.horizon)
        solved = solve_finite_horizon(scheme, checked_table(task, discretisation), final, settings.max_sweeps)
        return completed(task, discretisation, solved)
    return _solve_for_ever(task, discretisation, Stopping(settings.tol, settings.max_sweeps), start)


def _solve_for_ever(
    task: EquationTask, offered: Discretisation, stopping: Stopping, start: Start | None
) -> Solved:
    """The short time step doubles the work, so where nothing ends it must earn its place."""

    def first_tried(discretisation: Discretisation) -> Discretisation:
        return discretisation if offered.needs_every_step else discretisation.with_the_longest_step()

    tried = first_tried(offered)
    tried.scheme.require_room()
    if start is None and tried.scheme.discount.rate and not tried.scheme.is_sampled:
        start = coarse_start(
            task, tried.scheme.mesh, lambda coarse: first_tried(semi_lagrangian(task, coarse)).scheme
        )
    solution = InfiniteHorizon(tried.scheme, checked_table(task, tried), stopping, start)
    if len(tried.models) < len(offered.models) and _shorter_step_pays(offered.scheme, solution.values):
        tried = offered
        start = Start(solution.values, start and start.commands)
        del solution
        solution = InfiniteHorizon(tried.scheme, tried.scheme.table(), stopping, start)
    del start
    return completed(task, tried, ranked(task, tried, solution, stopping))


def _shorter_step_pays(scheme: Scheme, values: Tensor) -> bool:
    """It does where one long step overshoots what it aims for, as in regulation to a point."""
    mesh = scheme.mesh
    vertices = torch.randint(mesh.size, (_SAMPLED_VERTICES,), generator=torch.Generator().manual_seed(0))
    own = values[vertices]
    rows = assemble(scheme.models[1:], mesh, mesh.states(vertices.to(mesh.device)))
    gains = rows.worst(rows.q_values(values)).flatten(1).amax(1) - own
    negligible = _NEGLIGIBLE_GAIN * (own.max() - own.min()) + 1e-5 * own.abs().max()
    return bool(gains.clamp(min=0).mean() > negligible)
