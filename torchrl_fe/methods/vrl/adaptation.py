"""Tests on the log itself whether its states move predictably enough for displacement."""

import torch
from torch import Tensor

from torchrl_fe.geometry.sites import Sites

FEWEST_ROWS_PER_AXIS = 100  # below this a log is too small to judge by
_SAMPLE = 2048
_WORTHWHILE = 0.9  # the error of displacement, as a share of that of a jump


def spread_rows(count: int, device: torch.device) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:_SAMPLE].to(device)


def moves_are_predictable(sites: Sites) -> bool:
    """Leave each of some sites out, and see whether displacement finds its next state better than a jump.

    Where noise is larger than the spacing it does not, and only the jump keeps the spread of the outcomes.
    """
    going_on = (sites.discounts > 0).nonzero()[:, 0]
    rows, k = going_on[spread_rows(len(going_on), going_on.device)], sites.averaging.neighbours
    if not len(rows) or sites.moves is None:
        return False
    if (sites.index.search(sites.next_states[rows], 1)[1] == 0).all(1).double().mean() > 0.5:
        return False  # tabular, and solved exactly as it is
    own = sites.columns[rows].long()[:, None, None]
    found = sites.index.search(sites.states[rows], k + 1)[0].take_along_dim(own, 1)[:, 0, 1:]
    usable = (found >= 0) & (sites.discounts[found] > 0)

    def error(outcomes: Tensor) -> Tensor:
        misses = sites.metric.wrap(outcomes[found] - outcomes[rows, None]).double() * usable[..., None]
        mean_miss = misses.sum(1) / usable.sum(1, keepdim=True).clamp(min=1)
        return mean_miss.square().mean(0).sqrt()

    # By squares and on every axis, or a rare random event would hide among the well predicted rows.
    predictable = error(sites.moves) <= _WORTHWHILE * error(sites.next_states) + 1e-6 * sites.next_states.std(
        0
    )
    return bool(predictable[[weight > 0 for weight in sites.metric.weights]].all())
