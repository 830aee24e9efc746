"""Fits the displacement predictor, and tests on the log itself whether it beats a jump."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.neighbours import NeighbourAverage, Neighbours
from torchrl_fe.methods.vrl.merging import Repeats
from torchrl_fe.methods.vrl.nodes import LogModel
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.models.predictors import Displacement
from torchrl_fe.models.trend import fit_trend, flat_trend, own_moves

FEWEST_ROWS_PER_AXIS = 100  # below this a log is too small to judge by
_MOST_AXES_FOR_A_TREND = 16
_SAMPLE = 2048
_WORTHWHILE = 0.9  # the error of displacement, as a share of that of a jump


def spread_rows(count: int, device: torch.device) -> Tensor:
    """A fixed sample of `range(count)`."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:_SAMPLE].to(device)


def displacing(task: LogTask, jumping: LogModel, repeats: Repeats | None, with_trend: bool) -> Displacement:
    """The same sites, which move a state as they moved."""
    data = task.data
    sites = jumping.predictor.sites
    metric = sites.metric
    moves = metric.wrap(data.next_states.double() - data.states)
    going_on = ~data.terminated
    trend = flat_trend(data.states, len(task.actions), metric)
    if with_trend and going_on.any() and data.dimension <= _MOST_AXES_FOR_A_TREND:
        trend = fit_trend(
            data.states[going_on], task.columns[going_on], task.actions, moves[going_on], metric
        )
    moves -= own_moves(trend, data.states, task.columns, metric)
    nodes = NeighbourAverage(Neighbours(jumping.node_states, None, metric, task.backend), sites.averaging)
    # The penalty is then for arriving far from the nodes. The trend answers for leaving from far away.
    return Displacement(
        sites=sites.changed(penalty=0.0),
        steps=jumping.predictor.steps,
        moves=moves if repeats is None else repeats.mean_of_going_on(moves),
        trend=trend,
        nodes=nodes.changed(support=math.inf),
    )


def beats_a_jump(predictor: Displacement) -> bool:
    """Leave each of some sites out, and see whether displacement finds its next state better than a jump.

    Where noise is larger than the spacing it does not, and only the jump keeps the spread of the outcomes.
    """
    steps = predictor.steps
    sites = predictor.sites.neighbours
    assert sites.groups is not None
    going_on = (steps.discounts > 0).nonzero()[:, 0]
    rows = going_on[spread_rows(len(going_on), going_on.device)]
    if not len(rows):
        return False
    if (sites.search(steps.next_states[rows], 1)[1] == 0).all(1).double().mean() > 0.5:
        return False  # tabular, and solved exactly as it is
    own = sites.groups[rows].long()[:, None, None]
    with_itself = sites.search(sites.points[rows], predictor.sites.averaging.neighbours + 1)[0]
    found = with_itself.take_along_dim(own, 1)[:, 0, 1:]
    usable = (found >= 0) & (steps.discounts[found] > 0)

    def error(outcomes: Tensor) -> Tensor:
        misses = sites.metric.wrap(outcomes[found] - outcomes[rows, None]).double() * usable[..., None]
        mean_miss = misses.sum(1) / usable.sum(1, keepdim=True).clamp(min=1)
        return mean_miss.square().mean(0).sqrt()

    # By squares and on every axis, or a rare random event would hide among the well predicted rows.
    rounding = 1e-6 * steps.next_states[rows].std(0, correction=0)
    predictable = error(predictor.moves) <= _WORTHWHILE * error(steps.next_states) + rounding
    return bool(predictable[[weight > 0 for weight in sites.metric.weights]].all())
