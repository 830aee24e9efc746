"""What a clock says of the order of the rows, if the file has one and the user did not name it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchrl_fe.logs.columns.names import bare_words
from torchrl_fe.logs.columns.roles import Roles, unused_columns
from torchrl_fe.logs.columns.times import holds_moments, readings_in_seconds
from torchrl_fe.logs.episodes.ordering import PAUSE, is_evenly_spaced, is_one_clock, is_steady
from torchrl_fe.logs.table import Table, option

_CLOCK_WORDS = {
    "time",
    "timestamp",
    "datetime",
    "date",
    "clock",
    "elapsed",
    "uptime",
    "epoch",
    "millis",
    "micros",
}
_CLOCK_WORDS |= {"created", "ticks", "zeit", "temps", "tempo", "tiempo"}
# These may stand beside a clock word. Any other, as in time_left or cycle_time, makes it something else.
_QUALIFIERS = {"stamp", "at", "s", "sec", "seconds", "ms", "us", "ns", "min", "minutes", "h", "hours"}
_QUALIFIERS |= {"utc", "unix", "local", "wall", "sim", "system", "log"}
_MAY_BE_CLOCKS = _QUALIFIERS | {
    "t",
    "ts",
    "secs",
    "milliseconds",
}  # or a temperature, or the minute of the hour
_CELLS_PEEKED = 10  # enough to get past a few empty ones
_RESTART_SHARE = 0.2  # in rows that are in order, a clock falls no more often than this


class Testimony(NamedTuple):
    """For each row, in order of time."""

    restarts: np.ndarray
    pauses: np.ndarray
    clock: str | None  # the column that bears the order out


def ask_unused_clocks(table: Table, roles: Roles, origins: np.ndarray, opens: np.ndarray) -> Testimony:
    """One that never falls settles the order. Without that, one that contradicts the order is an error."""
    clocks = sorted(_clocks(table, roles, origins, opens), key=lambda each: int(_falls(each[1], opens).sum()))
    nowhere = np.zeros(len(origins), bool)
    for name, times, is_dated, is_plain in clocks:
        falls, rises = _falls(times, opens), _falls(-times, opens)
        share = falls.sum() / max(1, falls.sum() + rises.sum())
        is_mixed = falls.sum() > 1 and (is_dated or share >= 1 - _RESTART_SHARE or is_evenly_spaced(times))
        if is_mixed if share > _RESTART_SHARE else falls.any() and is_one_clock(times):
            raise table.error(
                f"{name!r} runs backwards at {table.place(int(origins[falls.argmax()]))}, so the rows are not in order "
                f"of time; sort them or pass {option('time', name)}, or {option('time', '')} if it is no clock"
            )
        if share <= _RESTART_SHARE and rises.any():
            strides = np.diff(times, prepend=np.nan)
            pauses = rises & (strides > PAUSE * np.median(strides[rises])) & is_plain
            # Local time falls back in autumn, and rows that share a time may be in any order.
            return Testimony(falls & (not is_dated), pauses, name if 2 * rises.sum() > len(rises) else None)
    return Testimony(nowhere, nowhere, None)


def _clocks(
    table: Table, roles: Roles, origins: np.ndarray, opens: np.ndarray
) -> Iterator[tuple[str, np.ndarray, bool, bool]]:
    """Each one's name and times, whether those are dates, and whether they can be read in only one way."""
    for name in unused_columns(table, roles):
        words = set(bare_words(name))
        is_named = bool(words & _CLOCK_WORDS) and words <= _CLOCK_WORDS | _QUALIFIERS
        try:
            is_dated = table.peek is not None and holds_moments(table.peek(name, _CELLS_PEEKED))
            if not (is_named or is_dated or words <= _MAY_BE_CLOCKS):
                continue
            column = table.cells(name)[origins]
        except (ValueError, IndexError):  # a column that is not in use may hold anything
            continue
        if column.ndim == 1 and holds_moments(column):
            readings = readings_in_seconds(column)
            # Whichever way round its dates are read, a clock must agree in one of them.
            yield (
                name,
                min(readings, key=lambda each: int(_falls(each, opens).sum())),
                True,
                len(readings) == 1,
            )
        elif column.ndim == 1 and column.dtype.kind in "iuf":
            times = (column - np.nanmin(column, initial=column[0])).astype(float)
            if is_named or (is_steady(times) and not _falls(times, opens).any()):
                yield name, times, False, True


def _falls(times: np.ndarray, opens: np.ndarray) -> np.ndarray:
    return np.append(False, times[1:] < times[:-1]) & ~opens
