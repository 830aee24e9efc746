"""From the source and the options of a config to a policy."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchrl_fe.cli.config import Config
from torchrl_fe.cli.user_code import call_with, find_object, find_problem, names_code, with_functions
from torchrl_fe.geometry.box import Box
from torchrl_fe.interop.collection import collect
from torchrl_fe.methods.dp.solver import solve_dp
from torchrl_fe.methods.ferl.learning import learn_ferl
from torchrl_fe.methods.hjb.solver import solve_hjb
from torchrl_fe.methods.safety.solver import solve_safety
from torchrl_fe.methods.vrl.fit import fit_vrl
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.policies.base import Policy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.problems.system import System
from torchrl_fe.problems.transitions import Transitions, read_log
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.statement.interval import Interval
from torchrl_fe.support.archives import checksum
from torchrl_fe.support.outputs import as_path

_CELLS_FOR_A_DEFAULT_DT = 64


class Subject(NamedTuple):
    """What a config names, with the user's code run."""

    stated: ControlProblem | System | SafetyProblem | None
    system: System | None  # the same, in steps
    options: dict[str, Any]  # for the algorithm
    folder: Path
    device: torch.device

    @property
    def allowed(self) -> Allowed | None:
        return self.options.get("allowed") or getattr(self.stated, "allowed", None)


def open_subject(config: Config, folder: Path, device: torch.device) -> Subject:
    """Run the files that the config names, and refuse keys that do not suit what they define."""
    source = config.source
    options = {
        name: find_object(value, folder) if names_code(value) else value
        for name, value in config.options.items()
    }
    stated = (
        None
        if source.system is None
        else find_problem("source.system", source.system, folder, source.options)
    )
    if config.algorithm == "dp" and not isinstance(stated, System):
        raise ValueError('algorithm "dp" needs a fe.System as source.system')
    if (config.algorithm == "safety") != isinstance(stated, SafetyProblem):
        raise ValueError('algorithm "safety" and a fe.SafetyProblem as source.system go only together')
    if isinstance(stated, SafetyProblem):
        return Subject(stated, None, options, folder, device)
    if isinstance(stated, ControlProblem):
        return Subject(stated, _stepped(stated, source.dt, config.seed, device), options, folder, device)
    needs = {
        'algorithm "hjb"': config.algorithm == "hjb",
        "source.dt": source.dt is not None,
        "evaluation.lookahead": config.evaluation.lookahead,
    }
    for key, is_used in needs.items():
        if is_used:
            raise ValueError(f"{key} needs an equation; name a fe.ControlProblem as source.system")
    return Subject(stated, stated, options, folder, device)


def crc_of_file(file: Path) -> int:
    """Of its contents."""
    return zlib.crc32(file.read_bytes())


def text_key(config: Config, folder: Path, crc_of: Callable[[Path], int] = crc_of_file) -> str:
    """Changes with the settings of the learning, and with any file of code or any log that the config names."""
    source = config.source
    references = (
        source.system,
        config.evaluation.optimum,
        *source.options.values(),
        *config.options.values(),
    )
    names = [name.rpartition(":")[0] for name in references if names_code(name)] + [source.log or ""]
    files = [folder / as_path(name) for name in names]
    within = sorted(
        each for name, file in zip(names, files, strict=True) if name for each in file.glob("**/*")
    )
    contents = [str(crc_of(file)) for file in files + within if file.is_file()]
    return checksum(
        {}, config.model_dump_json(include={"algorithm", "seed", "source", "options"}) + " ".join(contents)
    )


def learn(config: Config, subject: Subject, **shared: Any) -> Policy:
    """Call the config's algorithm. `shared` holds its process group and its checkpoint."""
    source = config.source
    options = subject.options
    shared["device"] = subject.device
    if config.algorithm == "hjb":
        return call_with(solve_hjb, "options", options, problem=subject.stated, **shared)
    if config.algorithm == "safety":
        return call_with(solve_safety, "options", options, problem=subject.stated, **shared)
    if config.algorithm == "dp":
        return call_with(solve_dp, "options", options, system=subject.stated, **shared)
    if isinstance(options.get("actions"), dict):
        options = options | {"actions": call_with(Interval, "options.actions", options["actions"])}
    if config.algorithm == "ferl":
        if "domain" in options:
            options = options | {"domain": call_with(Box, "options.domain", options["domain"])}
        given = subject.stated or source.env or data_of(config, subject)
        fixed = {"source": given, "total_steps": source.total_steps, "seed": config.seed}
        return call_with(learn_ferl, "options", options, **fixed, **shared)
    if subject.system is not None:
        stated = (subject.stated or subject.system).as_problem()
        if stated.has_limits or stated.disturbances.are_given:
            raise ValueError('algorithm "vrl" cannot honour limits or disturbances; use "hjb" or "dp"')
        options = {"gamma": subject.system.gamma, "allowed": subject.allowed} | options
    return call_with(fit_vrl, "options", options, data=data_of(config, subject), seed=config.seed, **shared)


def _stepped(problem: ControlProblem, dt: float | None, seed: int, device: torch.device) -> System:
    cells = [_CELLS_FOR_A_DEFAULT_DT] * problem.domain.dimension
    dt = dt or Survey(problem.as_problem(), device).time_to_cross_a_cell(cells)
    shared = {name: getattr(problem, name) for name in ("actions", "domain", "starts", "state_names")}
    return System(problem.simulator(dt, seed=seed), gamma=problem.discount, **shared)  # type: ignore[arg-type]


def data_of(config: Config, subject: Subject) -> Transitions:
    """The log that a config names, or the steps that it gathers."""
    source = config.source
    if source.log is not None:
        options = with_functions(source.options, subject.folder)
        path = subject.folder / as_path(source.log)
        return call_with(read_log, "source.options", options, path=path, device=subject.device)
    if source.total_steps is None:
        raise ValueError("source.total_steps must say how many transitions to gather")
    if subject.system is not None:
        return subject.system.sample(source.total_steps, config.seed, subject.device)
    fixed = {
        "env": source.env,
        "total_steps": source.total_steps,
        "seed": config.seed,
        "device": subject.device,
    }
    return call_with(collect, "source.options", source.options, **fixed)
