"""The check of a safe set: a guarded controller against the worst disturbance."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.evaluation.check_results import PATHS_KEPT, SafetyCheck
from torchrl_fe.laws.safety import SafetyLaw
from torchrl_fe.models.time_steps import time_step
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.safety import Guarded, SafeSet
from torchrl_fe.problems.safety import SafetyProblem, model_of
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.options import as_number
from torchrl_fe.support.progress import chunks

_STARTS = 512
_MOST_STEPS = 3000
_FINER = 4  # substeps, for each of the solver's
_FOLLOWED = 0.1  # of the box, beyond an open face


def check_safety(
    policy: Policy, problem: SafetyProblem, starts: Any, dt: float | None, seed: int
) -> SafetyCheck:
    """By default from states that the set contains, for as long as it was solved."""
    safe = policy.safe if isinstance(policy, Guarded) else policy
    if not isinstance(safe, SafeSet) or safe.dimension != problem.domain.dimension:
        raise ValueError(
            "the worst disturbance is known only from this problem's safe set; pass safe.guard(policy)"
        )
    starts = problem.starts if starts is None else starts
    if starts is None:
        starts = problem.domain.sample(64 * _STARTS, torch.Generator().manual_seed(seed)).to(safe.device)
        inside = safe.contains(starts)
        starts = (starts[inside] if inside.any() else starts)[:_STARTS]
    states = as_states("starts", starts, safe.dimension, safe.device)[0].double()
    period = policy.settings.get("guard_period") or safe.report["dt"]
    period = period if dt is None else as_number("dt", dt)
    duration = min(safe.horizon or safe.report["sweeps"] * safe.report["dt"], policy.horizon or math.inf)
    steps = max(1, int(duration / period + 1e-6))
    steps = steps if safe.horizon else min(steps, _MOST_STEPS)
    kept, arrived, failed, paths = _attack(policy, safe, problem, states, period, steps)
    is_late = ~arrived & ~failed & (problem.target is not None)
    return SafetyCheck(
        states, safe.value(states), kept, arrived, is_late, failed, torch.zeros_like(kept), 0.0, period, paths
    )


class Attack(NamedTuple):
    """What became of each start."""

    kept: (
        Tensor  # the least clearance; with a target, the best over time of the lesser of that and the target
    )
    arrived: Tensor
    failed: Tensor
    paths: Tensor  # [a few, T + 1, d]


def _attack(
    policy: Policy, safe: SafeSet, problem: SafetyProblem, starts: Tensor, dt: float, steps: int
) -> Attack:
    """Each period, the disturbance that leaves the safe set's best Q lowest. A path ends well outside the box."""
    per_time = _FINER * safe.report["substeps"] / safe.report["dt"]
    model = dataclasses.replace(
        model_of(problem, time_step(dt, per_time), safe.report["limit_units"]),
        target_scale=safe.report["target_scale"],
    )
    law = safe.free_law
    assert isinstance(law, SafetyLaw)
    best = dataclasses.replace(law, table=law.table[..., :-2].amax(2, keepdim=True))
    count = len(problem.adversary)
    states = starts
    least, reached = model.own(states, 0.0).unbind(1)
    reached = reached.minimum(least)
    paths = [states[:PATHS_KEPT]]
    remembered = states.new_zeros(len(states), 0 if policy.memory is None else policy.memory.size)
    for part in chunks("Attacking", steps, 1):
        t = part.start * dt
        seen = states if policy.memory is None else policy.memory.state(states, remembered)
        actions = policy.decide(seen, t)
        remembered = remembered if policy.memory is None else policy.memory.after(states, actions, remembered)
        pairs = problem.adversary.joint(actions.view(len(states), 1, *problem.actions.shape[1:]))
        flight = model.fly(states.repeat_interleave(count, 0), pairs.flatten(0, 1), t)
        outlooks = best.read(flight.ends, t + dt if safe.is_timed else 0.0).values[:, 0]
        outlooks = outlooks if flight.least is None else outlooks.where(flight.least >= 0, -math.inf)
        worst = outlooks.view(-1, count).argmin(1) + count * torch.arange(len(states), device=states.device)
        is_running = (reached < 0) & problem.domain.holds(
            states, _FOLLOWED * (problem.domain.high - problem.domain.low)
        )
        if flight.reached is not None:
            reached = reached.maximum(flight.reached[worst].minimum(least)).where(is_running, reached)
        if flight.least is not None:
            least = least.minimum(flight.least[worst]).where(is_running, least)
        states = flight.ends[worst].where(is_running[:, None], states)
        paths.append(states[:PATHS_KEPT])
    kept = least if problem.target is None else reached
    return Attack(
        kept,
        reached >= 0,
        (least < 0) & (reached < 0),
        model.flow.domain.held(torch.stack(paths, 1).flatten(0, 1)).view(len(paths[0]), steps + 1, -1),
    )
