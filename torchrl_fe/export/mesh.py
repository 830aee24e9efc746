"""A mesh policy in ONNX."""

import numpy as np

from torchrl_fe.export.graph import Graph, Value
from torchrl_fe.geometry.kuhn import KuhnMesh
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


def _corners(graph: Graph, mesh: KuhnMesh, states: Value) -> tuple[Value, Value]:
    (low, density), (cells, counts, strides) = (part.cpu().numpy() for part in mesh.grid)
    widths = mesh.domain.high.numpy() - low
    states = states - ((states - low) / widths).floor() * (widths * mesh.domain.periodic)
    position = ((states - low) * density).maximum(0).minimum(cells)
    cell = position.floor().minimum(cells - 1)
    fractions, axes = (position - cell).topk(mesh.dimension, largest=True)
    moves = (1 - (cell + 1).equals(counts).double() * counts) * strides
    steps = graph.op(
        "Concat", (cell * strides).sum(1, True), graph.op("GatherElements", moves, axes, axis=1), axis=1
    )
    vertices = graph.op("CumSum", steps, graph.lift(1, np.int64)).long()
    none = fractions.take([0], 1) * 0
    weights = graph.op("Concat", none + 1, fractions, axis=1) - graph.op("Concat", fractions, none, axis=1)
    return vertices, weights
