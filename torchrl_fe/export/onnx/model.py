"""The inputs and outputs of an ONNX controller, and its check of the inputs."""

import json
import math
from typing import Any

import numpy as np
from onnx import ModelProto
from torch import Tensor

from torchrl_fe.export.calls import Calls, Results
from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.export.onnx.listings import EXPANSIONS, emit

_INPUTS = ("state", "memory", "t", "allowed", "proposed")


def onnx_model(calls: Calls) -> ModelProto:
    """Bad rows of a batch are computed on harmless inputs, and then blanked. Nothing relies on a failure."""
    controller = calls.controller
    graph = Graph()
    examples = calls.examples(_INPUTS)
    inputs = {}
    faults = []
    for name in filter(examples.__contains__, _INPUTS):
        harmless = examples[name].numpy()
        given = graph.input(name, harmless.dtype, ["batch", *harmless.shape[1:]]).reshape(-1, harmless.size)
        inputs[name], is_faulty = _checked(name, given, harmless.reshape(1, -1), controller.horizon)
        faults.append(is_faulty)
    is_valid = graph.op("Concat", *faults, axis=1).count(1, keepdim=True).equals(0)

    def answers(state: Tensor, proposed: Tensor | None = None, **others: Tensor) -> Results:
        acted = calls.act(state, **others) if proposed is None else calls.filter(state, proposed, **others)
        return acted | calls.values(state, **others) | calls.covers(state, others.get("memory"))

    listing = calls.listing(answers, _INPUTS, EXPANSIONS)
    outputs = emit(graph, listing, inputs)
    action_type = listing.outputs["action"].numpy_type
    results = {
        "action": outputs["action"].where(is_valid, _blank(action_type)).to(action_type)
        if action_type.kind != "b"
        else outputs["action"] & is_valid,
        "value": outputs["value"].where(is_valid, np.nan),
        "q_values": outputs["q_values"].where(is_valid, np.nan),
        "valid": is_valid,
    }
    if "next_memory" in outputs:  # after a bad row it starts afresh
        results["next_memory"] = outputs["next_memory"].where(is_valid, 0).to(calls.precision)
    if "intervened" in outputs:
        results["intervened"] = outputs["intervened"] & is_valid
    results["covers"] = outputs["covers"] & is_valid
    for name, rows in results.items():
        shape = listing.shapes.get(name, ())
        graph.output(name, rows.reshape(-1, *shape), ["batch", *shape])
    labels = controller.labels | {"period": controller.period}
    return graph.model({name: json.dumps(label) for name, label in labels.items()})


def _checked(name: str, rows: Value, harmless: np.ndarray, horizon: float | None) -> tuple[Value, Value]:
    """The rows with `harmless` in place of what is wrong, and flags `[B, n]` of which any is set for a wrong row."""
    if name == "allowed":
        is_empty = rows.count(1, keepdim=True).equals(0)
        return rows | is_empty, is_empty
    if name == "t":  # the horizon itself may round down, and must still be too late
        assert horizon is not None
        is_sound = ~(rows < 0) & (rows.double() < min(horizon, float(np.array(horizon, rows.dtype))))
    else:  # NaN fails every comparison. An optimiser may simplify arithmetic such as x * 0, but not this
        is_sound = rows.graph.op("Abs", rows) < np.finfo(np.float32).max
    return rows.where(is_sound, harmless), ~is_sound


def _blank(dtype: np.dtype) -> Any:
    """The action of a bad row: NaN, or a whole number far from any in use. Some runtimes narrow 64 bits to 32."""
    if dtype.kind == "f":
        return math.nan
    return np.iinfo(dtype).max if dtype.kind == "u" else max(np.iinfo(dtype).min, np.iinfo(np.int32).min)
