"""What a clock says of the order of the rows, if the file has one and the user did not name it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from torchrl_fe.logs.columns.names import bare_words
from torchrl_fe.logs.columns.roles import Roles, unused_columns
from torchrl_fe.logs.columns.times import holds_moments, readings_in_seconds
from torchrl_fe.logs.episodes.ordering import PAUSE, is_evenly_spaced, is_one_clock, is_steady
from torchrl_fe.logs.table import LogTable, option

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
_HOUR = 3600
_RESTART_SHARE = 0.2  # in rows that are in order, a clock falls no more often than this


class Testimony(NamedTuple):
    """For each row, in order of time."""

    restarts: np.ndarray
    pauses: np.ndarray
    clock: str | None  # the column that bears the order out


def ask_unused_clocks(table: LogTable, roles: Roles, origins: np.ndarray, opens: np.ndarray) -> Testimony:
    """Each one that runs forward has its say. If none does, one that contradicts the order is an error."""
    restarts, pauses = np.zeros((2, len(origins)), bool)
    confirming, contradicting, is_forward = None, None, False
    for name, times, is_dated in _clocks(table, roles, origins, opens):
        falls, rises = _falls(times, opens), _falls(-times, opens)
        if _contradicts(times, falls, rises, is_dated):
            contradicting = contradicting or (name, int(origins[falls.argmax()]))
        elif rises.any() and falls.sum() <= _RESTART_SHARE * (falls | rises).sum():
            is_forward = True
            strides = np.diff(times, prepend=np.nan)
            long = PAUSE * np.median(strides[rises])
            is_autumn = (
                is_dated & (strides >= -_HOUR) & (strides < -_HOUR + long)
            )  # local time then falls back
            starts_again = falls & ((times == np.nanmin(times)) | ((strides < -long) & ~is_autumn))
            restarts |= starts_again
            # One that stands for many rows, as a date does, cannot show a missing row.
            if 2 * rises.sum() > len(rises):
                pauses |= rises & (strides > long)
                confirming = confirming or name
    if contradicting and not is_forward:
        name, row = contradicting
        raise table.error(
            f"{name!r} runs backwards at {table.place(row)}, so the rows are not in order of time; "
            f"sort them or pass {option('time', name)}, or {option('time', '')} if it is no clock"
        )
    return Testimony(restarts, pauses, confirming)


def _contradicts(times: np.ndarray, falls: np.ndarray, rises: np.ndarray, is_dated: bool) -> bool:
    share = falls.sum() / max(1, falls.sum() + rises.sum())
    if share <= _RESTART_SHARE:
        return bool(falls.any()) and is_one_clock(times)
    return falls.sum() > 1 and (is_dated or share >= 1 - _RESTART_SHARE or is_evenly_spaced(times))


def _clocks(
    table: LogTable, roles: Roles, origins: np.ndarray, opens: np.ndarray
) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each one's name and times, and whether those are dates or times of day."""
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
            # Whichever way round its dates are read, a clock must agree in one of them.
            times = min(
                readings_in_seconds(column), key=lambda each: (_falls(each, opens).sum(), np.ptp(each))
            )
            if is_named or is_steady(times) or is_evenly_spaced(times):  # and so is no date of expiry
                yield name, times, True
        elif column.ndim == 1 and column.dtype.kind in "iuf":
            times = (column - np.nanmin(column, initial=column[0])).astype(float)
            if is_named or (is_steady(times) and not _falls(times, opens).any()):
                yield name, times, False


def _falls(times: np.ndarray, opens: np.ndarray) -> np.ndarray:
    return np.append(False, times[1:] < times[:-1]) & ~opens
