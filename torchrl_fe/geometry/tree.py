"""A mesh of variable resolution: a tree of boxes with a Kuhn triangulation in each leaf (Munos and Moore 2002).

The roots are the cells of a plain mesh, and a split halves a box along every axis. Values may jump where a
leaf meets smaller ones, which does the scheme no harm.
"""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh, vertex_shape
from torchrl_fe.geometry.mesh import Mesh


class TreeMesh(Mesh):
    """A mesh of `roots`, some of whose cells are split, and split again.

    Attributes:
        children: for each box, the first of its 2^d consecutive children, or -1 for a leaf.
        origins, levels: each box's low corner, in units of the smallest boxes, and its number of halvings.
        leaves, box_corners: which boxes are leaves, and the vertices `[boxes, 2^d]` at their corners.
    """

    time_step_scale = 2.0  # `cells` counts the smallest leaves, but a step must clear the larger ones too

    def __init__(self, roots: KuhnMesh, children: Tensor | None = None) -> None:
        self.roots = roots
        self.domain = roots.domain
        self.dimension = roots.dimension
        self.device = roots.device
        self.backend = roots.backend
        self.is_even = roots.is_even
        count = math.prod(roots.cells)
        self.children = torch.full((count,), -1, device=self.device) if children is None else children
        self.bits = 1 << torch.arange(self.dimension, device=self.device)
        self.root_strides = _strides(roots.cells, self.device)
        halves = (torch.arange(1 << self.dimension, device=self.device)[:, None] & self.bits > 0).long()

        boxes = torch.arange(count, device=self.device)
        places = boxes.new_empty(len(self.children), self.dimension)
        self.levels = torch.zeros_like(self.children)
        places[boxes] = boxes[:, None] // self.root_strides % roots.grid.counts[0]
        self.depth = 0
        while len(parents := boxes[self.children[boxes] >= 0]):
            self.depth += 1
            boxes = (self.children[parents, None] + torch.arange(len(halves), device=self.device)).flatten()
            places[boxes] = (2 * places[parents, None] + halves).flatten(0, 1)
            self.levels[boxes] = self.depth
        self.spans = 1 << self.depth - self.levels
        self.origins = places * self.spans[:, None]
        self.leaves = (self.children < 0).nonzero()[:, 0]
        self.cells = [cells << self.depth for cells in roots.cells]
        self.widths = roots.widths / (1 << self.depth)

        shape = vertex_shape(self.domain, self.cells)
        strides = _strides(shape, self.device)
        counts = boxes.new_tensor(shape)
        lattice = (self.origins[self.leaves, None] + self.spans[self.leaves, None, None] * halves) % counts
        keys, numbers = (lattice * strides).sum(2).unique(return_inverse=True)
        self.box_corners = numbers.new_zeros(len(self.children), len(halves)).index_copy_(
            0, self.leaves, numbers
        )
        shares = (keys[:, None] // strides % counts).double() / boxes.new_tensor(self.cells)
        self.size = len(keys)
        self._states = roots.at_shares(shares)

    def split(self, leaves: Tensor) -> "TreeMesh":
        many = 1 << self.dimension
        children = torch.cat([self.children, self.children.new_full((many * len(leaves),), -1)])
        children[leaves] = len(self.children) + many * torch.arange(len(leaves), device=self.device)
        return TreeMesh(self.roots, children)

    def leaf_boxes(self) -> tuple[Tensor, Tensor]:
        """The low corner and the widths of each leaf."""
        origins = self.origins[self.leaves].double()
        cells = origins.new_tensor(self.cells)
        lows = self.roots.at_shares(origins / cells)
        return lows, self.roots.at_shares((origins + self.spans[self.leaves, None]) / cells) - lows

    def in_cells(self, points: Tensor) -> Tensor:
        return self.roots.in_cells(points) * (1 << self.depth)

    def widths_at(self, points: Tensor, heading: Tensor | None = None) -> Tensor:
        return self.roots.widths_at(points, heading) / (1 << self.depth)

    def states(self, vertices: Tensor | slice = slice(None)) -> Tensor:
        return self._states[vertices].clone()

    def corners(self, points: Tensor) -> tuple[Tensor, Tensor]:
        cells = self.roots.grid.counts[0]
        position = self.roots.in_cells(self.domain.confined(points.double())).clamp(min=0).minimum(cells)
        cell = position.long().minimum(cells - 1)
        box = (cell * self.root_strides).sum(1)
        fractions = position - cell
        for _ in range(self.depth):
            child = self.children[box]
            upper = fractions >= 0.5
            box = (child + (upper * self.bits).sum(1)).where(child >= 0, box)
            fractions = (2 * fractions - upper.double()).where(child[:, None] >= 0, fractions)
        fractions, axes = fractions.sort(descending=True, stable=True)
        path = torch.nn.functional.pad(self.bits[axes].cumsum(1), (1, 0))
        fractions = torch.nn.functional.pad(fractions, (1, 1))
        fractions[:, 0] = 1
        return self.box_corners[box[:, None], path], -fractions.diff()


def _strides(shape: list[int], device: torch.device) -> Tensor:
    return torch.tensor([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], device=device)
