"""Acting by displacement on the CPU with no torch operation between the kernels.

For one state those operations take longer than the kernels do, and a control loop asks for one state. No array
is kept between calls: torch may move a tensor's memory, as it does to share it with another process.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.geometry.neighbours import NeighbourAverage
from torchrl_fe.kernels.cpu.weighing import displace_arrays, weigh_arrays
from torchrl_fe.models.predictors import Displacement
from torchrl_fe.models.trend import raw_features


def displaced_q_values(predictor: Displacement, node_values: Tensor, layer: int, states: Tensor) -> Tensor:
    """`[B, m]`, as `VoronoiLaw.q_values_from` gives them."""
    metric = predictor.sites.metric
    x = states.numpy()
    x = np.ascontiguousarray(x, np.float64 if predictor.sites.points.dtype == torch.float64 else None)
    if metric.wraps:
        features = raw_features(states, metric).contiguous().numpy()
    else:
        features = np.ones((len(x), x.shape[1] + 1))
        features[:, :-1] = x
    found, weights, costs = _average(predictor.sites, x)
    trend = predictor.trend
    model = (trend.frame.numpy(), trend.coefficients.numpy(), predictor.packed_steps.numpy())
    rewards, discounts, arrivals = displace_arrays((x, features, found, weights), model)
    nodes, weights, arrival_costs = _average(predictor.nodes, arrivals)
    following = (weights * node_values.numpy()[layer].take(nodes)).sum(2) - arrival_costs
    return torch.from_numpy(rewards - costs + discounts * following.reshape(discounts.shape))


def _average(average: NeighbourAverage, points: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    metric = average.metric
    points = metric.wrap(torch.from_numpy(points)).numpy() if metric.wraps else points
    found, separations = average.neighbours.index.search_arrays(points, average.averaging.neighbours)
    return found, *weigh_arrays(found, separations, metric, average.averaging)
