"""What the solvers and policies need of a mesh."""

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.reading import Reading

_USUAL_CELLS = 256
_SOME_VERTICES = 1024


class Mesh:
    """Simplices that fill a box. `cells` and their mean `widths` are what time steps are chosen by."""

    domain: Box
    dimension: int
    size: int  # vertices
    cells: list[int]
    widths: Tensor
    device: torch.device
    backend: str
    time_step_scale = 1.0
    is_even: bool  # whether the cells of each axis are alike, before any are split

    @property
    def resolution(self) -> list[int]:
        """`cells`, with a count on each whole-number axis that changes neither their least nor their most."""
        usual = min((self.cells[axis] for axis in self.domain.continuous), default=_USUAL_CELLS)
        return [usual if axis in self.domain.integer else count for axis, count in enumerate(self.cells)]

    def states(self, vertices: Tensor | slice = slice(None)) -> Tensor:
        """Where vertices `[...]` are: `[..., d]`."""
        raise NotImplementedError

    def some_states(self) -> Tensor:
        """Those of vertices from all over it, to try functions on."""
        return self.states(slice(None, None, self.size // _SOME_VERTICES + 1))

    def corners(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The vertices of each point's simplex and its barycentric coordinates, both `[B, d + 1]`.

        A point outside the box counts as the nearest one inside.
        """
        raise NotImplementedError

    def in_cells(self, points: Tensor) -> Tensor:
        """`[B, d]`: how far points lie from the low corner."""
        raise NotImplementedError

    def widths_at(self, points: Tensor, heading: Tensor | None = None) -> Tensor:
        """`[..., d]`: those of each point's cell. On a tick, of the one that it is `heading` into, or the upper."""
        return self.widths.expand_as(points)

    @property
    def widest(self) -> Tensor:
        """`[d]`: the width of each axis's widest cell, which is the unit of a clearance."""
        return self.widths

    @property
    def finest(self) -> list[int]:
        return self.resolution

    @property
    def bytes_per_point(self) -> int:
        """That a row takes for each point that it reads."""
        return 12 * (self.dimension + 1)

    def read(self, points: Tensor, corner_weights: Tensor | None = None) -> Reading:
        """The corners of each point's simplex, with its barycentric coordinates or with other weights."""
        vertices, own = self.corners(points)
        return Reading(vertices.int(), own if corner_weights is None else corner_weights.clone())

    def interpolate(self, values: Tensor, points: Tensor) -> Tensor:
        """`values` `[vertices, ...]` at each point, linear inside each simplex."""
        vertices, weights = self.corners(points)
        return (values[vertices] * weights.view(*weights.shape, *[1] * (values.ndim - 1))).sum(1)
