"""Policies as ONNX graphs, which act without torch or this package."""

import json
import os

import numpy as np

from torchrl_fe.archives import replacing
from torchrl_fe.export.graph import Graph, Value
from torchrl_fe.export.mesh import mesh_values
from torchrl_fe.export.voronoi import voronoi_values
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.policies.voronoi import VoronoiPolicy

_MOST_BYTES = 2**31 - 2**20  # of one protobuf message


def export_onnx(policy: Policy, path: str | os.PathLike[str]) -> None:
    policy.require_no_bound_function("exported")
    size = sum(tensor.nbytes for tensor in policy.buffers())
    if size > _MOST_BYTES:
        raise ValueError(
            f"the policy holds {size / 1e9:.1f} GB, and an ONNX file at most 2.1; use a smaller one"
        )
    graph, m = Graph(), len(policy.actions)
    states = graph.input("state", np.float32, ["batch", policy.dimension])
    valid = graph.op("Equal", (states.double() * 0).sum(1), 0.0)  # false for NaN and infinity
    times: Value | None = None
    if policy.horizon is not None:
        times = graph.input("t", np.float32, ["batch"]).double()
        valid = graph.op("And", valid, graph.op("And", ~(times < 0), times < policy.horizon))
    allowed: Value | None = None
    if policy.constrained:
        allowed = graph.input("allowed", np.bool_, ["batch", m])
        valid = graph.op("And", valid, allowed.double().sum(1) > 0)
    # ONNX cannot raise, but a runtime refuses an index that is out of range.
    guard = graph.constant(np.zeros(1, np.float32)).take((~valid).long())
    states = states + guard.unsqueeze(1)
    if isinstance(policy, VoronoiPolicy):
        q, value = voronoi_values(graph, policy, states, times, allowed)
    elif isinstance(policy, MeshPolicy):
        q, value = mesh_values(graph, policy, states.double(), times)
    else:
        raise ValueError(
            "a look-ahead holds your code, so it cannot be exported; export the policy inside it"
        )
    q = q if allowed is None else q.where(allowed, -np.inf)
    actions = graph.constant(policy.actions).take(graph.op("ArgMax", q, axis=1, keepdims=0, dtype=np.int64))
    graph.output("action", actions, ["batch", *policy.actions.shape[1:]])
    graph.output("value", value, ["batch"])
    graph.output("q_values", q, ["batch", m])
    notes = {
        name: json.dumps(getattr(policy, name))
        for name in ("state_names", "action_names", "gamma", "horizon")
    }
    with replacing(path) as partial:
        partial.write_bytes(graph.model(notes).SerializeToString())
