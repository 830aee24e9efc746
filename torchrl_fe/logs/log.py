"""A log file to `Transitions`."""

import numpy as np

from torchrl_fe.checks import Device
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.logs import cells
from torchrl_fe.logs.endings import find_terminations
from torchrl_fe.logs.episodes import END_FLAGS, Episodes, find_episodes
from torchrl_fe.logs.formats import FilePath, read_table
from torchrl_fe.logs.roles import Columns, Roles, assign_roles, unused_columns
from torchrl_fe.logs.rows import Rows, read_rows
from torchrl_fe.logs.table import Table, option


def read_log(
    path: FilePath,
    *,
    state: Columns = None,
    action: Columns = None,
    reward: Columns = None,
    next_state: Columns = None,
    terminated: Columns = None,
    truncated: Columns = None,
    episode: Columns = None,
    step: Columns = None,
    device: Device = None,
) -> Transitions:
    """Reads a CSV, TSV or NPZ log. The result's `source` says how the file was understood.

    Columns with usual names need no options. Each option takes a name, a glob (`"joint_*"`), a prefix or
    a list of these; an empty list says that no column has that role.

    Args:
        state: the state before the action.
        action: numbers or words. A row with an empty action holds an episode's final observation.
        reward: what the step paid.
        next_state: the state after the action; without it, the state in the episode's next row.
        terminated: true where nothing follows. A column named here is believed, whatever it is called.
        truncated: true where an episode was cut off, as by a time limit.
        episode: the column or columns that identify an episode.
        step: a counter, which orders the rows and shows restarts and missing rows.
        device: where to keep the log; the CPU by default.
    """
    table = read_table(path)
    options = {
        "state": state,
        "action": action,
        "reward": reward,
        "next_state": next_state,
        "terminated": terminated,
        "truncated": truncated,
        "episode": episode,
        "step": step,
    }
    return _transitions(table, assign_roles(table, options), device)


def _transitions(table: Table, roles: Roles, device: Device) -> Transitions:
    rows = read_rows(table, roles)
    episodes = find_episodes(table, roles, rows)
    terminated, ends = find_terminations(table, roles, rows, episodes)
    arrivals, known = _arrivals(table, roles, rows, episodes)
    closing = rows.closing[episodes.order]
    lost = ~closing & ~known & ~terminated
    counts = {
        "final observation of an episode": closing.sum(),
        "last step of a cut-off episode, with no next state": (lost & episodes.closes).sum(),
        "step before missing rows, with no next state": (lost & ~episodes.closes).sum(),
    }
    dropped = {reason: int(count) for reason, count in counts.items() if count}
    kept = np.flatnonzero(~closing & ~lost)
    if len(kept) == 0:
        reasons = "; ".join(f"{reason}: {count}" for reason, count in dropped.items())
        raise table.error(
            f"no row makes a transition ({reasons}); an episode needs two rows, or {option('next_state')}"
        )
    if not episodes.resorted:
        kept = kept[np.argsort(episodes.order[kept], kind="stable")]
    file_rows = episodes.order[kept]
    marks_episodes = not roles.keys().isdisjoint([*END_FLAGS, "episode", "stream", "start", "step"])
    has_episodes = episodes.in_sequence and (marks_episodes or closing.any())
    return Transitions(
        rows.states[file_rows],
        rows.actions[file_rows],
        rows.rewards[file_rows],
        arrivals[kept],
        terminated[kept],
        episodes=_numbered_by_appearance(episodes.index[kept]) if has_episodes else None,
        state_names=_state_names(table, roles["state"]),
        action_names=rows.action_names,
        source={
            "file": table.label,
            "rows": len(rows),
            "columns": roles,
            "ignored": unused_columns(table, roles),
            "order": "sorted by episode and step" if episodes.resorted else "as in the file",
            "next_states": "given" if "next_state" in roles else "from the next row of each episode",
            "ends": ends,
            "dropped": dropped,
        },
        device=device,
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


def _state_names(table: Table, columns: list[str]) -> list[str]:
    widths = {name: cells.width(table, name) for name in columns}
    return [name if widths[name] == 1 else f"{name}_{i}" for name in columns for i in range(widths[name])]
