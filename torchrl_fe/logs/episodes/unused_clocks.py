"""Checks the order of the rows against any clock that the file has and the user did not name."""

import numpy as np

from torchrl_fe.logs.columns.names import bare_words
from torchrl_fe.logs.columns.roles import Roles, unused_columns
from torchrl_fe.logs.columns.rows import Rows
from torchrl_fe.logs.columns.times import holds_moments, readings_in_seconds
from torchrl_fe.logs.episodes.ordering import LEAST_SPACED, PAUSE, is_evenly_spaced, is_one_clock
from torchrl_fe.logs.table import Table, option

_CLOCK_WORDS = {"time", "timestamp", "datetime", "date", "clock", "elapsed", "uptime", "epoch", "ts", "t"}
_TIME_UNITS = {"seconds", "sec", "secs", "millis", "milliseconds", "ms", "micros", "minutes", "hours"}
# These may stand beside a clock word. Any other, as in time_left or cycle_time, makes it something else.
_QUALIFIERS = {"stamp", "s", "us", "ns", "min", "h", "utc", "unix", "local", "wall", "sim", "system", "log"}
_COUNTDOWNS = {"left", "remaining", "countdown"}
# A column under any other name is judged by its first rows.
_ROWS_PEEKED = 2000
# Enough to get past a few empty cells.
_CELLS_PEEKED = 10
# In rows that are in order, a clock falls no more often than this: when the logger restarts.
_RESTART_SHARE = 0.2
# In standard errors: by how much the actions must explain what follows them better than what precedes them.
_CLEAR_ARROW = 2


def check_unused_clocks(
    table: Table, roles: Roles, rows: Rows, order: np.ndarray, opens: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where a clock starts again, and where it paused. One that contradicts the `order` is an error."""
    origins = rows.origins[order]
    restarts = np.zeros(len(order), bool)
    pauses = np.zeros(len(order), bool)
    for name in unused_columns(table, roles):
        column = _candidate(table, name, origins)
        if column is None:
            if _counts_down(table, name, origins, opens) and not _causes_come_first(rows, order):
                raise _out_of_order(table, name, int(origins[1]))
            continue
        is_dated = column.dtype.kind not in "iuf"
        # Whichever way round its dates are read, a clock must agree in one of them.
        readings = readings_in_seconds(column) if is_dated else [column]
        times = min(readings, key=lambda each: int(_falls(each, opens).sum()))
        falls = _falls(times, opens)
        rises = _falls(-times.astype(float), opens)
        share = falls.sum() / max(1, falls.sum() + rises.sum())
        if share > _RESTART_SHARE:
            is_clock = is_dated or share >= 1 - _RESTART_SHARE or is_evenly_spaced(times)
            if is_clock and falls.sum() > 1:
                raise _out_of_order(table, name, int(origins[falls.argmax()]))
        elif falls.any() and is_one_clock(times):
            raise _out_of_order(table, name, int(origins[falls.argmax()]))
        else:
            if not is_dated:  # local time falls back in autumn
                restarts |= falls
            if len(readings) == 1 and rises.sum() >= LEAST_SPACED:
                strides = np.diff(times.astype(float), prepend=np.nan)
                pauses |= rises & (strides > PAUSE * np.median(strides[rises]))
    return restarts, pauses


def _out_of_order(table: Table, name: str, row: int) -> ValueError:
    return table.error(
        f"{name!r} runs backwards at {table.place(row)}, so the rows are not in order of time; "
        f"sort them or pass {option('time', name)}, or {option('time', '')} if it is no clock"
    )


def _candidate(table: Table, name: str, order: np.ndarray) -> np.ndarray | None:
    """The column in that order, if it holds dates, or numbers under a clock's name."""
    words = set(bare_words(name))
    is_named = words - _QUALIFIERS and words <= _CLOCK_WORDS | _TIME_UNITS | _QUALIFIERS
    is_named = is_named and not _is_a_temperature(name)
    try:
        is_dated = table.peek is not None and holds_moments(table.peek(name, _CELLS_PEEKED))
        if (
            not (is_named or is_dated)
            or (column := table.cells(name)).ndim != 1
            or len(column) <= order.max()
        ):
            return None
    except ValueError:  # a column that is not in use may hold anything
        return None
    return column[order] if column.dtype.kind in "iuf" or holds_moments(column) else None


def _is_a_temperature(name: str) -> bool:
    return set(bare_words(name)) == {"t"} and name.lstrip().startswith("T")


def _counts_down(table: Table, name: str, order: np.ndarray, opens: np.ndarray) -> bool:
    """Whether a column falls by even steps on every row, as a clock or an index does if the newest row is first."""
    early = order[:_ROWS_PEEKED]
    if table.peek is None or _COUNTDOWNS & set(bare_words(name)) or _is_a_temperature(name):
        return False
    column = table.peek(name, early.max() + 1)[early]
    if column.dtype.kind not in "iuf" or column.ndim != 1:
        return False
    return bool((_falls(column, opens) | opens[: len(early)]).all()) and is_evenly_spaced(column)


def _causes_come_first(rows: Rows, order: np.ndarray) -> bool:
    """Whether, beyond what its own state says, an action tells more of the state below than of the one above."""
    early = order[:_ROWS_PEEKED]
    states = np.nan_to_num(rows.states[early].astype(float))
    actions = np.nan_to_num(rows.actions.reshape(len(rows), -1)[early, :1].astype(float))
    known = np.column_stack([states[1:-1] - states.mean(axis=0), np.ones(len(early) - 2)])
    columns = np.column_stack([actions[1:-1], states[:-2], states[2:]])
    left = columns - known @ np.linalg.lstsq(known, columns, rcond=None)[0]
    # Signs, so that resets and wraps count no more than other steps.
    signs = np.sign(left - np.median(left, axis=0))
    above, below = abs(signs[:, 0] @ signs[:, 1:]).reshape(2, -1).max(axis=1)
    return bool(below - above > _CLEAR_ARROW * np.sqrt(len(signs)))


def _falls(times: np.ndarray, opens: np.ndarray) -> np.ndarray:
    return np.append(False, times[1:] < times[:-1]) & ~opens[: len(times)]
