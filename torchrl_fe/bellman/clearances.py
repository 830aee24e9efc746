"""What makes clearances on a mesh, in cells, fit to interpolate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.curved import Curved
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.simulation.limits import FAR

_STEEPEST = 1.5  # for each cell


def bends_of(
    mesh: KuhnMesh, columns: Tensor, counts: Callable[[Tensor, Tensor], Any], by_length: bool = False
) -> Tensor:
    """`[node, k]`: the sizes of second differences, added over the axes, where their range `counts`.

    They go by the numbers of the vertices, as `Curved` does; or `by_length`, so that a linear function has none.
    """
    field = columns.reshape(*mesh.shape, -1)
    total = torch.zeros_like(field)
    for axis in mesh.domain.continuous:
        line = field.movedim(axis, 0)
        if len(line) > 2:
            rises = line.diff(1, 0)
            bends = rises.diff(1, 0)
            if by_length and not mesh.is_even:
                widths = mesh.ticks[axis][: len(line)].diff().view(-1, *[1] * (line.ndim - 1))
                bends = (rises / widths).diff(1, 0) * (widths[1:] + widths[:-1]) / 2
            bends = bends.abs_().mul_(counts(*line.unfold(0, 3, 1).aminmax(dim=-1)))
            total.movedim(axis, 0).add_(torch.cat([bends[:1], bends, bends[-1:]]))
    return total.view(columns.shape)


def room_to(mesh: KuhnMesh, is_dead: Tensor) -> Tensor:
    """A clearance that is 0 at the last vertices before the dead ones, since the edge may lie anywhere between."""
    room = torch.where(is_dead, -1.0, FAR).double().view(mesh.shape)
    for _ in range(int(FAR) * bool(mesh.domain.continuous)):
        least = room
        for axis in mesh.domain.continuous:
            line = least.movedim(axis, 0)
            padded = torch.cat(
                [line[-1:], line, line[:1]] if mesh.domain.periodic[axis] else [line[:1], line, line[-1:]]
            )
            least = padded.unfold(0, 3, 1).amin(-1).movedim(0, axis)
        room = room.minimum(least + 1)
    return room.flatten()


def flattened(mesh: KuhnMesh, clearance: Tensor) -> Tensor:
    """With the same zeros, but no cliffs. An unstable flow makes those, and they hide where the edge lies."""
    return clearance / (Curved(mesh, clearance).steepness / _STEEPEST).clamp(min=1)


def extended(mesh: KuhnMesh, values: Tensor, is_feasible: Tensor) -> Tensor:
    """V, continued in a straight line to the first infeasible vertices, where that lowers it.

    Their own values pay nothing for falling short, and would flatter the feasible states beside them.
    """
    known = values.where(is_feasible, torch.nan).view(mesh.shape)
    guesses = known.new_full((2 * mesh.dimension, *mesh.shape), torch.nan)
    for axis in mesh.domain.continuous:
        line = known.movedim(axis, 0)
        guesses[2 * axis].movedim(axis, 0)[2:] = 2 * line[1:-1] - line[:-2]
        guesses[2 * axis + 1].movedim(axis, 0)[:-2] = 2 * line[1:-1] - line[2:]
    return values.where(is_feasible, values.fmin(guesses.nanmean(0).flatten()))
