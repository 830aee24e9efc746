"""A quadratic fit of the change of state over a whole log. Neighbours then supply only what it leaves over.

It carries the effect of an action into places where the log never tried that action.
"""

import math

import torch
from torch import Tensor

from torchrl_fe.kernels.averaging import Trend
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.devices import constant
from torchrl_fe.support.least_squares import ridge

_RIDGE = 1e-6
_MOST_FITTED_ROWS = 1 << 16
_ROWS_PER_CHUNK = 1 << 14


def raw_features(states: Tensor, metric: Metric) -> Tensor:
    """The states, with a sine and a cosine in place of each periodic axis, and then a 1."""
    states = states.double()
    if metric.wraps:
        device = states.device
        wrapping = tuple(axis for axis, period in enumerate(metric.periods) if math.isfinite(period))
        plain = tuple(axis for axis in range(len(metric.periods)) if axis not in wrapping)
        frequencies = constant(tuple(math.tau / metric.periods[axis] for axis in wrapping), device)
        angles = states.index_select(1, constant(wrapping, device, torch.long)) * frequencies
        states = torch.cat(
            [states.index_select(1, constant(plain, device, torch.long)), angles.sin(), angles.cos()], 1
        )
    return torch.nn.functional.pad(states, (0, 1), value=1.0)


def fit_trend(states: Tensor, columns: Tensor, actions: Tensor, moves: Tensor, metric: Metric) -> Trend:
    """Ridge regression on products of two state features, and of one with the action's own numbers."""
    stride = len(states) // _MOST_FITTED_ROWS + 1
    rows = (
        slice(None)
        if stride == 1
        else torch.arange(0, len(states), stride + math.sqrt(0.5), device=states.device).long()
    )
    raw = raw_features(states[rows], metric)
    levels = actions.reshape(len(actions), -1).double()
    low, high = raw.aminmax(dim=0)
    varies = high - low > 8 * torch.finfo(states.dtype).eps * high.abs()
    scale = raw.std(0, correction=0).reciprocal().where(varies, 0)
    offset = -raw.mean(0) * scale
    offset[-1] = 1
    features = torch.addcmul(offset, raw, scale)
    size = raw.shape[1]
    levels = (levels - levels.mean(0)) / levels.std(0, correction=0).clamp(min=1e-300)
    first, second = torch.triu_indices(size, size, device=raw.device)
    pushes = (levels[columns[rows], :, None] * features[:, None]).flatten(1)
    design = torch.cat([features[:, first] * features[:, second], pushes], 1)
    solution = ridge(design, moves[rows].double(), _RIDGE)
    coefficients = raw.new_zeros(size, size, len(levels), states.shape[1])
    coefficients[first, second] = solution[: len(first), None]
    coefficients[:, -1] += torch.einsum(
        "ac,ced->ead", levels, solution[len(first) :].view(-1, size, states.shape[1])
    )
    return Trend(torch.stack([low, high, scale, offset]), coefficients.view(size * size, -1))


def flat_trend(states: Tensor, action_count: int, metric: Metric) -> Trend:
    """The trend that predicts no movement."""
    size = raw_features(states[:1], metric).shape[1]
    zeros = states.new_zeros((), dtype=torch.float64)
    return Trend(zeros.repeat(4, size), zeros.repeat(size * size, action_count * states.shape[1]))


def own_moves(trend: Trend, states: Tensor, columns: Tensor, metric: Metric) -> Tensor:
    """The trend of each state under the action that it took."""
    moves = []
    for x, u in zip(states.split(_ROWS_PER_CHUNK), columns.long().split(_ROWS_PER_CHUNK), strict=True):
        every = trend.moves(raw_features(x, metric)).unflatten(1, (-1, x.shape[1]))
        moves.append(every.take_along_dim(u[:, None, None], 1)[:, 0])
    return torch.cat(moves)
