"""`solve_hjb`: its options, and the order of the work."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman import Solution, Table, solve_backwards, solve_fixed_point
from torchrl_fe.bellman.fixed_point import WORKING_VECTORS
from torchrl_fe.checks import Device, as_count, as_device, as_number, require_choice
from torchrl_fe.equations.problem import ControlProblem, checked_call
from torchrl_fe.equations.schemes import Hold, Scheme, best_hold, build_rows, choose_scheme, table_bytes
from torchrl_fe.geometry.kuhn import KuhnMesh, as_cells, vertex_shape
from torchrl_fe.inputs.constraints import Allowed
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.memory import require_memory
from torchrl_fe.methods.hjb.constraints import Restriction
from torchrl_fe.methods.hjb.trials import keep_clear_of_obstacles, shorter_hold_pays
from torchrl_fe.methods.hjb.visibility import require_visible_targets
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.progress import chunks

_COARSENING = 4
_WORTH_A_COARSE_START = 1 << 15  # vertices


def solve_hjb(
    problem: ControlProblem,
    cells: Any,
    *,
    method: str = "default",
    dt: float | None = None,
    horizon: float | None = None,
    final_reward: Callable[[Tensor], Tensor] | None = None,
    allowed: Allowed | None = None,
    tol: float | None = None,
    max_sweeps: int | None = None,
    device: Device = None,
    backend: str = "auto",
) -> MeshPolicy:
    """The value function and a feedback law for a problem whose equation is known.

    Args:
        cells: along each axis; one number, or one for each.
        method: the default follows each action for several cells; "paper" is scheme (3), one simplex.
        dt: how long each action is followed; by default about sqrt(cells) cells at top speed. For "paper"
            it caps that time.
        horizon: how long the task lasts. The policy then depends on time, and gamma may be 1.
        final_reward: `x -> [B]`, paid if the trajectory is still running at the horizon.
        allowed: in place of the problem's own constraints.
        tol: a bound on the distance to the scheme's fixed point; by default 1e-6 of the largest |value|.
        max_sweeps: raise `NotConverged` rather than sweep more often.
        device: where to compute; the CPU by default.
        backend: "torch" selects the reference kernels.
    """
    started = time.perf_counter()
    if not isinstance(problem, ControlProblem):
        raise ValueError(f"problem must be a fe.ControlProblem, got {type(problem).__name__}")
    problem = problem if allowed is None else problem.replace(allowed=allowed)
    require_choice("method", method, ("default", "paper"))
    dt, horizon, tol = (
        None if value is None else as_number(name, value)
        for name, value in (("dt", dt), ("horizon", horizon), ("tol", tol))
    )
    max_sweeps = None if max_sweeps is None else as_count("max_sweeps", max_sweeps)
    if horizon is None and (problem.gamma == 1 or final_reward is not None):
        raise ValueError("gamma = 1 and final_reward need a horizon; give horizon=")
    device, cells = as_device(device or "cpu"), as_cells(cells, problem.domain)
    _require_room(
        problem, cells, Scheme(method == "paper", (Hold(0, 0),)), device
    )  # the least, before any work
    mesh = KuhnMesh(problem.domain, cells, device, backend)
    scheme = choose_scheme(problem, mesh, method == "paper", dt, horizon)
    restriction = Restriction(problem, mesh, scheme.steps)
    if scheme.steps:
        q, solution = _solve_over_time(problem, mesh, scheme, restriction, final_reward)
    else:
        q, solution, scheme = _solve_for_ever(problem, mesh, scheme, restriction, tol, max_sweeps)

    report = {
        "algorithm": "hjb",
        "method": method,
        "cells": cells,
        "vertices": mesh.size,
        "dt": None if scheme.frozen and not scheme.steps else scheme.holds[0].dt,
        "holds": len(scheme.holds),
        "substeps": scheme.holds[0].substeps,
        "coverage": 1.0,
        **restriction.report,
        "sweeps": solution.sweeps,
        "error_bound": solution.error_bound,
        "backend": mesh.backend,
        "device": str(device),
        "seconds": time.perf_counter() - started,
    }
    settings: dict[str, Any] = {
        "gamma": problem.gamma,
        "horizon": horizon,
        "state_names": problem.state_names,
    }
    return MeshPolicy.from_mesh(
        mesh, q, problem.actions, report, restriction.marks, constrained=bool(restriction.marks), **settings
    )


def _build_table(problem: ControlProblem, mesh: KuhnMesh, scheme: Scheme, pays: bool = False) -> Table:
    _require_room(problem, mesh.cells, scheme, mesh.device)
    rows, seen = build_rows(problem, mesh, scheme)
    require_visible_targets(problem, mesh, scheme, seen, pays or bool(rows.rewards.any()))
    return Table(rows, backend=mesh.backend)


def _solve_over_time(
    problem: ControlProblem,
    mesh: KuhnMesh,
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
    q = final.new_empty(scheme.steps + 1, *table.rows.rewards.shape)
    q[0] = final[:, None]
    for layer in range(scheme.steps):
        table.q_values(solution.values[layer], q[layer + 1])
    return q, solution


def _solve_for_ever(
    problem: ControlProblem,
    mesh: KuhnMesh,
    scheme: Scheme,
    restriction: Restriction,
    tol: float | None,
    max_sweeps: int | None,
) -> tuple[Tensor, Solution, Scheme]:
    """Also gives the scheme that was used: the short hold doubles the table, so it must earn its place."""
    used = scheme if problem.can_end or problem.allowed else scheme._replace(holds=scheme.holds[:1])
    table = _build_table(problem, mesh, used)
    with restriction.applied(table.rows):
        solution = solve_fixed_point(
            table, tol, max_sweeps, _coarse_start(problem, mesh, used.frozen, len(used.holds))
        )
    if used != scheme and shorter_hold_pays(problem, mesh, scheme.holds[1], solution.values[0]):
        del table
        used, table = scheme, _build_table(problem, mesh, scheme)
        solution = solve_fixed_point(table, tol, max_sweeps, solution.values[0])
    rows, m = table.rows, len(problem.actions)
    among_obstacles = problem.is_terminal is not None and problem.allowed is None and len(used.holds) > 1
    short = [field[:, m:].clone() for field in rows[:4] if field is not None and among_obstacles]
    table.q_values(solution.values[0], rows.rewards)
    q = best_hold(rows.rewards, m)
    if short:
        q = keep_clear_of_obstacles(problem, mesh, used.holds[1], Rows(*short, mesh.moves), q)  # type: ignore
    return q[None], solution, used


def _require_room(problem: ControlProblem, cells: list[int], scheme: Scheme, device: torch.device) -> None:
    vertices, actions = math.prod(vertex_shape(problem.domain, cells)), len(problem.actions)
    vectors = (scheme.steps + 1) * (actions + 1) if scheme.steps else WORKING_VECTORS
    require_memory(
        table_bytes(vertices, len(cells), actions, scheme) * (1.5 if problem.is_terminal else 1)
        + 8 * vertices * vectors,
        device,
        f"a mesh of {vertices:,} vertices" + (f" over {scheme.steps:,} steps" if scheme.steps else ""),
        "lower cells" + (", shorten the horizon or raise dt" if scheme.steps else ""),
    )


def _coarse_start(problem: ControlProblem, mesh: KuhnMesh, frozen: bool, holds: int) -> Tensor | None:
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
        Table(rows, backend=mesh.backend), start=_coarse_start(problem, coarse, frozen, holds)
    )
    parts = chunks("Refining the values", mesh.size, 1 << 18)
    return torch.cat([coarse.interpolate(solution.values[0], mesh.states(part)) for part in parts])
