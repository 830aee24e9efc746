"""Tries a policy where it is nearest to its limits, and solves again with wider margins if it crosses one."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torchrl_fe.evaluation.trial import Trial
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.support.monitoring import on_one_rank

_CAUTIONS = (1.0, 1.5, 2.5, 4.0)
_NO_DOUBT = 0.01  # cells; clearances that bend less are as good as linear, and so exact
_DRAWN = 1 << 14
_NEAREST = 1024  # to the edge, of those drawn
_OTHERS = 3072
_CROSSINGS = 3  # of the box, at a cell a step, where there is no horizon
_MOST_STEPS = 300
_log = logging.getLogger("torchrl_fe")


def with_enough_caution(
    solve: Callable[[float], tuple[MeshPolicy, float]], problem: ControlProblem | System, final_clearance: Any
) -> MeshPolicy:
    """`solve` takes a factor on the margins, and gives a policy and its widest margin."""
    best = None
    for caution in _CAUTIONS:
        policy, margin = solve(caution)
        is_linear = margin < _NO_DOUBT and problem.clearance is None
        if is_linear or not problem.domain.continuous:
            return policy
        share = on_one_rank(partial(_share_that_violates, policy, problem, final_clearance))
        policy.report["violated_in_trials"] = share
        if not share:
            return policy
        best = best if best is not None and best[0] <= share else (share, policy)
    assert best is not None
    share, policy = best
    _log.warning(
        "%.1f%% of the trials still broke a constraint at the best margin; use more cells", 100 * share
    )
    return policy


def _share_that_violates(policy: MeshPolicy, problem: ControlProblem | System, final_clearance: Any) -> float:
    law = policy.free_law
    assert isinstance(law, MeshLaw)
    states = problem.domain.sample(_DRAWN, torch.Generator().manual_seed(1)).to(policy.device)
    states = states[law.is_feasible(states, 0.0)]
    if law.clearance is None or not len(states):
        return 0.0
    nearest = law.corners(states, 0.0).interpolate(law.clearance).argsort()[:_NEAREST]
    starts = torch.cat([states[nearest], states[:_OTHERS]])
    steps = policy.steps or min(_CROSSINGS * max(policy.mesh.resolution), _MOST_STEPS)
    bound = policy.obeying(getattr(problem, "allowed", None))
    trial = Trial(bound, problem, starts, None, policy.horizon, final_clearance)
    trial.advance(steps)
    return float(trial.violated.double().mean())
