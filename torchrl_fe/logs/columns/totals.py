"""Recognises a row of totals or averages below a table."""

import re
from collections.abc import Sequence

import numpy as np

from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.formats.text_layout import is_number
from torchrl_fe.logs.table import Table

# Among fewer rows, the last may be the sum of the others by chance.
_LEAST_SUMMED = 10
# A spreadsheet rounds the sum that it shows.
_ROUNDING = 1e-4
# The rows that show what a column usually holds.
_ROWS_COMPARED = 20
_NUMBER_OR_DATE = re.compile(r"\s*[-+]?\.?\d")
_REMEDY = "so it is a summary and not a reading; remove it"


def refuse_totals(table: Table, names: Sequence[str], states: np.ndarray) -> None:
    """Refuses a last row that has a label in place of a number, or that holds a column's sum."""
    last = len(states) - 1
    if table.lines is not None and last > 0:
        first_column = table.load(table.names[0])
        label = str(first_column[-1]).strip()
        is_word = (
            label[:1].isalpha() and label.casefold() not in cells.MISSING_NUMBER and not is_number(label)
        )
        above = first_column[-_ROWS_COMPARED - 1 : -1]
        if is_word and all(_NUMBER_OR_DATE.match(str(cell)) for cell in above):
            raise table.error(
                f"{table.place(last)}, column {table.names[0]!r} holds {label!r:.40} below numbers, {_REMEDY}"
            )
    if last < _LEAST_SUMMED:
        return
    for name, column in zip(cells.variable_names(table, names), states.T, strict=True):
        if _is_sum(column[-1], column[:-1]):
            raise table.error(f"{table.place(last)} holds the sum of {name!r} over the rows above, {_REMEDY}")


def _is_sum(value: float, above: np.ndarray) -> bool:
    if np.count_nonzero(abs(above[-_ROWS_COMPARED:]) < abs(value)) < min(len(above), _ROWS_COMPARED):
        return False  # nearly every log ends here, without being added up
    is_outside = abs(value) > np.nanmax(abs(above))
    has_terms = np.count_nonzero(above) >= _LEAST_SUMMED
    return bool(is_outside and has_terms and np.isclose(np.nansum(above), value, rtol=_ROUNDING, atol=0))
