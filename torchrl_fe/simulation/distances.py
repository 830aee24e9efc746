"""A clearance whose parts are in unlike units, as the distance to its zeros in cells, so that one margin suits."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import UserFunction

_UNLIKE = 4.0  # times; the slopes of a true distance along its zeros differ by less, whichever way they face
_INWARDS = 3  # cells
_MOST_FINER = 4  # times the mesh, along each axis
_MOST_LATTICE_POINTS = 1 << 20
_BISECTIONS = 6
_FINE_BISECTIONS = 24
_APART = 1e6  # cells, from one mode to the next


def has_unlike_parts(clearance: UserFunction, mesh: KuhnMesh) -> bool:
    """Whether it changes far more over a cell at some of its zeros than at others, at the time 0."""
    if not clearance.is_given or not mesh.domain.continuous:
        return False
    field = clearance(mesh.states())
    highest = mesh.greatest_nearby(field, 1)
    at_an_edge = (highest >= 0) & (
        field < highest - field
    )  # or within a cell of one, which may be beyond a face
    if not at_an_edge.any():
        return False
    changes = (highest + mesh.greatest_nearby(-field, 1))[at_an_edge]
    rise = mesh.greatest_nearby(field, _INWARDS)[at_an_edge].max()  # which a part with no zero may cap
    return bool(changes.max() > _UNLIKE * changes.min().minimum(rise))


def evened_clearance(problem: Problem, mesh: KuhnMesh) -> UserFunction:
    """The problem's own, unless that has unlike parts and stays as it is over time."""
    clearance = problem.clearance
    if clearance.takes_time or not has_unlike_parts(clearance, mesh):
        return clearance
    lattice = finer_lattice(mesh, _MOST_LATTICE_POINTS)
    states = lattice.states()
    field = clearance(states)
    zeros = edge_of(lattice, lambda points: clearance(points) >= 0, _FINE_BISECTIONS)
    zeros = torch.cat([zeros, *_zeros_beyond_open_faces(lattice, field)])
    if not len(zeros):
        return clearance
    separations = Neighbours(zeros, None, _in_cells(mesh)).search(states, 1)[1]
    distances = separations.flatten().sqrt().clamp(max=max(mesh.resolution))
    table = distances.where(field >= 0, -distances)

    def distance(x: Tensor) -> Tensor:
        vertices, weights = lattice.corners(x)
        found = (table[vertices] * weights).sum(1)
        return found.abs().where(clearance(x) >= 0, -found.abs() - math.ulp(1.0))

    calm = problem.disturbances.calmest
    return UserFunction("clearance", distance, "x", torch.float64, calm, problem.compilation, among="all")


def finer_lattice(mesh: KuhnMesh, most_points: int) -> KuhnMesh:
    """With each cell cut into up to four along each axis, as far as so many points allow."""
    axes = mesh.domain.continuous
    finer = max(1, min(_MOST_FINER, int((most_points / mesh.size) ** (1 / len(axes)))))
    return KuhnMesh(mesh.domain, [finer * mesh.cells[axis] for axis in axes], mesh.device, mesh.backend)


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
