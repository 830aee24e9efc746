"""The inputs and outputs of an ONNX controller, and its check of the inputs."""

import json
from typing import Any

import numpy as np
from onnx import ModelProto

from torchrl_fe.export.onnx.clone import clone_values, commands
from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.export.onnx.memory import memory_after, past_steps, state_with
from torchrl_fe.export.onnx.mesh import mesh_commands, mesh_values
from torchrl_fe.export.onnx.safety import filtered, safety_values
from torchrl_fe.export.onnx.stepwise import stepwise_commands, stepwise_values
from torchrl_fe.export.onnx.voronoi import voronoi_values
from torchrl_fe.export.precision import require_float32_suffices
from torchrl_fe.laws.clone import CloneLaw
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.laws.safety import SafetyLaw
from torchrl_fe.laws.voronoi import EQUAL, VoronoiLaw

_WRITERS: dict[type, Any] = {
    MeshLaw: mesh_values,
    VoronoiLaw: voronoi_values,
    CloneLaw: clone_values,
    SafetyLaw: safety_values,
}


def onnx_model(controller: Controller, precision: str) -> ModelProto:
    """Bad rows of a batch are computed on harmless inputs, and then blanked. Nothing relies on a failure."""
    if precision == "float32":
        require_float32_suffices(controller)
    graph = Graph()
    m = len(controller.actions)
    memory = controller.memory
    middle = controller.bounds[1, : None if memory is None else memory.observed].cpu().numpy()
    states, valid = _checked(graph.input("state", precision, ["batch", len(middle)]), middle)
    if memory is not None:
        remembered, is_sound = _checked(graph.input("memory", precision, ["batch", memory.size]), 0)
        valid = valid & is_sound
        observations = states.double()
        past = past_steps(memory, observations, remembered.double())
        states = state_with(memory, observations, past).to(precision)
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

    numbers = controller.actions[0].numel()
    proposed = None
    if controller.takes_proposal:
        given = graph.input("proposed", precision, ["batch", *controller.actions.shape[1:]])
        proposed, is_sound = _checked(given.reshape(-1, numbers), 0)
        valid = valid & is_sound

    is_sampled = isinstance(controller.law, MeshLaw) and controller.law.is_sampled
    write: Any = stepwise_values if is_sampled else _WRITERS[type(controller.law)]
    q, value = write(graph, controller.law, states, times, allowed)
    actions = _best_actions(graph, controller, states, times, q, valid)
    shape = controller.actions.shape[1:]
    if controller.filter is not None:
        proposed = (proposed or actions.reshape(-1, numbers)).double()
        safe = filtered(controller.filter, states.double().take(range(len(middle)), 1), proposed, times)
        actions = safe.where(valid.unsqueeze(1), np.nan).reshape(-1, *shape)
    graph.output("action", actions, ["batch", *shape])
    graph.output("value", value.where(valid, np.nan), ["batch"])
    graph.output("q_values", q.where(valid.unsqueeze(1), np.nan), ["batch", m])
    graph.output("valid", valid, ["batch"])
    if memory is not None:  # after a bad row it starts afresh
        following = memory_after(memory, observations, actions, past).where(valid.unsqueeze(1), 0)
        graph.output("next_memory", following.to(precision), ["batch", memory.size])
    return graph.model({name: json.dumps(label) for name, label in controller.labels.items()})


def _checked(rows: Value, harmless: Any) -> tuple[Value, Value]:
    """The rows with `harmless` in place of NaN and infinity, and which were free of those."""
    # NaN fails every comparison. An optimiser may simplify arithmetic such as x * 0, but not this.
    sound = rows.graph.op("Abs", rows) < np.finfo(np.float32).max
    return rows.where(sound, harmless), (~sound).count(1).equals(0)


def _best_actions(
    graph: Graph, controller: Controller, states: Value, times: Value | None, q: Value, valid: Value
) -> Value:
    """A bad row gets one more action, which is NaN, or a whole number far from any in use."""
    actions = controller.actions.cpu().numpy()
    blank = np.zeros_like(actions[:1])
    if actions.dtype.kind == "f":
        blank[:] = np.nan
    elif actions.dtype.kind == "i":  # some runtimes narrow 64 bits to 32
        blank[:] = max(np.iinfo(actions.dtype).min, np.iinfo(np.int32).min)
    elif actions.dtype.kind == "u":
        blank[:] = np.iinfo(actions.dtype).max
    law = controller.law
    numbers = None
    if controller.is_continuous and isinstance(law, CloneLaw):
        numbers = commands(law.imitation, states.double())
    elif controller.is_continuous:
        steer: Any = stepwise_commands if isinstance(law, MeshLaw) and law.is_sampled else mesh_commands
        numbers = steer(law, states.double(), times)
    if numbers is not None:
        numbers = numbers if actions.dtype.kind == "f" else (numbers + 0.5).floor()
        numbers = numbers.where(valid.unsqueeze(1), blank.reshape(1, -1))
        return numbers.reshape(-1, *actions.shape[1:]).to(actions.dtype)
    if isinstance(law, VoronoiLaw):
        q = q.minimum(q.amax(1, True) - graph.op("Abs", q.amax(1, True)) * EQUAL)
    best = graph.op("ArgMax", q, axis=1, keepdims=0, dtype=np.int64)
    return graph.constant(np.concatenate([actions, blank])).take(best.where(valid, len(actions)))
