"""`fit_vrl`: its options, and the order of the work."""

import dataclasses
import time
from typing import Any

from torchrl_fe import kernels
from torchrl_fe.bellman.fixed_point import WORKING_VECTORS
from torchrl_fe.bellman.table import bytes_held_here
from torchrl_fe.geometry.metrics import choose_metric
from torchrl_fe.methods.vrl.paper import algorithm_1
from torchrl_fe.methods.vrl.relevance import learn_metric
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.solving import Solved, solve
from torchrl_fe.methods.vrl.stages import build_model, choose_averaging
from torchrl_fe.methods.vrl.task import Task, action_columns, choose_timing
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.models.predictors import Displacement
from torchrl_fe.policies.base import common_settings
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.problems.transitions import Transitions, require_transitions
from torchrl_fe.support.checks import Device
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.monitoring import entry_point


@entry_point
def fit_vrl(
    data: Transitions,
    *,
    gamma: float | None = None,
    horizon: float | None = None,
    method: str = "default",
    neighbours: int | None = None,
    weighting: str = "inverse",
    penalty: float | None = None,
    support: float | None = None,
    merge_repeats: bool | None = None,
    displacement: bool | None = None,
    trend: bool | None = None,
    scale: Any = None,
    periods: Any = None,
    norm: float | str = 2,
    actions: Any = None,
    allowed: Allowed | None = None,
    tol: float | None = None,
    max_sweeps: int | None = None,
    device: Device = None,
    backend: str = "auto",
    group: Any = None,
    checkpoint: Any = None,
) -> VoronoiPolicy:
    """Learn a controller from a log by Voronoi reinforcement learning.

    Args:
        data: the log.
        gamma: the discount per unit of time. Unless given, it is 1 with a horizon, and otherwise what
            makes 0.99 for each usual step.
        horizon: how long the task lasts; in steps, unless the log has durations.
        method: "paper" is Algorithm 1 of Fonteneau and Ernst (2010). It only sets the six options below
            that show two values, the default method's and the paper's.
        neighbours: how many logged transitions of each action are averaged (16, 1).
        weighting: "inverse" distance, or "uniform".
        penalty: the cost of straying one typical spacing from the data, in mean |reward| (0.2, 0).
        support: rule out an action whose neighbours are this many times further away than the best
            action's (3, infinity).
        merge_repeats: average the outcomes of a state-action pair that was logged more than once
            (True, False).
        displacement: predict x + (y - x) of the neighbours rather than their y. By default, wherever
            that is clearly more accurate on the log itself (that test, False).
        trend: with displacement, first fit a quadratic in the state and the action to the whole log (True).
        scale: what to divide each state variable by: one number, one for each, "std", or "learned",
            which then shrinks the axes that the value depends on least ("learned", 1).
        periods: the periods of the axes that wrap, as `{axis: period}` or a list with None elsewhere.
        norm: 1, 2 or infinity.
        actions: the action set, in the order of the columns of `q_values`; by default the log's, sorted.
        allowed: `x [B, d] -> bool [B, m]`, the actions that may be taken. Acting then needs it too.
        tol: a bound on the distance to the fixed point; by default 1e-6 of the largest |value|.
        max_sweeps: raise `NotConverged` rather than sweep more often.
        device: where to compute; by default where the log lives.
        group: a torch.distributed process group whose ranks all make this call, and share the work.
        checkpoint: a path or a `fe.Checkpoint`, to resume from after a kill.
        backend: "torch" selects the reference kernels.
    """
    started = time.perf_counter()
    require_transitions(data)
    settings = VoronoiSettings.of(
        method,
        gamma=gamma,
        horizon=horizon,
        neighbours=neighbours,
        weighting=weighting,
        penalty=penalty,
        support=support,
        merge_repeats=merge_repeats,
        displacement=displacement,
        trend=trend,
        scale=scale,
        periods=periods,
        norm=norm,
        tol=tol,
        max_sweeps=max_sweeps,
    )
    data = data if device is None else data.to(device)
    backend = kernels.resolve_backend(backend, data.device)
    timing = choose_timing(data, settings.gamma, settings.horizon)
    task = Task(data, *action_columns(data, actions), timing, allowed, backend)  # type: ignore[call-arg]
    policy = _as_policy(task, settings, _plan(task, settings))
    policy.report["seconds"] = time.perf_counter() - started
    return policy


def _plan(task: Task, settings: VoronoiSettings) -> Solved:
    averaging = choose_averaging(task, settings)
    _require_room(task, averaging.neighbours)
    metric = choose_metric(task.data.states, settings.scale, settings.periods, settings.norm)
    if isinstance(settings.scale, str) and settings.scale == "learned":
        metric = learn_metric(task, metric, averaging, settings)
    if settings.are_published:
        return algorithm_1(task, metric, averaging, settings)
    log_model = build_model(task, metric, averaging, settings)
    return solve(task, log_model, dataclasses.replace(log_model.predictor, in_order=True), settings)


def _require_room(task: Task, neighbours: int) -> None:
    data = task.data
    steps = task.timing.steps
    table = bytes_held_here(len(task.actions) * (12 + 12 * neighbours))
    values = 8 * (steps or WORKING_VECTORS)
    sites_and_trees = 40 * data.dimension + 64
    require_memory(
        len(data) * (table + values + sites_and_trees),
        data.device,
        f"fitting {len(data):,} transitions" + (f" over {steps:,} steps" if steps else ""),
        "use fewer transitions or neighbours" + (", or gamma in place of the horizon" if steps else ""),
    )


def _as_policy(task: Task, settings: VoronoiSettings, solved: Solved) -> VoronoiPolicy:
    data = task.data
    sites = solved.law.predictor.sites
    report = {
        "algorithm": "vrl",
        "method": settings.method,
        "transitions": len(data),
        "transitions_per_action": task.columns.bincount().tolist(),
        "sites": len(sites.points),
        "nodes": solved.table.node_count,
        "neighbours": sites.averaging.neighbours,
        "displacement": isinstance(solved.law.predictor, Displacement),
        "scale": [1 / weight if weight else None for weight in sites.metric.weights],
        "spacing": sites.averaging.spacing,
        **solved.report,
        "backend": task.backend,
        "device": str(data.device),
    }
    discount, horizon, _ = task.timing
    stored = common_settings(discount, horizon, data.state_names, data.action_names, task.allowed is not None)
    return VoronoiPolicy.from_law(solved.law, task.actions, stored, report, solved.cells)
