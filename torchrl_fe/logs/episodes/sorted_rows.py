"""Recognises rows that were sorted by a state or by the reward, so that their order is not that of time."""

import numpy as np

from torchrl_fe.logs.columns.cells import variable_names
from torchrl_fe.logs.columns.roles import Roles
from torchrl_fe.logs.columns.rows import Rows
from torchrl_fe.logs.table import Table, option

# The tests below are statistical, and need this many pairs of rows. More than the most add nothing.
_LEAST_PAIRS = 50
_MOST_PAIRS = 20_000
# A column with fewer values, such as a phase, may well change one way only.
_LEAST_VALUES = 5
# In time, a row is nearer to the next than to one this much later.
_FURTHER = 4
# Consecutive gaps between sorted samples differ by a factor of 3 in the median, and a motion's far less.
_IRREGULAR = np.log(2.2)
# With more ties than this leaves, the gaps come from rounding and say nothing.
_UNTIED_SHARE = 0.9
# An effect counts if it is this many standard errors, and large enough that it is not a few stray rows.
_STANDARD_ERRORS = 4
_LEAST_EFFECT = 0.1
# A column whose changes are correlated this much with the key's is a function of it.
_DEPENDENT = 0.6
# Steps as a share of the distance between unrelated rows: those of a motion, and of a noisy drift.
_CARRIES_ON = 0.2
_DRIFTS = 0.02


def refuse_sorted_rows(table: Table, roles: Roles, rows: Rows, order: np.ndarray, linked: np.ndarray) -> None:
    """Refuses rows in which one column never turns back, while nothing else shows the passing of time.

    `linked` says which rows, in the given order, are taken to lead to the next one.
    """
    pairs = np.flatnonzero(linked)
    if len(pairs) < _LEAST_PAIRS:
        return
    names = [*variable_names(table, roles["state"]), *roles.get("reward", [])]
    columns = [*rows.states.T, rows.rewards][: len(names)]
    sample = pairs[:: 1 + len(pairs) // _MOST_PAIRS]
    for name, key in zip(names, columns, strict=True):
        if not all(_is_monotonic(key[order[each]], key[order[each + 1]]) for each in (sample, pairs)):
            continue
        others = [column for column in columns[: rows.states.shape[1]] if column is not key]
        others += list(rows.actions.reshape(len(rows), -1).T)
        # Each row of a window holds consecutive rows of the log.
        windows = sample[:, None] + np.arange(_FURTHER + 1)
        windows = windows[windows[:, -1] < len(order)]
        windows = order[windows[linked[windows[:, :-1]].all(axis=1)]]
        windows = windows[~np.isnan(key[windows]).any(axis=1)]
        if len(windows) >= _LEAST_PAIRS / 2 and _looks_sorted(
            key[windows], [each[windows] for each in others]
        ):
            raise table.error(
                f"the rows are sorted by {name!r}, so one does not lead to the next; put them in order of time, "
                f"or name the column that gives it with {option('step')} or {option('time')}"
            )


def _is_monotonic(before: np.ndarray, after: np.ndarray) -> bool:
    return bool((after > before).any() != (after < before).any())


def _looks_sorted(key: np.ndarray, others: list[np.ndarray]) -> bool:
    key = key.astype(float)
    gaps = abs(np.diff(key, axis=1))
    if len(np.unique(key[:, 0])) < _LEAST_VALUES or not _is_irregular(gaps):
        return False
    others = [np.nan_to_num(each.astype(float)) for each in others]
    # A function of the key follows it, in any order of the rows.
    free = [
        each
        for each in others
        if np.ptp(each) > 0 and _correlation(abs(each[:, 1] - each[:, 0]), gaps[:, 0]) < _DEPENDENT
    ]
    is_rounded = (gaps[:, 0] > 0).mean() < _UNTIED_SHARE
    if not free or (is_rounded and _is_a_meter(key[:, 0], [each[:, 0] for each in free])):
        return False
    if not _shows_time(gaps, free):
        return True
    # Sorting leaves ties in order of time, but then breaks every motion wherever the key changes.
    changes = gaps[:, 0] > 0
    if min(changes.sum(), (~changes).sum()) < _LEAST_PAIRS / 2:
        return False
    least = _STANDARD_ERRORS / np.sqrt(len(key))
    is_broken = any(_correlation(abs(each[:, 1] - each[:, 0]), changes) > least for each in free)
    return is_broken and not any(_carries_on(each[changes]) for each in free)


def _is_a_meter(key: np.ndarray, columns: list[np.ndarray]) -> bool:
    """Charge or mileage may advance at a steady rate whatever the rest does, and never turn back."""
    threshold = _threshold(len(key))
    progress = np.sort(key - key.min()) / np.ptp(key)
    if abs(progress - np.linspace(0, 1, len(key))).max() > threshold:
        return False
    views = [view for each in columns for view in (each, abs(each - np.median(each)))]
    places = (key, abs(key - np.median(key)))
    return all(abs(_correlation(view, place)) <= threshold for view in views for place in places)


def _threshold(count: int) -> float:
    return max(_LEAST_EFFECT, _STANDARD_ERRORS / np.sqrt(count))


def _shows_time(gaps: np.ndarray, columns: list[np.ndarray]) -> bool:
    """Sorted rows look the same read upwards, but in time a cause comes before its effect."""
    threshold = _threshold(len(gaps))
    if any(_memory(each) > threshold for each in columns):
        return True
    effects = [gaps[:, 1] - gaps[:, 0], *(each[:, 2] - each[:, 0] for each in columns)]
    return any(abs(_correlation(each[:, 1], effect)) > threshold for each in columns for effect in effects)


def _carries_on(windows: np.ndarray) -> bool:
    """Whether the first step of these windows is about as short as a motion's, beside the column's spread."""
    near = abs(windows[:, 1] - windows[:, 0]).mean()
    anywhere = abs(np.roll(windows[:, 0], len(windows) // 2) - windows[:, 0]).mean()
    return bool(0 < near <= _CARRIES_ON * anywhere)


def _is_irregular(gaps: np.ndarray) -> bool:
    """Whether the key's steps are as uneven as those between sorted samples, or mostly ties."""
    moves = (gaps[:, 0] > 0) & (gaps[:, 1] > 0)
    if moves.mean() < _UNTIED_SHARE:
        return True
    return bool(np.median(abs(np.log(gaps[moves, 0] / gaps[moves, 1]))) >= _IRREGULAR)


def _memory(windows: np.ndarray) -> float:
    """How much nearer a value is to the next than to a later one: 0 if the order means nothing, at most 1."""
    near = abs(windows[:, 1] - windows[:, 0]).mean()
    far = abs(windows[:, -1] - windows[:, 0]).mean()
    # Noise hides a slow drift from one row to the next, but not from one end of the log to the other.
    anywhere = abs(np.roll(windows[:, 0], len(windows) // 2) - windows[:, 0]).mean()
    return 1.0 if near <= _DRIFTS * anywhere else float(1 - near / max(near, far))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Spearman's, so that no outlier decides."""
    import pandas as pd

    ranks = pd.DataFrame({"first": first, "second": second}).rank()
    return float(np.nan_to_num(ranks.corr().to_numpy()[0, 1]))
