"""The Kuhn triangulation of a box. A cell is d! simplices, one per order of the axes; none is stored."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.reading import Reading
from torchrl_fe.kernels import reference
from torchrl_fe.kernels.rows import MOST_AXES, MOVE_BITS, Grid, code_unit
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count
from torchrl_fe.support.tracing import current_tracer

MOST_VERTICES = 2**31 - 1
_ON_A_VERTEX = 1e-6  # cells
_MOVE_MASK = (1 << MOVE_BITS) - 1


def as_cells(cells: Any, domain: Box) -> list[int]:
    """One count for all axes, or one for each. Whole-number axes have their own, and may be left out."""
    is_list = hasattr(cells, "__len__") and getattr(cells, "shape", None) != ()
    given = list(cells) if is_list else [cells] * domain.dimension
    if len(given) not in (domain.dimension, len(domain.continuous)):
        raise ValueError(
            f"cells must be one number, or one for each of the {len(domain.continuous)} axes; got {cells}"
        )
    by_axis = dict(
        zip(range(len(given)) if len(given) == domain.dimension else domain.continuous, given, strict=True)
    )
    widths = (domain.high - domain.low).tolist()
    return [
        round(width) if axis in domain.integer else as_count("cells", by_axis[axis])
        for axis, width in enumerate(widths)
    ]


def vertex_shape(domain: Box, cells: list[int]) -> list[int]:
    """The number of vertices along each axis."""
    return [count + (not wraps) for count, wraps in zip(cells, domain.periodic, strict=True)]


class Bend(NamedTuple):
    """On each axis, the map in two straight pieces that takes `anchor` to the uniform mesh's `vertex`."""

    anchor: Tensor  # [d]
    vertex: Tensor
    below: Tensor  # its slopes
    above: Tensor

    def straightened(self, points: Tensor) -> Tensor:
        offsets = points - self.anchor
        return torch.addcmul(self.vertex, offsets, self.below.where(offsets < 0, self.above))

    def bent(self, ticks: Tensor, axis: int) -> Tensor:
        anchor, vertex, below, above = (field[axis] for field in self)
        offsets = ticks - vertex
        inner = anchor + offsets / below.where(offsets < 0, above)
        inner = inner.where(offsets.abs() > _ON_A_VERTEX * (ticks[1] - ticks[0]), anchor)
        return torch.cat([ticks[:1], inner[1:-1], ticks[-1:]])


def _bend(domain: Box, cells: list[int], anchor: Any, device: torch.device) -> Bend | None:
    anchor = torch.as_tensor(anchor, dtype=torch.float64, device="cpu")
    counts = torch.tensor(cells, dtype=torch.float64)
    places = (anchor - domain.low) / (domain.high - domain.low) * counts
    moves = (
        ((places - places.round()).abs() > _ON_A_VERTEX)
        & (counts > 1)
        & (places.minimum(counts - places) > 0.05)
    )
    if not moves.any():
        return None
    vertex = torch.lerp(domain.low, domain.high, places.round().clamp(min=1).minimum(counts - 1) / counts)
    slopes = (((end - vertex) / (end - anchor)).where(moves, 1) for end in (domain.low, domain.high))
    return Bend(*(field.to(device) for field in (anchor, vertex.where(moves, anchor), *slopes)))


class KuhnMesh(Mesh):
    """A uniform mesh. Vertices are numbered with the last axis fastest.

    A periodic axis has none on its high face. With an `anchor`, a state, the cells on either side of it are
    stretched by up to half a cell in all, so that a vertex lies on it.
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
        self.cells = as_cells(cells, domain)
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
        ends = zip(domain.low.tolist(), domain.high.tolist(), self.cells, strict=True)
        self._ticks = [
            torch.linspace(low, high, n + 1, dtype=torch.float64, device=device) for low, high, n in ends
        ]
        for axis in domain.integer:
            self._ticks[axis].round_()
        self.bend = None if anchor is None else _bend(domain, self.cells, anchor, self.device)
        if self.bend is not None:
            self._ticks = [self.bend.bent(ticks, axis) for axis, ticks in enumerate(self._ticks)]

    @property
    def anchor(self) -> list[float] | None:
        """None if the mesh is uniform."""
        return None if self.bend is None else self.bend.anchor.tolist()

    def _straightened(self, points: Tensor) -> Tensor:
        if self.bend is None:
            return self.domain.rounded(points)
        return self.bend.straightened(self.domain.confined(points.double()))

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
        axes = zip(self._ticks, self.strides, self.shape, strict=True)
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

    def crossing_time(self, velocities: Tensor) -> Tensor:
        """tau of Munos (1996), equation 3: the time from a vertex to the opposite face of a simplex."""
        rates = velocities / self.widths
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
