"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from torchrl_fe.checks import as_device

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
DeviceName = Annotated[str | None, typer.Option("--device", help="cpu or cuda; CUDA if there is one.")]
PolicyFile = Annotated[Path, typer.Argument(metavar="POLICY", help="A saved policy.")]
Time = Annotated[float, typer.Option("--t", help="The time since the start, for a policy with a horizon.")]

_COLUMNS = {
    "state": "State columns: names with commas between them, or a pattern such as 'obs_*'.",
    "action": "Action column(s).",
    "reward": "Reward column.",
    "next_state": "Next-state columns; otherwise the next row of the episode.",
    "terminated": "Column that is true where nothing follows.",
    "truncated": "Column that is true where an episode was cut off.",
    "episode": "Column that names each row's episode.",
    "step": "Column that orders the rows of an episode.",
}


def choose_device(name: str | None) -> torch.device:
    return as_device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def numbers(name: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{name} takes numbers with commas between them, got {text!r}") from None


def require_separate(output: Path, *inputs: Path) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise ValueError(f"writing to {output} would overwrite the input; choose another name")


def reads_logs(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `read_log`, which it receives together as `reading`."""

    @functools.wraps(command)
    def with_options(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _COLUMNS}
        reading = {
            name: [part for text in texts for part in text.split(",") if part]
            for name, texts in given.items()
            if texts
        }
        command(**arguments, reading=reading)

    own = [
        parameter for name, parameter in inspect.signature(command).parameters.items() if name != "reading"
    ]
    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[list[str] | None, typer.Option(help=text, metavar="COLUMNS")],
        )
        for name, text in _COLUMNS.items()
    ]
    with_options.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
    return with_options
