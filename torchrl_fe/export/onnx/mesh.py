"""A mesh law in ONNX."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.laws.mesh import MeshLaw


def mesh_values(
    graph: Graph, law: MeshLaw, states: Value, times: Value | None, allowed: Value | None
) -> tuple[Value, Value]:
    """Q `[B, m]` and V `[B]`, as `MeshLaw` gives them."""
    vertices, weights = _corners(graph, law.mesh, states.double())
    counted = None if allowed is None else allowed.unsqueeze(1)
    if counted is not None and law.permitted is not None:
        counted = counted.narrowed_by(graph.constant(law.permitted).take(vertices))

    def mean(at_corners: Value) -> Value:
        return (at_corners * weights.unsqueeze(2)).sum(1)

    def both(q: Value) -> list[Value]:
        return [mean(q), mean((q if counted is None else q.where(counted, -np.inf)).amax(2, keepdim=True))]

    q, value = _in_time(law, law.q, vertices, times, both)
    if law.steering is not None:
        (value,) = _in_time(law, law.steering.values[..., None], vertices, times, lambda found: [mean(found)])
    if law.clearance is not None:
        (clearance,) = _in_time(law, law.clearance[..., None], vertices, times, lambda found: [mean(found)])
        value = value.where(~(clearance < 0), -np.inf)
    return q if allowed is None else q.where(allowed, -np.inf), value.reshape(-1)


def mesh_commands(law: MeshLaw, states: Value, times: Value | None) -> Value:
    """`MeshLaw.commands`."""
    assert law.steering is not None
    graph = states.graph
    vertices, weights = _corners(graph, law.mesh, states)
    heaviest = graph.op("ArgMax", weights, axis=1, keepdims=1, dtype=np.int64)
    is_nearest = heaviest.equals(np.arange(law.mesh.dimension + 1)).double()

    def read(commands: Value) -> list[Value]:
        return [(commands * shares.unsqueeze(2)).sum(1) for shares in (weights, is_nearest)]

    mean, own = _in_time(law, law.steering.commands, vertices, times, read)
    reach = law.steering.reach.cpu().numpy()
    low, high = (end.cpu().numpy() for end in law.steering.limits)
    return mean.maximum(own - reach).minimum(own + reach).maximum(low).minimum(high)


def _in_time(
    law: MeshLaw, field: Tensor, vertices: Value, times: Value | None, read: Callable[[Value], list[Value]]
) -> list[Value]:
    """What `read` makes of `field` `[layers, vertices, k]` at the corners, between the two layers around each time."""
    table = vertices.graph.constant(field.flatten(0, 1))
    if times is None or law.horizon is None:
        return read(table.take(vertices))
    to_go = ((1 - times / law.horizon) * law.steps).unsqueeze(1)
    layer = to_go.floor().minimum(law.steps - 1)
    fewer, more = (read(table.take(vertices + (layer.long() + later) * field.shape[1])) for later in (0, 1))
    return [first + (second - first) * (to_go - layer) for first, second in zip(fewer, more, strict=True)]


def _corners(graph: Graph, geometry: Mesh, states: Value) -> tuple[Value, Value]:
    mesh = geometry.roots if isinstance(geometry, TreeMesh) else geometry
    assert isinstance(mesh, KuhnMesh)
    (low, density), (cells, counts, strides) = (part.cpu().numpy() for part in mesh.grid)
    widths = mesh.domain.high.numpy() - low
    states = states - ((states - low) / widths).floor() * (widths * mesh.domain.periodic)
    if mesh.bend is not None:
        anchor, vertex, below, above = (field.cpu().numpy() for field in mesh.bend)
        offsets = states - anchor
        states = offsets.minimum(0) * below + offsets.maximum(0) * above + vertex
    position = ((states - low) * density).maximum(0).minimum(cells)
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
