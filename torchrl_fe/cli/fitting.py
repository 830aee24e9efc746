"""`torchrl-fe fit`."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchrl_fe.cli.options import flag, numbers
from torchrl_fe.cli.output import show
from torchrl_fe.cli.summaries import describe_estimate, describe_log, describe_policy, fit_in_words
from torchrl_fe.cli.user_code import optional_function, with_functions
from torchrl_fe.methods.ferl.learning import learn_ferl
from torchrl_fe.methods.ferl.settings import FerlSettings
from torchrl_fe.methods.held_out import estimate_return
from torchrl_fe.methods.vrl.fit import fit_vrl
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.policies.base import Policy
from torchrl_fe.problems.transitions import Transitions, read_log
from torchrl_fe.statement.interval import Interval
from torchrl_fe.support.archives import POLICY_FILE
from torchrl_fe.support.checks import as_device
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.options import require_choice
from torchrl_fe.support.outputs import require_writable
from torchrl_fe.support.progress import show_progress
from torchrl_fe.support.settings import given
from torchrl_fe.support.text import printable

_ALGORITHMS: dict[str, tuple[Callable[..., Policy], Any]] = {
    "vrl": (fit_vrl, VoronoiSettings),
    "ferl": (learn_ferl, FerlSettings),
}


def actuator_range(texts: list[str]) -> Interval:
    """From `LOW,HIGH` for each action column."""
    pairs = [numbers("--action-range", text) or [] for text in texts]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"--action-range takes two numbers, as in 0,100; got {' '.join(texts)}")
    return Interval(*(pairs[0] if len(pairs) == 1 else map(list, zip(*pairs, strict=True))))


def fit(
    logs: list[Path],
    output: Path,
    algorithm: str,
    allowed: str | None,
    estimate: bool,
    estimate_steps: int | None,
    details: bool,
    device: str,
    json: bool,
    settings: dict[str, Any],
    reading: dict[str, Any],
) -> None:
    """Learn a policy from a log."""
    require_writable(output, POLICY_FILE)
    require_choice("--algorithm", algorithm, _ALGORITHMS)
    learn, own_settings = _ALGORITHMS[algorithm]
    known = [field.name for field in dataclasses.fields(own_settings)]
    known += ["allowed", "actions"] if algorithm == "vrl" else []
    options = settings | given(allowed=optional_function(allowed))
    if foreign := [name for name in options if name not in known]:
        raise ValueError(f"{flag(foreign[0])} does not apply to --algorithm {algorithm}; leave it out")
    if estimate_steps is not None and not estimate:
        raise ValueError("--estimate-steps does not apply with --no-estimate; leave it out")
    with show_progress():
        data = read_log(logs, **with_functions(reading, Path()), device=as_device(device))
        policy = learn(data, **options)
        policy.save(output)
        result: dict[str, Any] = {
            "log": describe_log(data),
            "policy": describe_policy(policy),
            "held_out": None,
        }

        def learned(part: Transitions, **same: Any) -> Policy:
            return policy if part is data else learn(part, **same)

        try:
            if estimate:
                result["held_out"] = describe_estimate(
                    estimate_return(data, learned, steps=estimate_steps, **options)
                )
        except (ValueError, NotConverged) as error:  # the policy is saved, and stands without it
            result["held_out"] = {"no_estimate": str(error)}
    if not json:
        print("\n".join(map(printable, fit_in_words(result))))
    show((result if json or details else {}) | {"saved": str(output)}, json)
