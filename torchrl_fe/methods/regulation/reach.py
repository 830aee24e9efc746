"""From where a linear law is claimed to keep the limits. The claim is attacked from its edge, and cut back."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.methods.regulation.runs import RegulatorRunner, RegulatorRuns
from torchrl_fe.simulation.distances import edge_of, finer_lattice
from torchrl_fe.simulation.limits import FAR, TOUCHING

_LOST = -64 * FAR  # where it never arrives; a cliff may lie anywhere in the cells beside such a vertex
_LATTICE_POINTS = 1 << 15
_DRAWN = 1 << 13
_MOST_STARTS = 1 << 14
_SPARE = 0.1  # cells, that a repair takes beyond what was missing, and twice as many each time
_MOST_MISSING = 1.0
_MOST_REPAIRS = 12


def room_of(runs: RegulatorRuns, mesh: KuhnMesh, runner: RegulatorRunner, level: float) -> Tensor:
    """`[vertices]`, from the runs that start on them. The law does the task wherever its mean is at least 0."""
    if runner.course.limits is None and (runs.room >= TOUCHING).all():
        return torch.where(runs.arrives, FAR, -1.0).to(runs.room)
    room = runs.room.where(runs.arrives & (runs.returns > -math.inf), _LOST) - TOUCHING
    generator = torch.Generator().manual_seed(6)
    lattice = finer_lattice(mesh, _LATTICE_POINTS)
    for repairs in range(_MOST_REPAIRS):
        edge = edge_of(lattice, lambda states: mesh.interpolate(room, states) >= 0)  # noqa: B023
        drawn = mesh.sample_by_cells(_DRAWN, generator)
        edge = edge[torch.randperm(len(edge), generator=generator)[:_MOST_STARTS].to(mesh.device)]
        starts = torch.cat([edge, drawn[mesh.interpolate(room, drawn) >= 0]])
        kept = runner.runs(starts, level).room
        is_lost = kept < TOUCHING
        if not is_lost.any():
            return room
        overstated = (mesh.interpolate(room, starts) - kept)[is_lost]
        missing = overstated.clamp(max=_MOST_MISSING) + _SPARE * 2**repairs
        corners = mesh.corners(starts[is_lost])[0]
        cuts = missing[:, None].expand_as(corners).flatten()
        room = room - torch.zeros_like(room).scatter_reduce(0, corners.flatten(), cuts, "amax")
    return room.clamp(max=-1)
