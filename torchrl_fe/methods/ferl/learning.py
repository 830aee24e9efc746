"""`learn_ferl`: from a simulator, an environment or a log to a policy."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.metrics import as_periods
from torchrl_fe.identification.diagnosis import Examination
from torchrl_fe.identification.disorder import require_order
from torchrl_fe.identification.jumps import Jumps
from torchrl_fe.identification.race import unknown
from torchrl_fe.identification.rewards import with_reward_function
from torchrl_fe.identification.sifting import Sifted, sift
from torchrl_fe.identification.study import Study
from torchrl_fe.interop.environments import open_environments
from torchrl_fe.logs.episodes.holding import held_round
from torchrl_fe.methods.ferl.feeding import drive, reread
from torchrl_fe.methods.ferl.from_a_log import verdict_on, with_the_models_flow
from torchrl_fe.methods.ferl.learner import FERL
from torchrl_fe.methods.ferl.settings import FerlSettings
from torchrl_fe.methods.ferl.sources import Exploration, driver_for, learner_for, require_usable, sample_of
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.support.archives import checksum
from torchrl_fe.support.checkpoints import signature_of
from torchrl_fe.support.checks import Device
from torchrl_fe.support.monitoring import entry_point, monitored, on_one_rank
from torchrl_fe.support.options import as_count, as_number
from torchrl_fe.support.settings import given

_CURVE_POINTS = 12  # each after sqrt(2) times the segments of the one before
_STEPS_PER_ENVIRONMENT = 4096  # at least, so that each copy sees whole episodes
_MOST_ENVIRONMENTS = 4096

Scorer = Callable[[MeshPolicy], float]


@entry_point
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
        gamma: by default the problem's, or what makes 0.99 for each usual step.
        domain: by default the problem's, or walls around the observation space or the log.
        periods: for a log without a `domain`, the axes that wrap, as in `fit_vrl`.
        dt: how long a problem's simulator holds each action; by default a cell at top speed.
        starts: the only states that trajectories may start from. Exploration is then optimistic, as it is in
            an environment; otherwise starts are uniform and actions random.
        trajectories: how many run side by side.
        episode_steps: after how many steps a trajectory of a simulator starts afresh.
        seed: of the starts and the random actions, and of the order in which "online" reads a log.
        score: is given the policy now and then; its results join `report["curve"]`.
        group: a torch.distributed process group whose ranks all make this call, and share the work.
        checkpoint: a path or a `fe.Checkpoint`, to resume from after a kill.
        learner: one to go on with, in place of `cells` and the other arguments of `FERL`.
    """
    started = time.perf_counter()
    settings = FerlSettings(cells, method, gamma, periods, step_size, domain, actions, device, backend)
    if learner is not None and (fixed := given(**vars(settings))):
        raise ValueError(
            f"learner already fixes {', '.join(fixed)}; leave that out, or call learner.refine(cells)"
        )
    if total_steps is not None or not isinstance(source, Transitions):
        total_steps = as_count("total_steps", total_steps)
    exploration = Exploration(
        total_steps,
        as_count("seed", seed, least=0),
        None if dt is None else as_number("dt", dt),
        starts,
        None if trajectories is None else as_count("trajectories", trajectories),
        None if episode_steps is None else as_count("episode_steps", episode_steps),
    )
    if score is not None and not callable(score):
        raise ValueError(f"score must be a function of a policy, got {score!r:.80}")
    require_usable(source, exploration, learner)
    sifted = None
    if isinstance(source, Transitions):
        require_order(source)
        source = held_round(source, as_periods(periods, source.dimension))
        is_published = (method if learner is None else learner.method) == "paper"
        sifted = Sifted(source) if is_published else sift(source, periods)
        source = sifted.data
    with ExitStack() as stack:
        if not (callable(source) or isinstance(source, ControlProblem | System | Transitions)):
            suited = min(max((total_steps or 0) // _STEPS_PER_ENVIRONMENT, 1), _MOST_ENVIRONMENTS)
            source = stack.enter_context(open_environments(source, exploration.trajectories or suited))
        learner = learner or learner_for(source, settings, exploration)
        found = _examination(learner, source, exploration.seed, sifted and sifted.jumps)
        policy = _learn(learner, source, exploration, score, found)
    if sifted is not None:
        verdict = (
            unknown("FERL", "it was not put to a race") if found is None else verdict_on(policy, found, seed)
        )
        policy.report = verdict._asdict() | policy.report
        policy.report["set_aside"] = sifted.set_aside
    policy.report["seconds"] = time.perf_counter() - started
    return policy


def _examination(learner: FERL, source: Any, seed: int, jumps: Jumps | None) -> Examination | None:
    """Of a log whose states and actions are the learner's. The published rules gain no feature."""
    if (
        not isinstance(source, Transitions)
        or learner.method == "paper"
        or learner.action_names != source.action_names
    ):
        return None
    if source.dimension != learner.mesh.dimension:
        return None
    domain = learner.domain
    periods = [
        width if wraps else None
        for width, wraps in zip((domain.high - domain.low).tolist(), domain.periodic, strict=True)
    ]
    data, reward = with_reward_function(source.to(learner.device), None, periods)
    return Examination(Study(data, periods), reward, learner.mesh.backend, seed=seed, jumps=jumps)


def _learn(
    learner: FERL, source: Any, exploration: Exploration, score: Scorer | None, found: Examination | None
) -> MeshPolicy:
    seen_before = learner.segments
    signature = partial(on_one_rank, partial(_signature, learner, source, exploration))
    curve = []
    with monitored("Learning", signature, once=True) as (resumed, callback):
        if resumed is not None:
            learner.restore(resumed)
        next_point = 2.0 ** (-_CURVE_POINTS / 2)
        shares, untraced = _feed(learner, source, exploration, learner.segments - seen_before)
        for share in shares:
            callback(share, learner.state)
            if next_point <= share < 1:
                curve.append(_curve_point(learner, score and learner.present_policy(), score))
                next_point = share * math.sqrt(2)
        is_helped = found is not None and learner.direct is None and learner.segments > learner.skipped
        policy = learner.present_policy(
            statistics=with_the_models_flow(learner, found) if found and is_helped else None
        )
        policy.report["untraced"] = dict(untraced)
        policy.report["curve"] = [*curve, _curve_point(learner, policy, score)]
    return policy


def _feed(
    learner: FERL, source: Any, exploration: Exploration, done: int
) -> tuple[Iterator[float], dict[str, str]]:
    """The shares of the work as it is done, and the functions of a problem that are not compiled."""
    # A learner that goes on must not draw the same samples again.
    mixed = np.random.SeedSequence([exploration.seed, learner.segments]).generate_state(1)[0]
    generator = torch.Generator(learner.device).manual_seed(int(mixed))
    if isinstance(source, Transitions):
        return reread(learner, source, exploration.total_steps, done, generator), {}
    assert exploration.total_steps is not None
    driver = driver_for(learner, source, generator, exploration)
    return drive(driver, exploration.total_steps, done), driver.untraced


def _signature(learner: FERL, source: Any, exploration: Exploration) -> Tensor:
    """Of the learner as it starts, of the options, and of what the source does."""
    _, tensors, contents = learner.state()
    data = sample_of(source, learner, exploration)
    columns = {name: column for name, column in vars(data).items() if isinstance(column, Tensor)}
    options = json.dumps([contents, exploration._replace(starts=None), getattr(source, "description", None)])
    return signature_of(checksum(tensors, options) + checksum(columns, json.dumps(data.action_names)))


def _curve_point(learner: FERL, policy: Any, score: Scorer | None) -> dict[str, float]:
    point = {"segments": learner.segments, "coverage": learner.coverage()}
    return point | ({"score": float(score(policy))} if score else {})
