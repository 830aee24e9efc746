"""Variable resolution: solve, split the cells whose error matters most, and solve again.

A leaf's score is its local error, times how much the values at the start depend on it: the "influence" of
Munos and Moore (2002). It counts double where its corners disagree on the action.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.induction import BackwardInduction, Layer
from torchrl_fe.bellman.policy_iteration import PolicyIteration, Stopping
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.methods.hjb.schemes import semi_lagrangian
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.methods.on_mesh.results import under_any_mask
from torchrl_fe.methods.on_mesh.scheme import Scheme
from torchrl_fe.support.progress import stage

_GROWTH = 1.7  # of the vertices, in one round
_LAST_STRETCH = 1.2  # a round grows by this much more, rather than leave a small one after it
_FULL = 0.97  # of the budget
_FINEST = 20  # no leaf is smaller than those of a uniform mesh with this many times the budget
_ELSEWHERE = 0.02  # the weight of states outside the box around the problem's starts
_INFLUENCE_STEPS = 60
_ROUGHLY = 1e-4  # of the largest value


class Backup(NamedTuple):
    """One step of a rough solution, from the time `t`."""

    rows: Rows
    following: Tensor
    values: Tensor
    t: float = 0.0


def refine(
    task: EquationTask, roots: KuhnMesh, budget: int, settings: HjbSettings
) -> tuple[TreeMesh, Tensor]:
    """A mesh of at most `budget` vertices, and a first guess of the values on it."""
    mesh = TreeMesh(roots)
    values = mesh.widths.new_zeros(mesh.size)
    deepest = int(math.log2(_FINEST * budget / roots.size) / roots.dimension)
    with stage("Refining the mesh") as reached:
        while mesh.size < _FULL * budget:
            scheme = semi_lagrangian(task, mesh, settings.dt, settings.horizon).scheme
            backups = rough_backups(task, scheme, values)
            values = backups[-1].values
            scores = sum(
                (leaf_scores(task, mesh, scheme, backup) for backup in backups), values.new_zeros(())
            )
            open_to_split = mesh.levels[mesh.leaves] < deepest
            ranked = mesh.leaves[open_to_split][scores[open_to_split].argsort(descending=True, stable=True)]
            target = budget if mesh.size * _GROWTH * _LAST_STRETCH > budget else int(mesh.size * _GROWTH)
            finer = _split_up_to(mesh, ranked, min(budget, max(target, mesh.size + 3**mesh.dimension)))
            if finer.size == mesh.size:
                break
            values = mesh.interpolate(values, finer.states())
            mesh = finer
            reached(mesh.size / budget)
    return mesh, values


def rough_backups(task: EquationTask, scheme: Scheme, guess: Tensor) -> list[Backup]:
    """Over the listed actions or levels. With a horizon, the last step and the first, whose kinks may lie apart."""

    def table_at(t: float) -> Table:
        table = scheme.with_rests(scheme.table(t, whole=True), scheme.levels)
        return under_any_mask(dataclasses.replace(scheme, is_sampled=False), table).table

    if scheme.horizon is None:
        iteration = PolicyIteration(
            table_at(0.0), Stopping(_ROUGHLY * float(guess.abs().max()) or None), guess
        )
        iteration.run()
        return [Backup(iteration.table.rows, iteration.values, iteration.values)]
    final = task.final_values(scheme.mesh, scheme.horizon)
    latest = functools.lru_cache(maxsize=1)(table_at)

    def time_with(steps_to_go: int) -> float:
        return (scheme.steps - steps_to_go) * scheme.dt

    def table_with(steps_to_go: int) -> Table:
        return latest(time_with(steps_to_go if scheme.is_timed else 1))

    def earlier(number: int, later: Layer) -> Layer:
        return {"rough values": table_with(number).q_values(later["rough values"]).amax(1)}

    def signature() -> Tensor:
        return torch.column_stack([scheme.signature(), final])

    induction = BackwardInduction(scheme.steps, {"rough values": final}, earlier, signature)
    induction.run()
    layers = induction.fields["rough values"]
    return [
        Backup(table_with(number).rows, layers[number - 1], layers[number], time_with(number))
        for number in sorted({1, scheme.steps})
    ]


def _split_up_to(mesh: TreeMesh, ranked: Tensor, vertices: int) -> TreeMesh:
    """Split as many of the first leaves as fit."""
    best = mesh
    fits = 0
    too_many = min(len(ranked), vertices - mesh.size) + 1
    while too_many - fits > max(1, fits // 100):
        count = (fits + too_many) // 2
        trial = mesh.split(ranked[:count])
        if trial.size <= vertices:
            best = trial
            fits = count
        else:
            too_many = count
    return best


def leaf_scores(task: EquationTask, mesh: TreeMesh, scheme: Scheme, backup: Backup) -> Tensor:
    """How much it would help to split each leaf."""
    rows = backup.rows
    worst, answers = rows.q_values(backup.following).view(len(rows), -1, rows.disturbances).min(2)
    choices = worst.argmax(1)
    taken = choices * rows.disturbances + answers.gather(1, choices[:, None])[:, 0]
    influences = influence(mesh, rows, taken, start_weights(mesh, task.starts))
    undecided = disagreement(mesh, choices % len(task.equation.actions))
    # Where no error shows yet, as when the target is still unseen, the largest leaves go first.
    return (_local_errors(mesh, scheme, backup) + 1e-200) * influences * (1 + undecided)


def _local_errors(mesh: TreeMesh, scheme: Scheme, backup: Backup) -> Tensor:
    """How far one backup from each leaf's centre is from what the corners say."""
    lows, widths = mesh.leaf_boxes()
    centres = lows + widths / 2
    values = backup.values
    rows = assemble(scheme.models, mesh, centres, t=backup.t)
    tried = rows.worst(rows.q_values(backup.following)).flatten(1).amax(1)
    tried = tried.where(tried > -math.inf, values.min())
    # The centre lies on the main diagonal, so the other corners get their say through the mean.
    mean = values[mesh.box_corners[mesh.leaves]].mean(1)
    return (tried - mesh.interpolate(values, centres)).abs() + (tried - mean).abs()


def start_weights(mesh: TreeMesh, starts: Tensor | None) -> Tensor:
    """Each leaf's volume, which counts for little outside the box around the starts."""
    lows, widths = mesh.leaf_boxes()
    volumes = widths.prod(1)
    if starts is None:
        return volumes
    low, high = starts.to(mesh.device).aminmax(dim=0)
    return volumes.where(((lows <= high) & (lows + widths >= low)).all(1), _ELSEWHERE * volumes)


def influence(mesh: TreeMesh, rows: Rows, choices: Tensor, weights: Tensor) -> Tensor:
    """The discounted visits to each leaf of trajectories that start in the leaves with these `weights`."""
    corners = mesh.box_corners[mesh.leaves]
    arriving = weights.new_zeros(mesh.size)
    arriving.index_put_((corners,), weights[:, None].expand_as(corners), accumulate=True)
    each = torch.arange(mesh.size, device=mesh.device)
    flat = rows.flat()
    nodes = flat.nodes[each, choices]
    shares = flat.weights[each, choices]
    visits = arriving
    for _ in range(_INFLUENCE_STEPS):
        arriving = torch.zeros_like(visits).index_put_((nodes,), arriving[:, None] * shares, accumulate=True)
        visits = visits + arriving
    shared_by = corners.flatten().bincount()
    return (visits / shared_by)[corners].sum(1)


def disagreement(mesh: TreeMesh, actions: Tensor) -> Tensor:
    """Whether the corners of each leaf take different actions."""
    at_corners = actions[mesh.box_corners[mesh.leaves]]
    return (at_corners != at_corners[:, :1]).any(1)
