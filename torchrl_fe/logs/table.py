"""What every file format is read into: named columns that can say where a bad cell is."""

import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from torchrl_fe.support.text import printable

CUT_OFF = "last line, which is cut off"
FINAL_OBSERVATION = "final observation of an episode"
# More would bury the message that they belong to.
_NAMES_SHOWN = 40


@dataclass(frozen=True)
class LogTable:
    """The columns of one file or object, before any has a role."""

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
    # A column as it is written, for text in which 1.1 and 1.10 have become one number.
    spelled: Callable[[str], np.ndarray] | None = None
    # So many of a column's first cells, in formats where they cost nothing to look at.
    peek: Callable[[str, int], np.ndarray] | None = None
    # From a row of units below the header.
    units: Mapping[str, str] = field(default_factory=dict)
    # For each row, whether the header was written again just above it.
    restarts: np.ndarray | None = None
    # For each reason, how many of the file's rows are not in the table.
    left_out: Mapping[str, int] = field(default_factory=dict)
    # Whether the format defines a lone `done` as termination.
    done_terminates: bool = False
    device: torch.device | str = "cpu"
    # Releases the file. Columns that were already loaded stay available.
    close: Callable[[], None] = lambda: None

    @cached_property
    def _occurrences(self) -> Counter[str]:
        return Counter(self.names)

    def cells(self, name: str) -> np.ndarray:
        """The column with this name, which must be the only one."""
        if self._occurrences[name] > 1:
            raise self.error(f"several columns are called {name!r}; rename or remove all but one")
        return self.load(name)

    def renamed(self, names: Sequence[str]) -> "LogTable":
        """With a new name for each column, in order."""
        if len(names) != len(self.names):
            raise self.column_error(
                f"{option('names')} has {len(names)} name(s) for {len(self.names)} columns"
            )
        old = dict(zip(names, self.names, strict=True))

        def by_new_name(read: Any) -> Any:
            return read and (lambda name, *more: read(old[name], *more))

        return replace(
            self,
            names=list(names),
            has_header=True,
            load=by_new_name(self.cells),
            spelled=by_new_name(self.spelled),
            peek=by_new_name(self.peek),
            units={name: self.units.get(was, "") for name, was in old.items()},
        )

    def error(self, problem: str) -> ValueError:
        """An error that names the file."""
        return ValueError(f"{self.label}: {problem}")

    def column_error(self, problem: str) -> ValueError:
        """An error that also lists the columns to choose from."""
        return self.error(f"{problem}. The columns are {listing(self.names)}")

    def place(self, row: int) -> str:
        """Where a person will find this row."""
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def cell_error(self, name: str, row: int, remedy: str) -> ValueError:
        """An error that shows a cell and where it is."""
        value = self.cells(name)[row : row + 1].tolist()[0]
        found = "is empty or NaN" if value != value or value == "" else f"holds {value!r:.80}"
        return self.error(f"{self.place(row)}, column {name!r} {found}; {remedy}")


def listing(names: Sequence[str]) -> str:
    """Names for a message, quoted and cut short."""
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(f"{name!r:.60}" for name in names[:_NAMES_SHOWN]) + more


def option(role: str, value: str | None = None) -> str:
    """How to give an option, both in Python and on the command line."""
    flag = "--" + role.replace("_", "-")
    if value is None:
        return f"{role}= ({flag})"
    return f"{role}={value!r} ({flag} {shlex.quote(printable(value))})"


def one_line(error: BaseException) -> str:
    """Another library's error, fit to go inside a one-line message."""
    return printable(" ".join(str(error).split())[:200])
