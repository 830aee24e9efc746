"""Where the vertices lie along each axis. An even axis is given by its count of cells, and any other by its ticks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.geometry.axis import Axis
from torchrl_fe.geometry.box import Box
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.options import as_count


class Ticks(tuple[float, ...]):
    """Known to rise from the low face of an axis to the high one, even if it is periodic."""


Spacing = int | Ticks
Layout = list[Spacing]

_ON_A_TICK = 1e-6  # cells
_ON_A_FACE = 1e-6  # of the axis, which covers the rounding of float32
_BESIDE_A_FACE = 0.05  # cells, within which no tick is put on a state
_SAME_WIDTH = 1e-9
_SEARCH_DEPTHS = (5, 10)  # so that meshes of many sizes share their compiled code


def as_layout(cells: Any, domain: Box, anchor: Tensor | None = None) -> Layout:
    """From one count for all axes, or a count or ticks for each. Whole-number axes may be left out.

    The axes that are given by a count get a vertex on the `anchor`, as in `respaced`.
    """
    given = list(cells) if _is_a_list(cells) else [cells] * domain.dimension
    if len(given) not in (domain.dimension, len(domain.continuous)):
        if len(domain.continuous) != 1 or len(given) < 2 or any(map(_is_a_list, given)):
            raise ValueError(
                f"cells must be one number, or a number or the ticks for each of the {len(domain.continuous)} axes; "
                f"got {cells!s:.200}"
            )
        given = [cells]  # the ticks of the only axis that has any
    numbers = range(len(given)) if len(given) == domain.dimension else domain.continuous
    by_axis = dict(zip(numbers, given, strict=True))
    layout = [_as_spacing(by_axis.get(number), axis, number) for number, axis in enumerate(domain.axes)]
    if anchor is None:
        return layout
    moved = respaced(layout, domain, [count_of(spacing) for spacing in layout], anchor)
    return [layout[number] if _is_a_list(by_axis.get(number)) else new for number, new in enumerate(moved)]


def _is_a_list(entry: Any) -> bool:
    return hasattr(entry, "__len__") and getattr(entry, "shape", None) != () and not isinstance(entry, str)


def _as_spacing(entry: Any, axis: Axis, number: int) -> Spacing:
    if isinstance(entry, Ticks) and (entry[0], entry[-1]) == (axis.low, axis.high):
        return entry
    whole_cells = round(axis.high - axis.low)
    if not _is_a_list(entry):
        return whole_cells if axis.is_whole else as_count("cells", entry)
    name = f"the ticks of axis {number} in cells"
    ticks = as_floats(name, entry, "cpu").double().numpy().copy()
    if ticks.ndim != 1 or not len(ticks):
        raise ValueError(f"{name} must be a list of numbers; got the shape {list(ticks.shape)}")
    slack = _ON_A_FACE * max(axis.high - axis.low, abs(axis.low) / 8, abs(axis.high) / 8)
    if abs(ticks[0] - axis.low) > slack or abs(ticks[-1] - axis.high) > slack:
        raise ValueError(
            f"{name} run from {ticks[0]:.9g} to {ticks[-1]:.9g}; "
            f"they must begin and end on the faces of the box, at {axis.low:.9g} and {axis.high:.9g}"
        )
    ticks[[0, -1]] = axis.low, axis.high
    for place in np.flatnonzero(np.diff(ticks) <= 0)[:1]:
        raise ValueError(f"{name} must rise, but {ticks[place + 1]:.12g} follows {ticks[place]:.12g}")
    spacing = _simplest(ticks)
    if axis.is_whole and spacing != whole_cells:
        raise ValueError(f"axis {number} has a tick on each whole number; leave its ticks out of cells")
    return spacing


def _simplest(ticks: NDArray) -> Spacing:
    count = len(ticks) - 1
    shifts = np.abs(ticks - np.linspace(ticks[0], ticks[-1], count + 1))
    return count if shifts.max() * count <= _ON_A_TICK * (ticks[-1] - ticks[0]) else Ticks(ticks.tolist())


def spelled_out(layout: Layout, domain: Box) -> Layout:
    """With ticks for the even axes too. Such a mesh shares its compiled code with uneven ones."""
    return [
        spacing if axis.is_whole else Ticks(ticks_of(spacing, axis).tolist())
        for spacing, axis in zip(layout, domain.axes, strict=True)
    ]


def count_of(spacing: Spacing) -> int:
    """Its cells."""
    return spacing if isinstance(spacing, int) else len(spacing) - 1


def ticks_of(spacing: Spacing, axis: Axis) -> Tensor:
    """On the CPU."""
    if not isinstance(spacing, int):
        return torch.tensor(spacing, dtype=torch.float64)
    ticks = torch.linspace(axis.low, axis.high, spacing + 1, dtype=torch.float64)
    return ticks.round_() if axis.is_whole else ticks


def respaced(
    layout: Layout, domain: Box, counts: Sequence[int], through: Tensor | Sequence[float] | None = None
) -> Layout:
    """So many cells on each continuous axis, as dense as the layout's are, and with a vertex on the state `through`.

    For that, the cells on either side of it are stretched by up to half a cell in all.
    """
    wanted = (
        [None] * len(layout) if through is None else torch.as_tensor(through, dtype=torch.float64).tolist()
    )
    return [
        spacing if axis.is_whole else _respaced(spacing, axis, count, place)
        for spacing, axis, count, place in zip(layout, domain.axes, counts, wanted, strict=True)
    ]


def _respaced(spacing: Spacing, axis: Axis, count: int, through: float | None) -> Spacing:
    if isinstance(spacing, int) and through is None:
        return count
    old = np.array((axis.low, axis.high) if isinstance(spacing, int) else spacing)
    old_places = np.linspace(0, count, len(old))
    places = np.arange(count + 1.0)
    own = 0.0 if through is None else float(np.interp(through, old, old_places))
    if count == 1 or min(own, count - own) <= _BESIDE_A_FACE:
        return _simplest(np.interp(places, old_places, old))
    vertex = min(max(round(own), 1), count - 1)
    ticks = np.interp(np.interp(places, [0, vertex, count], [0, own, count]), old_places, old)
    ticks[vertex] = through
    return _simplest(ticks)


class Straightening(NamedTuple):
    """The map, in straight pieces, that takes the ticks of an axis to even ones. Each field has an entry a piece."""

    starts: Tensor
    images: Tensor  # of the starts
    slopes: Tensor  # the mean width of a cell, over that of the piece's own
    joints: Tensor  # the starts but the first, padded

    @classmethod
    def of(cls, ticks: Tensor, device: torch.device) -> Self:
        even = torch.linspace(ticks[0], ticks[-1], len(ticks), dtype=torch.float64)
        widths = ticks.diff()
        rounding = 8 * torch.finfo(torch.float64).eps * ticks[1:-1].abs()
        bends = (widths.diff().abs() > _SAME_WIDTH * widths[1:] + rounding).nonzero()[:, 0] + 1
        knots = torch.cat([bends.new_zeros(1), bends, bends.new_tensor([len(widths)])])
        size = next((2**depth - 1 for depth in _SEARCH_DEPTHS if len(bends) < 2**depth), len(bends))
        beyond = float(2 * ticks[-1] - ticks[0])
        joints = torch.nn.functional.pad(ticks[bends], (0, size - len(bends)), value=beyond)
        fields = ticks[knots[:-1]], even[knots[:-1]], even[knots].diff() / ticks[knots].diff(), joints
        return cls(*(field.to(device) for field in fields))

    def pieces(self, column: Tensor, on_a_joint_the_upper: bool = True) -> Tensor:
        """Those that hold some places on the axis."""
        return torch.searchsorted(self.joints, column.contiguous(), right=on_a_joint_the_upper)

    def straightened(self, column: Tensor) -> Tensor:
        pieces = self.pieces(column)
        return torch.addcmul(
            self.images.take(pieces), column - self.starts.take(pieces), self.slopes.take(pieces)
        )

    def bent(self, column: Tensor) -> Tensor:
        """The inverse."""
        pieces = torch.searchsorted(self.images[1:], column.contiguous(), right=True)
        return self.starts[pieces] + (column - self.images[pieces]) / self.slopes[pieces]
