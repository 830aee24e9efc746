"""The values of a log's rows, in file order, before they are put into episodes."""

from dataclasses import dataclass, fields, replace

import numpy as np

from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.columns.drop_outs import are_many, too_many
from torchrl_fe.logs.columns.roles import Roles
from torchrl_fe.logs.columns.times import read_times
from torchrl_fe.logs.columns.totals import refuse_totals
from torchrl_fe.logs.columns.usual_names import FLAGS
from torchrl_fe.logs.table import LogTable, listing, option
from torchrl_fe.support.memory import require_memory

# In bytes, for the indices, flags and copies on the way to `Transitions`.
_MEMORY_PER_ROW = 200
_MEMORY_PER_VARIABLE = 48


@dataclass(frozen=True)
class LoggedRows:
    """The rows that have a place in time. A missing reading is NaN."""

    # The table's row. It skips where a row was empty, or lacked its id, step or time.
    origins: np.ndarray
    # One row longer than the rest if the file ends with a final observation.
    states: np.ndarray
    actions: np.ndarray
    action_names: list[str] | None
    rewards: np.ndarray
    next_states: np.ndarray | None
    # Rows with no action and no next state, which may only supply an episode's final observation.
    closing: np.ndarray
    # Rows that lack a reading which their own transition needs.
    incomplete: np.ndarray
    # Those of terminated, truncated, done and start that the file has.
    flags: dict[str, np.ndarray]
    # Whether the header was written again above the row.
    restarts: np.ndarray
    ids: np.ndarray | None
    steps: np.ndarray | None
    times: np.ndarray | None
    durations: np.ndarray | None
    # How many of the table's rows are not among these.
    unplaced: int = 0

    def __len__(self) -> int:
        return len(self.closing)

    def flag(self, *roles: str) -> np.ndarray:
        """Where any of these flags is set."""
        present = [self.flags[role] == 1 for role in roles if role in self.flags]
        return np.logical_or.reduce([np.zeros(len(self), bool), *present])


def read_rows(table: LogTable, roles: Roles) -> LoggedRows:
    """The values of the columns in use."""
    _require_equal_lengths(table, roles)
    count = len(table.cells(roles["action"][0]))
    width = sum(cells.width(table, name) for name in roles["state"] + roles["action"])
    needed = count * (_MEMORY_PER_ROW + _MEMORY_PER_VARIABLE * width)
    require_memory(needed, "cpu", table.label, "use a part of the log")
    states = cells.numbers(table, roles["state"])
    actions, action_names = _actions(table, roles["action"])
    rewards = [cells.numbers(table, roles["reward"])] if "reward" in roles else []
    refuse_totals(table, roles["state"], [states, actions, *rewards])
    next_states = _next_states(table, roles, states) if "next_state" in roles else None
    closing = lacks_all(actions)
    if next_states is not None:
        closing &= lacks_all(next_states)
    flags = {role: cells.flags(table, roles[role][0]) for role in FLAGS if role in roles}
    scalars: dict[str, np.ndarray] = {
        role: _scalars(table, roles[role]) for role in ("reward", "step", "duration") if role in roles
    }
    if "time" in roles:
        scalars["time"] = read_times(table, roles["time"][0])
    if "duration" in roles:
        cells.refuse(table, roles["duration"][0], scalars["duration"] < 0, "a duration cannot be negative")
    id_columns = roles.get("stream", []) + roles.get("episode", [])
    ids = cells.identifiers(table, id_columns) if id_columns else None

    # A final observation needs only its state and its episode.
    missing = {role: np.isnan(values) & ~closing for role, values in (flags | scalars).items()}
    missing["action"] = lacks_any(actions) & ~closing
    missing["state"] = lacks_any(states[:count])
    if ids is not None:
        missing["episode" if "episode" in roles else "stream"] = ids < 0
    rows = LoggedRows(
        origins=np.arange(count),
        states=states,
        actions=_as_given(actions, untyped=table.lines is not None or action_names is not None),
        action_names=action_names,
        rewards=scalars["reward"] if "reward" in roles else np.full(count, np.nan),
        next_states=next_states,
        closing=closing,
        incomplete=np.logical_or.reduce(list(missing.values())),
        flags=flags,
        restarts=np.zeros(count, bool) if table.restarts is None else table.restarts,
        ids=ids,
        steps=scalars["step"].astype(float) if "step" in roles else None,
        times=scalars.get("time"),
        durations=scalars.get("duration"),
    )
    if not rows.incomplete.any():
        return rows
    empty = closing & lacks_all(states[:count]) & ~rows.flag(*FLAGS)
    _refuse_many_drop_outs(table, roles, missing, rows.incomplete, empty)
    placing = [missing[role] for role in ("episode", "stream", "step", "time") if role in missing]
    unplaced = np.logical_or.reduce([empty, *placing])
    if unplaced.all():
        raise table.error("every row is empty, or lacks its episode, step or time; fill them in")
    return _without(rows, unplaced)


def lacks_any(values: np.ndarray) -> np.ndarray:
    """Which of the `[n, k]` rows hold a NaN."""
    missing = np.isnan(values)
    return missing.any(axis=1) if missing.any() else np.zeros(len(values), bool)


def lacks_all(values: np.ndarray) -> np.ndarray:
    """Which of the `[n, k]` rows hold nothing but NaN."""
    missing = np.isnan(values)
    return missing.all(axis=1) if missing.any() else np.zeros(len(values), bool)


def _refuse_many_drop_outs(
    table: LogTable, roles: Roles, missing: dict[str, np.ndarray], incomplete: np.ndarray, empty: np.ndarray
) -> None:
    # A stretch of empty rows is one gap, however long it is.
    within_gap = empty & np.append(False, empty[:-1])
    if not empty.all() and not are_many(int((incomplete & ~within_gap).sum()), len(empty)):
        return
    role = max(missing, key=lambda each: int(missing[each].sum()))
    by_column = {name: lacks_any(cells.labels(table, name)[0]) for name in roles[role]}
    name = max(by_column, key=lambda each: int(by_column[each].sum()))
    rows = np.flatnonzero(missing[role] & by_column[name][: len(empty)])
    raise too_many(
        table, name, rows if len(rows) else missing[role].nonzero()[0], incomplete.sum(), len(empty)
    )


def _without(rows: LoggedRows, unplaced: np.ndarray) -> LoggedRows:
    kept = np.flatnonzero(~unplaced)
    values = {each.name: getattr(rows, each.name) for each in fields(rows)}
    changes = {name: value[kept] for name, value in values.items() if isinstance(value, np.ndarray)}
    if len(rows.states) > len(rows) and not unplaced[-1]:
        changes["states"] = rows.states[np.append(kept, len(rows))]
    flags = {role: flag[kept] for role, flag in rows.flags.items()}
    return replace(rows, **changes, flags=flags, unplaced=int(unplaced.sum()))  # type: ignore[arg-type]


def _next_states(table: LogTable, roles: Roles, states: np.ndarray) -> np.ndarray:
    next_states = cells.numbers(table, roles["next_state"])
    if next_states.shape != states.shape:
        raise table.error(
            f"the state has {states.shape[1]} variable(s) but the next state has {next_states.shape[1]}; "
            f"check {option('state')} and {option('next_state')}"
        )
    return next_states


def _require_equal_lengths(table: LogTable, roles: Roles) -> None:
    if table.lines is not None:
        return
    action = roles["action"][0]
    state = roles["state"][0]
    count = len(table.cells(action))
    has_final_state = "next_state" not in roles and len(table.cells(state)) == count + 1
    for role, names in roles.items():
        for name in names:
            if len(table.cells(name)) != count + (role == "state" and has_final_state):
                raise table.error(
                    f"{name!r} has {len(table.cells(name))} rows but {action!r} has {count}; "
                    "every array in use needs one row per step"
                )


def _actions(table: LogTable, names: list[str]) -> tuple[np.ndarray, list[str] | None]:
    if len(names) > 1:
        return cells.numbers(table, names), None
    actions, words = cells.labels(table, names[0], cells.loose_spelling)
    if words is None:
        return cells.numbers(table, names), None
    if actions.shape[1] > 1 or any(word[0] in "[({" for word in words):
        raise table.error(
            f"{names[0]!r} holds lists such as {listing(words[:1])}; give each number a column of its own"
        )
    return actions, words


def _as_given(actions: np.ndarray, untyped: bool) -> np.ndarray:
    """Text has no types, and an empty cell turns integers into floats; arrays keep their own type."""
    missing = np.isnan(actions)
    if actions.dtype.kind == "f" and (untyped or missing.any()):
        actions = np.where(missing, 0, actions)
        if (actions == actions.round()).all() and abs(actions).max() < 2**53:
            actions = actions.astype(np.int64)
    elif actions.dtype.kind == "b":
        actions = actions.astype(np.int64)
    return actions[:, 0] if actions.shape[1] == 1 else actions


def _scalars(table: LogTable, names: list[str]) -> np.ndarray:
    return cells.single(table, names[0], cells.numbers(table, names))
