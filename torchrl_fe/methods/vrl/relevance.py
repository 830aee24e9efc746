"""Learns the metric: which axes does the value depend on?"""

import dataclasses
import math

import torch
from torch import Tensor

from torchrl_fe.bellman.fixed_point import solve_fixed_point
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.kernels.averaging import Averaging
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.methods.vrl.displacement import FEWEST_ROWS_PER_AXIS, spread_rows
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.stages import build_model
from torchrl_fe.methods.vrl.task import LogTask, Timing
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.least_squares import solve_with_a_ridge

_PILOT_ROWS = 20_000
_PILOT_STEPS = 100  # ahead; that is enough to tell, and keeps this quick
_LEAST_RELEVANCE = 0.1
_FULLY_RELEVANT = 0.7  # of the steepest slope
_NEIGHBOURS_PER_AXIS = 10  # that a slope is fitted to


def learn_metric(task: LogTask, metric: Metric, averaging: Averaging, settings: VoronoiSettings) -> Metric:
    """Solve part of the log roughly, to see which axes the value depends on."""
    data = task.data
    if data.dimension < 3 or len(data) < FEWEST_ROWS_PER_AXIS * data.dimension:
        return metric  # in one or two dimensions, neighbours are close on every axis anyway
    predictor, node_states, mixtures = build_model(_pilot(task), metric, averaging, settings)
    model = dataclasses.replace(predictor, in_order=True)
    table = Table.build([model], predictor.geometry, node_states, task.backend, mixtures, whole=True)
    values = solve_fixed_point(table.operator()).values[0, : table.node_count]
    return _weigh_by_relevance(metric, node_states, values, task.backend)


def _pilot(task: LogTask) -> LogTask:
    """Some of the rows, with every action among them, and a short outlook."""
    data = task.data
    shuffled = torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).to(data.device)
    step = 1.0 if data.durations is None else float(data.durations.mean()) or 1.0
    outlook = Discount.at_rate(1 / min(task.timing.horizon or math.inf, _PILOT_STEPS * step))
    discount = max(task.timing.discount, outlook, key=lambda each: each.rate)
    return task.part(shuffled[:_PILOT_ROWS].sort().values)._replace(timing=Timing(discount, None, 0))


def _weigh_by_relevance(metric: Metric, states: Tensor, values: Tensor, backend: str) -> Metric:
    """Shrink the axes along which `values` change least, so that neighbours agree on the others."""
    centres = states[spread_rows(len(states), states.device)]
    count = min(_NEIGHBOURS_PER_AXIS * states.shape[1], len(states))
    found = Neighbours(states, None, metric, backend).search(centres, count)[0][:, 0]
    weights = values.new_tensor(metric.weights)
    offsets = metric.wrap(states[found] - centres[:, None]) * weights
    offsets -= offsets.mean(1, keepdim=True)
    gram = offsets.mT @ offsets
    strength = 1e-2 * gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-300
    rises = values[found] - values[found[:, :1]]
    slopes = solve_with_a_ridge(gram, offsets.mT @ rises[..., None], strength)[..., 0].abs().mean(0)
    if not slopes.max() > 0:
        return metric
    # Squared, since noise in the values makes even an idle axis show some slope. More digits are noise too.
    relevance = (
        (slopes / (_FULLY_RELEVANT * slopes.max())).square().clamp(_LEAST_RELEVANCE, 1).round(decimals=2)
    )
    return Metric(tuple((weights * relevance).tolist()), metric.periods, metric.norm)
