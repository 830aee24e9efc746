"""Policy iteration for a table that would not fit: each node keeps its best rows, and the others are made again."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.best_rows import q_values_of
from torchrl_fe.bellman.fixed_point import RELATIVE_TOLERANCE, solve_fixed_point
from torchrl_fe.bellman.rows import Axis, Rows
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.models.base import Model
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.monitoring import monitored
from torchrl_fe.support.progress import chunks
from torchrl_fe.support.ranks import current_ranks

_ROWS_PER_CHUNK = {"cpu": 1 << 15}
_ROWS_PER_DEVICE_CHUNK = 1 << 22
_MOST_PASSES = 200
_SIGNED_NODES = 256


class Recomputed(NamedTuple):
    """The solution, and what the last pass over all rows left."""

    solution: Solution
    q: Tensor  # [node, action]
    best: Table
    passes: int


def solve_by_recomputing(
    models: Sequence[Model],
    mesh: Mesh,
    amend: Callable[[Rows, slice], None],
    kept: int,
    start: Tensor,
    tol: float | None,
    max_sweeps: int | None,
) -> Recomputed:
    """A pass over all rows is one plain backup, so it gives the same bound as in `solve_fixed_point`.

    Args:
        amend: changes the rows of some nodes in place.
        kept: how many rows each node keeps. More of them save passes.
    """
    like = assemble(models[:1], mesh, mesh, slice(1))
    ranks = current_ranks.get()
    own = len(range(mesh.size)[ranks.shard(mesh.size)])
    rows = like.map(lambda field: field.new_empty(own, 1, kept, *field.shape[3:]))
    best = Table(rows, mesh.size, mesh.backend, ranks=ranks)
    with monitored("Solving with the best rows only", partial(_signature, models, mesh)) as (
        resumed,
        callback,
    ):
        values = start if resumed is None else resumed.tensors["values"].to(mesh.device)
        sweeps = 0
        for passes in itertools.count(1):
            q, change, beta = _pass(models, mesh, amend, best, values)
            sweeps += 1
            goal = RELATIVE_TOLERANCE * float(values.abs().max()) if tol is None else tol
            bound = beta / (1 - beta) * change
            if bound <= goal:
                return Recomputed(Solution(values[None], sweeps, bound), best.gathered(q), best, passes)
            del q  # the solver needs its room
            if passes == _MOST_PASSES or sweeps >= (max_sweeps or math.inf):
                break
            left = None if max_sweeps is None else max_sweeps - sweeps
            solved = solve_fixed_point(best.operator(), goal / 4 or None, left, values)
            values = solved.values[0]
            sweeps += solved.sweeps
            callback(0.0, partial(Archive, "discounted values", {"values": values}, {}))
    raise NotConverged(f"the error may still be {bound:.3g}, above tol = {goal:.3g}; raise tol or max_sweeps")


def _pass(
    models: Sequence[Model], mesh: Mesh, amend: Callable[[Rows, slice], None], best: Table, values: Tensor
) -> tuple[Tensor, float, float]:
    """Fills `best`, and gives Q of this rank's nodes, the largest change, and the largest discount."""
    own = range(mesh.size)[best.shard]
    count = len(models[0].actions)
    q = values.new_empty(len(own), count)
    extremes = values.new_zeros(2)
    size = _ROWS_PER_CHUNK.get(mesh.device.type, _ROWS_PER_DEVICE_CHUNK) // count
    for part in chunks("Making the rows again", len(own), max(size, 1)):
        nodes = slice(own[part].start, own[part].stop)
        rows = assemble(models, mesh, mesh.states(nodes))
        amend(rows, nodes)
        found = q_values_of(rows, values, mesh.backend)
        torch.amax(found, Axis.TIME_STEP, out=q[part])
        highest, choices = found.flatten(1).topk(best.rows.rewards.shape[Axis.ACTION])
        places = choices + found[0].numel() * torch.arange(len(rows), device=mesh.device)[:, None]
        for source, target in zip(rows.flat()[:4], best.rows.part(part).flat()[:4], strict=True):
            if source is not None and target is not None:
                torch.index_select(source.flatten(0, 1), 0, places.flatten(), out=target.flatten(0, 1))
        change = (highest[:, 0] - values[nodes]).abs().max()
        extremes = extremes.maximum(torch.stack([change, rows.discounts().max()]))
    largest_change, beta = best.ranks.reduce(extremes, "MAX").tolist()
    if beta >= 1:
        raise ValueError("some step is not discounted at all; use a smaller gamma, or give a horizon")
    return q, largest_change, beta


def _signature(models: Sequence[Model], mesh: Mesh) -> Tensor:
    nodes = torch.linspace(0, mesh.size - 1, _SIGNED_NODES, dtype=torch.float64).long()
    rows = assemble(models, mesh, mesh.states(nodes.to(mesh.device)))
    return torch.cat([rows.rewards.flatten(1), (rows.weights * rows.nodes).flatten(1)], 1)
