"""A mesh law in ONNX."""

import numpy as np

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
    table = graph.constant(law.q.flatten(0, 1))
    counted = None if allowed is None else allowed.unsqueeze(1)
    if counted is not None and law.permitted is not None:
        counted = counted.narrowed_by(graph.constant(law.permitted).take(vertices))

    def read(layer: Value | int) -> tuple[Value, Value]:
        q = table.take(vertices + layer * law.q.shape[1])
        best = (q if counted is None else q.where(counted, -np.inf)).amax(2)
        return (q * weights.unsqueeze(2)).sum(1), (best * weights).sum(1, keepdim=True)

    if times is None or law.horizon is None:
        q, value = read(0)
    else:
        to_go = ((1 - times / law.horizon) * law.steps).unsqueeze(1)
        layer = to_go.floor().minimum(law.steps - 1)
        pairs = zip(read(layer.long()), read(layer.long() + 1), strict=True)
        q, value = (fewer + (more - fewer) * (to_go - layer) for fewer, more in pairs)
    return q if allowed is None else q.where(allowed, -np.inf), value.reshape(-1)


def _corners(graph: Graph, geometry: Mesh, states: Value) -> tuple[Value, Value]:
    mesh = geometry.roots if isinstance(geometry, TreeMesh) else geometry
    assert isinstance(mesh, KuhnMesh)
    (low, density), (cells, counts, strides) = (part.cpu().numpy() for part in mesh.grid)
    widths = mesh.domain.high.numpy() - low
    states = states - ((states - low) / widths).floor() * (widths * mesh.domain.periodic)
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
