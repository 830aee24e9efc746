"""The Kuhn triangulation of a box. A cell is d! simplices, one per order of the axes; none is stored."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.reading import Reading
from torchrl_fe.geometry.ticks import Spacing, Straightening, as_layout, count_of, respaced, ticks_of
from torchrl_fe.kernels import reference
from torchrl_fe.kernels.rows import MOST_AXES, MOVE_BITS, Grid, code_unit
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.tracing import current_tracer

MOST_VERTICES = 2**31 - 1
_MOST_FINER = 16  # times the mean, that a cell counts as in `finest`
_MOVE_MASK = (1 << MOVE_BITS) - 1


def vertex_shape(domain: Box, layout: Sequence[Spacing]) -> list[int]:
    """The number of vertices along each axis."""
    return [count_of(spacing) + (not wraps) for spacing, wraps in zip(layout, domain.periodic, strict=True)]


class KuhnMesh(Mesh):
    """A mesh with a vertex wherever ticks meet. Vertices are numbered with the last axis fastest.

    Args:
        cells: one count for all axes; or for each axis a count, or its rising ticks from face to face.
        anchor: a state to put a vertex on. The cells on either side are stretched by up to half a cell in all.

    Attributes:
        ticks: those of each axis, which may be given as `cells`. A periodic axis has no vertex on its last.
    """

    code_type = torch.int32  # which places a point to 1e-8 of a cell

    @ignoring_the_default_device
    def __init__(
        self,
        domain: Box,
        cells: Any,
        device: torch.device | str = "cpu",
        backend: str = "auto",
        anchor: Any = None,
    ) -> None:
        self.domain = domain
        self.layout = as_layout(cells, domain)
        self.cells = [count_of(spacing) for spacing in self.layout]
        self.device = torch.device(device)
        self.shape = vertex_shape(domain, self.cells)
        self.size = math.prod(self.shape)
        self.dimension = domain.dimension
        if self.size > MOST_VERTICES or self.dimension > MOST_AXES:
            raise ValueError(
                f"a mesh has at most {MOST_AXES} axes and {MOST_VERTICES:,} vertices; lower cells"
            )
        self.backend = kernels.resolve_backend(backend, self.device)
        self.strides = [math.prod(self.shape[axis + 1 :]) for axis in range(self.dimension)]
        counts = torch.tensor([self.cells, self.shape, self.strides])
        widths = (domain.high - domain.low) / counts[0]
        self.widths = widths.to(device)
        self.moves = torch.cat([counts[2], counts[2] * (1 - counts[1])]).to(device)
        self.grid = Grid(torch.stack([domain.low, 1 / widths]).to(device), counts.to(device))
        if anchor is not None:
            self.layout = respaced(self.layout, domain, self.cells, anchor)
        ticks = [ticks_of(spacing, axis) for spacing, axis in zip(self.layout, domain.axes, strict=True)]
        self.ticks = [each.to(device) for each in ticks]
        self._straightenings = {
            axis: Straightening.of(ticks[axis], self.device)
            for axis, spacing in enumerate(self.layout)
            if not isinstance(spacing, int)
        }
        self.is_even = not self._straightenings

    @cached_property
    def widest(self) -> Tensor:  # type: ignore[override]
        widest = self.widths.clone()
        for axis in self._straightenings:
            widest[axis] = self.ticks[axis].diff().max()
        return widest

    @property
    def finest(self) -> list[int]:
        """`resolution`, if every cell were as narrow as the narrowest of its axis."""
        counts = self.resolution
        for axis, straightening in self._straightenings.items():
            counts[axis] = round(counts[axis] * min(float(straightening.slopes.max()), _MOST_FINER))
        return counts

    def with_counts(self, counts: Sequence[int], through: Tensor | None = None) -> "KuhnMesh":
        """One with other counts of cells, which are dense where these are; and with a vertex on a state."""
        layout = respaced(self.layout, self.domain, counts, through)
        return KuhnMesh(self.domain, layout, self.device, self.backend)

    def _on_uneven_axes(self, change: Callable[[Straightening, Tensor], Tensor], points: Tensor) -> Tensor:
        columns = list(points.unbind(-1))
        for axis, straightening in self._straightenings.items():
            columns[axis] = change(straightening, columns[axis])
        return torch.stack(columns, -1)

    def _straightened(self, points: Tensor) -> Tensor:
        """Where they would lie on an even mesh, which is all that the kernels know."""
        if self.is_even:
            return self.domain.rounded(points)
        return self._on_uneven_axes(Straightening.straightened, self.domain.confined(points.double()))

    def at_shares(self, shares: Tensor) -> Tensor:
        """The points that have such shares `[B, d]` of each axis's cells below them."""
        even = torch.lerp(self.grid.ends[0], self.domain.high.to(self.device), shares)
        return even if self.is_even else self._on_uneven_axes(Straightening.bent, even)

    def sample_by_cells(self, count: int, generator: torch.Generator) -> Tensor:
        """`[count, d]` states, as many in each cell. The generator is the CPU's."""
        shares = torch.rand(count, self.dimension, generator=generator, dtype=torch.float64)
        return self.domain.confined(self.at_shares(shares.to(self.device)))

    def widths_at(self, points: Tensor, heading: Tensor | None = None) -> Tensor:
        if self.is_even:
            return self.widths.expand_as(points)
        inside = self.domain.confined(points.double())
        widths = list(self.widths.expand_as(inside).unbind(-1))
        for axis, straightening in self._straightenings.items():
            pieces = straightening.pieces(inside[..., axis])
            if heading is not None:
                below = straightening.pieces(inside[..., axis], on_a_joint_the_upper=False)
                if self.domain.periodic[axis]:
                    below = below.where(inside[..., axis] > self.ticks[axis][0], -1)
                pieces = below.where(heading[..., axis] < 0, pieces)
            widths[axis] = widths[axis] / straightening.slopes.take(pieces)
        return torch.stack(widths, -1)

    def in_cells(self, points: Tensor) -> Tensor:
        low, density = self.grid.ends
        return (self._straightened(points) - low) * density

    def nearest_vertex(self, states: Tensor) -> Tensor:
        """For states in the box."""
        _, counts, strides = self.grid.counts
        return (self.in_cells(states).round().long() % counts * strides).sum(-1)

    def states(self, vertices: Tensor | slice = slice(None)) -> Tensor:
        if isinstance(vertices, slice):
            vertices = torch.arange(*vertices.indices(self.size), device=self.device)
        axes = zip(self.ticks, self.strides, self.shape, strict=True)
        return torch.stack([ticks.take(vertices // stride % count) for ticks, stride, count in axes], -1)

    def locate(self, points: Tensor, dtype: torch.dtype = torch.int64) -> tuple[Tensor, Tensor]:
        """The compact form of points `[B, d]`: see `FlatRows`."""
        return kernels.select(self.backend, self.device).locate(self.grid, self._straightened(points), dtype)

    def corners(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if current_tracer.get() is not None:
            return reference.corners_of_points(self.grid, self._straightened(points), self.moves)
        return kernels.select(self.backend, self.device).corners(*self.locate(points), self.moves)

    def corners_in_a_row(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """`corners`, to the digits that `read` keeps."""
        return reference.corners_of_points(
            self.grid, self._straightened(points), self.moves, code_unit(self.code_type)
        )

    @property
    def bytes_per_point(self) -> int:
        return 12 + self.dimension * self.code_type.itemsize

    def read(self, points: Tensor, corner_weights: Tensor | None = None) -> Reading:
        """In compact form."""
        first, codes = self.locate(points, self.code_type)
        if corner_weights is not None:
            tails = corner_weights.flip(1).cumsum(1).flip(1)[:, 1:].clamp_(max=1)
            fractions = (tails * code_unit(self.code_type)).round().to(self.code_type)
            codes = (fractions << MOVE_BITS) | (codes & _MOVE_MASK)
        return Reading(first[:, None], codes=codes[:, None], moves=self.moves)

    def exact(self) -> "KuhnMesh":
        """This mesh, with rows that keep every digit of a point."""
        mesh = copy.copy(self)
        mesh.code_type = torch.int64
        return mesh

    def credit(self, sums: Tensor, points: Tensor, columns: Tensor, amounts: Tensor) -> None:
        """Share `amounts` `[F, B]` among the corners of points, into `sums` `[vertices, columns, F]`."""
        accumulate = kernels.select(self.backend, self.device).accumulate
        accumulate(*self.locate(points), self.moves, columns, amounts.contiguous(), sums)

    def simplex_along(self, points: Tensor, moves: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`corners`, and how much the coordinates in that simplex would change over each move."""
        first, codes = self.locate(points)
        axes = (codes & _MOVE_MASK) % self.dimension
        changes = -torch.nn.functional.pad((moves / self.widths).gather(1, axes), (1, 1)).diff()
        return *reference.corners(first, codes, self.moves), changes

    def crossing_time(self, states: Tensor, velocities: Tensor) -> Tensor:
        """tau of Munos (1996), equation 3: the time from a vertex to the opposite face of a simplex."""
        rates = velocities / self.widths_at(states, velocities)
        return 1 / (rates.amax(-1).clamp(min=0) - rates.amin(-1).clamp(max=0)).abs()

    def greatest_nearby(self, values: Tensor, cells: int) -> Tensor:
        """For each vertex, the greatest value within so many cells along every axis."""
        grid = values.view(self.shape)
        for axis in self.domain.continuous:
            count = self.shape[axis]
            places = torch.arange(-cells, count + cells, device=values.device)
            places = places % count if self.domain.periodic[axis] else places.clamp(0, count - 1)
            padded = grid.index_select(axis, places)
            for offset in range(2 * cells + 1):
                grid = grid.maximum(padded.narrow(axis, offset, count))
        return grid.flatten()
