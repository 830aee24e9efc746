"""Acting by displacement on the CPU with no torch operation between the kernels.

For one state those operations take longer than the kernels do, and a control loop asks for one state.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.geometry.sites import Sites
from torchrl_fe.geometry.trend import raw_features
from torchrl_fe.kernels.cpu.weighing import displace_arrays, weigh_arrays


class QuickValues:
    """The Q-values of `Sites.rows`."""

    def __init__(self, sites: Sites, values: Tensor) -> None:
        self.sites, self.values, self.dtype = sites, values.numpy(), sites.states.numpy().dtype
        self.model = tuple(field.numpy() for field in (*sites.trend, sites.outcomes))

    def _wrapped(self, points: NDArray) -> NDArray:
        return self.sites.metric.wrap(torch.from_numpy(points)).numpy() if self.sites.metric.wraps else points

    def __call__(self, states: Tensor, layer: int) -> Tensor:
        sites, metric, k = self.sites, self.sites.metric, self.sites.averaging.neighbours
        assert sites.arriving is not None
        x = states.numpy()
        x = np.ascontiguousarray(x, np.promote_types(x.dtype, self.dtype))
        if metric.wraps:
            features = raw_features(states, metric).contiguous().numpy()
        else:
            features = np.ones((len(x), x.shape[1] + 1))
            features[:, :-1] = x
        found, separations = sites.index.index.search_arrays(self._wrapped(x), k)
        weights, costs = weigh_arrays(found, separations, metric, sites.averaging)
        rewards, discounts, arrivals = displace_arrays((x, features, found, weights), self.model)
        nodes, separations = sites.node_index.index.search_arrays(self._wrapped(arrivals), k)
        weights, tolls = weigh_arrays(nodes, separations, metric, sites.arriving)
        following = (weights * self.values[layer].take(nodes)).sum(2) - tolls
        return torch.from_numpy(rewards - costs + discounts * following.reshape(discounts.shape))
