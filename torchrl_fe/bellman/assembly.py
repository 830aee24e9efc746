"""The one assembler: a model says where each node goes, and a geometry says which nodes lie there."""

from collections.abc import Sequence

from torch import Tensor

from torchrl_fe.bellman.rows import RowAxis, Rows
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.reading import Geometry, NodeNumbers
from torchrl_fe.kernels.rows import FlatRows
from torchrl_fe.models.base import Actions, Model, Outcomes, OwnActions
from torchrl_fe.support.pages import on_huge_pages
from torchrl_fe.support.progress import chunks

Nodes = Tensor | Mesh  # states `[N, d]`, or a mesh, whose vertices are made a chunk at a time

# In a model's `work_per_state`. On the CPU a chunk stays in the cache; on a GPU it must fill the device.
_WORK_PER_CHUNK = {"cpu": 1 << 19}
_WORK_PER_DEVICE_CHUNK = 1 << 24


def count_of(nodes: Nodes) -> int:
    """How many nodes there are."""
    return nodes.size if isinstance(nodes, Mesh) else len(nodes)


def rows_of(outcomes: Outcomes, geometry: Geometry) -> FlatRows:
    """The rows `[B, m]` that read the value at each outcome's arrival."""
    if isinstance(geometry, NodeNumbers):  # there is nothing to look up
        return FlatRows(outcomes.rewards, outcomes.arrivals, outcomes.weights)
    shape = outcomes.weights.shape
    corner_weights = None if outcomes.corner_weights is None else outcomes.corner_weights.flatten(0, 2)
    reading = geometry.read(outcomes.arrivals.flatten(0, 2), corner_weights)
    entries = (*shape[:2], shape[2] * reading.nodes.shape[1])
    rewards = outcomes.rewards
    if reading.costs is not None:  # a step that ends pays nothing for where it would have arrived
        rewards = rewards - (reading.costs.view(shape) * outcomes.weights).sum(2)
    weights = outcomes.weights
    if reading.weights is not None:
        weights = reading.weights.mul_(weights.reshape(-1, 1)).view(entries)
    codes = None if reading.codes is None else reading.codes.view(*entries, reading.codes.shape[2])
    return FlatRows(rewards, reading.nodes.view(entries), weights, codes, reading.moves)


def assemble(
    models: Sequence[Model],
    geometry: Geometry,
    nodes: Nodes,
    shard: slice = slice(None),
    t: float = 0.0,
    actions: Actions | None = None,
) -> Rows:
    """The rows of the nodes in `shard`, at the time `t`. Each of `models` gives those of one time step.

    `actions` take the place of the models' action set.
    """
    own = range(count_of(nodes))[shard]
    work = _WORK_PER_CHUNK.get(nodes.device.type, _WORK_PER_DEVICE_CHUNK)
    actions = models[0].actions if actions is None else actions
    size = work * len(models[0].actions) // (models[0].work_per_state * len(actions)) + 1
    rows = None
    for part in chunks("Building the table", len(own), size):
        numbers = slice(own[part].start, own[part].stop)
        states = nodes.states(numbers) if isinstance(nodes, Mesh) else nodes[numbers]
        tried = OwnActions(actions.each[part]) if isinstance(actions, OwnActions) else actions
        for time_step, model in enumerate(models):
            outcomes = model.outcomes(states, tried, t)
            piece = Rows(
                *rows_of(outcomes, geometry), notes=outcomes.notes, disturbances=model.disturbance_count
            )  # still without a time step
            if len(models) == 1 and size >= len(own):
                return piece.map(lambda tensor: tensor.contiguous()[:, None])
            if rows is None:
                rows = piece.map(
                    lambda tensor: on_huge_pages(tensor.new_empty(len(own), len(models), *tensor.shape[1:]))
                )
            _fill(rows.part(part), time_step, piece)
    assert rows is not None
    return rows


def _fill(rows: Rows, time_step: int, piece: Rows) -> None:
    pairs = [(rows.rewards, piece.rewards), (rows.nodes, piece.nodes), (rows.weights, piece.weights)]
    if rows.codes is not None and piece.codes is not None:
        pairs.append((rows.codes, piece.codes))
    pairs += [(rows.notes[name], note) for name, note in piece.notes.items()]
    for target, source in pairs:
        target.select(RowAxis.TIME_STEP, time_step).copy_(source)
