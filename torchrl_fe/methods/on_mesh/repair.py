"""A policy under hard constraints is attacked from the edge of its feasible set, and made warier where it loses."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.evaluation.attack import MOST_STEPS
from torchrl_fe.evaluation.trial import Trial
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.linear import HandoverFindings
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.methods.on_mesh.results import Solved
from torchrl_fe.methods.on_mesh.scheme import Caution
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.simulation.distances import edge_of, finer_lattice
from torchrl_fe.support.monitoring import on_one_rank

_MOST_REPAIRS = 5
_QUICK_REPAIRS = 2  # which only widen the margin, and do not find the feasible set again
_WARIER = 1.6  # times, at each repair
_LEAST_CUT = 0.25  # cells
_WORK_OF_A_STEP = 8
_BLOCKS = 16
_AT_REST = 0.25  # of the level within which a linear law was borne out
_AROUND = 2  # cells from a lost start, within which a step may lead to it
_NO_DOUBT = 0.01  # cells; clearances that bend less are as good as linear, and so exact
_LATTICE_POINTS = (
    1 << 17
)  # no margin lies between the starts and the claim, so they lie closer than the vertices
_DRAWN = 1 << 14
_NEAREST = 1024  # to failing, of those drawn
_OTHERS = 3072
_LONGER = 3  # times than the set took to settle, or than a cell a step takes to cross the box


class Unrepaired(ValueError):
    """Starts that are called feasible still break a constraint."""


def surviving_policy(
    solve: Callable[[Caution], tuple[MeshPolicy, Solved]],
    problem: ControlProblem | System,
    final_clearance: Any,
) -> MeshPolicy:
    """The first that loses no start."""
    caution = Caution()
    trials = _Trials(problem, final_clearance)
    for repairs in range(_MOST_REPAIRS + 1):
        policy, solved = solve(caution)
        trials.work += policy.mesh_law.work
        has_a_linear_law = _has_linear_claims(policy)
        is_linear = solved.widest_margin < _NO_DOUBT and problem.clearance is None and not has_a_linear_law
        if is_linear or not problem.domain.continuous:
            return policy
        if survivor := trials.survivor(policy, solved):
            return survivor
        if has_a_linear_law and (repairs == _MOST_REPAIRS or not trials.give_hope):
            fresh = _Trials(problem, final_clearance, len(trials.lost))
            fresh.work = trials.work
            if survivor := fresh.survivor(_with_only_linear_claims(policy), solved):
                return survivor
        # With a horizon, a path may go wrong far from its start, at the edge of a later set.
        warier = _WARIER if policy.horizon else _warier_around(policy.mesh, trials.lost[-1])  # type: ignore[arg-type]
        caution = Caution(caution.factor * warier, solved.settled if repairs < _QUICK_REPAIRS else None)
    lost = trials.lost[-1]
    raise Unrepaired(
        f"after {_MOST_REPAIRS} repairs, {len(lost)} of {trials.start_count} feasible starts still break a constraint, "
        f"such as {lost[0].tolist()}; use more cells or a shorter dt"
    )


class _Trials:
    """Those of one mesh.

    Attributes:
        lost: the starts of each that failed.
    """

    def __init__(
        self, problem: ControlProblem | System, final_clearance: Any, earlier_repairs: int = 0
    ) -> None:
        self._earlier_repairs = earlier_repairs
        self.lost: list[Tensor] = []
        self.work = 0.0
        self.start_count = 0
        self._problem = problem
        self._final_clearance = final_clearance

    @property
    def give_hope(self) -> bool:
        """That repairs will mend the mesh's claims."""
        return len(self.lost[-1]) < self.start_count / 2

    def survivor(self, policy: MeshPolicy, solved: Solved) -> MeshPolicy | None:
        """None if it must be solved again. What only a linear law had claimed is mended without that."""
        steps = policy.steps or _long_enough(policy, solved)
        has_a_linear_law = _has_linear_claims(policy)
        for _ in range(_MOST_REPAIRS + 1):
            tried = _without_claims_at(policy, self.lost) if has_a_linear_law else policy
            starts = _hardest_starts(tried.mesh_law)
            self.start_count = len(starts)
            self.work += _WORK_OF_A_STEP * len(starts) * steps
            lost = starts[
                on_one_rank(partial(_are_lost, tried, self._problem, starts, steps, self._final_clearance))
            ]
            if not len(lost):
                trial = {"starts": len(starts), "lost": 0, "repairs": self._earlier_repairs + len(self.lost)}
                tried.report |= {"trial": trial, "violated_in_trials": 0.0}
                return tried.after_work(self.work)
            self.lost.append(lost)
            if not has_a_linear_law or policy.mesh_law.keeps_clear(lost, 0.0).any():
                break
        return None


def _has_linear_claims(policy: MeshPolicy) -> bool:
    """Whether a linear law has a part in keeping its constraints."""
    law = policy.mesh_law
    return law.handover is not None and law.guard is not None


def _with_only_linear_claims(policy: MeshPolicy) -> MeshPolicy:
    """Where the linear law cannot do the task, the mesh still acts, but promises nothing."""
    law: Any = policy.mesh_law
    return policy.with_law(dataclasses.replace(law, clearance=law.clearance.clamp(max=-1)))


def _long_enough(policy: MeshPolicy, solved: Solved) -> int:
    """The steps of a trial with no horizon."""
    steps = _LONGER * max(solved.settled.steps if solved.settled else 0, *policy.mesh.resolution)
    law: Any = policy.mesh_law
    if law.handover is not None:
        steps = max(steps, math.ceil(law.handover.patience / (policy.period or law.handover.period)))
    return min(steps, MOST_STEPS)


def _without_claims_at(policy: MeshPolicy, all_lost: list[Tensor]) -> MeshPolicy:
    """Its linear law gives up room round the starts of each failed trial, and more at each."""
    law: Any = policy.mesh_law
    handover = law.handover
    level = handover.level
    found = HandoverFindings(*handover.findings[0].T)
    room = found.room
    cuts = 0
    for lost in all_lost:
        lost = lost[handover.arrives(lost, law.findings_at(lost)) & law.hands_over(lost)]
        if not len(lost):
            continue
        corners = law.mesh.corners(lost)[0].flatten()
        room = room - torch.zeros_like(room).index_fill(0, corners, _LEAST_CUT * 2**cuts)
        level = min(level, float(handover.linear.levels(lost).min()) / 2)
        cuts += 1
    findings = torch.stack(found._replace(room=room), 1)[None]
    return policy.with_law(
        dataclasses.replace(law, handover=handover._replace(level=level, findings=findings))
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
    handover = getattr(policy.free_law, "handover", None)
    if handover is None:
        trial.advance(steps)
        return trial.violated
    for _ in range(_BLOCKS):
        trial.advance(steps // _BLOCKS + 1)
        trial.leave_out(lambda states: handover.linear.levels(states) < _AT_REST * handover.level)
        trial.ended |= trial.violated
    return trial.violated


def _warier_around(mesh: KuhnMesh, lost: Tensor) -> Tensor:
    factors = lost.new_ones(mesh.size).index_fill(0, mesh.corners(lost)[0].flatten(), _WARIER)
    return mesh.greatest_nearby(factors, _AROUND)
