"""The values of a log's rows, in file order, before they are put into episodes."""

from dataclasses import dataclass

import numpy as np

from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.columns.roles import Roles
from torchrl_fe.logs.table import Table, listing, option
from torchrl_fe.memory import require_memory

_MEMORY_PER_ROW = 200
_MEMORY_PER_VARIABLE = 48


@dataclass(frozen=True)
class Rows:
    # One row longer than the rest if the file ends with a final observation.
    states: np.ndarray
    actions: np.ndarray
    action_names: list[str] | None
    # NaN where the file has none.
    rewards: np.ndarray
    next_states: np.ndarray | None
    # Rows without an action, which only supply an episode's final observation.
    closing: np.ndarray
    # Those of terminated, truncated, done and start that the file has.
    flags: dict[str, np.ndarray]
    ids: np.ndarray | None
    steps: np.ndarray | None
    times: np.ndarray | None
    durations: np.ndarray | None

    def __len__(self) -> int:
        return len(self.closing)

    def flag(self, *roles: str) -> np.ndarray:
        """Where any of these flags is set."""
        present = [self.flags[role] for role in roles if role in self.flags]
        return np.logical_or.reduce([np.zeros(len(self), bool), *present])


def read_rows(table: Table, roles: Roles) -> Rows:
    _require_equal_lengths(table, roles)
    width = sum(cells.width(table, name) for name in roles["state"] + roles["action"])
    needed = len(table.cells(roles["action"][0])) * (_MEMORY_PER_ROW + _MEMORY_PER_VARIABLE * width)
    require_memory(needed, "cpu", table.label, "use a part of the log")
    actions, action_names = _actions(table, roles["action"])
    closing = np.isnan(actions).all(axis=1)
    cells.require_finite(table, roles["action"], actions, ~closing)
    states = cells.numbers(table, roles["state"])
    cells.require_finite(table, roles["state"], states, np.ones(len(states), bool))
    next_states = None
    if "next_state" in roles:
        next_states = cells.numbers(table, roles["next_state"])
        if next_states.shape != states.shape:
            raise table.error(
                f"the state has {states.shape[1]} variable(s) but the next state has {next_states.shape[1]}; "
                f"check {option('state')} and {option('next_state')}"
            )
        arrives = ~np.isnan(next_states).all(axis=1)
        cells.require_finite(table, roles["next_state"], next_states, arrives)
        cells.refuse(table, roles["action"][0], closing & arrives, "a row with a next state needs an action")
    flag_roles = [role for role in ("terminated", "truncated", "done", "start") if role in roles]
    id_columns = roles.get("stream", []) + roles.get("episode", [])
    return Rows(
        states=states,
        actions=_as_given(actions, closing, untyped=table.lines is not None or action_names is not None),
        action_names=action_names,
        rewards=_scalars(table, roles["reward"], ~closing)
        if "reward" in roles
        else np.full(len(closing), np.nan),
        next_states=next_states,
        closing=closing,
        flags={role: cells.flags(table, roles[role][0], ~closing) for role in flag_roles},
        ids=cells.identifiers(table, id_columns) if id_columns else None,
        steps=_scalars(table, roles["step"], ~closing).astype(float) if "step" in roles else None,
        times=cells.times(table, roles["time"][0], ~closing) if "time" in roles else None,
        durations=_durations(table, roles["duration"], ~closing) if "duration" in roles else None,
    )


def _require_equal_lengths(table: Table, roles: Roles) -> None:
    if table.lines is not None:
        return
    action, state = roles["action"][0], roles["state"][0]
    count = len(table.cells(action))
    has_final_state = "next_state" not in roles and len(table.cells(state)) == count + 1
    for role, names in roles.items():
        for name in names:
            if len(table.cells(name)) != count + (role == "state" and has_final_state):
                raise table.error(
                    f"{name!r} has {len(table.cells(name))} rows but {action!r} has {count}; "
                    "every array in use needs one row per step"
                )


def _actions(table: Table, names: list[str]) -> tuple[np.ndarray, list[str] | None]:
    if len(names) > 1:
        return cells.numbers(table, names), None
    actions, words = cells.labels(table, names[0], cells.loose_spelling)
    if words and (actions.shape[1] > 1 or any(word[0] in "[({" for word in words)):
        raise table.error(
            f"{names[0]!r} holds lists such as {listing(words[:1])}; give each number a column of its own"
        )
    return actions, words


def _as_given(actions: np.ndarray, closing: np.ndarray, untyped: bool) -> np.ndarray:
    """Text has no types, and an empty cell turns integers into floats; arrays keep their own type."""
    if actions.dtype.kind == "f" and (untyped or closing.any()):
        actions = np.where(closing[:, None], 0, actions)
        if (actions == actions.round()).all() and abs(actions).max() < 2**53:
            actions = actions.astype(np.int64)
    elif actions.dtype.kind == "b":
        actions = actions.astype(np.int64)
    return actions[:, 0] if actions.shape[1] == 1 else actions


def _durations(table: Table, names: list[str], needed: np.ndarray) -> np.ndarray:
    durations = _scalars(table, names, needed)
    cells.refuse(table, names[0], durations < 0, "a duration cannot be negative")
    return durations


def _scalars(table: Table, names: list[str], needed: np.ndarray) -> np.ndarray:
    values = cells.numbers(table, names)
    cells.require_finite(table, names, values, needed)
    return cells.single(table, names[0], values)
