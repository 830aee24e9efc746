"""What `inspect` shows of a log that needs options: its columns, and a command to try."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_fe.cli.guessing import guess_goals, guess_roles
from torchrl_fe.cli.options import flag
from torchrl_fe.cli.output import as_json
from torchrl_fe.logs.columns.roles import columns_named
from torchrl_fe.logs.table import LogTable
from torchrl_fe.plots.signals import sparkline
from torchrl_fe.support.text import printable

BLANK_GOAL = "COLUMN=VALUE"


def propose(
    table: LogTable, signals: dict[str, np.ndarray], files: list[Path], given: dict[str, Any], json: bool
) -> None:
    """Print each column's range, and the command. The options that were `given` are kept."""
    command = _command(table, signals, files, given)
    ranges = {name: [float(np.nanmin(values)), float(np.nanmax(values))] for name, values in signals.items()}
    if json:
        print(as_json({"columns": {name: ranges.get(name) for name in table.names}, "proposed": command}))
        return
    lines = ["The usual names do not give every role. The columns are:"]
    width = min(max(map(len, table.names)), 30)
    for position, name in enumerate(table.names):
        shown = "not numbers"
        if name in ranges:
            shown = f"{ranges[name][0]:>10.5g} to {ranges[name][1]:<10.5g} {sparkline(signals[name])}"
        lines.append(f"{position:>3}  {name:<{width}}  {shown}")
    lines.append(
        "This is a guess. Correct the roles and the goal, and run it:"
        if command
        else "No roles suggest themselves."
    )
    if command and BLANK_GOAL in command:
        lines.insert(-1, f"The log does not show which signal the action moves, so fill in {BLANK_GOAL}.")
    text = "\n".join(map(printable, [*lines, *filter(None, [command])]))
    print(text.encode(sys.stdout.encoding or "utf-8", "replace").decode(sys.stdout.encoding or "utf-8"))


def _command(
    table: LogTable, signals: dict[str, np.ndarray], files: list[Path], given: dict[str, Any]
) -> str | None:
    taken = columns_named(table, given)
    labels = [name for name in table.names if name not in signals and name not in taken]
    guess = guess_roles(
        {name: own for name, own in signals.items() if name not in taken}, labels, "action" in given
    )

    def safe(name: str, mark: str = "") -> str:
        """A position stands for a name that an option would take apart."""
        is_plain = name.isprintable() and not re.search(r"[,=*?]|^[-#\d]|\.py", name)
        return name if is_plain else f"{mark}{name if name.isdigit() else table.names.index(name)}"

    roles = ("time", "episode", "state", "action", "reward")
    options: dict[str, Any] = {
        role: [",".join(map(safe, getattr(guess, role)))] for role in roles if getattr(guess, role)
    }
    states = columns_named(table, {"state": given.get("state")}) or guess.state
    if states and not guess.reward and "reward" not in given:
        actions = columns_named(table, {"action": given.get("action")}) or guess.action
        options["hold"] = [
            f"{safe(name)}={_usual(signals[name]) if goal is None else safe(goal, '#')}"
            for name, goal in guess_goals(signals, states, actions, guess.targets).items()
        ] or [BLANK_GOAL]
    for name, value in given.items():
        values = value if isinstance(value, list) else [value]
        groups = values if name == "hold" or (values and isinstance(values[0], list)) else [values]
        options[name] = [",".join(map(str, group)) if isinstance(group, list) else group for group in groups]
    if not {"state", "action"} <= options.keys():
        return None
    words = [
        word for name, values in options.items() for value in values for word in (flag(name), str(value))
    ]
    return shlex.join(["torchrl-fe", "fit", *map(str, files), "-o", "policy.safetensors", *words])


def _usual(values: np.ndarray) -> str:
    """The median, to about a hundredth of the range."""
    low, middle, high = np.nanquantile(values, [0.05, 0.5, 0.95])
    return f"{round(middle, 2 - int(np.floor(np.log10(high - low or 1)))):.12g}"
