"""A mesh policy in ONNX."""

import numpy as np

from torchrl_fe.export.graph import Graph, Value
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.policies.mesh import MeshPolicy


def mesh_values(graph: Graph, policy: MeshPolicy, states: Value, times: Value | None) -> tuple[Value, Value]:
    """Q `[B, m]` and V `[B]`."""
    vertices, weights = _corners(graph, policy.mesh, states)
    table = graph.constant(policy.values.flatten(0, 1))

    def read(layer: Value | int) -> tuple[Value, Value]:
        q = table.take(vertices + layer * policy.values.shape[1])
        best = q.where(graph.constant(policy.permitted).take(vertices), -np.inf) if policy.constrained else q
        return (q * weights.unsqueeze(2)).sum(1), (best.amax(2) * weights).sum(1, keepdim=True)

    if times is None or policy.horizon is None:
        q, value = read(0)
    else:
        to_go = ((1 - times / policy.horizon) * policy.steps).unsqueeze(1)
        layer = to_go.floor().minimum(policy.steps - 1)
        pairs = zip(read(layer.long()), read(layer.long() + 1), strict=True)
        q, value = (fewer + (more - fewer) * (to_go - layer) for fewer, more in pairs)
    return q, value.reshape(-1)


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
        first, moves = box.double() * (1 << mesh.dimension), cell * 0 + geometry.bits.cpu().numpy()
    else:
        first, moves = (
            (cell * strides).sum(1, True),
            (1 - (cell + 1).equals(counts).double() * counts) * strides,
        )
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
    children, box = (
        graph.constant(mesh.children),
        (cell * mesh.root_strides.cpu().numpy()).sum(1, True).long(),
    )
    for _ in range(mesh.depth):
        child, upper = children.take(box), (~(fractions < 0.5)).double()
        box = box.where(child < 0, child + (upper * mesh.bits.cpu().numpy()).sum(1, True).long())
        fractions = fractions.where(child < 0, fractions * 2 - upper)
    return box, fractions
