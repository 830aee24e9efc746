"""The region of state space that a problem lives in, and what happens at its faces."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.devices import constant
from torchrl_fe.support.options import as_count, require_choice

_ROUNDINGS = 8  # by which a state that slides along an exit may be past it


class Box:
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
        self._wraps = self.periodic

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

    def faces_on(self, device: torch.device) -> Tensor:
        """`[6, d]`, as `kernels.stages` has them."""
        return constant(self._face_numbers, device)

    @cached_property
    def _face_numbers(self) -> tuple[tuple[float, ...], ...]:
        columns = []
        for axis, ((low, high), faces) in enumerate(zip(self._ends, self.faces, strict=True)):
            is_whole = axis in self.integer
            slack = _ROUNDINGS * math.ulp(1.0) * max(abs(low), abs(high))
            exits = (
                low - slack if faces[0] == "exit" else -math.inf,
                high + slack if faces[1] == "exit" else math.inf,
            )
            columns.append((low, high, (high - low + is_whole) * (faces[0] == "periodic"), is_whole, *exits))
        return tuple(zip(*columns, strict=True))

    def round_(self, states: Tensor) -> Tensor:
        """On the whole-number axes of `[..., d]`, in place. On a periodic one, `low` comes after `high`."""
        for axis in self.integer:
            column = states[..., axis].round_()
            low, high = self._ends[axis]
            if self.faces[axis][0] == "periodic":
                column.sub_(low).remainder_(high - low + 1).add_(low)
        return states

    def room_to_limits(self, states: Tensor, units: Tensor | Sequence[float]) -> Tensor:
        """`[B]`: how far each is from the nearest limit, in `units` `[d]`, and negative beyond one."""
        room = torch.full_like(states[:, 0], torch.inf, dtype=torch.float64)
        for column, (low, high), faces, unit in zip(states.T, self._ends, self.faces, units, strict=True):
            if faces[0] == "limit":
                room = room.minimum((column - low) / unit)
            if faces[1] == "limit":
                room = room.minimum((high - column) / unit)
        return room

    def confine_(self, states: Tensor) -> Tensor:
        """Round, wrap periodic axes of `[..., d]` and project the others onto the box, in place."""
        self.round_(states)
        for column, (low, high), wraps in zip(states.unbind(-1), self._ends, self._wraps, strict=True):
            if wraps:
                column.sub_((column - low).div_(high - low).floor_(), alpha=high - low)
            else:
                column.clamp_(low, high)
        return states

    def held(self, states: Tensor) -> Tensor:
        """`[B, d]` confined, but for those beyond a limit or an open face, which nothing holds back."""
        confined = self.confine_(states.clone())
        passes = [self.pushes_on(kind, confined, states - confined) for kind in ("limit", "open")]
        return states.where(passes[0] | passes[1], confined)

    def stop_at_walls_(self, states: Tensor) -> Tensor:
        """In place, and at no other face."""
        for column, (low, high), faces in zip(states.unbind(-1), self._ends, self.faces, strict=True):
            if "wall" in faces:
                column.clamp_(low if faces[0] == "wall" else None, high if faces[1] == "wall" else None)
        return states

    def reflect_(self, states: Tensor) -> Tensor:
        """Mirror, in place, the states that are past a wall."""
        for column, (low, high), faces in zip(states.unbind(-1), self._ends, self.faces, strict=True):
            if faces[0] == "wall":
                column.add_((low - column).clamp_(min=0), alpha=2)
            if faces[1] == "wall":
                column.sub_((column - high).clamp_(min=0), alpha=2)
        return states

    def has_left(self, states: Tensor) -> Tensor:
        """Whether each state is past an exit by more than rounding. One that slides along a face is not."""
        left = states.new_zeros(states.shape[:-1], dtype=torch.bool)
        for column, (low, high), faces in zip(states.unbind(-1), self._ends, self.faces, strict=True):
            slack = _ROUNDINGS * torch.finfo(states.dtype).eps * max(abs(low), abs(high))
            if faces[0] == "exit":
                left |= column < low - slack
            if faces[1] == "exit":
                left |= column > high + slack
        return left

    def pushes_on(self, kind: str, states: Tensor, velocities: Tensor) -> Tensor:
        """`[B, d]`: the axes on which a state is at or past a face of this kind, and heading outwards."""
        pushing = torch.zeros_like(states, dtype=torch.bool)
        for axis, ((low, high), faces) in enumerate(zip(self._ends, self.faces, strict=True)):
            if faces[0] == kind:
                pushing[:, axis] |= (states[:, axis] <= low) & (velocities[:, axis] < 0)
            if faces[1] == kind:
                pushing[:, axis] |= (states[:, axis] >= high) & (velocities[:, axis] > 0)
        return pushing

    def holds(self, states: Tensor, margin: Tensor) -> Tensor:
        """Whether each state is in the box or within `margin` `[d]` of it. A periodic axis holds everything."""
        inside = states.new_ones(len(states), dtype=torch.bool)
        for column, (low, high), wraps, extra in zip(
            states.T, self._ends, self.periodic, margin.tolist(), strict=True
        ):
            if not wraps:
                inside &= column.clamp(low - extra, high + extra) == column
        return inside

    def displacement(self, start: Tensor, end: Tensor) -> Tensor:
        """`end - start`, the shorter way round on periodic axes."""
        moves = end - start
        for column, (low, high), wraps in zip(moves.unbind(-1), self._ends, self.periodic, strict=True):
            if wraps:
                column.sub_((column / (high - low)).round_(), alpha=high - low)
        return moves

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
