"""The learner and the driver that suit each kind of source."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.metrics import as_periods
from torchrl_fe.interop.environments import Environments
from torchrl_fe.methods.ferl import drivers
from torchrl_fe.methods.ferl.feeding import updates_wanted
from torchrl_fe.methods.ferl.learner import FERL
from torchrl_fe.methods.ferl.settings import FerlSettings
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.statement.actions import infer_actions
from torchrl_fe.statement.interval import Interval
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.discounting import DEFAULT_GAMMA, discount_for_steps, usual_duration
from torchrl_fe.support.options import as_number, refuse_options
from torchrl_fe.support.settings import given

_SEGMENTS_PER_PAIR = 4  # that a log's default mesh aims for
_MOST_CELLS = 512
_SAMPLED_STEPS = 1 << 14  # that tell one simulator from another
_TIMED_STEPS = 64  # that show how long a simulator's steps last


class Exploration(NamedTuple):
    """The options of `learn_ferl` that say which segments are gathered."""

    total_steps: int | None
    seed: int
    dt: float | None
    starts: Any
    trajectories: int | None
    episode_steps: int | None


def require_usable(source: Any, exploration: Exploration, learner: FERL | None) -> None:
    """Refuse what this source cannot honour."""
    if isinstance(source, ControlProblem):
        if source.allowed is not None:
            raise ValueError(
                "learn_ferl cannot plan under the problem's constraints; use solve_hjb, or fit_vrl on a log"
            )
        equation = source.as_problem()
        equation.require_no_noise(
            "learn_ferl, which learns the mean flow,", "use solve_hjb, or fit_vrl on a log"
        )
        equation.require_payable_terminal_reward()
        equation.require_plain("learn_ferl", "use solve_hjb")
    else:
        refuse_options(
            "only applies to a ControlProblem; any other source has its own time step", dt=exploration.dt
        )
    if isinstance(source, System):
        source.require_plain("learn_ferl", "use solve_dp")
        if source.shocks is not None:
            raise ValueError("learn_ferl, which learns the mean flow, cannot honour shocks; use solve_dp")
    if isinstance(source, Transitions):
        options = {name: getattr(exploration, name) for name in ("starts", "trajectories", "episode_steps")}
        refuse_options("does not apply to a log, whose trajectories are already made", **options)
    if learner is None:
        return
    if not isinstance(learner, FERL):
        raise ValueError(f"learner must be a fe.FERL, got {learner!r:.80}; fe.FERL.load opens a saved one")
    if isinstance(source, ControlProblem | System) and source.gamma != learner.gamma:
        raise ValueError(f"the learner's gamma is {learner.gamma:g}, but the problem's is {source.gamma:g}")


def learner_for(source: Any, settings: FerlSettings, exploration: Exploration) -> FERL:
    """What the settings leave open is taken from the source."""
    options = given(**vars(settings))
    gamma = None if settings.gamma is None else as_number("gamma", settings.gamma, high=1)
    if isinstance(source, ControlProblem | System):
        if gamma is None and not source.discount.rate:
            raise ValueError("learn_ferl needs a gamma below 1; give one, or use solve_hjb")
        stated = {name: getattr(source, name) for name in ("domain", "actions", "state_names")}
        options = stated | {"gamma": source.discount} | options
    elif isinstance(source, Environments):
        options.setdefault("gamma", DEFAULT_GAMMA)
        options["actions"] = source.default_actions() if settings.actions is None else settings.actions
        options["domain"] = settings.domain or _walls_of(source.observation_space)
    elif isinstance(source, Transitions):
        options = _suited_to_a_log(source, options)
        options["gamma"] = discount_for_steps(gamma, usual_duration(source.durations, source.terminated))
    if "periods" in options:
        raise ValueError(
            "periods is for a log without a domain; otherwise make that axis of the domain periodic"
        )
    if missing := [name for name in ("domain", "actions", "cells") if name not in options]:
        raise ValueError(f"learning from this source needs {' and '.join(name + '=' for name in missing)}")
    if "gamma" not in options:  # only its steps show whether a function keeps a clock
        smallest: dict[str, Any] = {"gamma": DEFAULT_GAMMA, "cells": 1}
        trial = FERL(**options | smallest)
        steps = sample_of(source, trial, exploration._replace(trajectories=None), _TIMED_STEPS)
        options["gamma"] = discount_for_steps(None, usual_duration(steps.durations, steps.terminated))
    return FERL(**options)


def _suited_to_a_log(data: Transitions, options: dict[str, Any]) -> dict[str, Any]:
    options = {name: getattr(data, name) for name in ("state_names", "action_names", "device")} | options
    if "actions" not in options:
        options["actions"] = infer_actions(data.actions)[0]
    # The next state of a terminated row may be anything.
    states = torch.cat([data.states, data.next_states[~data.terminated]])
    if "domain" not in options:
        options["domain"] = Box.around(states, as_periods(options.pop("periods", None), data.dimension))
    constant = (states == states[0]).all(0)
    actions = options["actions"]
    pairs = len(data) / len(actions.levels if isinstance(actions, Interval) else actions) / _SEGMENTS_PER_PAIR
    cells = min(max(round(pairs ** (1 / max(1, int((~constant).sum())))), 2), _MOST_CELLS)
    # Between two whole numbers lies nothing to learn.
    ranges = (states.amax(0) - states.amin(0)).where((states == states.round()).all(0) | constant, cells)
    return {"cells": ranges.clamp(1, cells).long().tolist()} | options


def _walls_of(space: Any) -> Box:
    low, high = (np.ravel(getattr(space, end, math.inf)) for end in ("low", "high"))
    if not (np.abs([low, high]) < 1e30).all():  # some environments write float32's largest for infinity
        raise ValueError(
            f"the observation space {space} has no finite bounds; pass domain=fe.Box(low, high, 'wall')"
        )
    return Box(low, high, "wall")


def sample_of(
    source: Any, learner: FERL, exploration: Exploration, count: int = _SAMPLED_STEPS
) -> Transitions:
    """A log itself; of any other source, some steps that are the same each time."""
    if isinstance(source, Transitions):
        return source
    with torch.random.fork_rng(devices=[]):  # a step function may draw its noise from torch's own generator
        torch.default_generator.manual_seed(0)
        driver = driver_for(learner, source, torch.Generator(learner.device).manual_seed(0), exploration)
        return driver.gather(min(count, (exploration.total_steps or 0) // 8 + 1), driver.random_actions)


def driver_for(
    learner: FERL, source: Any, generator: torch.Generator, exploration: Exploration
) -> drivers.Driver:
    """Trajectories of a simulator or of environments."""
    if isinstance(source, Environments):
        return _environment_driver(learner, source, generator, exploration)
    mesh = learner.mesh
    paper = learner.method == "paper"
    total_steps = exploration.total_steps or 0
    step = source.step if isinstance(source, System) else source
    if isinstance(source, ControlProblem):
        dt = exploration.dt or Survey(source.as_problem(), mesh.device).time_to_cross_a_cell(mesh.cells)
        simulator = source.simulator(dt * max(mesh.cells) / 2, substeps=2) if paper else source.simulator(dt)
        plant = simulator.plant(Survey(simulator.problem, mesh.device).states(_TIMED_STEPS), mesh.backend)
        step = drivers.step_to_a_face(plant, mesh, dt / 16) if paper else plant.step
    starts = None
    if exploration.starts is None:
        length = (
            16 if paper else 2
        )  # short trajectories cover the box most evenly, but a crossing takes longer
        suited = max(16, total_steps // updates_wanted(learner))
    else:
        starts = as_states("starts", exploration.starts, mesh.dimension, mesh.device)[0]
        length = 8 * max(mesh.cells)
        suited = max(1, total_steps // (16 * length))
    size = exploration.trajectories or min(suited, learner.segments_per_update)
    driver = drivers.StepDriver(learner, generator, size, step, starts, exploration.episode_steps or length)
    if isinstance(source, ControlProblem):
        driver.locates_faces = True
        driver.untraced = plant.untraced
    return driver


def _environment_driver(
    learner: FERL, envs: Environments, generator: torch.Generator, exploration: Exploration
) -> drivers.Driver:
    own_episodes = {"starts": exploration.starts, "episode_steps": exploration.episode_steps}
    refuse_options("does not apply to an environment, which starts its own episodes", **own_episodes)
    if exploration.trajectories not in (None, envs.size):
        raise ValueError(
            f"trajectories = {exploration.trajectories}, but this environment runs {envs.size}; pass its id instead"
        )
    if envs.dimension != learner.mesh.dimension:
        raise ValueError(f"the environment needs a domain of {envs.dimension} axes")
    envs.require_actions(learner.actions.cpu().numpy())
    return drivers.EnvironmentDriver(learner, generator, envs)
