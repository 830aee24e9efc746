"""`solve_dp`: its options, and the order of the work."""

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.policy_iteration import Stopping
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.ticks import Layout, as_layout
from torchrl_fe.methods.dp.chains import find_chain
from torchrl_fe.methods.on_mesh.binding import has_a_binding_limit
from torchrl_fe.methods.on_mesh.finite_horizon import solve_finite_horizon
from torchrl_fe.methods.on_mesh.infinite_horizon import InfiniteHorizon
from torchrl_fe.methods.on_mesh.mesh_choice import Wishes, choose_cells
from torchrl_fe.methods.on_mesh.repair import surviving_policy
from torchrl_fe.methods.on_mesh.results import Solved
from torchrl_fe.methods.on_mesh.scheme import Caution, Scheme, require_room
from torchrl_fe.methods.on_mesh.warm_start import Start, layout_like, require_start
from torchrl_fe.methods.regulation.race import with_a_handover
from torchrl_fe.methods.regulation.regulator import Regulator
from torchrl_fe.models.base import every_pair
from torchrl_fe.models.discrete import StepModel
from torchrl_fe.policies.files import common_settings
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.system import System
from torchrl_fe.simulation.limits import TOUCHING, Limits
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import sharing_traces, undiscounted
from torchrl_fe.statement.user_functions import UserFunction, final_clearance_function, require_horizon
from torchrl_fe.support.checks import Device, as_device
from torchrl_fe.support.monitoring import entry_point
from torchrl_fe.support.options import as_count, as_number, as_switch, refuse_options

_MARGIN = 1e-6  # cells, against rounding, where an action can be as near a limit as it likes


@entry_point
def solve_dp(
    system: System,
    cells: Any = None,
    *,
    average: bool = False,
    start: MeshPolicy | None = None,
    horizon: int | None = None,
    final_reward: Callable[..., Tensor] | None = None,
    final_clearance: Callable[..., Tensor] | None = None,
    accuracy: float | None = None,
    seconds: float | None = None,
    tol: float | None = None,
    max_sweeps: int | None = None,
    device: Device = None,
    backend: str = "auto",
    group: Any = None,
    checkpoint: Any = None,
) -> MeshPolicy:
    """The value function and the best actions of a system whose step is known.

    Args:
        cells: along each axis that is not whole numbers; one number, or a number or the rising ticks for each. If not
            given, it chooses them as `solve_hjb` does, by `accuracy` and `seconds`. Whole-number axes alone are solved
            exactly.
        average: seek the best reward for each step in the long run, whatever the system's `gamma`. It is
            `report["gain"]`, to within `report["error_bound"]`, and the value is then the bias.
        start: the solution of a like problem, to begin from. Its mesh is kept, unless you ask for another.
        horizon: the number of steps. The policy then depends on the time `t` = 0, 1, ...
        final_reward: `x -> [B]`, paid at the horizon.
        final_clearance: `x -> [B]`, which must be at least 0 at the horizon.
        tol, max_sweeps, device, backend, group, checkpoint: as in `solve_hjb`.
    """
    started = time.perf_counter()
    if not isinstance(system, System):
        raise ValueError(
            f"system must be a fe.System, got {type(system).__name__}; solve_hjb takes an equation"
        )
    if horizon is None:
        refuse_options("needs a horizon", final_reward=final_reward, final_clearance=final_clearance)
    require_start(start, system.domain, horizon)
    if as_switch("average", average):
        refuse_options("does not go with average", horizon=horizon)
        system = undiscounted(system)
    steps = 0 if horizon is None else as_count("horizon", horizon)
    problem = system.as_problem(backend, steps or None)
    require_horizon(problem.timed_functions, steps or None)
    tol = None if tol is None else as_number("tol", tol)
    max_sweeps = None if max_sweeps is None else as_count("max_sweeps", max_sweeps)
    device = as_device(device or "cpu")
    domain = system.domain
    interval = problem.interval and problem.interval.finer()
    levels: Any = system.actions if interval is None else interval.levels
    problem = dataclasses.replace(problem, actions=levels, interval=interval)
    plain = StepModel(problem)
    system = sharing_traces(system, problem)
    Survey(problem, device).require_a_plain_step(levels, lasts_one=bool(steps or average))
    final = UserFunction("final_reward", final_reward)
    at_the_end = final_clearance_function(final_clearance)
    is_timed = bool(steps and problem.is_timed)

    margin = TOUCHING if interval is None else _MARGIN
    is_exact = not domain.continuous and interval is None

    def solve_once(mesh: KuhnMesh, first: Start | None, caution: Caution) -> tuple[MeshPolicy, Solved]:
        chain = find_chain(plain, mesh) if steps or average or system.discount.rate else None
        fields = {"is_timed": is_timed, "margin": margin, "caution": caution, "chain": chain}
        fields |= {"rests": regulator and regulator.rests(mesh), "is_average": average}

        def scheme_within(limits: Limits | None) -> Scheme:
            models = [dataclasses.replace(plain, limits=limits, chain=chain)]
            return Scheme(mesh, models, system.discount, interval, 1.0, steps, True, limits=limits, **fields)  # type: ignore[arg-type]

        scheme = scheme_within(Limits.on(problem, mesh, at_the_end, steps))
        scheme.require_room()
        if scheme.limits is not None and not has_a_binding_limit(scheme):
            scheme = scheme_within(None)
        table = scheme.table(max(steps - 1, 0))
        if steps:
            solved = solve_finite_horizon(scheme, table, final(mesh.states(), t=steps), max_sweeps)
        else:
            solved = InfiniteHorizon(scheme, table, Stopping(tol, max_sweeps), first).solved()
        report = {
            "algorithm": "dp",
            "cells": mesh.cells,
            "vertices": mesh.size,
            "accuracy": "exact, to tol" if is_exact else "not measured; fe.check shows what the policy earns",
            "coverage": 1.0,
            **solved.report,
            "backend": mesh.backend,
            "device": str(device),
        }
        settings = common_settings(system.discount, steps or None, system.state_names)
        policy = MeshPolicy.from_law(solved.law, levels, settings, report)
        if regulator is not None:
            policy = with_a_handover(policy, regulator, system.starts)
        return policy, solved

    regulator = None if steps or average else Regulator.of(problem, device)
    anchor = None if regulator is None else regulator.linear.centre
    if anchor is None and not steps:
        anchor = _resting_origin(plain, device)

    def solve_on(layout: Layout, coarser: MeshPolicy | None = None) -> MeshPolicy:
        mesh = KuhnMesh(domain, layout, device, backend)
        require_room(mesh.size, len(levels), 8 + mesh.bytes_per_point, device, steps)
        like = None if steps else coarser or start
        first = None if like is None else Start.on(mesh, like)
        return surviving_policy(partial(solve_once, mesh, first), system, final_clearance)

    if cells is None and start is not None and accuracy is None and seconds is None:
        cells = layout_like(start, domain)
    if cells is None and len(domain.integer) < domain.dimension:
        policy = choose_cells(
            solve_on, system, anchor, Wishes(accuracy, seconds, final_reward, final_clearance)
        )
    else:
        refuse_options("applies only where cells are to be chosen", accuracy=accuracy, seconds=seconds)
        policy = solve_on(as_layout(1 if cells is None else cells, domain, anchor))
    policy.report["untraced"] = dict(problem.compilation.untraced)
    policy.report["seconds"] = time.perf_counter() - started
    return policy


def _resting_origin(model: StepModel, device: torch.device) -> Tensor | None:
    """The origin, if the system can stay there for nothing. A mesh without a vertex on it would keep paying."""
    domain = model.problem.domain
    origin = torch.zeros(1, domain.dimension, dtype=torch.float64, device=device)
    if not ((domain.low < 0) & (domain.high > 0)).all():
        return None
    interval = model.problem.interval
    actions = model.actions if interval is None else interval.scanned(0)
    at = model.problem.under_each_disturbance(Inputs(*every_pair(origin, actions)))
    rewards, weights, arrivals, *_ = model.of_each(at, None)
    leaves = (arrivals.any(2) & (weights > 0)).any(1)
    return origin[0] if (~leaves & (rewards == 0)).any() else None
