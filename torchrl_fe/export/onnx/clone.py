"""A clone in ONNX."""

import numpy as np

from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.export.onnx.voronoi import raw_features, voronoi_values
from torchrl_fe.laws.clone import CloneLaw, Imitation
from torchrl_fe.laws.network import Network


def clone_values(
    graph: Graph, law: CloneLaw, states: Value, times: Value | None, allowed: Value | None
) -> tuple[Value, Value]:
    """Q `[B, m]` and V `[B]`, as `CloneLaw` gives them."""
    preferences = _preferences(law.imitation, states.double())
    preferences = preferences if allowed is None else preferences.where(allowed, -np.inf)
    columns = graph.op("ArgMax", preferences, axis=1, keepdims=1, dtype=np.int64)
    value = graph.op(
        "GatherElements", voronoi_values(graph, law.critic, states, times, None)[0], columns, axis=1
    )
    return value + (preferences - preferences.amax(1, keepdim=True)), value.reshape(-1)


def commands(imitation: Imitation, states: Value) -> Value:
    """`Imitation.commands`."""
    assert imitation.limits is not None
    low, high = imitation.limits.cpu().numpy()
    return _outputs(imitation.network, states).maximum(low).minimum(high)


def _preferences(imitation: Imitation, states: Value) -> Value:
    if imitation.limits is None:
        return _outputs(imitation.network, states)
    levels = imitation.levels.reshape(len(imitation.levels), -1).cpu().numpy()
    gaps = (commands(imitation, states).unsqueeze(1) - levels) / imitation.widths.cpu().numpy()
    return 0 - (gaps * gaps).sum(2)


def _outputs(network: Network, states: Value) -> Value:
    graph = states.graph
    scale, offset = network.frame.cpu().numpy()
    signals = graph.op("Concat", *raw_features(states, network.metric), axis=1) * scale + offset
    if network.is_quadratic:
        products = (signals.unsqueeze(2) * signals.unsqueeze(1)).reshape(-1, len(scale) ** 2)
        signals = graph.op("Concat", signals, products, axis=1)
    for number, layer in enumerate(network.layers):
        signals = signals.maximum(0) if number else signals
        signals = graph.op("MatMul", signals, graph.constant(layer[:-1])) + graph.constant(layer[-1])
    return signals
