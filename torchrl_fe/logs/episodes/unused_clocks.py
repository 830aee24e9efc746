"""Checks the order of the rows against any clock that the file has and the user did not name."""

import numpy as np

from torchrl_fe.logs.columns.names import bare_words
from torchrl_fe.logs.columns.roles import Roles, unused_columns
from torchrl_fe.logs.columns.times import holds_moments, readings_in_seconds
from torchrl_fe.logs.table import Table, option

_CLOCK_WORDS = {"time", "timestamp", "datetime", "date", "clock", "elapsed", "uptime", "epoch", "ts", "t"}
_TIME_UNITS = {"seconds", "sec", "secs", "millis", "milliseconds", "ms", "micros", "minutes", "hours"}
# These may stand beside a clock word. Any other, as in time_left or cycle_time, makes it something else.
_QUALIFIERS = {"stamp", "s", "us", "ns", "min", "h", "utc", "unix", "local", "wall", "sim", "system", "log"}
# Dates are slow to parse, and a wrong order shows in any stretch of them.
_DATES_COMPARED = 2000
# Enough to get past a few empty cells.
_CELLS_PEEKED = 10
# In rows that are in order, a clock falls no more often than this: when the logger restarts.
_RESTART_SHARE = 0.2
# Fewer rows do not show whether numbers are evenly spaced.
_LEAST_SPACED = 20
# A logger keeps its period to within this share, on nearly every row.
_JITTER = 0.25
_EVEN_SHARE = 0.9


def check_unused_clocks(table: Table, roles: Roles, order: np.ndarray, opens: np.ndarray) -> np.ndarray:
    """Where a clock starts again. One that contradicts the `order` of the table's rows is an error."""
    restarts = np.zeros(len(order), bool)
    for name in unused_columns(table, roles):
        column = _candidate(table, name, order)
        if column is None:
            continue
        is_dated = column.dtype.kind not in "iuf"
        # Whichever way round its dates are read, a clock must agree in one of them.
        readings = readings_in_seconds(column) if is_dated else [column]
        times = min(readings, key=lambda each: int(_falls(each, opens).sum()))
        falls = _falls(times, opens)
        rises = _falls(-times.astype(float), opens)
        share = falls.sum() / max(1, falls.sum() + rises.sum())
        if share <= _RESTART_SHARE:
            if not is_dated:  # local time falls back in autumn
                restarts |= falls
        elif falls.sum() > 1 and (is_dated or share >= 1 - _RESTART_SHARE or _is_evenly_spaced(times)):
            raise table.error(
                f"{name!r} runs backwards at {table.place(int(order[falls.argmax()]))}, so the rows are not in "
                f"order of time; sort them or pass {option('time', name)}, or {option('time', '')} if it is no clock"
            )
    return restarts


def _candidate(table: Table, name: str, order: np.ndarray) -> np.ndarray | None:
    """The column in that order, if it holds dates, or numbers under a clock's name. A capital T is a temperature."""
    words = set(bare_words(name))
    is_named = words - _QUALIFIERS and words <= _CLOCK_WORDS | _TIME_UNITS | _QUALIFIERS
    is_named = is_named and not (words == {"t"} and name.lstrip().startswith("T"))
    early = order[:_DATES_COMPARED]
    try:
        if table.peek is not None and holds_moments(table.peek(name, _CELLS_PEEKED)):
            return table.peek(name, early.max() + 1)[early]
        if not is_named or (column := table.cells(name)).ndim != 1 or len(column) <= order.max():
            return None
    except ValueError:  # a column that is not in use may hold anything
        return None
    if holds_moments(column[early]):
        return column[early]
    return column[order] if column.dtype.kind in "iuf" else None


def _falls(times: np.ndarray, opens: np.ndarray) -> np.ndarray:
    return np.append(False, times[1:] < times[:-1]) & ~opens[: len(times)]


def _is_evenly_spaced(times: np.ndarray) -> bool:
    """Tells a shuffled clock from a column of step lengths, which crowd around their mean."""
    distinct = np.unique(times[np.isfinite(times)]).astype(float)
    if len(distinct) < _LEAST_SPACED or 2 * len(distinct) < len(times):
        return False
    strides = np.diff(distinct)
    return bool(np.isclose(strides, np.median(strides), rtol=_JITTER, atol=0).mean() > _EVEN_SHARE)
