"""Puts rows in the order in which they happened, as far as their ids, steps and times show it."""

import numpy as np

from torchrl_fe.logs.columns.rows import LoggedRows

PAUSE = 10  # times the usual step
_LEAST_SPACED = 20  # fewer rows do not show whether numbers are evenly spaced
# A logger keeps its period to within this share, on nearly every row.
_JITTER = 0.25
_EVEN_SHARE = 0.9


def changes(values: np.ndarray) -> np.ndarray:
    """Where a value differs from the one before it. The first does."""
    return np.append(True, values[1:] != values[:-1])


def previous(flags: np.ndarray) -> np.ndarray:
    """Where the row before has the flag."""
    return np.append(False, flags[:-1])


def in_order(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """`values[order]`, without a copy for the usual log, whose rows are in order already."""
    is_sorted = order[0] == 0 and order[-1] == len(order) - 1 and (order[1:] > order[:-1]).all()
    return values[: len(order)] if is_sorted else values.take(order, axis=0)


def is_shuffled(ids: np.ndarray, times: np.ndarray) -> bool:
    """A reset takes the clock back once in a run, and shuffling on every other row."""
    order = np.argsort(ids, kind="stable")
    times = times[order]
    continues = ~changes(ids[order])
    falls_back = continues & (times < np.roll(times, 1)) & (times > np.nanmin(times, initial=np.inf))
    if 3 * falls_back.sum() > continues.sum():
        return True
    return bool(falls_back.any()) and is_one_clock(times)


def is_evenly_spaced(times: np.ndarray) -> bool:
    """Tells a shuffled clock from a column of step lengths, which crowd around their mean."""
    distinct = np.unique(times[np.isfinite(times)]).astype(float)
    if len(distinct) < _LEAST_SPACED or 2 * len(distinct) < len(times):
        return False
    return is_steady(distinct)


def is_steady(times: np.ndarray) -> bool:
    """Whether it rises by about the same on nearly every row."""
    strides = np.diff(times)
    return len(strides) > 0 and bool(
        (_are_near(strides, np.median(strides)) & (strides > 0)).mean() > _EVEN_SHARE
    )


def is_one_clock(times: np.ndarray) -> bool:
    """Whether stretches that each run forward fit into each other's gaps, as they do if sorted by the action."""
    strides = np.diff(np.sort(times).astype(float))
    if not (strides > 0).all() or not is_evenly_spaced(times):
        return False
    # Runs that each kept a slower clock of their own never take the step that they have together.
    return bool(_are_near(np.diff(times.astype(float)), np.median(strides)).mean() > 1 - _EVEN_SHARE)


def _are_near(strides: np.ndarray, usual: float) -> np.ndarray:
    return np.isclose(strides, usual, rtol=_JITTER, atol=0)


def sort_rows(ids: np.ndarray, steps: np.ndarray | None) -> tuple[np.ndarray, bool]:
    """The rows by id and then in order of time, and whether the steps changed their order."""
    order = np.argsort(ids, kind="stable")
    if steps is None or not ((np.diff(steps[order]) < 0) & ~changes(ids[order])[1:]).any():
        return order, False
    keys = np.nan_to_num(steps, nan=np.inf)  # a closing row may have no step
    by_step = np.lexsort((keys, ids))
    # A step that repeats within an id is a restart, and then only the file's order tells episodes apart.
    unique = (changes(ids[by_step]) | changes(keys[by_step])).all()
    return (by_step, True) if unique else (order, False)


def usual_stride(advance: np.ndarray) -> float:
    """How far a counter moves in one step."""
    forward = advance[advance > 0]
    if len(forward) == 0 or forward.min() == 1:
        return 1.0
    return float(np.quantile(forward, 0.5, method="lower"))


def counts_in_sequence(steps: np.ndarray, advance: np.ndarray, may_restart: np.ndarray) -> bool:
    """In a mixed-up file the counter keeps standing still, or falling back to somewhere other than its start."""
    is_start = steps == np.nanmin(steps, initial=np.inf)
    falls_back = (advance <= 0) & ~is_start
    stands_still = (advance == 0) & is_start & ~may_restart
    advancing = (advance > 0).sum()
    return bool(4 * falls_back.sum() <= advancing and stands_still.sum() <= advancing)


def ends_are_scattered(order: np.ndarray, new_id: np.ndarray, ends: np.ndarray) -> bool:
    """Tells shuffled rows from interleaved episodes, whose ends come last."""
    takes_turns = len(np.unique(np.diff(order)[~new_id[1:]])) == 1
    id_index = np.cumsum(new_id) - 1
    ends_once = np.bincount(id_index, ends) == 1
    ends_last = ends[np.append(new_id[1:], True)]
    return bool(not takes_turns and 2 * (ends_once & ~ends_last).sum() > len(ends_once))


def chained(rows: LoggedRows, order: np.ndarray) -> np.ndarray | None:
    """Whether each row starts where the one before it arrived, to the precision of float32."""
    if rows.next_states is None:
        return None
    arrived = rows.next_states.take(order[:-1], axis=0)
    starts = rows.states.take(order[1:], axis=0)
    agrees = np.isclose(arrived, starts, rtol=1e-6) | np.isnan(arrived) | np.isnan(starts)
    return np.append(False, agrees.all(axis=1))
