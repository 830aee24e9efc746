"""The commands that use a saved policy or look at a file: `act`, `evaluate`, `inspect` and `plot`."""

from contextlib import closing
from pathlib import Path
from typing import Any

from torchrl_fe.cli.guessing import signals_of
from torchrl_fe.cli.options import (
    numbers,
    refuse_flags,
)
from torchrl_fe.cli.output import as_json, show
from torchrl_fe.cli.proposing import propose
from torchrl_fe.cli.summaries import (
    describe_decision,
    describe_log,
    describe_policy,
    describe_returns,
    describe_sparsity,
    spelled,
)
from torchrl_fe.cli.user_code import optional_function, with_functions
from torchrl_fe.evaluation import episodes as evaluation
from torchrl_fe.identification.diagnosis import diagnose
from torchrl_fe.logs import read_states
from torchrl_fe.logs.columns.roles import MissingRoles
from torchrl_fe.logs.formats.opening import open_columns
from torchrl_fe.plots import plot_coverage, plot_policy, plot_safe_set, save_figure
from torchrl_fe.plots.figures import PICTURE_FILE
from torchrl_fe.plots.signals import plot_signals
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.loading import load
from torchrl_fe.policies.safety import SafeSet
from torchrl_fe.problems.transitions import read_log
from torchrl_fe.support.archives import looks_like_archive
from torchrl_fe.support.checks import as_device
from torchrl_fe.support.outputs import require_writable
from torchrl_fe.support.progress import show_progress
from torchrl_fe.support.text import csv_line


def _time(policy: Policy, t: float | None) -> float:
    if policy.horizon is None:
        refuse_flags("a policy with no horizon", t=t)
    return t or 0


def act(
    policy_file: Path, states: str, t: float | None, allowed: str | None, device: str, json: bool
) -> None:
    """Print the action for each state, one to a line."""
    policy = load(policy_file, as_device(device), allowed=optional_function(allowed))
    t = _time(policy, t)
    try:
        batch: Any = None if Path(states).is_file() else [numbers("STATES", states)]
    except ValueError:
        batch = None  # not numbers, so the reader says that the file is missing
    if batch is None:
        batch = read_states(states, policy.dimension, policy.state_names)
    actions = spelled(policy.act(batch, t), policy.action_names)
    if json:
        print(as_json({"actions": actions, "values": policy.value(batch, t).tolist()}))
    else:
        print("\n".join(csv_line(action if isinstance(action, list) else [action]) for action in actions))


def evaluate(
    policy_file: Path,
    env: str,
    episodes: int,
    seed: int,
    gamma: float | None,
    max_steps: int,
    action_names: str | None,
    allowed: str | None,
    device: str,
    json: bool,
) -> None:
    """Score a policy on a Gymnasium environment."""
    policy = load(policy_file, as_device(device), allowed=optional_function(allowed))
    names = None if action_names is None else action_names.split(",")
    with show_progress():
        score = evaluation.evaluate(
            policy, env, episodes, seed=seed, gamma=gamma, max_steps=max_steps, action_names=names
        )
    result = {"env": env, "seed": seed, **describe_returns(score.returns)}
    if score.unfinished.any():
        result["stopped_by_horizon_or_max_steps"] = int(score.unfinished.sum())
    show(result | ({"returns": score.returns.tolist()} if json else {}), json)


def inspect(
    files: list[Path],
    at: str | None,
    t: float | None,
    allowed: str | None,
    sparsity: bool,
    picture: Path | None,
    json: bool,
    reading: dict[str, Any],
) -> None:
    """Show how a log is read, or how a policy was made."""
    if not any(map(looks_like_archive, files)):
        refuse_flags("a log", at=at, t=t, allowed=allowed)
        _inspect_logs(files, reading, picture, sparsity, json)
    elif len(files) == 1:
        refuse_flags("a policy", sparsity=sparsity or None, output=picture, **reading)
        if at is None:
            refuse_flags("a summary without --at", t=t, allowed=allowed)
        policy = load(files[0], allowed=optional_function(allowed))
        state = numbers("--at", at)
        show(
            describe_policy(policy) if state is None else describe_decision(policy, state, _time(policy, t)),
            json,
        )
    else:
        raise ValueError("inspect takes logs or one policy; give the policy by itself")


def _inspect_logs(
    files: list[Path], reading: dict[str, Any], picture: Path | None, sparsity: bool, json: bool
) -> None:
    try:
        data = read_log(files, **with_functions(reading, Path()))
    except MissingRoles:
        data = None
    if data is None or picture is not None:
        with closing(open_columns(files[0], reading.get("names"), reading.get("sheet"))) as table:
            signals = signals_of(table)
        if not signals:
            raise table.column_error("no column holds numbers")
        if picture is not None:
            save_figure(plot_signals(signals), picture)
    if data is None:
        propose(table, signals, files, reading, json)
        return
    findings = diagnose(data).in_words()
    found = {
        "diagnosis": findings if findings or json else "no feedback, hidden state, oversampling or outliers"
    }
    show(describe_log(data) | found | ({"sparsity": describe_sparsity(data)} if sparsity else {}), json)


def plot(
    policy_file: Path,
    output: Path,
    axes: str | None,
    at: str | None,
    coverage: bool,
    t: float | None,
    allowed: str | None,
    device: str,
    json: bool,
) -> None:
    """Draw a policy's values and actions, or a safe set."""
    require_writable(output, PICTURE_FILE)
    if coverage:
        refuse_flags("--coverage", t=t, allowed=allowed)
    chosen: Any = numbers("--axes", axes)
    policy = load(policy_file, as_device(device), allowed=optional_function(allowed))
    view: dict[str, Any] = {"axes": chosen, "at": numbers("--at", at)}
    draw: Any = plot_safe_set if isinstance(policy, SafeSet) else plot_policy
    save_figure(
        plot_coverage(policy, **view) if coverage else draw(policy, **view, t=_time(policy, t)), output
    )
    show({"saved": str(output)}, json)
