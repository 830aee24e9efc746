"""Voronoi RL with given settings: from a task to a policy."""

import dataclasses

from torchrl_fe.bellman.fixed_point import WORKING_VECTORS
from torchrl_fe.bellman.table import bytes_held_here
from torchrl_fe.geometry.metrics import choose_metric
from torchrl_fe.laws.between_levels import BetweenLevels
from torchrl_fe.methods.vrl.paper import algorithm_1
from torchrl_fe.methods.vrl.relevance import learn_metric
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.solving import SolvedLog, solve
from torchrl_fe.methods.vrl.stages import build_model, choose_averaging
from torchrl_fe.methods.vrl.task import LogTask, require_every_action
from torchrl_fe.models.base import Model
from torchrl_fe.models.jumping import WithRareJumps
from torchrl_fe.models.predictors import Displacement
from torchrl_fe.models.step_rewards import Rewarded
from torchrl_fe.policies.files import common_settings
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.support.discounting import usual_duration
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.settings import given


def plan(task: LogTask, settings: VoronoiSettings) -> VoronoiPolicy:
    """Build the model that the settings describe, and solve it."""
    require_every_action(task.actions, task.columns, "narrow the Interval, or log more")
    if task.jumps is not None:  # which move a state, and not a node
        settings = settings.replace(displacement=True)
    averaging = choose_averaging(task, settings)
    _require_room(task, averaging.neighbours)
    metric = choose_metric(task.data.states, settings.scale, task.periods(settings.periods), settings.norm)
    if isinstance(settings.scale, str) and settings.scale == "learned":
        metric = learn_metric(task, metric, averaging, settings)
    if settings.are_published:
        return _as_policy(task, settings, algorithm_1(task, metric, averaging, settings))
    log_model = build_model(task, metric, averaging, settings)
    predictor = dataclasses.replace(log_model.predictor, in_order=True)
    model: Model = predictor
    if task.reward is not None:
        model = Rewarded(
            predictor, task.reward, task.actions, task.timing.discount, task.data.durations is None
        )
    if task.jumps is not None:
        model = WithRareJumps(model, task.jumps)
    return _as_policy(task, settings, solve(task, log_model, model, settings))


def _require_room(task: LogTask, neighbours: int) -> None:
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


def _as_policy(task: LogTask, settings: VoronoiSettings, solved: SolvedLog) -> VoronoiPolicy:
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
    stored |= given(period=usual_duration(data.durations, data.terminated))
    if task.memory is not None:
        stored |= task.memory.settings()
    if task.has_copies:
        stored["site_copies"] = len(task.actions)
    law = solved.law
    if task.limits is not None and task.allowed is None:
        law = dataclasses.replace(law, between=BetweenLevels.of(task.actions))
    return VoronoiPolicy.from_law(law, task.actions, stored, report, solved.cells)
