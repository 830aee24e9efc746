"""Cuts trajectories at the faces of the mesh, into the crossings of simplices that the published rule needs."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.segments import Segments

ON_A_FACE = 1e-5  # a barycentric coordinate below this is zero


class Crossings(NamedTuple):
    """Trajectories that enter a simplex at x and leave it at y."""

    vertices: Tensor  # [B, d + 1]: the simplex
    entries: Tensor  # barycentric coordinates of x
    exits: Tensor  # and of y
    columns: Tensor
    durations: Tensor
    rewards: Tensor


def cells_moved(mesh: KuhnMesh, moves: Tensor) -> Tensor:
    """The length of each move, in cells along the axis where that is most."""
    return (moves / mesh.widths).abs().amax(1)


def find_crossings(mesh: KuhnMesh, segments: Segments) -> Crossings:
    """Stretches under one action inside one simplex that reach its far face or an end.

    Segments are at most a cell long. One that starts where the row before it stopped continues it.
    """
    starts = segments.starts
    moves = segments.moves
    row, before, after = _pieces(mesh, starts, moves)
    length = after - before
    middles = torch.addcmul(starts[row], moves[row], ((before + after) / 2)[:, None])
    vertices, weights, changes = mesh.simplex_along(middles, moves[row] * length[:, None])

    gaps = cells_moved(mesh, mesh.domain.displacement(starts + moves, starts.roll(-1, 0))).roll(1)
    continues = (
        (gaps < ON_A_FACE) & (segments.columns == segments.columns.roll(1)) & ~segments.terminated.roll(1)
    )
    joined = ((before > 0) | continues[row]) & (vertices == vertices.roll(1, 0)).all(1)
    joined[:1] = False
    firsts = (~joined).nonzero()[:, 0]
    offsets = torch.cat([firsts, firsts.new_tensor([len(row)])])
    lasts = offsets[1:] - 1
    shares = torch.stack([segments.durations[row], segments.rewards[row]], 1) * length[:, None]
    totals = torch.segment_reduce(shares, "sum", offsets=offsets, unsafe=True)
    entries = (weights - changes / 2)[firsts]
    exits = (weights + changes / 2)[lasts]
    complete = (exits.amin(1) < ON_A_FACE) | (segments.terminated[row[lasts]] & (after[lasts] == 1))
    fields = vertices[firsts], entries, exits, segments.columns[row[firsts]], *totals.T
    kept = complete.nonzero()[:, 0]
    return Crossings(*(field.index_select(0, kept) for field in fields))


def _pieces(mesh: KuhnMesh, starts: Tensor, moves: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row of each piece, and the shares of its segment at which it starts and stops.

    In cell units, a face is where a coordinate, or the difference of two, is a whole number.
    """
    axes = torch.eye(mesh.dimension, dtype=torch.float64, device=mesh.device)
    normals = torch.stack([*axes, *(first - second for first, second in itertools.combinations(axes, 2))]).T
    level = (starts - mesh.grid.ends[0]) / mesh.widths @ normals
    rise = moves / mesh.widths @ normals
    ahead = 1 - (level * rise.sign() + ON_A_FACE).remainder(1) + ON_A_FACE
    reach = rise.abs().repeat(1, 2)
    distances = torch.cat([ahead, ahead + 1], 1)
    cuts = (distances / reach).where(distances < reach - ON_A_FACE, 1).sort().values
    cuts = torch.nn.functional.pad(torch.nn.functional.pad(cuts, (1, 0)), (0, 1), value=1)
    row, number = (cuts.diff() > 1e-9).nonzero().T
    return row, cuts[row, number], cuts[row, number + 1]
