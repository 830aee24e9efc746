"""Options that several commands share."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from torchrl_fe.support.options import refuse_options

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DeviceName = Annotated[str, typer.Option("--device", help="cpu or cuda.")]
PolicyFile = Annotated[Path, typer.Argument(metavar="POLICY", help="A saved policy.")]
AllowedName = Annotated[
    str | None,
    typer.Option("--allowed", metavar="FILE.py:NAME", help="A function: states -> allowed actions."),
]
Time = Annotated[
    float | None, typer.Option("--t", help="The time since the start, for a policy with a horizon.")
]
Command = Callable[..., None]


def _option(kind: Any, metavar: str, text: str) -> Any:
    return Annotated[kind | None, typer.Option(help=text, metavar=metavar)]


_COLUMN_LISTS = {
    "state": "State columns: names with commas between them, a prefix, or a pattern such as 'obs_*'.",
    "action": "Action column(s).",
    "next_state": "Next-state columns; otherwise the next row of the episode.",
    "episode": "Column(s) that name each row's episode.",
    "names": "A name for each column, in place of any header. Columns may also be given by position, from 0.",
}
_READING = {name: _option(list[str], "COLUMNS", text) for name, text in _COLUMN_LISTS.items()} | {
    "reward": _option(str, "COLUMN|FILE.py:NAME", "Reward column, or a function of (x, u, next_x)."),
    "terminated": _option(str, "COLUMN|FILE.py:NAME", "What is true where nothing follows."),
    "truncated": _option(str, "COLUMN", "Column that is true where an episode was cut off."),
    "step": _option(str, "COLUMN", "Column that orders the rows of an episode."),
    "time": _option(str, "COLUMN", "A clock. Gamma and a reward function are then per unit of its time."),
    "duration": _option(str, "COLUMN", "How long each step took, in place of --time."),
    "max_gap": _option(float, "TIME", "A longer wait between rows is a pause; 10 usual steps."),
    "time_limit": _option(int, "STEPS", "Where episodes were cut off, if the log does not say."),
    "hold": _option(
        list[str], "COLUMN=VALUE|COLUMN", "The goal, in place of --reward. Repeat it for several."
    ),
    "sheet": _option(str, "NAME", "The sheet of a workbook."),
    "action_levels": _option(
        list[str],
        "N|LEVELS",
        "Reduce actions to N levels, or to levels such as -2,0,2. Repeat for each column.",
    ),
}
_COMMA = re.compile(r",(?![^(\[]*[)\]])")  # not within a unit, as in "Flow (l/min, raw)"


def numbers(name: str, text: str | None) -> list[float] | None:
    """From text with commas between the numbers."""
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{name} takes numbers with commas between them, got {text!r}") from None


def flag(name: str) -> str:
    """How an option is written on the command line."""
    return "--" + name.replace("_", "-")


def refuse_flags(subject: str, **options: Any) -> None:
    """Raise if any of these was given, since it does not apply to `subject`."""
    refuse_options(f"does not apply to {subject}", **{flag(name): value for name, value in options.items()})


def _reading(given: dict[str, Any]) -> dict[str, Any]:
    for name in _COLUMN_LISTS.keys() & given.keys():
        given[name] = [part for text in given[name] for part in _COMMA.split(text) if part]
    if "action_levels" in given:
        lists = [numbers("--action-levels", text) or [] for text in given["action_levels"]]
        # Whole levels stay integers, as they do in a log.
        levels = [[int(level) if level.is_integer() else level for level in each] for each in lists]
        given["action_levels"] = levels if len(levels) > 1 else levels[0]
    return given


def _grouped(
    group: str, annotations: dict[str, Any], parse: Callable[[dict], dict]
) -> Callable[[Command], Command]:
    """Give a command more options. It receives those that were given together, as its parameter `group`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_options(**arguments: Any) -> None:
            given = {name: value for name in annotations if (value := arguments.pop(name)) not in (None, [])}
            command(**arguments, **{group: parse(given)})

        own = [each for name, each in inspect.signature(command).parameters.items() if name != group]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in annotations.items()
        ]
        with_options.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return with_options

    return decorate


reads_logs = _grouped("reading", _READING, _reading)


def takes_settings(*kinds: Any) -> Callable[[Command], Command]:
    """Offer each field of these settings that has a help text. One that takes any type takes numbers or a word."""
    fields: dict[str, Any] = {}
    for kind in kinds:
        fields |= {
            each.name: each for each in dataclasses.fields(kind) if each.metadata and each.name not in fields
        }
    annotations = {
        name: Annotated[
            (str if field.type is Any else field.type) | None, typer.Option(help=field.metadata["help"])
        ]
        for name, field in fields.items()
    }

    def parse(given: dict[str, Any]) -> dict[str, Any]:
        return {
            name: _numbers_or_word(name, text) if fields[name].type is Any else text
            for name, text in given.items()
        }

    return _grouped("settings", annotations, parse)


def _numbers_or_word(name: str, text: str) -> Any:
    if text.isalpha() and text != "inf":
        return text
    listed = numbers(flag(name), text) or []
    return listed[0] if len(listed) == 1 and name != "periods" else listed  # a period is never for all axes
