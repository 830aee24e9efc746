"""A continuous action, from the values of a few levels."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class BetweenLevels:
    """In each number of the action, the peak of a parabola through the best level and the two beside it.

    At the end of the range it stays on the level, which may be special there, as ordering nothing is.
    """

    levels: Tensor
    beside: Tensor  # [m, 2 c]: for each number, the next level down and the next up; the level itself if one lacks
    gaps: Tensor  # [m, 2 c]: how far those are

    @classmethod
    def of(cls, levels: Tensor) -> Self:
        numbers = levels.reshape(len(levels), -1).double()
        offsets = numbers[None] - numbers[:, None]
        in_line = (offsets != 0) & ((offsets != 0).sum(2, keepdim=True) == 1)
        sides = [offsets.abs().where(in_line & side, torch.inf).min(1) for side in (offsets < 0, offsets > 0)]
        gaps, beside = (torch.stack(field, 2) for field in zip(*sides, strict=True))
        is_inner = gaps.isfinite().all(2, keepdim=True)
        own = torch.arange(len(levels), device=levels.device)[:, None, None]
        return cls(levels, beside.where(is_inner, own).flatten(1), gaps.where(is_inner, 1).flatten(1))

    def actions(self, q: Tensor, best: Tensor) -> Tensor:
        """From `[B, m]`, and the column of each row's best."""
        gaps = self.gaps[best].view(len(q), -1, 2)
        falls = (q.gather(1, best[:, None]) - q.gather(1, self.beside[best])).view(len(q), -1, 2).clamp(min=0)
        slopes = falls / gaps
        steepness = slopes.sum(2)
        shifts = (slopes[..., 0] * gaps[..., 1] - slopes[..., 1] * gaps[..., 0]) / (2 * steepness)
        shifts = shifts.where((steepness > 0) & (steepness < torch.inf), 0)
        return as_actions_like(self.levels, self.levels.reshape(len(self.levels), -1).double()[best] + shifts)


def as_actions_like(levels: Tensor, commands: Tensor) -> Tensor:
    """`[B, c]` numbers, in the shape and the type of those actions."""
    commands = commands.view(-1, *levels.shape[1:])
    return (commands if levels.is_floating_point() else commands.round()).to(levels.dtype)
