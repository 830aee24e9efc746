"""Learns the metric: which axes does the value depend on?"""

import math

import torch
from torch import Tensor

from torchrl_fe.bellman import Table, solve_fixed_point
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.kernels import Neighbours
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.methods.vrl.adaptation import FEWEST_ROWS_PER_AXIS, spread_rows
from torchrl_fe.methods.vrl.model import Recipe, build_model, build_rows

_PILOT_ROWS = 20_000
_LEAST_RELEVANCE = 0.1
_FULLY_RELEVANT = 0.7  # of the steepest slope


def learn_metric(
    data: Transitions, actions: Tensor, columns: Tensor, metric: Metric, recipe: Recipe, horizon: float | None
) -> Metric:
    """Solve part of the log roughly, to see which axes the value depends on."""
    if data.dimension < 3 or len(data) < FEWEST_ROWS_PER_AXIS * data.dimension:
        return metric  # in one or two dimensions, neighbours are close on every axis anyway
    shuffled = torch.randperm(len(data), generator=torch.Generator().manual_seed(0)).to(data.device)
    one_of_each = columns.new_zeros(len(actions)).scatter_reduce_(0, columns[shuffled], shuffled, "amax")
    rows = torch.cat([shuffled[:_PILOT_ROWS], one_of_each]).unique()
    step = 1.0 if data.durations is None else float(data.durations.mean()) or 1.0
    # A hundred steps ahead is enough to tell, and keeps this quick.
    gamma = min(recipe.gamma, math.exp(-1 / min(horizon or math.inf, 100 * step)))
    pilot = build_model(data[rows], actions, columns[rows], metric, recipe._replace(gamma=gamma))
    table = Table(build_rows(pilot, len(actions))[0], pilot.mixtures, recipe.backend)
    values = solve_fixed_point(table).values[0, : table.node_count]
    return _weigh_by_relevance(metric, pilot.node_states, values, recipe.backend)


def _weigh_by_relevance(metric: Metric, states: Tensor, values: Tensor, backend: str) -> Metric:
    """Shrink the axes along which `values` change least, so that neighbours agree on the others."""
    centres = states[spread_rows(len(states), states.device)]
    found = Neighbours(states, None, metric, backend).search(centres, min(10 * states.shape[1], len(states)))[
        0
    ][:, 0]
    weights = values.new_tensor(metric.weights)
    offsets = metric.wrap(states[found] - centres[:, None]) * weights
    offsets -= offsets.mean(1, keepdim=True)
    gram = offsets.mT @ offsets
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-2 * diagonal.mean(1, keepdim=True) + 1e-300
    rises = values[found] - values[found[:, :1]]
    slopes = torch.linalg.solve(gram, offsets.mT @ rises[..., None])[..., 0].abs().mean(0)
    if not slopes.max() > 0:
        return metric
    # Squared, since noise in the values makes even an idle axis show some slope. More digits are noise too.
    relevance = (
        (slopes / (_FULLY_RELEVANT * slopes.max())).square().clamp(_LEAST_RELEVANCE, 1).round(decimals=2)
    )
    return Metric(tuple((weights * relevance).tolist()), metric.periods, metric.norm)
