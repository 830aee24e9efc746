"""One file or object of a log: its rows, put into episodes, and the transitions that they make."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.columns.roles import Roles, assign_roles, unused_columns
from torchrl_fe.logs.columns.rows import Rows, read_rows
from torchrl_fe.logs.episodes.boundaries import END_FLAGS, Episodes, find_episodes
from torchrl_fe.logs.episodes.clock import time_steps
from torchrl_fe.logs.formats.opening import open_table
from torchrl_fe.logs.table import Table, option


@dataclass(frozen=True)
class Part:
    table: Table
    roles: Roles
    rows: Rows
    episodes: Episodes


def read_part(source: Any, options: Mapping[str, Any], time_limit: int | None) -> Part:
    with closing(open_table(source)) as table:
        roles = assign_roles(table, options)
        rows = read_rows(table, roles)
        return Part(table, roles, rows, find_episodes(table, roles, rows, time_limit))


def make_transitions(
    part: Part, terminated: np.ndarray, ends: str, max_gap: float | None, is_alone: bool
) -> Transitions:
    """`terminated` is in order of time, and `ends` says how it was decided."""
    table, roles, rows, episodes = part.table, part.roles, part.rows, part.episodes
    arrivals, known = _arrivals(table, roles, rows, episodes)
    final = rows.closing[episodes.order]
    lost = ~final & ~known & ~terminated
    reasons = {
        "final observation of an episode": final,
        "last step of a cut-off episode, with no next state": lost & episodes.closes,
        "step before missing rows, with no next state": lost & ~episodes.closes,
    }
    durations, timing = None, f"every step lasts 1; {option('time')} names a clock"
    if rows.durations is not None:
        durations, timing = rows.durations[episodes.order], f"given by {roles['duration'][0]!r}"
    elif rows.times is not None:
        clock = time_steps(table, roles["time"][0], rows.times, episodes, max_gap)
        durations, timing = clock.durations, clock.how
        if rows.next_states is None:
            reasons |= {reason: where & ~terminated for reason, where in clock.unusable.items()}
    counts = {"padding": table.padding} | {reason: int(where.sum()) for reason, where in reasons.items()}
    dropped = {reason: count for reason, count in counts.items() if count}
    kept = np.flatnonzero(~np.logical_or.reduce(list(reasons.values())))
    if len(kept) == 0:
        why = "; ".join(f"{reason}: {count}" for reason, count in dropped.items())
        raise table.error(
            f"no row makes a transition ({why}); an episode needs two rows, or {option('next_state')}"
        )
    if not episodes.resorted:
        kept = kept[np.argsort(episodes.order[kept], kind="stable")]
    file_rows = episodes.order[kept]
    is_marked = not roles.keys().isdisjoint([*END_FLAGS, "episode", "stream", "start", "step", "time"])
    has_episodes = episodes.in_sequence and (is_marked or final.any() or episodes.time_limit or not is_alone)
    return Transitions(
        rows.states[file_rows],
        rows.actions[file_rows],
        rows.rewards[file_rows] if "reward" in roles else np.zeros(len(kept)),
        arrivals[kept],
        terminated[kept],
        durations=None if durations is None else durations[kept],
        episodes=_numbered_by_appearance(episodes.index[kept]) if has_episodes else None,
        state_names=variable_names(table, roles["state"]),
        action_names=rows.action_names,
        source={
            "file": table.label,
            "format": table.kind,
            "rows": len(rows) + table.padding,
            "columns": roles,
            "ignored": unused_columns(table, roles),
            "order": "sorted by episode and step" if episodes.resorted else "as in the file",
            "next_states": "given" if "next_state" in roles else "from the next row of each episode",
            "ends": ends,
            "durations": timing,
            "dropped": dropped,
        },
    )


def _arrivals(table: Table, roles: Roles, rows: Rows, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
    """The next state of each row in order of time, and whether it is known.

    Where it is not, the row's own state stands in: nothing is ever looked up after a termination.
    """
    order = episodes.order
    known = ~episodes.closes & ~np.append(episodes.after_gap[1:], False)
    if rows.next_states is not None:
        given = rows.next_states[order]
        known = ~np.isnan(given[:, 0])
        holes = order[~known & ~episodes.closes & ~np.roll(rows.closing[order], -1)]
        if len(holes):
            remedy = "only an episode's last step may lack its next state"
            raise table.cell_error(roles["next_state"][0], int(holes.min()), remedy)
        return np.where(known[:, None], given, rows.states[order]), known
    successors = np.where(known, np.roll(order, -1), order)
    # After an end flag in a run of several episodes, one more observation is the next episode's first.
    was_reset = rows.flag(*END_FLAGS)[-1] and episodes.opens.sum() > 1
    if len(rows.states) > len(rows) and not was_reset and not episodes.resorted:
        last = order == len(rows) - 1
        successors[last], known[last] = len(rows), True
    return rows.states[successors], known


def _numbered_by_appearance(episodes: np.ndarray) -> np.ndarray:
    _, first, index = np.unique(episodes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[index]


def variable_names(table: Table, columns: list[str]) -> list[str]:
    widths = {name: cells.width(table, name) for name in columns}
    return [name if widths[name] == 1 else f"{name}_{i}" for name in columns for i in range(widths[name])]
