"""The inputs and outputs of an ONNX controller, and its check of the inputs."""

import json
from typing import Any

import numpy as np
from onnx import ModelProto

from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.export.onnx.mesh import mesh_values
from torchrl_fe.export.onnx.voronoi import voronoi_values
from torchrl_fe.export.precision import require_float32_suffices
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.laws.voronoi import VoronoiLaw

_WRITERS: dict[type, Any] = {MeshLaw: mesh_values, VoronoiLaw: voronoi_values}


def onnx_model(controller: Controller, precision: str) -> ModelProto:
    """Bad rows of a batch are computed on harmless inputs, and then blanked. Nothing relies on a failure."""
    if precision == "float32":
        require_float32_suffices(controller)
    graph = Graph()
    m = len(controller.actions)
    states = graph.input("state", precision, ["batch", controller.bounds.shape[1]])
    # NaN fails every comparison. An optimiser may simplify arithmetic such as x * 0, but not this.
    sound = graph.op("Abs", states) < np.finfo(np.float32).max
    valid = (~sound).count(1).equals(0)
    states = states.where(sound, controller.bounds[1].cpu().numpy())
    times = None
    if controller.horizon is not None:
        times = graph.input("t", precision, ["batch"]).double()
        # The horizon itself may round down, and must still be too late.
        in_time = ~(times < 0) & (
            times < min(controller.horizon, float(np.array(controller.horizon, precision)))
        )
        valid = valid & in_time
        times = times.where(in_time, 0)
    allowed = None
    if controller.takes_mask:
        allowed = graph.input("allowed", np.bool_, ["batch", m])
        valid = valid & (allowed.count(1) > 0)

    q, value = _WRITERS[type(controller.law)](graph, controller.law, states, times, allowed)
    graph.output(
        "action", _best_actions(graph, controller, q, valid), ["batch", *controller.actions.shape[1:]]
    )
    graph.output("value", value.where(valid, np.nan), ["batch"])
    graph.output("q_values", q.where(valid.unsqueeze(1), np.nan), ["batch", m])
    graph.output("valid", valid, ["batch"])
    return graph.model({name: json.dumps(label) for name, label in controller.labels.items()})


def _best_actions(graph: Graph, controller: Controller, q: Value, valid: Value) -> Value:
    """A bad row gets one more action, which is NaN, or a whole number far from any in use."""
    actions = controller.actions.cpu().numpy()
    blank = np.zeros_like(actions[:1])
    if actions.dtype.kind == "f":
        blank[:] = np.nan
    elif actions.dtype.kind == "i":  # some runtimes narrow 64 bits to 32
        blank[:] = max(np.iinfo(actions.dtype).min, np.iinfo(np.int32).min)
    elif actions.dtype.kind == "u":
        blank[:] = np.iinfo(actions.dtype).max
    best = graph.op("ArgMax", q, axis=1, keepdims=0, dtype=np.int64)
    return graph.constant(np.concatenate([actions, blank])).take(best.where(valid, len(actions)))
