"""`torchrl-fe export`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchrl_fe.cli.options import refuse_flags
from torchrl_fe.cli.output import show
from torchrl_fe.cli.user_code import find_problem, optional_function
from torchrl_fe.evaluation.check import check
from torchrl_fe.evaluation.episodes import evaluate
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.loading import load
from torchrl_fe.policies.safety import SafeSet
from torchrl_fe.support.progress import show_progress
from torchrl_fe.support.settings import given


def export(
    policy_file: Path,
    output: Path,
    precision: str,
    max_bytes: int | None,
    system: str | None,
    env: str | None,
    allowed: str | None,
    dt: float | None,
    listed: bool,
    json: bool,
) -> None:
    """Write a policy as a controller in C or ONNX."""
    if max_bytes is None:
        refuse_flags("an export without --max-bytes", system=system, env=env)
    if env is None:
        refuse_flags("an export without --env", allowed=allowed)
    policy = load(policy_file, allowed=optional_function(allowed))
    of_a_filter = given(dt=dt, listed=listed or None)
    if not isinstance(policy, SafeSet):
        refuse_flags("a policy that is no safe set", **of_a_filter)
    with show_progress():
        report = policy.export(
            output, precision=precision, max_bytes=max_bytes, score=_score(system, env), **of_a_filter
        )
    show({"saved": str(output)} | report, json)


def _score(system: str | None, env: str | None) -> Callable[[Policy], Any] | None:
    if system is None:
        return None if env is None else lambda policy: evaluate(policy, env).mean
    refuse_flags("an export with --system", env=env)
    problem = find_problem("--system", system, Path(), {})
    return lambda policy: check(policy, problem).summary()["earned"]
