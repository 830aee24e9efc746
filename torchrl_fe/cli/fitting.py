"""`torchrl-fe fit`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from torchrl_fe.bellman import NotConverged
from torchrl_fe.checks import require_choice
from torchrl_fe.cli.options import (
    AllowedName,
    DeviceName,
    Json,
    choose_device,
    numbers,
    reads_logs,
    require_separate,
)
from torchrl_fe.cli.output import show
from torchrl_fe.cli.summaries import describe_estimate, describe_log, describe_policy
from torchrl_fe.cli.user_code import optional_function
from torchrl_fe.logs import read_log
from torchrl_fe.methods.ferl import learn_ferl
from torchrl_fe.methods.vrl import fit_vrl
from torchrl_fe.policies.base import Policy
from torchrl_fe.progress import show_progress
from torchrl_fe.trust import estimate_return


@reads_logs
def fit(
    logs: Annotated[list[Path], Argument(metavar="LOG...", help="Log files, or Minari folders.")],
    output: Annotated[Path, Option("--output", "-o", metavar="POLICY", help="Where to save the policy.")],
    algorithm: Annotated[str, Option(help="vrl, or ferl to learn on a mesh.")] = "vrl",
    gamma: Annotated[float | None, Option(help="The discount; 0.99, or 1 with a horizon.")] = None,
    horizon: Annotated[float | None, Option(help="How long the task lasts.")] = None,
    method: Annotated[
        str | None, Option(help="'paper' for the published algorithm; ferl also has 'online'.")
    ] = None,
    neighbours: Annotated[int | None, Option(help="Logged transitions to average for each action.")] = None,
    penalty: Annotated[float | None, Option(help="The cost of straying from the data.")] = None,
    support: Annotated[
        float | None, Option(help="Rule out actions this many times further from data.")
    ] = None,
    displacement: Annotated[bool | None, Option(help="Predict the neighbours' change of state.")] = None,
    scale: Annotated[str | None, Option(help="What to divide each state variable by, as in 1,0.5.")] = None,
    periods: Annotated[str | None, Option(help="Each axis's period, or inf, as in 6.2832,inf.")] = None,
    norm: Annotated[float | None, Option(help="1, 2 or inf.")] = None,
    tol: Annotated[float | None, Option(help="A bound on the error of the values.")] = None,
    cells: Annotated[
        str | None, Option(help="For ferl: cells on every axis, or on each, as in 64,32.")
    ] = None,
    allowed: AllowedName = None,
    estimate: Annotated[bool, Option(help="Estimate the return from held-out episodes.")] = True,
    estimate_steps: Annotated[
        int | None, Option(help="Over how many; by default the longest episode's.")
    ] = None,
    device: DeviceName = None,
    json: Json = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Learn a policy from a log."""
    require_separate(output, *logs)
    require_choice("--algorithm", algorithm, ("vrl", "ferl"))
    options: dict[str, Any] = {
        "gamma": gamma,
        "horizon": horizon,
        "method": method,
        "neighbours": neighbours,
        "penalty": penalty,
        "support": support,
        "displacement": displacement,
        "scale": _one_or_each("--scale", scale),
        "cells": _one_or_each("--cells", cells),
        "periods": numbers("--periods", periods),
        "norm": norm,
        "tol": tol,
        "allowed": optional_function(allowed),
    }
    options = {name: value for name, value in options.items() if value is not None}
    learn: Callable[..., Policy] = fit_vrl if algorithm == "vrl" else learn_ferl
    if foreign := [name for name in options if name not in inspect.signature(learn).parameters]:
        raise ValueError(f"--{foreign[0]} does not apply to --algorithm {algorithm}; leave it out")
    with show_progress():
        data = read_log(logs, **reading, device=choose_device(device))
        policy = learn(data, **options)
        policy.save(output)
        result: dict[str, Any] = {"log": describe_log(data), "policy": describe_policy(policy)}
        try:
            result["held_out"] = (
                describe_estimate(estimate_return(data, learn, steps=estimate_steps, **options))
                if estimate
                else None
            )
        except (ValueError, NotConverged) as error:  # the policy is saved, and stands without it
            result["held_out"] = {"no_estimate": str(error)}
    show(result | {"saved": str(output)}, json)


def _one_or_each(name: str, text: str | None) -> float | list[float] | None:
    given = numbers(name, text)
    return given[0] if given and len(given) == 1 else given
