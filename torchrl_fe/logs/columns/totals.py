"""Recognises rows of totals or averages below a table."""

import re
from collections.abc import Sequence

import numpy as np

from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.formats.text_layout import is_number
from torchrl_fe.logs.table import LogTable

_LEAST_SUMMED = 10  # among fewer rows, the last may be the sum of the others by chance
_MOST_SUMMARIES = 6  # rows, as of a sum, a mean, a deviation, a median and the extremes
_ROUNDING = 1e-4  # a spreadsheet rounds the sum that it shows
_ROUNDING_OF_A_MEAN = 0.01  # of a column's range
_NUMBER_OR_DATE = re.compile(r"\s*[-+]?\.?\d")
_REMEDY = "so it is a summary and not a reading; remove it"


def refuse_totals(table: LogTable, states: Sequence[str], columns: Sequence[np.ndarray]) -> None:
    """Refuses a last row with a label in place of a number, and late rows that hold sums or means of those above.

    Args:
        columns: `[n, k]` each, the numbers of the `states` first and then any others in use.
    """
    count = min(map(len, columns))
    if table.lines is not None and count > 1:
        first_column = table.load(table.names[0])
        label = str(first_column[-1]).strip()
        is_word = (
            label[:1].isalpha() and label.casefold() not in cells.MISSING_NUMBER and not is_number(label)
        )
        if is_word and all(
            _NUMBER_OR_DATE.match(str(cell)) for cell in first_column[-2 * _LEAST_SUMMED : -1]
        ):
            place = f"{table.place(len(first_column) - 1)}, column {table.names[0]!r}"
            raise table.error(f"{place} holds {label!r:.40} below numbers, {_REMEDY}")
    head = count - _MOST_SUMMARIES
    if head < _LEAST_SUMMED:
        return
    names = cells.variable_names(table, states)
    late = np.hstack([each[head - 1 : count] for each in columns]).astype(float)
    early = [each[: head - 1] for each in columns]
    sums = np.hstack([np.nansum(each, 0, float) for each in early]) + np.nancumsum(late, 0)
    counts = np.hstack([(each == each).sum(0) for each in early]) + np.cumsum(late == late, 0)
    low, high = (
        np.hstack([end.reduce(each, 0) for each in early]).astype(float) for end in (np.fmin, np.fmax)
    )
    for last in range(_MOST_SUMMARIES):  # of the readings
        for row in range(last + 1, len(late)):
            place = table.place(head - 1 + row)
            is_far = abs(late[row]) > np.fmax(np.fmax(abs(low), abs(high)), 2 * abs(late[last]))
            is_sum = is_far & np.isclose(late[row], sums[last], rtol=_ROUNDING, atol=0) & (high > low)
            if is_sum[: len(names)].any():
                raise table.error(
                    f"{place} holds the sum of {names[is_sum.argmax()]!r} over the rows above, {_REMEDY}"
                )
            # A loop that has settled may end at its mean, but then the row before is there too.
            varies = (high > low) & (late[row] == late[row])
            misses, steps = (
                (abs(late[row] - each) / np.where(varies, high - low, 1))[varies]
                for each in (sums[last] / counts[last].clip(1), late[last])
            )
            is_a_mean = len(misses) > 1 and misses.max() < min(_ROUNDING_OF_A_MEAN, steps.max() / 100)
            # A count may well land on its mean, but then it has been there before.
            if is_a_mean and not (np.hstack(early) == late[row]).any(0)[varies].all():
                raise table.error(f"{place} holds the mean of each column over the rows above, {_REMEDY}")
