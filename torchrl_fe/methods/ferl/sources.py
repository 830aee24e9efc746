"""The learner and the driver that suit each kind of source."""

import math
from typing import Any

import numpy as np
import torch

from torchrl_fe.checks import as_count, as_number, as_states
from torchrl_fe.discounting import DEFAULT_GAMMA
from torchrl_fe.environments.fleet import Fleet
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.survey import time_to_cross_a_cell
from torchrl_fe.geometry.voronoi import as_periods
from torchrl_fe.inputs.actions import infer_actions
from torchrl_fe.inputs.box import Box
from torchrl_fe.inputs.system import System
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.methods.ferl import drivers
from torchrl_fe.methods.ferl.feeding import updates_wanted
from torchrl_fe.methods.ferl.learner import FERL

_SEGMENTS_PER_PAIR = 4  # that a log's default mesh aims for


def learner_for(source: Any, given: dict[str, Any]) -> FERL:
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


def driver_for(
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
        suited = min(learner.segments_per_update, max(16, total_steps // updates_wanted(learner)))
    else:
        starts = as_states("starts", starts, mesh.dimension, mesh.device)[0]
        length = 8 * max(mesh.cells)
        suited = min(max(1, total_steps // (16 * length)), learner.segments_per_update)
    length = length if episode_steps is None else as_count("episode_steps", episode_steps)
    driver = drivers.StepDriver(learner, generator, size or suited, step, starts, length)
    driver.locates_faces = isinstance(source, ControlProblem)
    return driver
