"""A clearance whose parts are in unlike units, as the distance to its zeros in cells, so that one margin suits."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.statement.inputs import sampled_times
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import UserFunction

_UNLIKE = 4.0  # times; the slopes of a true distance along its zeros differ by less, whichever way they face
_INWARDS = 3  # cells
_MOST_FINER = 4  # times the mesh, along each axis
_MOST_LATTICE_POINTS = 1 << 20
_FIRST_LAYERS = 8  # in time
_MOST_LAYERS = 200
_MOST_MOVE = 1.5  # cells
_BISECTIONS = 6
_FINE_BISECTIONS = 24
_APART = 1e6  # cells, from one mode to the next


def evened(function: UserFunction, problem: Problem, mesh: KuhnMesh, horizon: float | None) -> UserFunction:
    """A clearance or a target's function as it is, unless it has unlike parts."""
    if not function.is_given or not mesh.domain.continuous:
        return function
    times = sampled_times(horizon, function.takes_time)
    if not any(_has_unlike_parts(function(mesh.states(), t=t), mesh) for t in times):
        return function
    layers = _FIRST_LAYERS if function.takes_time else 1
    lattice = finer_lattice(mesh, _MOST_LATTICE_POINTS // layers**2)
    table = _distances_over_time(function, mesh, lattice, horizon or 0.0, layers)
    last = len(table) - 1

    def distance(x: Tensor, t: Any = 0.0) -> Tensor:
        vertices, weights = lattice.corners(x)
        if last:
            place = (t * (last / (horizon or 1.0))).clamp(0, last)[:, None]
            earlier = place.long().clamp(0, last - 1)
            read = torch.lerp(table[earlier, vertices], table[earlier + 1, vertices], place - earlier)
        else:
            read = table[0, vertices]
        size = (read * weights).sum(1).abs()
        return size.where(function(x, t=t) >= 0, -size - math.ulp(1.0))

    stated = distance if last else lambda x: distance(x)
    calm = problem.disturbances.calmest
    return UserFunction(function.name, stated, "x", torch.float64, calm, problem.compilation, among="all")


def _has_unlike_parts(field: Tensor, mesh: KuhnMesh) -> bool:
    """Whether it changes far more over a cell at some of its zeros than at others."""
    highest = mesh.greatest_nearby(field, 1)
    # Within a cell of a zero, which may lie beyond a face.
    at_an_edge = (highest >= 0) & (field < highest - field)
    if not at_an_edge.any():
        return False
    changes = (highest + mesh.greatest_nearby(-field, 1))[at_an_edge]
    rise = mesh.greatest_nearby(field, _INWARDS)[at_an_edge].max()  # which a part with no zero may cap
    return bool(changes.max() > _UNLIKE * changes.min().minimum(rise))


def _distances_over_time(
    function: UserFunction, mesh: KuhnMesh, lattice: KuhnMesh, horizon: float, layers: int
) -> Tensor:
    """`[layers, points]`, at even times. There are more, until the zeros move by about a cell from one to the next."""

    def at_times(times: Tensor) -> Tensor:
        return torch.stack([_distances(partial(function, t=t), mesh, lattice) for t in times.tolist()])

    table = at_times(torch.linspace(0, horizon, layers, dtype=torch.float64))
    while (table.clamp(-_INWARDS, _INWARDS).diff(dim=0).abs() > _MOST_MOVE).any() and len(
        table
    ) < _MOST_LAYERS:
        between = at_times(torch.linspace(0, horizon, 2 * len(table) - 1, dtype=torch.float64)[1::2])
        table = torch.cat([torch.stack([table[:-1], between], 1).flatten(0, 1), table[-1:]])
    return table


def _distances(function: Callable[[Tensor], Tensor], mesh: KuhnMesh, lattice: KuhnMesh) -> Tensor:
    """Signed, in cells of the mesh, from each point of the lattice to the nearest zero."""
    states = lattice.states()
    field = function(states)
    zeros = edge_of(lattice, lambda points: function(points) >= 0, _FINE_BISECTIONS)
    zeros = torch.cat([zeros, *_zeros_beyond_open_faces(lattice, field)])
    distances = torch.full_like(field, max(mesh.resolution))
    if len(zeros):
        separations = Neighbours(zeros, None, _in_cells(mesh)).search(states, 1)[1]
        distances = distances.minimum(separations.flatten().sqrt())
    return distances.where(field >= 0, -distances)


def finer_lattice(mesh: KuhnMesh, most_points: int) -> KuhnMesh:
    """With each cell cut into up to four along each axis, as far as so many points allow."""
    axes = mesh.domain.continuous
    finer = max(1, min(_MOST_FINER, int((most_points / mesh.size) ** (1 / len(axes)))))
    return mesh.with_counts([finer * count for count in mesh.cells])


def edge_of(mesh: KuhnMesh, holds: Callable[[Tensor], Tensor], bisections: int = _BISECTIONS) -> Tensor:
    """`[n, d]`: on each edge of the mesh that leaves a set, the last point found at which `holds` is true."""
    is_inside = holds(mesh.states())
    numbers = torch.arange(mesh.size, device=mesh.device).view(mesh.shape)
    inner, outer = [numbers.new_zeros(0)], [numbers.new_zeros(0)]
    for axis in mesh.domain.continuous:
        count = mesh.cells[axis]
        ends = [each.narrow(axis, 0, count).flatten() for each in (numbers, numbers.roll(-1, axis))]
        for one, other in (ends, ends[::-1]):
            crosses = is_inside[one] & ~is_inside[other]
            inner.append(one[crosses])
            outer.append(other[crosses])
    points = mesh.states(torch.cat(inner))
    way = mesh.domain.displacement(points, mesh.states(torch.cat(outer)))
    for _ in range(bisections if len(points) else 0):
        way = way / 2
        middles = mesh.domain.confined(points + way)
        points = middles.where(holds(middles)[:, None], points)
    return points


def _zeros_beyond_open_faces(mesh: KuhnMesh, field: Tensor) -> Iterator[Tensor]:
    """Where a field comes to 0, if it goes on with its slope."""
    numbers = torch.arange(mesh.size, device=mesh.device).view(mesh.shape)
    for axis, faces in enumerate(mesh.domain.faces):
        for kind, places in zip(faces, [(0, 1), (-1, -2)], strict=True):
            outer, inner = (numbers.select(axis, place).flatten() for place in places)
            falls = (kind == "open") & (field[outer] >= 0) & (field[inner] > field[outer])
            outer, inner = outer[falls], inner[falls]
            steps = field[outer] / (field[inner] - field[outer])
            yield torch.lerp(mesh.states(outer), mesh.states(inner), -steps.clamp(max=mesh.size)[:, None])


def _in_cells(mesh: KuhnMesh) -> Metric:
    axes = mesh.domain.axes
    weights = [
        _APART if axis.is_whole else 1 / width for axis, width in zip(axes, mesh.widths.tolist(), strict=True)
    ]
    wraps = [axis.faces[0] == "periodic" and not axis.is_whole for axis in axes]
    periods = [axis.high - axis.low if each else math.inf for axis, each in zip(axes, wraps, strict=True)]
    return Metric(tuple(weights), tuple(periods))
