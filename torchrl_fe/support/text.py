"""Users' text stays text wherever it is written."""

import csv
import io
from collections.abc import Sequence
from typing import Any


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def csv_line(cells: Sequence[Any]) -> str:
    """One row of a table. Words that a spreadsheet would run as a formula get its quoting apostrophe."""

    def inert(text: str) -> str:
        return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)

    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(inert(c) if isinstance(c, str) else c for c in cells)
    return line.getvalue()
