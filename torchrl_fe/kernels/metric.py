"""The one definition of "nearest", which every backend follows to the bit.

Sites rank by `separation`, then by row. Along each axis the gap is |x - s|, taken the shorter way round
on a periodic axis, times the axis's weight. Gaps are combined in axis order, with no fused multiply-add,
in the wider of the two float types.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchrl_fe.support.devices import constant

NO_ROW = 2**31 - 1  # pads an index; it ranks after every real row


@dataclass(frozen=True)
class Metric:
    """A weighted norm, on axes that may wrap."""

    weights: tuple[float, ...]  # 1 / scale
    periods: tuple[float, ...]  # infinite on an axis that does not wrap
    norm: float = 2  # 1, 2 or infinity

    @classmethod
    def euclidean(cls, dimension: int) -> "Metric":
        return cls((1.0,) * dimension, (math.inf,) * dimension)

    @cached_property
    def wraps(self) -> bool:
        return any(map(math.isfinite, self.periods))

    def wrap(self, points: Tensor) -> Tensor:
        """Bring periodic coordinates into [-period / 2, period / 2], leaving those inside untouched."""
        if not self.wraps:
            return points
        periods = constant(self.periods, points.device)
        lengths = constant(
            tuple(period if math.isfinite(period) else 0.0 for period in self.periods), points.device
        )
        return torch.addcmul(points, (points / periods).round_(), lengths, value=-1).to(points.dtype)

    def separation(self, first: Tensor, second: Tensor) -> Tensor:
        """What wrapped points rank by: their distance, which under norm 2 is left squared."""
        total = torch.zeros((), dtype=torch.promote_types(first.dtype, second.dtype), device=first.device)
        for axis, (weight, period) in enumerate(zip(self.weights, self.periods, strict=True)):
            gap = (first[..., axis] - second[..., axis]).abs_()
            if math.isfinite(period):
                gap = gap.minimum((gap.new_tensor(period) - gap).clamp_(min=0))
            gap *= gap.new_tensor(weight)
            if self.norm == 2:
                gap *= gap
            total = total.maximum(gap) if self.norm == math.inf else total + gap
        return total

    def distance(self, separation: Tensor) -> Tensor:
        return separation.double().sqrt() if self.norm == 2 else separation.double()
