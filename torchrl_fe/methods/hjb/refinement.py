"""Variable resolution: solve, split the cells whose error matters most, and solve again.

A leaf's score is its local error, times how much the values at the start depend on it: the "influence" of
Munos and Moore (2002). It counts double where its corners disagree on the action.
"""

import math

import torch
from torch import Tensor

from torchrl_fe.bellman import Table, solve_fixed_point
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.rows import build_rows
from torchrl_fe.equations.schemes import Scheme, choose_scheme
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.kernels.reference import q_values
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.methods.hjb.constraints import Restriction
from torchrl_fe.progress import stage

_GROWTH = 1.7  # of the vertices, in one round
_FINEST = 20  # no leaf is smaller than those of a uniform mesh with this many times the budget
_ELSEWHERE = 0.02  # the weight of states outside the box around the problem's starts
_INFLUENCE_STEPS = 60
_ROUGHLY = 1e-4  # of the largest value


def refine(
    problem: ControlProblem, roots: KuhnMesh, budget: int, dt: float | None
) -> tuple[TreeMesh, Tensor]:
    """A mesh of at most `budget` vertices, and a first guess of the values on it."""
    mesh = TreeMesh(roots)
    values = mesh.widths.new_zeros(mesh.size)
    deepest = int(math.log2(_FINEST * budget / roots.size) / roots.dimension)
    with stage("Refining the mesh") as reached:
        while mesh.size < 0.97 * budget:
            scheme = choose_scheme(problem, mesh, False, dt)
            rows = build_rows(problem, mesh, scheme)[0]
            with Restriction(problem, mesh, 0).applied(rows):
                tol = _ROUGHLY * float(values.abs().max()) or None
                values = solve_fixed_point(Table(rows, backend=mesh.backend), tol, start=values).values[0]
                scores = _scores(problem, mesh, scheme, rows, values)
            open_to_split = mesh.levels[mesh.leaves] < deepest
            ranked = mesh.leaves[open_to_split][scores[open_to_split].argsort(descending=True, stable=True)]
            target = budget if mesh.size * _GROWTH * 1.2 > budget else int(mesh.size * _GROWTH)
            finer = _split_up_to(mesh, ranked, min(budget, max(target, mesh.size + 3**mesh.dimension)))
            if finer.size == mesh.size:
                break
            mesh, values = finer, mesh.interpolate(values, finer.states())
            reached(mesh.size / budget)
    return mesh, values


def _split_up_to(mesh: TreeMesh, ranked: Tensor, vertices: int) -> TreeMesh:
    """Split as many of the first leaves as fit."""
    best, fits, too_many = mesh, 0, min(len(ranked), vertices - mesh.size) + 1
    while too_many - fits > max(1, fits // 100):
        count = (fits + too_many) // 2
        trial = mesh.split(ranked[:count])
        best, fits, too_many = (trial, count, too_many) if trial.size <= vertices else (best, fits, count)
    return best


def _scores(problem: ControlProblem, mesh: TreeMesh, scheme: Scheme, rows: Rows, values: Tensor) -> Tensor:
    (lows, widths), corners, m = mesh.leaf_boxes(), mesh.box_corners[mesh.leaves], len(problem.actions)
    centres, choices = lows + widths / 2, q_values(rows, values).argmax(1)
    tried = q_values(build_rows(problem, mesh, scheme, centres)[0], values)
    if problem.allowed is not None:
        tried = tried.where(problem.permitted(centres).repeat(1, len(scheme.holds)), values.min())
    # The centre lies on the main diagonal, so the other corners get their say through the mean.
    errors = (tried.amax(1) - mesh.interpolate(values, centres)).abs() + (
        tried.amax(1) - values[corners].mean(1)
    ).abs()
    mass = widths.prod(1)
    if problem.starts is not None:
        low, high = problem.starts.to(mesh.device).aminmax(dim=0)
        mass = mass.where(((lows <= high) & (lows + widths >= low)).all(1), _ELSEWHERE * mass)
    arriving = torch.zeros_like(values).index_put_(
        (corners,), mass[:, None].expand_as(corners), accumulate=True
    )
    each, influence = torch.arange(mesh.size, device=mesh.device), arriving
    nodes, weights = rows.nodes[each, choices], rows.weights[each, choices]
    for _ in range(_INFLUENCE_STEPS):
        arriving = torch.zeros_like(values).index_put_((nodes,), arriving[:, None] * weights, accumulate=True)
        influence = influence + arriving
    shared_by = corners.flatten().bincount()
    undecided = (choices[corners] % m != choices[corners[:, :1]] % m).any(1)
    # Where no error shows yet, as when the target is still unseen, the largest leaves go first.
    return (errors + 1e-200) * (influence / shared_by)[corners].sum(1) * (1 + undecided)
