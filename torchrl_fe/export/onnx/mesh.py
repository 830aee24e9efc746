"""A mesh law in ONNX."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.laws.mesh import NO_SAY, MeshLaw, Steering
from torchrl_fe.simulation.limits import TOUCHING


class Corners(NamedTuple):
    """As `laws.mesh.Corners`."""

    vertices: Value
    places: Value
    weights: Value

    def read(self, field: Tensor) -> Value:
        """`[B, k, n]`, where n is 1 for a field of numbers."""
        return self.places.graph.constant(field.reshape(len(field) * field.shape[1], -1)).take(self.places)

    def mean(self, found: Value) -> Value:
        return (found * self.weights.unsqueeze(2)).sum(1)

    def interpolate(self, field: Tensor) -> Value:
        return self.mean(self.read(field))


def mesh_values(
    graph: Graph, law: MeshLaw, states: Value, times: Value | None, allowed: Value | None
) -> tuple[Value, Value]:
    """Q `[B, m]` and V `[B]`, as `MeshLaw` gives them."""
    corners = corners_in_time(law.mesh, states.double(), times, law.horizon, law.steps)
    counted = None if allowed is None else allowed.unsqueeze(1)
    if counted is not None and law.permitted is not None:
        counted = counted.narrowed_by(graph.constant(law.permitted).take(corners.vertices))
    found = corners.read(law.q)
    q = corners.mean(found)
    if law.steering is not None:
        value = corners.interpolate(law.steering.values)
    else:
        value = corners.mean(
            (found if counted is None else found.where(counted, -np.inf)).amax(2, keepdim=True)
        )
    if law.clearance is not None:
        value = value.where(~(corners.interpolate(law.clearance) < TOUCHING), -np.inf)
    return q if allowed is None else q.where(allowed, -np.inf), value.reshape(-1)


def mesh_commands(law: MeshLaw, states: Value, times: Value | None) -> Value:
    """`MeshLaw.commands`."""
    assert law.steering is not None
    return mean_command(law.steering, corners_in_time(law.mesh, states, times, law.horizon, law.steps))


def mean_command(steering: Steering, corners: Corners) -> Value:
    """`[B, c]`."""
    graph = corners.weights.graph
    weights = corners.weights
    if steering.ended is not None:
        weights = weights.where(~graph.constant(steering.ended).take(corners.vertices), weights * NO_SAY)
    found = corners.read(steering.commands)
    heaviest = graph.op("ArgMax", weights, axis=1, keepdims=1, dtype=np.int64)
    nearest = corners._replace(places=graph.op("GatherElements", corners.places, heaviest, axis=1))
    own = nearest.read(steering.commands)
    (low, high), periods, reach = (
        field.cpu().numpy() for field in (steering.limits, steering.periods, steering.reach)
    )

    def shorter_way(offsets: Value) -> Value:
        return offsets - graph.op("Round", offsets / (high - low)) * periods

    offset = (shorter_way(found - own) * weights.unsqueeze(2)).sum(1) / weights.sum(1, True)
    mean = own.sum(1) + offset.maximum(-reach).minimum(reach)
    return (shorter_way(mean - (low + high) / 2) + (low + high) / 2).maximum(low).minimum(high)


def corners_in_time(
    mesh: Mesh, states: Value, times: Value | None, horizon: float | None, steps: int
) -> Corners:
    """As in `laws.mesh`."""
    graph = states.graph
    vertices, weights = simplex_of(graph, mesh, states)
    if times is None or horizon is None:
        return Corners(vertices, vertices, weights)
    to_go = ((1 - times / horizon) * steps).unsqueeze(1)
    layer = to_go.floor().minimum(steps - 1)
    fewer = vertices + layer.long() * mesh.size
    more = weights * (to_go - layer)
    pairs = (vertices, vertices), (fewer, fewer + mesh.size), (weights - more, more)
    return Corners(*(graph.op("Concat", *pair, axis=1) for pair in pairs))


def simplex_of(graph: Graph, geometry: Mesh, states: Value) -> tuple[Value, Value]:
    """`Mesh.corners`."""
    mesh = geometry.roots if isinstance(geometry, TreeMesh) else geometry
    assert isinstance(mesh, KuhnMesh)
    cells, counts, strides = mesh.grid.counts.cpu().numpy()
    position = in_cells(graph, mesh, states)
    cell = position.floor().minimum(cells - 1)
    fractions = position - cell
    if isinstance(geometry, TreeMesh):
        box, fractions = _descend(graph, geometry, cell, fractions)
        first = box.double() * (1 << mesh.dimension)
        moves = cell * 0 + geometry.bits.cpu().numpy()
    else:
        first = (cell * strides).sum(1, True)
        moves = (1 - (cell + 1).equals(counts).double() * counts) * strides
    fractions, axes = fractions.topk(mesh.dimension, largest=True)
    steps = graph.op("Concat", first, graph.op("GatherElements", moves, axes, axis=1), axis=1)
    vertices = graph.op("CumSum", steps, graph.lift(1, np.int64)).long()
    if isinstance(geometry, TreeMesh):
        vertices = graph.constant(geometry.box_corners.flatten()).take(vertices)
    none = fractions.take([0], 1) * 0
    weights = graph.op("Concat", none + 1, fractions, axis=1) - graph.op("Concat", fractions, none, axis=1)
    return vertices, weights


def _descend(graph: Graph, mesh: TreeMesh, cell: Value, fractions: Value) -> tuple[Value, Value]:
    """From a root to its leaf `[B, 1]`, and the fractions within that."""
    children = graph.constant(mesh.children)
    box = (cell * mesh.root_strides.cpu().numpy()).sum(1, True).long()
    for _ in range(mesh.depth):
        child = children.take(box)
        upper = (~(fractions < 0.5)).double()
        box = box.where(child < 0, child + (upper * mesh.bits.cpu().numpy()).sum(1, True).long())
        fractions = fractions.where(child < 0, fractions * 2 - upper)
    return box, fractions


def in_cells(graph: Graph, mesh: KuhnMesh, states: Value) -> Value:
    """`Mesh.in_cells`, of the nearest states in the box."""
    (low, density), (cells, _, _) = (part.cpu().numpy() for part in mesh.grid)
    if mesh.domain.integer:
        is_whole = graph.constant([axis in mesh.domain.integer for axis in range(mesh.dimension)])
        counts_round = mesh.shape * np.array([faces[0] == "periodic" for faces in mesh.domain.faces])
        whole = graph.op("Round", states)
        states = (whole - ((whole - low) / mesh.shape).floor() * counts_round).where(is_whole, states)
    widths = mesh.domain.high.numpy() - low
    states = states - ((states - low) / widths).floor() * (widths * mesh.domain.periodic)
    if mesh.bend is not None:
        anchor, vertex, below, above = (field.cpu().numpy() for field in mesh.bend)
        offsets = states - anchor
        states = offsets.minimum(0) * below + offsets.maximum(0) * above + vertex
    return ((states - low) * density).maximum(0).minimum(cells)
