"""Finds where one episode gives way to the next, and where rows are missing within one."""

from dataclasses import dataclass

import numpy as np

from torchrl_fe.logs.columns.drop_outs import refuse_many
from torchrl_fe.logs.columns.roles import Roles
from torchrl_fe.logs.columns.rows import LoggedRows
from torchrl_fe.logs.episodes import ordering
from torchrl_fe.logs.episodes.ordering import changes, previous
from torchrl_fe.logs.episodes.unused_clocks import ask_unused_clocks
from torchrl_fe.logs.table import LogTable, option

END_FLAGS = ("terminated", "truncated", "done")
# A counter that moves by more strides than this has skipped a row.
_SKIP = 1.5


@dataclass(frozen=True)
class Episodes:
    """Every array is in order of time, one episode after another."""

    # The index into `LoggedRows`.
    order: np.ndarray
    # Whether the row is the first of its episode.
    opens: np.ndarray
    # Whether rows are missing just before this one.
    after_gap: np.ndarray
    # Whether the row only holds its episode's final observation.
    final: np.ndarray
    # Whether the row lacks a reading that its own transition needs.
    incomplete: np.ndarray
    # Whether anything but their places in the file says that each row leads to the next.
    is_confirmed: bool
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
        """Whether the row is the last of its episode."""
        return np.append(self.opens[1:], True)

    @property
    def followed(self) -> np.ndarray:
        """Whether the next row comes one step after this one."""
        return np.append(~(self.opens | self.after_gap)[1:], False)

    @property
    def index(self) -> np.ndarray:
        """The number of each row's episode."""
        return np.cumsum(self.opens) - 1


@dataclass
class _Marks:
    """What the file has said so far about its rows, in order of time."""

    order: np.ndarray
    resorted: bool
    in_sequence: bool
    opens: np.ndarray
    after_gap: np.ndarray
    # How far the step counter moves in one step.
    stride: float = 1.0


def find_episodes(
    table: LogTable, roles: Roles, rows: LoggedRows, time_limit: int | None, given: set[str]
) -> Episodes:
    """Follows the file's marks. `given` are the options passed."""
    marks = _follow_labels(rows)
    order = marks.order
    ended = rows.flag(*END_FLAGS)[order]
    final = _final_observations(table, roles, rows, marks, ended)
    # The final observation comes after the row that carries the end flag.
    marks.opens |= previous(final) | (previous(ended) & ~final)
    lost = _lost_rows(rows, marks)
    if rows.steps is None:
        _follow_gaps(roles, rows, marks, final, lost)
    _require_sequence(table, roles, rows, marks, time_limit)
    if time_limit is not None:
        marks.opens |= _time_limits(marks.opens, lost, time_limit) & ~final

    # An empty list of episodes is the user's word that the rows are one run.
    is_confirmed = (
        not roles.keys().isdisjoint(["step", "time", "next_state"]) or "episode" in given - roles.keys()
    )
    if rows.next_states is None and rows.steps is None and "time" not in given:
        restarts, pauses, clock = ask_unused_clocks(table, roles, rows.origins[order], marks.opens)
        marks.opens |= restarts & ~final
        marks.after_gap |= pauses & ~final
        is_confirmed |= clock is not None
    return Episodes(
        order=order,
        opens=marks.opens,
        after_gap=marks.after_gap & ~marks.opens,
        final=final,
        incomplete=(rows.incomplete | rows.closing)[order] & ~final,
        is_confirmed=is_confirmed,
        elapsed=_elapsed(rows, marks, lost),
        resorted=marks.resorted,
        in_sequence=marks.in_sequence,
        time_limit=time_limit,
    )


def _follow_labels(rows: LoggedRows) -> _Marks:
    """What the ids, the start flags, the step counter and the clock say."""
    ids = np.zeros(len(rows), np.int64) if rows.ids is None else rows.ids
    # A clock that was merely reset must not sort the rows, or it would interleave separate runs.
    mixed_times = rows.steps is None and rows.times is not None and ordering.is_shuffled(ids, rows.times)
    order, resorted = ordering.sort_rows(ids, rows.times if mixed_times else rows.steps)
    closing = rows.closing[order]
    ends = rows.flag(*END_FLAGS)[order] | closing
    new_id = changes(ids[order])
    marks = _Marks(order, resorted, resorted, new_id | rows.flag("start")[order], np.zeros(len(rows), bool))
    if rows.steps is not None:
        steps = rows.steps[order]
        advance = np.where(new_id, np.nan, np.diff(steps, prepend=np.nan))
        marks.in_sequence = ordering.counts_in_sequence(steps, advance, marks.opens | previous(ends))
        marks.stride = ordering.usual_stride(advance)
        marks.opens |= (advance <= 0) | (previous(closing) & (steps == np.nanmin(steps, initial=np.inf)))
        marks.after_gap = advance > _SKIP * marks.stride
    elif not mixed_times:
        resumed = ~new_id & (np.diff(order, prepend=0) != 1)
        interleaved = 2 * resumed.sum() > (~new_id).sum()
        if resumed.any() and not interleaved:  # an id that returns after other episodes has been reused
            chained = ordering.chained(rows, order)
            marks.opens |= resumed if chained is None else resumed & ~chained
        marks.in_sequence = not (interleaved and ordering.ends_are_scattered(order, new_id, ends))
    if rows.times is not None:
        marks.opens |= np.diff(rows.times[order], prepend=np.nan) < 0
    return marks


def _final_observations(
    table: LogTable, roles: Roles, rows: LoggedRows, marks: _Marks, ended: np.ndarray
) -> np.ndarray:
    """An empty action closes an episode. Where the file says that the episode goes on, it is a drop-out."""
    closing = rows.closing[marks.order]
    if not closing.any():
        return closing
    is_paid = ~np.isnan(rows.rewards[marks.order])
    at_end = np.append(marks.opens[1:], True) | ended | previous(ended)
    if "episode" not in roles:
        at_end |= ~is_paid & ~marks.opens
    # Where most episodes end on a step, a paid row without an action is one too.
    ends_on_a_step = (np.append(marks.opens[1:], True) | ended) & ~closing & ~np.append(closing[1:], False)
    if ends_on_a_step.sum() > (closing & at_end).sum():
        at_end &= ~is_paid
    refuse_many(table, roles["action"], rows.origins[marks.order[closing & ~at_end]], len(rows))
    return closing & at_end


def _lost_rows(rows: LoggedRows, marks: _Marks) -> np.ndarray:
    """How many of the table's rows without a place lie between each row and the one before it in time."""
    if not rows.unplaced:
        return np.zeros(len(rows), np.int64)
    unplaced_above = rows.origins[marks.order] - marks.order
    lost = abs(np.diff(unplaced_above, prepend=unplaced_above[0]))
    if marks.resorted:  # only rows that are neighbours in the file too show what lay between them
        lost *= abs(np.diff(marks.order, prepend=0)) == 1
    return lost


def _follow_gaps(roles: Roles, rows: LoggedRows, marks: _Marks, final: np.ndarray, lost: np.ndarray) -> None:
    """Without a counter, a gap shows in the next states, or as lost rows or a header that starts anew."""
    chained = ordering.chained(rows, marks.order)
    if chained is None:
        marks.after_gap = lost > 0
        if rows.restarts.any() and not marks.resorted:
            marks.opens |= changes(np.cumsum(rows.restarts)[marks.order])
    else:
        marks.after_gap = ~chained & ~marks.opens & ~final
        marks.in_sequence = bool(2 * marks.after_gap.sum() <= (~marks.opens).sum())
        if roles.keys().isdisjoint(["episode", "start", "truncated", "done"]):
            marks.opens |= marks.after_gap & (
                lost == 0
            )  # the only trace that a time limit leaves in such a file
    for role in rows.flags.keys() & END_FLAGS:  # an empty flag may have been an end
        marks.after_gap |= previous(np.isnan(rows.flags[role][marks.order])) & ~final


def _require_sequence(
    table: LogTable, roles: Roles, rows: LoggedRows, marks: _Marks, time_limit: int | None
) -> None:
    if marks.in_sequence or (rows.next_states is not None and time_limit is None):
        return
    need = (
        "the file has no next states" if rows.next_states is None else f"{option('time_limit')} counts rows"
    )
    problem = (
        f"the rows are shuffled or mix several episodes, and {need}; name the columns that identify a row "
        f"with {option('episode')} and {option('step')}"
    )
    if "step" in roles:
        problem = (
            f"{roles['step'][0]!r} does not count the steps; if it means something else, pass "
            f"{option('step', '')}. Otherwise {problem}"
        )
    raise table.column_error(problem)


def _time_limits(opens: np.ndarray, lost: np.ndarray, time_limit: int) -> np.ndarray:
    """Where another `time_limit` steps have passed. Empty rows that only separate episodes are no steps."""
    taken = _steps_before(opens, np.zeros_like(lost))
    if (taken[lost > 0] % time_limit).any():
        taken = _steps_before(opens, lost)
    return changes(taken // time_limit)


def _first_rows(opens: np.ndarray) -> np.ndarray:
    return np.maximum.accumulate(np.where(opens, np.arange(len(opens)), 0))


def _steps_before(opens: np.ndarray, lost: np.ndarray) -> np.ndarray:
    positions = np.arange(len(opens))
    if lost.any():
        positions += np.cumsum(lost)
    starts = np.flatnonzero(opens)
    return positions - np.repeat(positions[starts], np.diff(starts, append=len(opens)))


def _elapsed(rows: LoggedRows, marks: _Marks, lost: np.ndarray) -> np.ndarray:
    if rows.steps is None:
        return _steps_before(marks.opens, lost) + 1.0
    steps = rows.steps[marks.order]
    # A counter that restarts also counts the rows that an episode lacks at its start.
    restarts = len(np.unique(steps, equal_nan=False)) < len(steps)
    origin = np.nanmin(steps, initial=np.inf) if restarts else steps[_first_rows(marks.opens)]
    return ((steps - origin) / marks.stride).round() + 1
