"""What every file format is read into: named columns that can say where a bad cell is."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torchrl_fe.support.text import printable

_NAMES_SHOWN = 40


@dataclass(frozen=True)
class Table:
    label: str
    kind: str
    names: list[str]
    # `[n]`, or `[n, k]` where the format has vectors. Called only for the columns in use.
    load: Callable[[str], np.ndarray]
    # The file's line for each row. Only text has lines.
    lines: np.ndarray | None = None
    has_header: bool = True
    # For numbers in columns that one odd cell has left as text.
    decimal: str = "."
    # How many rows were left out because they only fill a batch.
    padding: int = 0
    # Whether the format defines a lone `done` as termination.
    done_terminates: bool = False
    device: torch.device | str = "cpu"
    # Releases the file. Columns that were already loaded stay available.
    close: Callable[[], None] = lambda: None

    def cells(self, name: str) -> np.ndarray:
        if self.names.count(name) > 1:
            raise self.error(f"several columns are called {name!r}; rename or remove all but one")
        return self.load(name)

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.label}: {problem}")

    def column_error(self, problem: str) -> ValueError:
        return self.error(f"{problem}. The columns are {listing(self.names)}")

    def place(self, row: int) -> str:
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def cell_error(self, name: str, row: int, remedy: str) -> ValueError:
        value = self.cells(name)[row : row + 1].tolist()[0]
        found = "is empty or NaN" if value != value or value == "" else f"holds {value!r:.80}"
        return self.error(f"{self.place(row)}, column {name!r} {found}; {remedy}")


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"{name!r:.60}" for name in names[:_NAMES_SHOWN]) + more


def option(role: str, value: str | None = None) -> str:
    """How to give an option, both in Python and on the command line."""
    flag = "--" + role.replace("_", "-")
    if value is None:
        return f"{role}= ({flag})"
    return f"{role}={value!r} ({flag} {shlex.quote(printable(value))})"


def one_line(error: BaseException) -> str:
    return printable(" ".join(str(error).split())[:200])
