"""Carries out a config: learn, score, draw and record."""

import platform
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from torchrl_fe.cli import run_outputs
from torchrl_fe.cli.config import Config
from torchrl_fe.cli.output import as_json
from torchrl_fe.cli.run_sources import Subject, learn, open_subject, text_key
from torchrl_fe.cli.scoring import score
from torchrl_fe.evaluation.check import check
from torchrl_fe.evaluation.check_results import Check
from torchrl_fe.plots import (
    plot_check,
    plot_coverage,
    plot_learning,
    plot_over_time,
    plot_policy,
    plot_safe_set,
    plot_trajectories,
    save_figure,
)
from torchrl_fe.policies.base import Policy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.support.checkpoints import Checkpoint
from torchrl_fe.version import __version__

_CHECK = "check.png"
Drawing = Callable[[Policy, Any], Any]  # from a policy and its trajectories to a figure


def run_config(config: Config, folder: Path, out: Path, device: torch.device, group: Any) -> dict[str, Any]:
    """Write the policy, its figures and a record into `out`, and return the record. Only rank 0 writes."""
    started = time.perf_counter()
    drawings = _drawings(config)
    is_checked = config.source.system is not None and config.options.get("history", 0) == 0
    names = [run_outputs.POLICY, *drawings, *[_CHECK] * is_checked, run_outputs.RECORD]
    writes = group is None or group.rank() == 0
    if writes:
        run_outputs.require_room_for(out, names)
    subject = open_subject(config, folder, device)
    checkpoint = Checkpoint(
        run_outputs.checkpoint_path(out, text_key(config, folder)), config.checkpoint_seconds
    )
    policy = learn(config, subject, group=group, checkpoint=checkpoint)
    acting = policy.obeying(subject.allowed)
    if not writes:
        score(config, subject, acting, group)
        return {}
    with run_outputs.replacing_together(out, names) as drafts:
        policy.save(drafts / run_outputs.POLICY)
        results, trajectories = score(config, subject, acting, group)
        checked = _check(config, subject, acting, drafts) if _CHECK in names else None
        for name, draw in drawings.items():
            save_figure(
                draw(acting, checked if config.algorithm == "safety" else trajectories), drafts / name
            )
        record = {
            "settings": config.model_dump(),
            "seed": config.seed,
            **describe_machine(device),
            "report": policy.report,
            "results": results,
            "check": None if checked is None else {"in_words": str(checked), **checked.summary()},
            "seconds": time.perf_counter() - started,
            "files": [str(out / name) for name in names],
        }
        (drafts / run_outputs.RECORD).write_text(as_json(record) + "\n", encoding="utf-8")
        run_outputs.RECORD_FILE.seal(drafts / run_outputs.RECORD)
    return record


def _check(config: Config, subject: Subject, policy: Policy, drafts: Path) -> Check:
    assert subject.stated is not None
    is_an_equation = isinstance(subject.stated, ControlProblem)
    result = check(
        policy,
        subject.stated,
        starts=config.evaluation.starts,
        # A policy from samples knows only the step that they were taken at.
        dt=subject.system.step.dt if is_an_equation and config.algorithm == "vrl" else config.source.dt,  # type: ignore[union-attr]
        final_reward=subject.options.get("final_reward"),
        final_clearance=subject.options.get("final_clearance"),
        seed=config.seed + 1,
    )
    save_figure(plot_check(result, policy.state_names), drafts / _CHECK)
    return result


def _drawings(config: Config) -> dict[str, Drawing]:
    view = config.plot.model_dump(include={"axes", "at"})
    if config.algorithm == "safety":
        return {"policy.png": partial(plot_safe_set, **view)}
    drawings: dict[str, Drawing] = {"policy.png": partial(plot_policy, **view)}
    if config.is_scored_in_a_system and config.algorithm == "dp":
        drawings["policy.png"] = lambda policy, _: plot_policy(
            policy, **view
        )  # steps are too long to draw as paths
        drawings["trajectories.png"] = plot_over_time
    elif config.is_scored_in_a_system:
        drawings["trajectories.png"] = lambda policy, run: plot_trajectories(run, policy.state_names)
    if config.algorithm == "ferl":
        drawings["coverage.png"] = lambda policy, _: plot_coverage(policy, **view)
        drawings["learning.png"] = lambda policy, _: plot_learning(policy)
    return drawings


def describe_machine(device: torch.device) -> dict[str, Any]:
    """For a record."""
    return {
        "versions": {
            "torchrl_fe": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("torch", "numpy", "numba")},
        },
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "threads": torch.get_num_threads(),
    }
