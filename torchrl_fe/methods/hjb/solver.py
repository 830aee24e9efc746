"""`solve_hjb`: its options, and the order of the work."""

import math
import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchrl_fe.checks import Device, as_count, as_device, as_number, require_choice
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.schemes import Hold, Scheme, choose_scheme
from torchrl_fe.geometry.kuhn import KuhnMesh, as_cells, vertex_shape
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.inputs.constraints import Allowed
from torchrl_fe.methods.hjb.constraints import Restriction
from torchrl_fe.methods.hjb.refinement import refine
from torchrl_fe.methods.hjb.solving import require_room, solve_for_ever, solve_over_time
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.team import ALONE, cooperative, current_team, run_as


@cooperative
def solve_hjb(
    problem: ControlProblem,
    cells: Any,
    *,
    max_vertices: int | None = None,
    method: str = "default",
    dt: float | None = None,
    horizon: float | None = None,
    final_reward: Callable[[Tensor], Tensor] | None = None,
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
        cells: along each axis; one number, or one for each.
        max_vertices: start from `cells`, and split cells where it matters until there are this many vertices.
        method: the default follows each action for several cells; "paper" is scheme (3), one simplex.
        dt: how long each action is followed; by default about sqrt(cells) cells at top speed. For "paper"
            it caps that time.
        horizon: how long the task lasts. The policy then depends on time, and gamma may be 1.
        final_reward: `x -> [B]`, paid if the trajectory is still running at the horizon.
        allowed: in place of the problem's own constraints.
        tol: a bound on the distance to the scheme's fixed point; by default 1e-6 of the largest |value|.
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
    require_choice("method", method, ("default", "paper"))
    dt, horizon, tol = (
        None if value is None else as_number(name, value)
        for name, value in (("dt", dt), ("horizon", horizon), ("tol", tol))
    )
    max_sweeps = None if max_sweeps is None else as_count("max_sweeps", max_sweeps)
    if horizon is None and (problem.gamma == 1 or final_reward is not None):
        raise ValueError("gamma = 1 and final_reward need a horizon; give horizon=")
    device, cells = as_device(device or "cpu"), as_cells(cells, problem.domain)
    if method == "paper":
        problem.require_no_noise("method 'paper'", "use the default")
    vertices = math.prod(vertex_shape(problem.domain, cells))
    if max_vertices is not None:
        if method == "paper" or horizon is not None:
            raise ValueError(
                "max_vertices works with the default method and no horizon; leave one of them out"
            )
        vertices = as_count("max_vertices", max_vertices, least=vertices)
    least = Scheme(method == "paper", (Hold(0, 0),) * (1 if max_vertices is None else 2))
    # Before any work. Refining is not shared, so each rank then needs room for a whole table.
    run_as(
        ALONE if max_vertices else current_team(),
        require_room,
        problem,
        vertices,
        least,
        device,
        not max_vertices,
    )
    roots = KuhnMesh(problem.domain, cells, device, backend)
    mesh: Mesh = roots
    start = None
    if max_vertices is not None:
        # Every rank chooses the cells by itself, so that the mesh does not depend on their number.
        mesh, start = run_as(ALONE, refine, problem, roots, vertices, dt)
    scheme = choose_scheme(problem, mesh, method == "paper", dt, horizon)
    restriction = Restriction(problem, mesh, scheme.steps)
    if scheme.steps:
        q, solution = solve_over_time(problem, mesh, scheme, restriction, final_reward)
    else:
        q, solution, scheme = solve_for_ever(problem, mesh, scheme, restriction, tol, max_sweeps, start)

    report = {
        "algorithm": "hjb",
        "method": method,
        "cells": mesh.cells,
        "vertices": mesh.size,
        "dt": None if scheme.frozen and not scheme.steps else scheme.holds[0].dt,
        "holds": len(scheme.holds),
        "substeps": scheme.holds[0].substeps,
        "coverage": 1.0,
        **restriction.report,
        **solution.footprint,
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
