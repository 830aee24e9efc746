"""The logged rows behind a decision, and whether the state lies outside the data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.geometry.neighbours import Neighbours

_NEAREST = 4
_SAMPLE = 2048
_LEEWAY = 1.5  # times the distance within which 99% of logged states have their neighbours


@dataclass(frozen=True)
class Explanation:
    """A decision, and the logged transitions that it rests on."""

    actions: Tensor  # what `act` gives
    q_values: Tensor  # [..., m]
    rows: Tensor  # [..., m, k] of the log, nearest first; -1 pads a rare action
    distances: Tensor  # in the policy's scaled units
    weights: Tensor
    outside: Tensor  # [...]


def remoteness(sites: Neighbours, bounds: Tensor, states: Tensor, copies: int = 1) -> Tensor:
    """How far each state is from the log, where above 1 counts as outside it.

    `copies` says how many sites lie at each state, if a model made them.
    """

    def distance(queries: Tensor, skipped: int) -> Tensor:
        separations = sites.search(queries, _NEAREST + 1)[1].flatten(1).sort().values[:, ::copies]
        return sites.metric.distance(
            separations[:, skipped : min(_NEAREST + skipped, len(sites.points))]
        ).mean(1)

    usual = distance(sites.points[:: len(sites.points) // _SAMPLE + 1], skipped=1).nan_to_num().quantile(0.99)
    far = (distance(states, skipped=0) / (_LEEWAY * usual)).nan_to_num(nan=0, posinf=torch.inf)
    # The metric ignores an axis that never varied, but the log says nothing of other values there.
    ignored = [weight == 0 for weight in sites.metric.weights]
    strays = ~torch.isclose(states[:, ignored].double(), bounds[1, ignored], rtol=1e-5, atol=0)
    return far.masked_fill(strays.any(1), torch.inf)
