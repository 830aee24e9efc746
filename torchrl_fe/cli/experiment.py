"""Carries out a config: learn, score, draw and record."""

import platform
import time
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from torchrl_fe import systems
from torchrl_fe.archives import replacing
from torchrl_fe.cli.config import Config, Source, read_config
from torchrl_fe.cli.output import as_json
from torchrl_fe.cli.summaries import describe_returns
from torchrl_fe.cli.user_code import call_with, find_object, with_functions
from torchrl_fe.environments import collect, evaluate
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.simulator import Simulator
from torchrl_fe.equations.survey import time_to_cross_a_cell
from torchrl_fe.inputs.box import Box
from torchrl_fe.inputs.system import System
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.logs import read_log
from torchrl_fe.methods.ferl import learn_ferl
from torchrl_fe.methods.hjb import solve_hjb
from torchrl_fe.methods.vrl import fit_vrl
from torchrl_fe.plots import plot_coverage, plot_learning, plot_policy, plot_trajectories, save_figure
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.lookahead import lookahead
from torchrl_fe.policies.rollout import rollout
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.team import Checkpoint
from torchrl_fe.version import __version__

Model = ControlProblem | System
_CELLS_FOR_A_DEFAULT_DT = 64


def run_config(path: Path, out: Path, device: torch.device, group: Any) -> dict[str, Any]:
    """Write the policy, its figures and a record into `out`, and return the record. Only rank 0 writes."""
    started = time.perf_counter()
    config = read_config(path)
    settings = config.model_dump()
    if isinstance(config.options.get("allowed"), str):
        config.options["allowed"] = find_object(config.options["allowed"], path.parent)
    model = None if config.source.system is None else _model(config.source, path.parent)
    system = (
        _stepped(model, config.source.dt, config.seed, device) if isinstance(model, ControlProblem) else model
    )
    # Named after the text of the config and of the user's system, so that a change starts afresh.
    code = (config.source.system or "").rpartition(":")[0]
    text = path.read_bytes() + ((path.parent / code).read_bytes() if code else b"")
    checkpoint = Checkpoint(out / f"checkpoint-{zlib.crc32(text):08x}.safetensors", config.checkpoint_seconds)
    policy = _learn(config, model, system, path.parent, device, group=group, checkpoint=checkpoint)
    writes = group is None or group.rank() == 0
    files = [out / "policy.safetensors"]
    if writes:
        policy.save(files[0])  # before anything else can fail
        checkpoint.path.unlink(missing_ok=True)
    policy = policy.obeying(config.options.get("allowed") or getattr(model, "allowed", None))
    results, trajectories = _score(config, system, policy, group)
    if not writes:
        return {}
    figures = {"policy.png": plot_policy(policy, trajectories, **config.plot.model_dump())}
    if trajectories is not None:
        figures["trajectories.png"] = plot_trajectories(trajectories, policy.state_names)
    if config.algorithm == "ferl":
        figures["coverage.png"] = plot_coverage(policy, **config.plot.model_dump())
        figures["learning.png"] = plot_learning(policy)
    for name, figure in figures.items():
        save_figure(figure, out / name)
    files += [out / name for name in (*figures, "record.json")]
    record = {
        "settings": settings,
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


def _model(source: Source, folder: Path) -> Model:
    name = source.system or ""
    if ":" not in name and name not in systems.__all__:
        raise ValueError(
            f"source.system is {name!r}; use file.py:name or one of {', '.join(systems.__all__)}"
        )
    found = find_object(name, folder) if ":" in name else getattr(systems, name)
    model = call_with(found if callable(found) else lambda: found, "source.options", source.options)
    if not isinstance(model, Model):
        raise ValueError(f"{name} must be a fe.ControlProblem or a fe.System, or a function that returns one")
    return model


def _stepped(problem: ControlProblem, dt: float | None, seed: int, device: torch.device) -> System:
    dt = dt or time_to_cross_a_cell(problem, [_CELLS_FOR_A_DEFAULT_DT] * problem.domain.dimension, device)
    shared = {
        name: getattr(problem, name) for name in ("actions", "domain", "gamma", "starts", "state_names")
    }
    return System(problem.simulator(dt, seed=seed), **shared)


def _data(config: Config, system: System | None, folder: Path, device: torch.device) -> Transitions:
    source = config.source
    if source.log is not None:
        return call_with(
            read_log,
            "source.options",
            with_functions(source.options, folder),
            path=folder / source.log,
            device=device,
        )
    if source.total_steps is None:
        raise ValueError("source.total_steps must say how many transitions to gather")
    if system is not None:
        return system.sample(source.total_steps, config.seed, device)
    fixed = {"env": source.env, "total_steps": source.total_steps, "seed": config.seed, "device": device}
    return call_with(collect, "source.options", source.options, **fixed)


def _learn(
    config: Config,
    model: Model | None,
    system: System | None,
    folder: Path,
    device: torch.device,
    **team: Any,
) -> Policy:
    options = config.options
    if config.algorithm == "hjb":
        if not isinstance(model, ControlProblem):
            raise ValueError('algorithm "hjb" needs an equation; name a fe.ControlProblem as source.system')
        return call_with(solve_hjb, "options", options, problem=model, device=device, **team)
    if config.algorithm == "ferl":
        source = config.source
        if source.env is not None and source.options:
            raise ValueError(
                'source.options does not apply when "ferl" explores an environment; use [options]'
            )
        given = model or source.env or _data(config, None, folder, device)
        fixed = {"source": given, "total_steps": source.total_steps, "seed": config.seed, "device": device}
        if "domain" in options:
            options = options | {"domain": call_with(Box, "options.domain", options["domain"])}
        return call_with(learn_ferl, "options", options, **fixed, **team)
    inherited = {} if system is None else {"gamma": system.gamma, "allowed": getattr(model, "allowed", None)}
    options = inherited | options
    return call_with(
        fit_vrl, "options", options, data=_data(config, system, folder, device), device=device, **team
    )


def _score(
    config: Config, system: System | None, policy: Policy, group: Any
) -> tuple[dict[str, Any], Trajectories | None]:
    """Returns are discounted in a system, which has its own gamma, and not in an environment."""
    evaluation, seed = config.evaluation, config.seed + 1
    if env := evaluation.env or config.source.env:
        return describe_returns(
            evaluate(policy, env, evaluation.episodes, seed=seed, group=group).returns
        ), None
    if system is None:
        return {}, None
    starts: Any = system.starts if evaluation.starts is None else evaluation.starts
    if starts is None:
        starts = system.domain.sample(evaluation.episodes, torch.Generator().manual_seed(seed))
    simulator = system.step if isinstance(system.step, Simulator) else None
    steps = evaluation.steps
    if policy.horizon is not None:
        steps = min(steps, max(1, int(policy.horizon / (simulator.dt if simulator else 1) + 1e-9)))
    if evaluation.lookahead:
        if simulator is None:
            raise ValueError(
                "evaluation.lookahead needs an equation; name a fe.ControlProblem as source.system"
            )
        policy = lookahead(policy, simulator.problem, simulator.dt)
    trajectories = rollout(policy, system.step, starts, steps, gamma=policy.gamma, group=group)
    return describe_returns(trajectories.returns), trajectories
