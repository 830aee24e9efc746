"""A small function of the state: linear, quadratic, or a network of one or two hidden layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.kernels.metric import Metric
from torchrl_fe.models.trend import raw_features


@dataclass(frozen=True)
class Network:
    """Each layer is `[inputs + 1, outputs]`, with its biases last. A ReLU comes between two layers."""

    metric: Metric  # which says what wraps
    frame: Tensor  # [2, e]: the scale and the offset that standardise each feature
    is_quadratic: bool  # whether the first layer also gets the products of two features
    layers: tuple[Tensor, ...]

    def inputs(self, states: Tensor) -> Tensor:
        """What the first layer gets."""
        z = torch.addcmul(self.frame[1], raw_features(states, self.metric)[:, :-1], self.frame[0])
        return torch.cat([z, (z[:, :, None] * z[:, None]).flatten(1)], 1) if self.is_quadratic else z

    def __call__(self, states: Tensor) -> Tensor:
        return through_layers(self.inputs(states), self.layers)


def through_layers(signals: Tensor, layers: tuple[Tensor, ...]) -> Tensor:
    """The outputs of a network's layers."""
    for number, layer in enumerate(layers):
        signals = torch.addmm(layer[-1], signals.relu() if number else signals, layer[:-1])
    return signals
