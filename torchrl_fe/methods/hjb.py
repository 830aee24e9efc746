"""Solves the Hamilton-Jacobi-Bellman equation by finite elements (Munos 1996, section 4)."""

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
from torchrl_fe.memory import require_memory
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.progress import chunks

_COARSENING = 4
_WORTH_A_COARSE_START = 1 << 15  # vertices
_PROBES = 1 << 18


def solve_hjb(
    problem: ControlProblem,
    cells: Any,
    *,
    method: str = "default",
    dt: float | None = None,
    horizon: float | None = None,
    final_reward: Callable[[Tensor], Tensor] | None = None,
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
        tol: a bound on the distance to the scheme's fixed point; by default 1e-6 of the largest |value|.
        max_sweeps: raise `NotConverged` rather than sweep more often.
        device: where to compute; the CPU by default.
        backend: "torch" selects the reference kernels.
    """
    started = time.perf_counter()
    if not isinstance(problem, ControlProblem):
        raise ValueError(f"problem must be a fe.ControlProblem, got {type(problem).__name__}")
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
    _require_room(problem, cells, scheme, device)

    rows, seen = build_rows(problem, mesh, scheme)
    _require_visible_ends(problem, mesh, seen, pays=bool(rows.rewards.any()) or final_reward is not None)
    table = Table(rows, backend=backend)
    if scheme.steps:
        final = checked_call(
            "final_reward", final_reward, torch.Size([mesh.size]), problem.dtype, mesh.states()
        )
        solution = solve_backwards(table, scheme.steps + 1, final)
        q = final.new_empty(scheme.steps + 1, *rows.rewards.shape)
        q[0] = final[:, None]
        for layer in range(scheme.steps):
            table.q_values(solution.values[layer], q[layer + 1])
    else:
        solution = solve_fixed_point(table, tol, max_sweeps, _coarse_start(problem, mesh, scheme.frozen))
        table.q_values(solution.values[0], rows.rewards)
        q = best_hold(rows.rewards[None], len(problem.actions))

    report = {
        "algorithm": "hjb",
        "method": method,
        "cells": cells,
        "vertices": mesh.size,
        "dt": None if scheme.frozen and not scheme.steps else scheme.holds[0].dt,
        "substeps": scheme.holds[0].substeps,
        "coverage": 1.0,
        "sweeps": solution.sweeps,
        "error_bound": solution.error_bound,
        "backend": mesh.backend,
        "device": str(device),
        "seconds": time.perf_counter() - started,
    }
    settings = {"gamma": problem.gamma, "horizon": horizon, "state_names": problem.state_names}
    return MeshPolicy.from_mesh(mesh, q, problem.actions, report, **settings)


def _require_room(problem: ControlProblem, cells: list[int], scheme: Scheme, device: torch.device) -> None:
    vertices, actions = math.prod(vertex_shape(problem.domain, cells)), len(problem.actions)
    vectors = (scheme.steps + 1) * (actions + 1) if scheme.steps else WORKING_VECTORS
    require_memory(
        table_bytes(vertices, len(cells), actions, scheme) + 8 * vertices * vectors,
        device,
        f"a mesh of {vertices:,} vertices" + (f" over {scheme.steps:,} steps" if scheme.steps else ""),
        "lower cells" + (", shorten the horizon or raise dt" if scheme.steps else ""),
    )


def _coarse_start(problem: ControlProblem, mesh: KuhnMesh, frozen: bool) -> Tensor | None:
    """A first guess from a coarser mesh (Remark 3). A poor one costs sweeps but cannot change the answer."""
    if mesh.size < _WORTH_A_COARSE_START:
        return None
    coarsening = _COARSENING ** (1 / max(1, mesh.dimension // 2))
    cells = [math.ceil(count / coarsening) for count in mesh.cells]
    if cells == mesh.cells:
        return None
    coarse = KuhnMesh(problem.domain, cells, mesh.device, mesh.backend)
    rows = build_rows(problem, coarse, choose_scheme(problem, coarse, frozen))[0]
    solution: Solution = solve_fixed_point(
        Table(rows, backend=mesh.backend), start=_coarse_start(problem, coarse, frozen)
    )
    parts = chunks("Refining the values", mesh.size, 1 << 18)
    return torch.cat([coarse.interpolate(solution.values[0], mesh.states(part)) for part in parts])


def _require_visible_ends(problem: ControlProblem, mesh: KuhnMesh, seen: Tensor, pays: bool) -> None:
    """Refuse a terminal set, or a best prize in it, that no vertex lies in and no step runs into."""
    if problem.is_terminal is None:
        return
    lowest, highest = seen.tolist()
    remedy = f"raise cells above {mesh.cells}, or make it at least a cell wide"
    probes = problem.domain.sample(_PROBES, torch.Generator().manual_seed(0)).to(mesh.device)
    probes = probes[problem.in_terminal_set(probes)]
    prizes = problem.prizes(probes)
    if lowest > highest:
        raise ValueError(
            f"the mesh cannot see the target: is_terminal is false on every vertex and step; {remedy}"
        )
    # Half of all the rewards' range, so that an R that merely varies between vertices does not count.
    if len(probes) and (best := float(prizes.max())) - highest > (max(best, 0) - min(lowest, 0)) / 2:
        place = [float(f"{coordinate:.4g}") for coordinate in probes[prizes.argmax()].tolist()]
        raise ValueError(
            f"the mesh cannot see the target near {place}, where is_terminal pays {best:g}; {remedy}"
        )
    if not pays and problem.terminal_reward is not None:
        raise ValueError(
            f"the mesh cannot see a target: every end in is_terminal that it finds pays 0; {remedy}"
        )
