"""The region of state space that a problem lives in, and what happens at its faces."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.axis import Axis, Column
from torchrl_fe.graph.columns import States, columns_of, filled, from_columns
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.options import as_count, require_choice
from torchrl_fe.support.tracing import Inert


class Box(Inert):
    """The states between `low` and `high`.

    `boundary` is one word for all faces, or one entry for each axis, which is a word or a `(low, high)` pair:
    "exit" ends the trajectory and pays the terminal reward, "wall" projects the state back onto the box,
    "limit" may not be crossed, and "periodic" joins the axis's two faces. It has no default because, with
    costs, an exit that nobody noticed is the best move.

    In a `SafetyProblem`, "open" only ends the mesh.

    `integer` lists the axes that hold whole numbers, such as counts and modes. Each value gets its own vertices.
    """

    def __init__(self, low: Any, high: Any, boundary: Any, integer: Any = ()) -> None:
        self.low, self.high = (
            torch.atleast_1d(as_floats(name, corner, "cpu")).double().clone()
            for name, corner in (("low", low), ("high", high))
        )
        if self.low.ndim != 1 or self.low.shape != self.high.shape or not len(self.low):
            raise ValueError(
                f"low and high need one number per axis, got {self.low.tolist()} and {self.high.tolist()}"
            )
        if not (self.low < self.high).all():
            raise ValueError(
                f"low must be below high on every axis, got {self.low.tolist()} and {self.high.tolist()}"
            )
        self.boundary = boundary
        self.faces = _faces(boundary, len(self.low))
        self._ends = list(zip(self.low.tolist(), self.high.tolist(), strict=True))
        self.integer = _whole_axes(integer, self._ends)
        self.axes = [
            Axis(low, high, faces, number in self.integer)
            for number, ((low, high), faces) in enumerate(zip(self._ends, self.faces, strict=True))
        ]

    @classmethod
    def around(cls, states: Tensor, periods: Sequence[float] | None = None) -> "Box":
        """Walls around `states` `[n, d]`, or one period about 0 on axes whose period is finite."""
        low, high = states.double().cpu().aminmax(dim=0)
        high = high.where(high > low, high + high.abs() + 1)
        halves = torch.tensor(periods or [torch.inf] * len(low), dtype=torch.float64) / 2
        wraps = halves.isfinite()
        boundary = ["periodic" if axis else "wall" for axis in wraps.tolist()]
        return cls((-halves).where(wraps, low), halves.where(wraps, high), boundary)

    @property
    def dimension(self) -> int:
        return len(self.low)

    @property
    def periodic(self) -> list[bool]:
        """The continuous axes that wrap."""
        return [low == "periodic" and axis not in self.integer for axis, (low, _) in enumerate(self.faces)]

    @property
    def has_exits(self) -> bool:
        return any("exit" in pair for pair in self.faces)

    @property
    def has_limits(self) -> bool:
        return any("limit" in pair for pair in self.faces)

    @property
    def open_axes(self) -> list[int]:
        """Those with a face that does not hold the state back."""
        return [axis for axis, pair in enumerate(self.faces) if "open" in pair or "limit" in pair]

    @property
    def continuous(self) -> list[int]:
        """The axes that are not whole numbers."""
        return [axis for axis in range(self.dimension) if axis not in self.integer]

    def rounded(self, states: States) -> States:
        """On the whole-number axes."""
        return self._each(Axis.rounded, states) if self.integer else states

    def confined(self, states: States) -> States:
        """New states, which are rounded, wrapped on periodic axes and projected onto the box on the others."""
        return self._each(Axis.confined, states)

    def held(self, states: States) -> States:
        """Confined, but for those beyond a limit or an open face, which nothing holds back."""
        return self._each(Axis.held, states)

    def reflected(self, states: States) -> States:
        """With those that are past a wall mirrored in it."""
        return self._each(Axis.reflected, states)

    def _each(self, change: Callable[[Axis, Column], Column], states: States) -> States:
        return from_columns(map(change, self.axes, columns_of(states)))

    def room_to_limits(self, states: States, units: Tensor | Sequence[float]) -> Column:
        """How far each is from the nearest limit, in `units` `[d]`, and negative beyond one."""
        least = filled(states, math.inf)
        for axis, column, unit in zip(self.axes, columns_of(states), units, strict=True):
            for room in axis.rooms_to_limits(column):
                least = least.minimum(room / unit)
        return least

    def passes(self, kind: str, states: States) -> Column:
        """Whether each state is past a face of that kind by more than rounding. One that slides along it is not."""
        is_past = filled(states, False, torch.bool)
        for axis, column in zip(self.axes, columns_of(states), strict=True):
            is_past = reduce(operator.or_, axis.passes(kind, column), is_past)
        return is_past

    def has_left(self, states: States) -> Column:
        """Whether each state is past an exit."""
        return self.passes("exit", states)

    def pushes_on(self, kind: str, states: Tensor, velocities: Tensor) -> Tensor:
        """`[B, d]`: the axes on which a state is at or past a face of this kind, and heading outwards."""
        pushing = torch.zeros_like(states, dtype=torch.bool)
        for axis, ((low, high), faces) in enumerate(zip(self._ends, self.faces, strict=True)):
            if faces[0] == kind:
                pushing[:, axis] |= (states[:, axis] <= low) & (velocities[:, axis] < 0)
            if faces[1] == kind:
                pushing[:, axis] |= (states[:, axis] >= high) & (velocities[:, axis] > 0)
        return pushing

    def holds(self, states: States, margin: Tensor) -> Column:
        """Whether each state is in the box or within `margin` `[d]` of it. A periodic axis holds everything."""
        inside = filled(states, True, torch.bool)
        for column, (low, high), wraps, extra in zip(
            columns_of(states), self._ends, self.periodic, margin.tolist(), strict=True
        ):
            if not wraps:
                inside = inside & (column.clamp(low - extra, high + extra) == column)
        return inside

    def displacement(self, start: States, end: States) -> States:
        """`end - start`, the shorter way round on periodic axes."""
        moves = end - start
        if not any(self.periodic):
            return moves
        return from_columns(
            column - (high - low) * (column / (high - low)).round() if wraps else column
            for column, (low, high), wraps in zip(columns_of(moves), self._ends, self.periodic, strict=True)
        )

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """`[count, d]` uniform states, on the generator's device."""
        device = generator.device
        shares = torch.rand(count, self.dimension, generator=generator, dtype=torch.float64, device=device)
        states = torch.lerp(self.low.to(device), self.high.to(device), shares)
        for axis in self.integer:
            low, high = self._ends[axis]
            states[:, axis] = low + (shares[:, axis] * (high - low + 1)).floor()
        return states

    def __repr__(self) -> str:
        integer = f", integer={self.integer}" if self.integer else ""
        return f"Box({self.low.tolist()}, {self.high.tolist()}, boundary={self.boundary!r}{integer})"


def require_box(domain: Any, may_be_open: bool = False) -> None:
    """Raise unless `domain` is a `Box`."""
    if not isinstance(domain, Box):
        raise ValueError(f"domain must be a fe.Box(low, high, boundary), got {domain!r:.80}")
    if not may_be_open and any("open" in pair for pair in domain.faces):
        raise ValueError(
            'an "open" face is for a fe.SafetyProblem; say what happens there with "wall", "limit" or "exit"'
        )


def _whole_axes(integer: Any, ends: list[tuple[float, float]]) -> list[int]:
    given = integer if hasattr(integer, "__len__") else [integer]
    axes = sorted({as_count("each axis in integer", axis, least=0) for axis in given})
    for axis in axes:
        if axis >= len(ends) or not all(end.is_integer() for end in ends[axis]):
            raise ValueError(
                f"integer names axis {axis}; it must be one of 0 to {len(ends) - 1}, with whole numbers as low and high"
            )
    return axes


def _faces(boundary: Any, dimension: int) -> list[tuple[str, str]]:
    entries = [boundary] * dimension if isinstance(boundary, str) else boundary
    if not isinstance(entries, list | tuple) or len(entries) != dimension:
        raise ValueError(
            f"boundary must be one word, or a list of {dimension} with a word or a (low, high) pair for each "
            f"axis; got {boundary!r}"
        )
    faces = []
    for axis, entry in enumerate(entries):
        pair = entry if isinstance(entry, list | tuple) and len(entry) == 2 else (entry, entry)
        for face in pair:
            require_choice(f"boundary on axis {axis}", face, ("exit", "wall", "limit", "open", "periodic"))
        if list(pair).count("periodic") == 1:
            raise ValueError(f"boundary on axis {axis} is {entry!r}; both faces must be periodic, or neither")
        faces.append((pair[0], pair[1]))
    return faces
