"""`learn_ferl`: from a simulator, an environment or a log to a policy."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from torchrl_fe.bellman import NotConverged
from torchrl_fe.checks import Device, as_count, as_number, as_states
from torchrl_fe.environments.fleet import Fleet, open_fleet
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.survey import time_to_cross_a_cell
from torchrl_fe.geometry.voronoi import as_periods
from torchrl_fe.inputs.actions import infer_actions
from torchrl_fe.inputs.box import Box
from torchrl_fe.inputs.system import System
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.methods.ferl import drivers
from torchrl_fe.methods.ferl.exploration import optimistic_chooser
from torchrl_fe.methods.ferl.learner import FERL, KIND
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.progress import stage
from torchrl_fe.team import ALONE, cooperative, current_team, run_as

DEFAULT_GAMMA = 0.99
_PLANS = 64  # how often optimism looks again at what is still unseen
_CURVE_POINTS = 12
_SEGMENTS_PER_PAIR = 4  # that a log's default mesh aims for
_MOST_PASSES = 2000
_SETTLED = 1e-6  # the change over a pass, as a share of the largest value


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
        learner = learner or _new_learner(source, given)
        team, seen_before = current_team(), learner.segments
        if saved := team.recall(KIND):
            learner.restore(*saved)
            total_steps = total_steps and max(0, total_steps - (learner.segments - seen_before))
        # A learner that goes on must not draw the same samples again.
        mixed = np.random.SeedSequence([seed, learner.segments]).generate_state(1)[0]
        generator = torch.Generator(learner.device).manual_seed(int(mixed))
        if isinstance(source, Transitions):
            shares = _read_log(learner, source, total_steps, generator)
        else:
            assert total_steps is not None
            driver = _driver(learner, source, generator, total_steps, size, dt, starts, episode_steps)
            shares = _drive(driver, total_steps, optimistic=starts is not None or isinstance(source, Fleet))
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


def _new_learner(source: Any, given: dict[str, Any]) -> FERL:
    options: dict[str, Any] = {"gamma": DEFAULT_GAMMA}
    if isinstance(source, ControlProblem | System):
        options = {name: getattr(source, name) for name in ("domain", "actions", "gamma", "state_names")}
    elif isinstance(source, Fleet):
        options["actions"] = given["actions"] if "actions" in given else source.default_actions()
        options["domain"] = given.get("domain") or _walls_of(source.observation_space)
    elif isinstance(source, Transitions):
        options |= {name: getattr(source, name) for name in ("state_names", "action_names", "device")}
        options["actions"] = given["actions"] if "actions" in given else infer_actions(source.actions)[0]
        if "domain" not in given:
            periods = as_periods(given.pop("periods", None), source.dimension)
            given["domain"] = Box.around(torch.cat([source.states, source.next_states]), periods)
        flat = (source.states == source.states[0]).all(0) & (source.next_states == source.states[0]).all(0)
        pairs = len(source) / len(options["actions"]) / _SEGMENTS_PER_PAIR
        cells = min(max(round(pairs ** (1 / max(1, int((~flat).sum())))), 2), 512)
        options["cells"] = [1 if constant else cells for constant in flat.tolist()]
    if "periods" in given:
        raise ValueError(
            "periods is for a log without a domain; otherwise make that axis of the domain periodic"
        )
    options |= given
    if missing := [name for name in ("domain", "actions", "cells") if name not in options]:
        raise ValueError(f"learning from this source needs {' and '.join(name + '=' for name in missing)}")
    return FERL(**options)


def _walls_of(space: Any) -> Box:
    low, high = (np.ravel(getattr(space, end, math.inf)) for end in ("low", "high"))
    if not (np.abs([low, high]) < 1e30).all():  # some environments write float32's largest for infinity
        raise ValueError(
            f"the observation space {space} has no finite bounds; pass domain=fe.Box(low, high, 'wall')"
        )
    return Box(low, high, "wall")


def _driver(
    learner: FERL,
    source: Any,
    generator: torch.Generator,
    total_steps: int,
    size: int | None,
    dt: float | None,
    starts: Any,
    episode_steps: int | None,
) -> drivers.Driver:
    mesh, paper = learner.mesh, learner.method == "paper"
    if isinstance(source, Fleet):
        if source.dimension != mesh.dimension or starts is not None or episode_steps is not None:
            raise ValueError(
                f"the environment needs a domain of {source.dimension} axes, and starts its own episodes"
            )
        source.require_actions(learner.actions.cpu().numpy())
        return drivers.FleetDriver(learner, generator, source)
    step = source.step if isinstance(source, System) else source
    if isinstance(source, ControlProblem):
        dt = time_to_cross_a_cell(source, mesh.cells, mesh.device) if dt is None else as_number("dt", dt)
        step = source.simulator(dt)
        if paper:
            step = drivers.step_to_a_face(
                source.simulator(dt * max(mesh.cells) / 2, substeps=2), mesh, dt / 16
            )
    if starts is None:  # short trajectories cover the box most evenly, but a crossing may need several steps
        length = 16 if paper else 2
        suited = min(learner.segments_per_update, max(16, total_steps // _updates(learner)))
    else:
        starts = as_states("starts", starts, mesh.dimension, mesh.device)[0]
        length = 8 * max(mesh.cells)
        suited = min(max(1, total_steps // (16 * length)), learner.segments_per_update)
    length = length if episode_steps is None else as_count("episode_steps", episode_steps)
    driver = drivers.StepDriver(learner, generator, size or suited, step, starts, length)
    driver.locates_faces = isinstance(source, ControlProblem)
    return driver


def _drive(driver: drivers.Driver, total_steps: int, optimistic: bool) -> Iterator[float]:
    """Observe until the budget is spent, yielding the share of it that is."""
    learner, done = driver.learner, 0
    sampled = learner.method == "paper" and not driver.locates_faces
    between_plans = total_steps // _PLANS if optimistic else 0
    # The direct rules need many small batches, but crossings are joined within one batch only.
    batch = between_plans if learner.direct is None else min(between_plans, total_steps // _updates(learner))
    batch = driver.size * max(16 if sampled else 1, batch // driver.size)
    choose: drivers.Chooser = driver.random_actions
    next_plan = 0
    while done < total_steps:
        if done >= next_plan:
            choose = (
                run_as(ALONE, optimistic_chooser, driver)
                if optimistic and learner.segments
                else driver.random_actions
            )
            choose = drivers.holding_within_simplices(choose, learner.mesh) if sampled else choose
            next_plan = done + between_plans if optimistic else total_steps
        count = min(batch, total_steps - done)
        learner.observe(driver.gather(count, choose), group=current_team().group)
        done += count
        yield done / total_steps


def _updates(learner: FERL) -> int:
    """How many batches to aim for. The direct rules move values by one simplex in each."""
    return 16 if learner.direct is None else 16 * max(learner.cells)


def _read_log(
    learner: FERL, data: Transitions, total_steps: int | None, generator: torch.Generator
) -> Iterator[float]:
    """The direct rules move values one simplex at a time, so they need the log many times over."""
    data, direct = data.to(learner.device), learner.direct
    budget = len(data) * (1 if direct is None else _MOST_PASSES) if total_steps is None else total_steps
    if learner.method == "online":  # a stretch of one trajectory would update the same few pairs
        data = data[torch.randperm(len(data), generator=generator, device=learner.device)]
    done = 0
    while done < budget:
        before = direct.q.clone() if direct else 0
        count = min(len(data), budget - done)
        learner.observe(data if count == len(data) else data[:count], group=current_team().group)
        done += count
        yield done / budget
        if (
            direct
            and total_steps is None
            and (direct.q - before).abs().max() <= _SETTLED * direct.q.abs().max()
        ):
            return
    if direct and total_steps is None:
        raise NotConverged(
            f"the values still move after {_MOST_PASSES} passes over the log; use method='replay', "
            "or give total_steps to take them as they are"
        )
