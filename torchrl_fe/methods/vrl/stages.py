"""The default's model of a log, as a row of named stages."""

import dataclasses

import torch

from torchrl_fe.kernels.averaging import Averaging
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.methods.vrl.displacement import FEWEST_ROWS_PER_AXIS, beats_a_jump, displacing
from torchrl_fe.methods.vrl.merging import Repeats
from torchrl_fe.methods.vrl.nodes import LogModel, first_equal, one_site_for_each_row
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.models.predictors import Displacement
from torchrl_fe.problems.transitions import Transitions


def choose_averaging(task: LogTask, settings: VoronoiSettings) -> Averaging:
    """How neighbours are weighed, with the penalty in the log's own rewards."""
    neighbours = min(settings.neighbours, int(task.columns.bincount().max()))
    penalty = settings.penalty * _reward_size(task.data)
    return Averaging(neighbours, settings.weighting == "uniform", penalty, settings.support)


def build_model(task: LogTask, metric: Metric, averaging: Averaging, settings: VoronoiSettings) -> LogModel:
    """Merge repeats, choose between jumps and displacement, and measure the spacing of the data."""
    model, repeats = _merge_repeats(task, metric, averaging, settings)
    model = _choose_predictor(task, model, repeats, settings)
    return measure_spacing(model)


def _merge_repeats(
    task: LogTask, metric: Metric, averaging: Averaging, settings: VoronoiSettings
) -> tuple[LogModel, Repeats | None]:
    if settings.merge_repeats:
        first_rows = first_equal(task.data.states, task.columns, metric, task.backend)
        if not torch.equal(first_rows, torch.arange(len(first_rows), device=first_rows.device)):
            repeats = Repeats(one_site_for_each_row(task, metric, averaging, distinct_nodes=True), first_rows)
            return repeats.merged(), repeats
    return one_site_for_each_row(task, metric, averaging), None


def _choose_predictor(
    task: LogTask, jumping: LogModel, repeats: Repeats | None, settings: VoronoiSettings
) -> LogModel:
    is_large = len(jumping.predictor.sites.points) >= FEWEST_ROWS_PER_AXIS * task.data.dimension
    if settings.displacement or (settings.displacement is None and is_large):
        predictor = displacing(task, jumping, repeats, settings.trend)
        if settings.displacement or beats_a_jump(predictor):
            return LogModel(predictor, jumping.node_states)
    return jumping


def measure_spacing(model: LogModel) -> LogModel:
    """Find the usual distance from a node to its neighbours, which is the unit of the penalty."""
    sample = model.sample_of_nodes()
    predictor = dataclasses.replace(
        model.predictor, sites=model.predictor.sites.with_spacing_of(sample, True)
    )
    if isinstance(predictor, Displacement):
        outcomes = predictor.predict(sample, *predictor.sites.search(sample, ordered=True))
        arrivals = outcomes.arrivals[outcomes.rewards.isfinite()][:, 0]
        predictor = dataclasses.replace(predictor, nodes=predictor.nodes.with_spacing_of(arrivals))
    return model._replace(predictor=predictor)


def _reward_size(data: Transitions) -> float:
    """Mean |r|. Where nothing ends, adding a constant to every reward changes nothing, so it must not here."""
    rewards = data.total_rewards()
    if data.terminated.any() or rewards.min() == rewards.max():
        return float(rewards.abs().mean())
    return float((rewards - rewards.mean()).abs().mean())
