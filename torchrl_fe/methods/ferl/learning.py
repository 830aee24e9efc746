"""`learn_ferl`: from a simulator, an environment or a log to a policy."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from torchrl_fe.checks import Device, as_count
from torchrl_fe.environments.fleet import Fleet, open_fleet
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.inputs.box import Box
from torchrl_fe.inputs.system import System
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.methods.ferl.feeding import drive, reread
from torchrl_fe.methods.ferl.learner import FERL, KIND
from torchrl_fe.methods.ferl.sources import driver_for, learner_for
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.progress import stage
from torchrl_fe.team import cooperative, current_team

_CURVE_POINTS = 12


@cooperative
def learn_ferl(
    source: Any,
    cells: Any = None,
    total_steps: int | None = None,
    *,
    method: str | None = None,
    gamma: float | None = None,
    domain: Box | None = None,
    actions: Any = None,
    periods: Any = None,
    dt: float | None = None,
    starts: Any = None,
    trajectories: int | None = None,
    episode_steps: int | None = None,
    seed: int = 0,
    score: Callable[[MeshPolicy], float] | None = None,
    learner: FERL | None = None,
    step_size: float | None = None,
    device: Device = None,
    backend: str | None = None,
    group: Any = None,
    checkpoint: Any = None,
) -> MeshPolicy:
    """Learn a policy on a mesh from trajectories, without the equation.

    Args:
        source: a `ControlProblem`, used only through its simulator; a `System`; a batched step function,
            with `domain` and `actions`; a Gymnasium id or environment; or logged `Transitions`.
        cells: along each axis. For a log the default suits its size.
        total_steps: segments to observe, over all trajectories. A log is by default read once for replay,
            and otherwise again and again until the values settle.
        method: "replay" (the default), "online" or "paper"; see `FERL`.
        gamma: by default the problem's, or 0.99.
        domain: by default the problem's, or walls around the observation space or the log.
        periods: for a log without a `domain`, the axes that wrap, as in `fit_vrl`.
        dt: how long a problem's simulator holds each action; by default a cell at top speed.
        starts: the only states that trajectories may start from. Exploration is then optimistic, as it is in
            an environment; otherwise starts are uniform and actions random.
        trajectories: how many run side by side.
        episode_steps: after how many steps a trajectory of a simulator starts afresh.
        score: is given the policy now and then; its results join `report["curve"]`.
        group: a torch.distributed process group whose ranks all make this call, and share the work.
        checkpoint: a path or a `fe.Checkpoint`, to resume from after a kill.
        learner: one to go on with, in place of `cells` and the other arguments of `FERL`.
    """
    started = time.perf_counter()
    given = {"cells": cells, "method": method, "gamma": gamma, "domain": domain, "actions": actions}
    given |= {"periods": periods, "step_size": step_size, "device": device, "backend": backend}
    given = {name: value for name, value in given.items() if value is not None}
    if learner is not None and given:
        raise ValueError(
            f"learner already fixes {', '.join(given)}; leave that out, or call learner.refine(cells)"
        )
    if total_steps is not None or not isinstance(source, Transitions):
        total_steps = as_count("total_steps", total_steps)
    if isinstance(source, ControlProblem) and source.allowed is not None:
        raise ValueError(
            "learn_ferl cannot plan under the problem's constraints; use solve_hjb, or fit_vrl on a log"
        )
    if isinstance(source, ControlProblem):
        source.require_no_noise(
            "learn_ferl, which learns the mean flow,", "use solve_hjb, or fit_vrl on a log"
        )
    if dt is not None and not isinstance(source, ControlProblem):
        raise ValueError("dt only applies to a ControlProblem; any other source sets its own time step")
    seed, curve = as_count("seed", seed, least=0), []
    size = None if trajectories is None else as_count("trajectories", trajectories)
    with ExitStack() as stack, stage("Learning") as reached:
        if not (callable(source) or isinstance(source, ControlProblem | System | Transitions)):
            copies = size or min(max((total_steps or 0) // 4096, 1), 4096)
            source = stack.enter_context(open_fleet(source, copies))
        if learner and isinstance(source, ControlProblem | System) and source.gamma != learner.gamma:
            raise ValueError(
                f"the learner's gamma is {learner.gamma:g}, but the problem's is {source.gamma:g}"
            )
        learner = learner or learner_for(source, given)
        team, seen_before = current_team(), learner.segments
        if saved := team.recall(KIND):
            learner.restore(*saved)
            total_steps = total_steps and max(0, total_steps - (learner.segments - seen_before))
        # A learner that goes on must not draw the same samples again.
        mixed = np.random.SeedSequence([seed, learner.segments]).generate_state(1)[0]
        generator = torch.Generator(learner.device).manual_seed(int(mixed))
        if isinstance(source, Transitions):
            shares = reread(learner, source, total_steps, generator)
        else:
            assert total_steps is not None
            driver = driver_for(learner, source, generator, total_steps, size, dt, starts, episode_steps)
            shares = drive(driver, total_steps, optimistic=starts is not None or isinstance(source, Fleet))
        next_point = 2.0 ** (-_CURVE_POINTS / 2)
        for share in shares:
            reached(share)
            if total_steps is not None:  # a log that is read by default takes no time worth saving
                team.keep(KIND, learner.state)
            if share >= next_point and share < 1:
                curve.append(_curve_point(learner, score and learner.policy(group=group), score))
                next_point = share * math.sqrt(2)
    policy = learner.policy(group=group)
    team.discard_checkpoint()  # nothing in it tells one source from another
    policy.report["curve"] = [*curve, _curve_point(learner, policy, score)]
    policy.report["seconds"] = time.perf_counter() - started
    return policy


def _curve_point(learner: FERL, policy: Any, score: Callable[[MeshPolicy], float] | None) -> dict[str, float]:
    point = {"segments": learner.segments, "coverage": learner.coverage()}
    return point | ({"score": float(score(policy))} if score else {})
