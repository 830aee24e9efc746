"""One file or object of a log: its rows, put into episodes, and the transitions that they make."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_fe.logs.columns.cells import variable_names
from torchrl_fe.logs.columns.drop_outs import refuse_many
from torchrl_fe.logs.columns.roles import Roles, assign_roles, one_column, unused_columns
from torchrl_fe.logs.columns.rows import LoggedRows, lacks_any, read_rows
from torchrl_fe.logs.episodes.boundaries import END_FLAGS, Episodes, find_episodes
from torchrl_fe.logs.episodes.clock import time_steps
from torchrl_fe.logs.episodes.holding import Goals
from torchrl_fe.logs.episodes.ordering import in_order
from torchrl_fe.logs.recording import UNCONFIRMED_ORDER, Recording
from torchrl_fe.logs.table import FINAL_OBSERVATION, LogTable, option

_DROP_OUT = "row with a missing reading"


@dataclass(frozen=True)
class Part:
    """What one file gives, before the ends of its episodes are judged together with the other files'."""

    table: LogTable
    roles: Roles
    rows: LoggedRows
    episodes: Episodes
    goals: Goals  # by the table's own names

    def axis_of(self, column: str) -> int:
        """Its place in the state."""
        names = variable_names(self.table, self.roles["state"])
        if column not in names:
            raise self.table.error(f"{column!r} holds several numbers, but {option('hold')} takes one")
        return names.index(column)


def read_part(opened: LogTable, options: Mapping[str, Any], time_limit: int | None, hold: Goals) -> Part:
    """Reads one table, and closes it. `options` are the column options of `read_log`."""
    with closing(opened) as table:
        goals: Goals = {
            one_column(table, "hold", name): one_column(table, "hold", goal)
            if isinstance(goal, str)
            else goal
            for name, goal in hold.items()
        }
        roles = assign_roles(
            table, options, [*goals, *(goal for goal in goals.values() if isinstance(goal, str))]
        )
        rows = read_rows(table, roles)
        given = {role for role, columns in options.items() if columns is not None}
        return Part(table, roles, rows, find_episodes(table, roles, rows, time_limit, given), goals)


def make_transitions(
    part: Part, terminated: np.ndarray, ends: str, max_gap: float | None, is_alone: bool
) -> Recording:
    """The part's transitions. `terminated` is in order of time, and `ends` says how it was decided."""
    table = part.table
    roles = part.roles
    rows = part.rows
    episodes = part.episodes
    arrivals, known = _arrivals(part)
    lost = ~known & ~terminated
    # A row counts under the first reason that applies to it.
    reasons = {
        FINAL_OBSERVATION: episodes.final,
        _DROP_OUT: episodes.incomplete | (lost & ~episodes.closes & (rows.next_states is not None)),
        "last step of a cut-off episode, with no next state": lost & episodes.closes,
        "step before missing rows, with no next state": lost,
    }
    durations = None
    timing = f"every step lasts 1; {option('time')} names a clock"
    if rows.durations is not None:
        durations = rows.durations[episodes.order]
        timing = f"given by {roles['duration'][0]!r}"
    elif rows.times is not None:
        clock = time_steps(table, roles["time"][0], rows, episodes, max_gap)
        durations = clock.durations
        timing = clock.how
        if rows.next_states is None:
            reasons |= {reason: where & ~terminated for reason, where in clock.unusable.items()}
    kept, dropped = _sift(part, reasons)
    file_rows = episodes.order[kept]
    if not episodes.resorted and (file_rows[1:] < file_rows[:-1]).any():  # episodes that take turns
        kept = kept[np.argsort(file_rows)]
        file_rows = episodes.order[kept]
    is_marked = not roles.keys().isdisjoint([*END_FLAGS, "episode", "stream", "start", "step", "time"])
    is_divided = (
        episodes.final.any() or episodes.time_limit or (rows.next_states is None and episodes.opens[1:].any())
    )
    has_episodes = episodes.in_sequence and (is_marked or is_divided or not is_alone)
    order = "as in the file" if episodes.is_confirmed else UNCONFIRMED_ORDER
    order = "sorted by episode and step" if episodes.resorted else order
    return Recording(
        in_order(rows.states, file_rows),
        rows.actions.take(file_rows, axis=0),
        rows.rewards[file_rows] if "reward" in roles else np.zeros(len(kept)),
        in_order(arrivals, kept),
        terminated[kept],
        durations=None if durations is None else durations[kept],
        episodes=_numbered_by_appearance(episodes.index[kept]) if has_episodes else None,
        state_names=variable_names(table, roles["state"]),
        action_names=rows.action_names,
        source={
            "file": table.label,
            "format": table.kind,
            "rows": len(kept) + sum(dropped.values()),
            "columns": roles,
            "ignored": unused_columns(table, roles),
            "order": order,
            "next_states": "given" if "next_state" in roles else "from the next row of each episode",
            "ends": ends,
            "durations": timing,
            "dropped": dropped,
        },
    )


def _sift(part: Part, reasons: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, int]]:
    """The rows that make a transition, and how many do not for each reason."""
    counts = Counter(part.table.left_out)
    counts[_DROP_OUT] += part.rows.unplaced
    usable = np.ones(len(part.rows), bool)
    for reason, where in reasons.items():
        counts[reason] += int(np.count_nonzero(where & usable))
        usable &= ~where
    dropped = {reason: count for reason, count in counts.items() if count}
    if not usable.any():
        why = "; ".join(f"{reason}: {count}" for reason, count in dropped.items())
        raise part.table.error(
            f"no row makes a transition ({why}); an episode needs two rows, or {option('next_state')}"
        )
    return np.flatnonzero(usable), dropped


def _arrivals(part: Part) -> tuple[np.ndarray, np.ndarray]:
    """The next state of each row in order of time, and whether it is known.

    Where it is not, the row's own state stands in: nothing is ever looked up after a termination.
    """
    rows = part.rows
    episodes = part.episodes
    order = episodes.order
    if rows.next_states is not None:
        arrivals = rows.next_states.take(order, axis=0)
        known = ~lacks_any(arrivals)
        holes = order[~known & ~episodes.closes & ~np.roll(episodes.final, -1)]
        refuse_many(part.table, part.roles["next_state"], rows.origins[holes], len(rows))
    else:
        known = episodes.followed
        successors = np.roll(order, -1)
        # After an end flag in a run of several episodes, one more observation is the next episode's first.
        was_reset = rows.flag(*END_FLAGS)[-1] and episodes.opens.sum() > 1
        if len(rows.states) > len(rows) and not was_reset and not episodes.resorted:
            last = order == len(rows) - 1
            successors[last] = len(rows)
            known[last] = True
        arrivals = rows.states.take(successors, axis=0)
        known &= ~lacks_any(arrivals)
    unknown = np.flatnonzero(~known)
    arrivals[unknown] = rows.states[order[unknown]]
    return arrivals, known


def _numbered_by_appearance(episodes: np.ndarray) -> np.ndarray:
    if (np.diff(episodes) >= 0).all():
        return np.cumsum(np.diff(episodes, prepend=episodes[0]) > 0)
    _, first, index = np.unique(episodes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[index]
