"""Puts rows in the order in which they happened, and finds where one episode gives way to the next."""

from dataclasses import dataclass

import numpy as np

from torchrl_fe.logs.columns.roles import Roles
from torchrl_fe.logs.columns.rows import Rows
from torchrl_fe.logs.table import Table, option

END_FLAGS = ("terminated", "truncated", "done")


@dataclass(frozen=True)
class Episodes:
    """Every array is in order of time, one episode after another."""

    # The row of the file.
    order: np.ndarray
    # Whether the row is the first of its episode.
    opens: np.ndarray
    # Whether rows are missing just before this one.
    after_gap: np.ndarray
    # How many steps of the episode have been taken once this row's is.
    elapsed: np.ndarray
    # Whether the step counter changed the order of the rows.
    resorted: bool
    # False if the rows are out of order and nothing restores it, which given next states allow.
    in_sequence: bool
    # The number of steps at which episodes were cut off, if the user gave it.
    time_limit: int | None

    @property
    def closes(self) -> np.ndarray:
        return np.append(self.opens[1:], True)

    @property
    def index(self) -> np.ndarray:
        return np.cumsum(self.opens) - 1


def find_episodes(table: Table, roles: Roles, rows: Rows, time_limit: int | None) -> Episodes:
    ids = np.zeros(len(rows), np.int64) if rows.ids is None else rows.ids
    # A clock that was merely reset must not sort the rows, or it would interleave separate runs.
    mixed_times = rows.steps is None and rows.times is not None and _is_shuffled(ids, rows.times)
    order, resorted = _order(ids, rows.times if mixed_times else rows.steps)
    closing, ended = rows.closing[order], rows.flag(*END_FLAGS)[order]
    new_id = _changes(ids[order])
    chained = _chained(rows, order)
    opens = new_id | rows.flag("start")[order]
    after_gap = np.zeros(len(rows), bool)
    if rows.steps is not None:
        steps = rows.steps[order]
        advance = np.where(new_id, np.nan, np.diff(steps, prepend=np.nan))
        stride = _stride(advance)
        opens |= (advance <= 0) | (_previous(closing) & (steps == np.nanmin(steps, initial=np.inf)))
        after_gap = advance > 1.5 * stride
        in_sequence = _counts_in_sequence(steps, advance)
    elif mixed_times:
        in_sequence = resorted
    else:
        resumed = ~new_id & (np.diff(order, prepend=0) != 1)
        interleaved = 2 * resumed.sum() > (~new_id).sum()
        if not interleaved:  # an id that returns after other episodes has been reused
            opens |= resumed if chained is None else resumed & ~chained
        in_sequence = not (interleaved and _ends_are_scattered(order, new_id, ended | closing))
    if rows.times is not None:
        opens |= np.diff(rows.times[order], prepend=np.nan) < 0
    _refuse_missing_actions(table, roles, rows, order, opens, ended)
    # The final observation comes after the row that carries the end flag.
    opens |= _previous(closing) | (_previous(ended) & ~closing)
    if chained is not None and rows.steps is None:
        after_gap = ~chained & ~opens & ~closing
        in_sequence = 2 * after_gap.sum() <= (~opens).sum()
        if roles.keys().isdisjoint(["episode", "start", "truncated", "done"]):
            opens |= after_gap  # the only trace that a time limit leaves in such a file
    if not in_sequence and rows.next_states is None:
        raise table.column_error(
            "the rows are shuffled or mix several episodes, and the file has no next states; name the "
            f"columns that identify a row with {option('episode')} and {option('step')}"
        )
    if time_limit is not None and in_sequence:
        opens |= ((np.arange(len(rows)) - _first_rows(opens)) % time_limit == 0) & ~closing
    first = _first_rows(opens)
    elapsed = np.arange(len(rows)) - first + 1.0
    if rows.steps is not None:
        # A counter that restarts also counts the rows that an episode lacks at its start.
        restarts = len(np.unique(steps, equal_nan=False)) < len(steps)
        origin = np.nanmin(steps, initial=np.inf) if restarts else steps[first]
        elapsed = ((steps - origin) / stride).round() + 1
    return Episodes(order, opens, after_gap & ~opens, elapsed, resorted, bool(in_sequence), time_limit)


def _first_rows(opens: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(np.where(opens, np.arange(len(opens)), 0))


def _is_shuffled(ids: np.ndarray, times: np.ndarray) -> bool:
    """A reset takes the clock back once in a run, and shuffling on every other row."""
    order = np.argsort(ids, kind="stable")
    times, continues = times[order], ~_changes(ids[order])
    falls_back = continues & (times < np.roll(times, 1)) & (times > np.nanmin(times, initial=np.inf))
    return bool(3 * falls_back.sum() > continues.sum())


def _order(ids: np.ndarray, steps: np.ndarray | None) -> tuple[np.ndarray, bool]:
    order = np.argsort(ids, kind="stable")
    if steps is None or not ((np.diff(steps[order]) < 0) & ~_changes(ids[order])[1:]).any():
        return order, False
    keys = np.nan_to_num(steps, nan=np.inf)  # a closing row may have no step
    by_step = np.lexsort((keys, ids))
    # A step that repeats within an id is a restart, and then only the file's order tells episodes apart.
    unique = (_changes(ids[by_step]) | _changes(keys[by_step])).all()
    return (by_step, True) if unique else (order, False)


def _stride(advance: np.ndarray) -> float:
    forward = advance[advance > 0]
    return (
        1.0 if len(forward) == 0 or forward.min() == 1 else float(np.quantile(forward, 0.5, method="lower"))
    )


def _counts_in_sequence(steps: np.ndarray, advance: np.ndarray) -> bool:
    """In a mixed-up file the counter keeps falling back to somewhere other than its start."""
    falls_back = (advance <= 0) & (steps > np.nanmin(steps, initial=np.inf))
    return bool(4 * falls_back.sum() <= (advance > 0).sum())


def _ends_are_scattered(order: np.ndarray, new_id: np.ndarray, ends: np.ndarray) -> bool:
    """Tells shuffled rows from interleaved episodes, whose ends come last."""
    takes_turns = len(np.unique(np.diff(order)[~new_id[1:]])) == 1
    id_index = np.cumsum(new_id) - 1
    ends_once = np.bincount(id_index, ends) == 1
    ends_last = ends[np.append(new_id[1:], True)]
    return bool(not takes_turns and 2 * (ends_once & ~ends_last).sum() > len(ends_once))


def _chained(rows: Rows, order: np.ndarray) -> np.ndarray | None:
    """Whether each row starts where the one before it arrived, to the precision of float32."""
    if rows.next_states is None:
        return None
    arrived, starts = rows.next_states[order[:-1]], rows.states[order[1:]]
    return np.append(False, (np.isclose(arrived, starts, rtol=1e-6) | np.isnan(arrived)).all(axis=1))


def _refuse_missing_actions(
    table: Table, roles: Roles, rows: Rows, order: np.ndarray, opens: np.ndarray, ended: np.ndarray
) -> None:
    """An empty action closes an episode. Where the file says that the episode goes on, it is a hole."""
    at_end = np.append(opens[1:], True) | ended | _previous(ended)
    if "episode" not in roles:
        at_end |= np.isnan(rows.rewards[order]) & ~opens
    holes = order[rows.closing[order] & ~at_end]
    if len(holes):
        remedy = "only the row after an episode's last step may lack an action"
        raise table.cell_error(roles["action"][0], int(holes.min()), remedy)


def _changes(values: np.ndarray) -> np.ndarray:
    return np.append(True, values[1:] != values[:-1])


def _previous(flags: np.ndarray) -> np.ndarray:
    return np.append(False, flags[:-1])
