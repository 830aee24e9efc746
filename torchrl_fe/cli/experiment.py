"""Carries out a config: learn, score, draw and record."""

import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from torchrl_fe import systems
from torchrl_fe.cli.config import Config, Source, read_config
from torchrl_fe.cli.output import as_json
from torchrl_fe.cli.summaries import describe_returns
from torchrl_fe.cli.user_code import call_with, find_object
from torchrl_fe.environments import collect, evaluate
from torchrl_fe.inputs.system import System
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.logs import read_log
from torchrl_fe.methods.vrl import fit_vrl
from torchrl_fe.plots import plot_policy, save_figure
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.files import replacing
from torchrl_fe.policies.rollout import rollout
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.version import __version__


def run_config(path: Path, out: Path, device: torch.device) -> dict[str, Any]:
    """Write the policy, its figures and a record into `out`, and return the record."""
    started = time.perf_counter()
    config = read_config(path)
    system = None if config.source.system is None else _system(config.source, path.parent)
    policy = _learn(config, system, path.parent, device)
    files = [out / "policy.safetensors", out / "policy.png", out / "record.json"]
    policy.save(files[0])  # before anything else can fail
    results, trajectories = _score(config, system, policy)
    save_figure(plot_policy(policy, trajectories, **config.plot.model_dump()), files[1])
    record = {
        "settings": config.model_dump(),
        "seed": config.seed,
        "versions": {
            "torchrl_fe": __version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("torch", "numpy", "numba")},
        },
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
        "threads": torch.get_num_threads(),
        "report": policy.report,
        "results": results,
        "seconds": time.perf_counter() - started,
        "files": [str(file) for file in files],
    }
    with replacing(files[-1]) as partial:
        partial.write_text(as_json(record) + "\n", encoding="utf-8")
    return record


def _system(source: Source, folder: Path) -> System:
    name = source.system or ""
    if ":" not in name and name not in systems.__all__:
        raise ValueError(
            f"source.system is {name!r}; use file.py:name or one of {', '.join(systems.__all__)}"
        )
    found = find_object(name, folder) if ":" in name else getattr(systems, name)
    system = call_with(found if callable(found) else lambda: found, "source.options", source.options)
    if not isinstance(system, System):
        raise ValueError(f"{name} must be a fe.System, or a function that returns one")
    return system


def _data(config: Config, system: System | None, folder: Path, device: torch.device) -> Transitions:
    source = config.source
    if source.log is not None:
        return call_with(read_log, "source.options", source.options, path=folder / source.log, device=device)
    if source.total_steps is None:
        raise ValueError("source.total_steps must say how many transitions to gather")
    if system is not None:
        return system.sample(source.total_steps, config.seed, device)
    fixed = {"env": source.env, "total_steps": source.total_steps, "seed": config.seed, "device": device}
    return call_with(collect, "source.options", source.options, **fixed)


def _learn(config: Config, system: System | None, folder: Path, device: torch.device) -> Policy:
    options = ({} if system is None else {"gamma": system.gamma}) | config.options
    return call_with(fit_vrl, "options", options, data=_data(config, system, folder, device), device=device)


def _score(
    config: Config, system: System | None, policy: Policy
) -> tuple[dict[str, Any], Trajectories | None]:
    """Returns are discounted in a system, which has its own gamma, and not in an environment."""
    evaluation, seed = config.evaluation, config.seed + 1
    if env := evaluation.env or config.source.env:
        return describe_returns(evaluate(policy, env, evaluation.episodes, seed=seed).returns), None
    if system is None:
        return {}, None
    starts: Any = system.starts if evaluation.starts is None else evaluation.starts
    if starts is None:
        starts = system.domain.sample(evaluation.episodes, torch.Generator().manual_seed(seed))
    steps = evaluation.steps if policy.horizon is None else min(evaluation.steps, policy.steps)
    trajectories = rollout(policy, system.step, starts, steps, gamma=policy.gamma)
    return describe_returns(trajectories.returns), trajectories
