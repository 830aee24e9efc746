"""A policy under hard constraints is attacked from the edge of its feasible set, and made warier where it loses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.evaluation.attack import MOST_STEPS
from torchrl_fe.evaluation.trial import Trial
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.methods.on_mesh.results import Solved
from torchrl_fe.methods.on_mesh.scheme import Caution
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.simulation.distances import edge_of, finer_lattice
from torchrl_fe.support.monitoring import on_one_rank

_MOST_REPAIRS = 5
_WARIER = 1.6  # times, at each repair
_AROUND = 2  # cells from a lost start, within which a step may lead to it
_NO_DOUBT = 0.01  # cells; clearances that bend less are as good as linear, and so exact
_LATTICE_POINTS = (
    1 << 17
)  # no margin lies between the starts and the claim, so they lie closer than the vertices
_DRAWN = 1 << 14
_NEAREST = 1024  # to failing, of those drawn
_OTHERS = 3072
_LONGER = 3  # times than the set took to settle, or than a cell a step takes to cross the box


def surviving_policy(
    solve: Callable[[Caution], tuple[MeshPolicy, Solved]],
    problem: ControlProblem | System,
    final_clearance: Any,
) -> MeshPolicy:
    """The first that loses no start."""
    caution: Caution = 1.0
    for repairs in range(_MOST_REPAIRS + 1):
        policy, solved = solve(caution)
        is_linear = solved.widest_margin < _NO_DOUBT and problem.clearance is None
        if is_linear or not problem.domain.continuous:
            return policy
        starts = _hardest_starts(solved.law)
        steps = policy.steps or min(_LONGER * max(solved.settling_steps, *policy.mesh.resolution), MOST_STEPS)
        lost = starts[on_one_rank(partial(_are_lost, policy, problem, starts, steps, final_clearance))]
        if not len(lost):
            trial = {"starts": len(starts), "lost": 0, "repairs": repairs}
            policy.report |= {"trial": trial, "violated_in_trials": 0.0}
            return policy
        # With a horizon, a path may go wrong far from its start, at the edge of a later set.
        caution = caution * (_WARIER if policy.horizon else _warier_around(policy.mesh, lost))  # type: ignore[arg-type]
    raise ValueError(
        f"after {_MOST_REPAIRS} repairs, {len(lost)} of {len(starts)} feasible starts still break a constraint, "
        f"such as {lost[0].tolist()}; use more cells or a shorter dt"
    )


def _hardest_starts(law: MeshLaw) -> Tensor:
    """The edge of the feasible set; and since a limit may bind on a face, the nearest to failing of many; and some."""
    mesh = law.mesh
    states = mesh.domain.sample(_DRAWN, torch.Generator().manual_seed(1)).to(mesh.device)
    if law.guard is None or law.clearance is None:
        return states[:0]
    states = states[law.is_feasible(states, 0.0)]
    nearest = law.corners(states, 0.0).interpolate(law.clearance).argsort()[:_NEAREST]
    assert isinstance(mesh, KuhnMesh)  # a refined one has no constraints
    edge = edge_of(finer_lattice(mesh, _LATTICE_POINTS), partial(law.is_feasible, t=0.0))
    return torch.cat([edge, states[nearest], states[:_OTHERS]])


def _are_lost(
    policy: MeshPolicy, problem: ControlProblem | System, starts: Tensor, steps: int, final_clearance: Any
) -> Tensor:
    if not len(starts):
        return starts.new_zeros(0, dtype=torch.bool)
    bound = policy.obeying(getattr(problem, "allowed", None))
    trial = Trial(bound, problem, starts, None, policy.horizon, final_clearance, seeks_violations=True)
    trial.advance(steps)
    return trial.violated


def _warier_around(mesh: KuhnMesh, lost: Tensor) -> Tensor:
    factors = lost.new_ones(mesh.size).index_fill(0, mesh.corners(lost)[0].flatten(), _WARIER)
    return mesh.greatest_nearby(factors, _AROUND)
