"""A mesh law that is acted on at the solver's step, in ONNX."""

import numpy as np

from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.export.onnx.mesh import Corners, mean_command, simplex_of
from torchrl_fe.laws.mesh import CLOCK_ROUNDING, ROUNDING, TAINTED, MeshLaw
from torchrl_fe.simulation.limits import TOUCHING


def stepwise_values(
    graph: Graph, law: MeshLaw, states: Value, times: Value | None, allowed: Value | None
) -> tuple[Value, Value]:
    """Q `[B, m]` and V `[B]`, as `MeshLaw` gives them."""
    states = states.double()
    corners = _corners(law, states, times)
    q = _q_values(law, corners)
    if allowed is not None:
        q = q.where(allowed, -np.inf)
        q = q.where(q.amax(1, True) > -np.inf, corners.interpolate(law.q).where(allowed, -np.inf))
    value = corners.interpolate(law.vertex_values)
    if law.clearance is None:
        return q, value.reshape(-1)
    clearance = corners.interpolate(law.clearance)
    if law.guard is not None:
        domain = law.mesh.domain
        widths = law.mesh.widths.cpu().numpy()
        for side, room in enumerate((states - domain.low.numpy(), domain.high.numpy() - states)):
            limits = [axis for axis, faces in enumerate(domain.faces) if faces[side] == "limit"]
            clearance = (
                clearance.minimum((room / widths).take(limits, 1).amin(1, True)) if limits else clearance
            )
        if law.steering is None:
            clearance = clearance.minimum(corners.interpolate(law.guard.clearances).amax(1, True))
    return q, value.where(~(clearance < TOUCHING), -np.inf).reshape(-1)


def stepwise_commands(law: MeshLaw, states: Value, times: Value | None) -> Value:
    """`MeshLaw.commands`."""
    steering = law.steering
    guard = law.guard
    assert steering is not None
    graph = states.graph
    corners = _corners(law, states, times)
    if guard is None or guard.retreat is None:
        return mean_command(steering, corners)
    found = corners.read(steering.commands)
    best = corners.mean(found)
    retreat = corners.interpolate(guard.retreat)
    count = steering.limits.shape[1]
    safest, most, kept = (retreat.take(places, 1) for places in (range(count), [count], [count + 1]))
    share = ((guard.margin - kept) / (most - kept).maximum(1e-300)).maximum(0).minimum(1)
    is_far = (graph.op("Abs", found - best.unsqueeze(1)) > steering.reach.cpu().numpy()).count(
        2
    ) * corners.weights
    takes_level = (is_far.sum(1, True) > 0) & ~(
        corners.interpolate(guard.clearances).amax(1, True) < TOUCHING
    )
    level = graph.constant(law.levels).take(
        graph.op("ArgMax", _q_values(law, corners), axis=1, keepdims=0, dtype=np.int64)
    )
    low, high = (end.cpu().numpy() for end in steering.limits)
    return level.where(takes_level, (best + (safest - best) * share).maximum(low).minimum(high))


def _corners(law: MeshLaw, states: Value, times: Value | None) -> Corners:
    vertices, weights = simplex_of(states.graph, law.mesh, states)
    weights = weights.where(weights > ROUNDING, 0)
    weights = weights / weights.sum(1, True)
    if times is None or law.horizon is None:
        return Corners(vertices, vertices, weights)
    done = (times * (law.steps / law.horizon) + CLOCK_ROUNDING).floor().minimum(law.steps - 1)
    return Corners(vertices, vertices + ((law.steps - done) * law.mesh.size).long().unsqueeze(1), weights)


def _q_values(law: MeshLaw, corners: Corners) -> Value:
    q = corners.interpolate(law.q)
    if law.guard is not None:
        clearances = corners.interpolate(law.guard.clearances)
        q = q.where(~(clearances < clearances.amax(1, True).minimum(law.guard.margin)), -np.inf)
    return q.where(~(q < q.amax(1, True).minimum(TAINTED)), -np.inf)
