"""Interpolation that is exact for quadratics. Reading a clearance linearly, step after step, would wear it away."""

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.geometry.kuhn import KuhnMesh


class Curved:
    """Values on a mesh, with their slopes by central differences, and by one-sided ones at a face."""

    def __init__(self, mesh: KuhnMesh, values: Tensor) -> None:
        self._mesh = mesh
        grid = values.view(mesh.shape)
        self.field = values.new_empty(*mesh.shape, 1 + mesh.dimension)
        self.field[..., 0] = grid
        for axis, wraps in enumerate(mesh.domain.periodic):
            slopes = self.field[..., 1 + axis].movedim(axis, 0)
            line = grid.movedim(axis, 0)
            torch.sub(line[2:], line[:-2], out=slopes[1:-1]).mul_(0.5)
            after, before = 1 % len(line), -2 % len(line)
            slopes[0] = (line[after] - line[-1]) / 2 if wraps else line[1] - line[0]
            slopes[-1] = (line[0] - line[before]) / 2 if wraps else line[-1] - line[-2]

    @property
    def steepness(self) -> Tensor:
        """`[vertices]`: the size of the gradient along the continuous axes, for each cell."""
        return self.field[..., 1:][..., self._mesh.domain.continuous].norm(dim=-1).flatten()

    def at(self, first: Tensor, codes: Tensor) -> Tensor:
        """At located points, `[...]` and `[..., d]`."""
        mesh = self._mesh
        field = self.field.view(mesh.size, -1)
        found = kernels.select(mesh.backend, mesh.device).curved(
            first.reshape(-1), codes.reshape(-1, mesh.dimension), mesh.moves, field
        )
        return found.view(first.shape)
