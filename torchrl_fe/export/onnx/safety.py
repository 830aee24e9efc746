"""A safety law and its filter in ONNX."""

import numpy as np

from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.export.onnx.mesh import corners_in_time, in_cells
from torchrl_fe.laws.controller import Filter
from torchrl_fe.laws.safety import DOUBT, JUMP, ROUND_ENOUGH, SAME_ACTION, SafetyLaw


def safety_values(
    graph: Graph, law: SafetyLaw, states: Value, times: Value | None, allowed: Value | None
) -> tuple[Value, Value]:
    """Q `[B, m]` and V `[B]`, as `SafetyLaw` gives them."""
    found = _read(law, states.double(), times, False)[0]
    m = len(law.actions)
    q = found.take(range(m), 1)
    return q, q.amax(1).maximum(found.take(m + 1, 1)).minimum(found.take(m, 1))


def filtered(chosen: Filter, states: Value, proposed: Value, times: Value | None) -> Value:
    """`SafetyLaw.filter`."""
    law = chosen.law
    graph = states.graph
    m = len(law.actions)
    found, doubts = (field.take(range(m), 1) for field in _read(law, states, times, chosen.is_held))
    actions, widths = (field.cpu().numpy() for field in (law.actions, law.widths))
    proposed = proposed.maximum(actions.min(0)).minimum(actions.max(0))
    centre = actions.mean(0)
    outwards = (proposed - centre) / widths
    reach = (outwards.unsqueeze(1) * ((actions - centre) / widths)).sum(2).amax(1, True)
    size = (outwards * outwards).sum(1, True)
    shrunk = (proposed - centre) * reach / size.maximum(SAME_ACTION) + centre
    proposed = shrunk.where(reach < size * ROUND_ENOUGH - SAME_ACTION, proposed)
    gaps = (proposed.unsqueeze(1) - actions) / widths
    distances = graph.op("Sqrt", (gaps * gaps).sum(2))
    nearest = graph.op("ArgMax", 0 - distances, axis=1, keepdims=1, dtype=np.int64)
    own = graph.constant(actions / widths).take(nearest)
    sides = ((0 - own + actions / widths) * (proposed.unsqueeze(1) / widths - own)).sum(2)
    counts = ((sides > SAME_ACTION) & (distances < law.spacing)) | (nearest - np.arange(m)).equals(0)
    is_unsafe = (found - doubts).where(counts, np.inf).amin(1, True) < law.margin
    safest = graph.op("ArgMax", found, axis=1, keepdims=0, dtype=np.int64)
    return graph.constant(actions).take(safest).where(is_unsafe, proposed)


def _read(law: SafetyLaw, states: Value, times: Value | None, is_held: bool) -> tuple[Value, Value]:
    mesh = law.mesh
    graph = states.graph
    table = law.held if is_held and law.held is not None else law.table
    corners = corners_in_time(mesh, states, times, None if is_held else law.horizon, len(table) - 1)
    flat = graph.constant(table.flatten(0, 1))
    found = corrected = flat.take(corners.places)
    bends = found * 0
    places = in_cells(graph, mesh, states)
    losses = found.amin(1) * 0
    for axis in mesh.domain.continuous:
        count = mesh.shape[axis]
        line = corners.vertices / mesh.strides[axis]
        own = (line - line / count * count).double()
        offsets = places.take([axis], 1) - own
        if mesh.domain.periodic[axis]:
            sides = [side - (side / count).floor() * count for side in (own + 1, own - 1)]
            offsets = offsets - graph.op("Round", offsets / count) * count
            span = own * 0 + 2
        else:
            sides = [(own + 1).minimum(count - 1), (own - 1).maximum(0)]
            span = sides[0] - sides[1]
        above, below = (
            flat.take(corners.places + (side - own).long() * mesh.strides[axis]) for side in sides
        )
        slopes = (above - below) / span.unsqueeze(2)
        corrected = corrected + slopes * (offsets / 2).unsqueeze(2)
        if axis in mesh.domain.open_axes:
            column = states.take([axis], 1)
            inside = column.maximum(float(mesh.domain.low[axis])).minimum(float(mesh.domain.high[axis]))
            losses = losses + (corners.mean(slopes) * (column - inside) / float(mesh.widths[axis])).minimum(0)
        second = (above + below - found * 2) * (span - 1).unsqueeze(2)
        bends = bends + graph.op("Abs", second)
    values = corners.mean(corrected).maximum(found.amin(1)).minimum(found.amax(1))
    bend = corners.mean(bends)
    return values + losses, bend * DOUBT + (bend - JUMP * law.margin).maximum(0)
