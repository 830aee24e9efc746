"""One axis of a box. Its methods take a column of states: a tensor, or a node of a graph."""

import math
from typing import Any, NamedTuple

from torch import Tensor

Column = Any
_ROUNDINGS = 8  # by which a state that slides along a face may be past it


class Axis(NamedTuple):
    """Its ends, the word for the face at each, and whether it holds whole numbers."""

    low: float
    high: float
    faces: tuple[str, str]
    is_whole: bool

    def rounded(self, column: Column) -> Column:
        """On a periodic axis of whole numbers, `low` comes after `high`."""
        if not self.is_whole:
            return column
        return self._wrapped(column.round()) if self.faces[0] == "periodic" else column.round()

    def confined(self, column: Column) -> Column:
        """Rounded, wrapped or projected onto the axis."""
        wraps = self.faces[0] == "periodic" and not self.is_whole
        return (self._wrapped(column) if wraps else self.rounded(column)).clamp(self.low, self.high)

    def held(self, column: Column) -> Column:
        """Confined, but for what is beyond a limit or an open face, which nothing holds back."""
        confined = self.confined(column)
        if self.faces[0] in ("limit", "open"):
            confined = column.where(column < self.low, confined)
        if self.faces[1] in ("limit", "open"):
            confined = column.where(column > self.high, confined)
        return confined

    def reflected(self, column: Column) -> Column:
        """Mirrored, if it is past a wall."""
        if self.faces[0] == "wall":
            column = column + 2 * (self.low - column).clamp(min=0)
        if self.faces[1] == "wall":
            column = column - 2 * (column - self.high).clamp(min=0)
        return column

    def passes(self, kind: str, column: Column) -> list[Column]:
        """For each face of that kind, whether it is past it by more than rounding."""
        precision = math.ulp(1.0) if not isinstance(column, Tensor) or column.itemsize == 8 else 2.0**-23
        slack = _ROUNDINGS * precision * max(abs(self.low), abs(self.high))
        beyond = [column < self.low - slack] if self.faces[0] == kind else []
        return [*beyond, column > self.high + slack] if self.faces[1] == kind else beyond

    def rooms_to_limits(self, column: Column) -> list[Column]:
        """For each "limit" face, the distance to it, which is negative beyond it."""
        rooms = [column - self.low] if self.faces[0] == "limit" else []
        return [*rooms, self.high - column] if self.faces[1] == "limit" else rooms

    def _wrapped(self, column: Column) -> Column:
        period = self.high - self.low + self.is_whole
        return column - period * ((column - self.low) / period).floor()
