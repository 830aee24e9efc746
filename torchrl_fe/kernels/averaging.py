"""What the `weigh` and `displace` kernels need to turn the neighbours of a state into a prediction."""

from typing import NamedTuple

import torch
from torch import Tensor

SOFTENING = 1e-3  # of the spacing, added to distances before they are inverted
FARTHEST = 1e150  # distances stay finite, so that a state beyond its float type still has weights


class Averaging(NamedTuple):
    """`fit_vrl` explains each of these."""

    neighbours: int
    uniform: bool
    penalty: float  # in reward, for each spacing of distance
    support: float
    spacing: float = 1.0  # the mean distance from the nodes to their neighbours


class Trend(NamedTuple):
    """A quadratic in e features of the state, for each action and axis."""

    # [4, e]: the low and high end of each feature, then the scale and offset that standardise it
    frame: Tensor
    coefficients: Tensor  # [e * e, m * d], of the products of two features

    def moves(self, features: Tensor) -> Tensor:
        """`[B, m * d]`. It is held constant beyond the log, where a parabola would run away."""
        low, high, scale, offset = self.frame
        features = torch.addcmul(offset, features.clamp(low, high), scale)
        return (features[:, :, None] * features[:, None]).flatten(1) @ self.coefficients
