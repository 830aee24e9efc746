"""Solves a problem on one mesh."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_fe.bellman import Solution, Table, solve_backwards, solve_fixed_point
from torchrl_fe.bellman.fixed_point import WORKING_VECTORS
from torchrl_fe.equations.problem import ControlProblem, checked_call
from torchrl_fe.equations.rows import build_rows
from torchrl_fe.equations.schemes import Scheme, best_hold, choose_scheme
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.memory import require_memory
from torchrl_fe.methods.hjb.constraints import Restriction
from torchrl_fe.methods.hjb.trials import keep_clear_of_obstacles, shorter_hold_pays
from torchrl_fe.methods.hjb.visibility import require_visible_targets
from torchrl_fe.progress import chunks
from torchrl_fe.team import current_team

_COARSENING = 4
_WORTH_A_COARSE_START = 1 << 15  # vertices


def _build_table(problem: ControlProblem, mesh: Mesh, scheme: Scheme, pays: bool = False) -> Table:
    branches = 1
    if problem.noise is not None:  # only a row shows how many there are
        branches = build_rows(problem, mesh, scheme, mesh.states(slice(1)))[0].weights.shape[2]
    require_room(
        problem, mesh.size, scheme, mesh.device, isinstance(mesh, KuhnMesh) or branches > 1, branches
    )
    rows, seen = build_rows(problem, mesh, scheme)
    table = Table(rows, backend=mesh.backend, node_count=mesh.size)
    require_visible_targets(problem, mesh, scheme, seen, pays or bool(table.whole(rows.rewards.any(1)).any()))
    return table


def solve_over_time(
    problem: ControlProblem,
    mesh: Mesh,
    scheme: Scheme,
    restriction: Restriction,
    final_reward: Callable[[Tensor], Tensor] | None,
) -> tuple[Tensor, Solution]:
    table, states = _build_table(problem, mesh, scheme, pays=final_reward is not None), mesh.states()
    final = checked_call("final_reward", final_reward, states.shape[:1], problem.dtype, states).clone()
    ended = problem.in_terminal_set(states)
    final[ended] = problem.prizes(states[ended])
    with restriction.applied(table.rows):
        solution = solve_backwards(table, scheme.steps + 1, final)
    q, own = (
        final.new_empty(scheme.steps + 1, mesh.size, len(problem.actions)),
        torch.empty_like(table.rows.rewards),
    )
    q[0] = final[:, None]
    for layer in range(scheme.steps):
        table.q_values(solution.values[layer], own)
        q[layer + 1] = table.whole(own)
    return q, solution


def solve_for_ever(
    problem: ControlProblem,
    mesh: Mesh,
    scheme: Scheme,
    restriction: Restriction,
    tol: float | None,
    max_sweeps: int | None,
    start: Tensor | None,
) -> tuple[Tensor, Solution, Scheme]:
    """Also gives the scheme that was used: the short hold doubles the table, so it must earn its place."""
    used = scheme if problem.can_end or problem.allowed else scheme._replace(holds=scheme.holds[:1])
    table = _build_table(problem, mesh, used)
    with restriction.applied(table.rows):
        start = _coarse_start(problem, mesh, used.frozen, len(used.holds)) if start is None else start
        solution = solve_fixed_point(table, tol, max_sweeps, start)
    if used != scheme and shorter_hold_pays(problem, mesh, scheme.holds[1], solution.values[0]):
        del table
        used, table = scheme, _build_table(problem, mesh, scheme)
        solution = solve_fixed_point(table, tol, max_sweeps, solution.values[0])
    rows, m = table.rows, len(problem.actions)
    among_obstacles = problem.is_terminal is not None and problem.allowed is None and len(used.holds) > 1
    short = None
    if among_obstacles:
        fields = zip(Rows._fields[:4], rows, strict=False)
        short = rows._replace(
            **{name: field[:, m:].clone() for name, field in fields if torch.is_tensor(field)}
        )
    table.q_values(solution.values[0], rows.rewards)
    q = table.whole(best_hold(rows.rewards, m))
    if short is not None:
        q = keep_clear_of_obstacles(problem, mesh, used.holds[1], short, q)
    return q[None], solution, used


def require_room(
    problem: ControlProblem,
    vertices: int,
    scheme: Scheme,
    device: torch.device,
    compact: bool,
    branches: int = 1,
) -> None:
    dimension, actions = problem.domain.dimension, len(problem.actions)
    entry = 12 + dimension * scheme.code_type.itemsize if compact else 12 * (dimension + 1)
    copies = 1.5 if problem.is_terminal or problem.allowed else 1
    vectors = (scheme.steps + 1) * (actions + 1) if scheme.steps else WORKING_VECTORS
    require_memory(
        vertices
        * (copies * actions * len(scheme.holds) * (8 + branches * entry) / current_team().size + 8 * vectors),
        device,
        f"a mesh of {vertices:,} vertices" + (f" over {scheme.steps:,} steps" if scheme.steps else ""),
        "use fewer" + (", shorten the horizon or raise dt" if scheme.steps else ""),
    )


def _coarse_start(problem: ControlProblem, mesh: Mesh, frozen: bool, holds: int) -> Tensor | None:
    """A first guess from a coarser mesh (Remark 3). A poor one costs sweeps but cannot change the answer."""
    if mesh.size < _WORTH_A_COARSE_START or problem.allowed is not None:
        return None
    coarsening = _COARSENING ** (1 / max(1, mesh.dimension // 2))
    cells = [math.ceil(count / coarsening) for count in mesh.cells]
    if cells == mesh.cells:
        return None
    coarse = KuhnMesh(problem.domain, cells, mesh.device, mesh.backend)
    scheme = choose_scheme(problem, coarse, frozen)
    rows = build_rows(problem, coarse, scheme._replace(holds=scheme.holds[:holds]))[0]
    solution: Solution = solve_fixed_point(
        Table(rows, backend=mesh.backend, node_count=coarse.size),
        start=_coarse_start(problem, coarse, frozen, holds),
    )
    parts = chunks("Refining the values", mesh.size, 1 << 18)
    return torch.cat([coarse.interpolate(solution.values[0], mesh.states(part)) for part in parts])
