"""The rows of a log that show its dynamics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.glitches import Outliers, find_outliers
from torchrl_fe.identification.jumps import Jumps, find_jumps
from torchrl_fe.problems.transitions import Transitions


class Sifted(NamedTuple):
    """A log without its glitches and its unmarked resets. Rows are numbered as in the whole log."""

    data: Transitions
    rows: Tensor | None = None  # that remain, unless all do
    outliers: Outliers | None = None
    jumps: Jumps | None = None

    @property
    def set_aside(self) -> list[int]:
        resets = self.jumps.rows if self.jumps and self.jumps.are_like_resets else []
        return sorted([*(self.outliers.rows if self.outliers else []), *resets])


def sift(data: Transitions, periods: Any) -> Sifted:
    """Glitches go first, since the way into one and out of it would be two jumps."""
    outliers = find_outliers(data)
    rows = _rows_without(outliers.rows if outliers else [], data)
    jumps = find_jumps(data[rows] if outliers else data, periods)
    found = Sifted(data, None, outliers, jumps and jumps._replace(rows=rows[jumps.rows].tolist()))
    if not found.set_aside:
        return found
    rows = _rows_without(found.set_aside, data)
    return found._replace(data=_divided(data, found.jumps)[rows], rows=rows)


def _rows_without(unwanted: list[int], data: Transitions) -> Tensor:
    kept = torch.ones_like(data.terminated)
    kept[unwanted] = False
    return kept.nonzero()[:, 0]


def _divided(data: Transitions, jumps: Jumps | None) -> Transitions:
    """With a new episode after each reset."""
    if data.episodes is None or not (jumps and jumps.are_like_resets):
        return data
    ids, order = data.episodes.sort(stable=True)
    is_reset = torch.zeros_like(data.terminated)
    is_reset[jumps.rows] = True
    numbers = (is_reset[order] | (ids != ids.roll(1))).cumsum(0)
    return data.replace(episodes=torch.empty_like(numbers).index_copy_(0, order, numbers))
