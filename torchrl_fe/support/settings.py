"""Fields of a method's settings that the command line offers too."""

import dataclasses
from typing import Any


def option(default: Any, help: str) -> Any:
    """A dataclass field, with the text that `--help` shows for it."""
    return dataclasses.field(default=default, metadata={"help": help})


def given(**options: Any) -> dict[str, Any]:
    """The options that are not None."""
    return {name: value for name, value in options.items() if value is not None}
