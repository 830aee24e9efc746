"""Decides which columns of a table serve which role."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from torchrl_fe.logs.columns.names import NameIndex
from torchrl_fe.logs.columns.state_columns import find_next_states, find_states, pair_next_states
from torchrl_fe.logs.columns.usual_names import USUAL_NAMES, usual_actions, usual_columns
from torchrl_fe.logs.table import LogTable, listing, option

Columns = str | int | Sequence[str | int] | None
Roles = dict[str, list[str]]

_SINGLE_COLUMN = ("reward", "terminated", "truncated", "step", "time", "duration")
_MAY_BE_FUNCTIONS = ("reward", "terminated")


class MissingRoles(ValueError):
    """The file is sound, but the user must say what its columns are."""


def assign_roles(table: LogTable, options: Mapping[str, Any], held: Sequence[str] = ()) -> Roles:
    """The columns of each role that the table has. Options come first, then the usual names.

    The `held` columns, of a goal, join the state.
    """
    computed = [role for role in _MAY_BE_FUNCTIONS if callable(options[role])] + ["reward"] * bool(held)
    named = {role: given for role, given in options.items() if given is not None and role not in computed}
    index = NameIndex(table.names)
    roles = {role: _chosen(table, index, role, given) for role, given in named.items()}
    if "reward" in computed:  # a usual column of terminations is still needed, since it ends episodes
        roles["reward"] = []
    _refuse_shared_columns(table, roles)
    if "action" not in roles:
        roles["action"] = usual_actions(table, unused_columns(table, roles))
    for role in USUAL_NAMES:
        if role not in roles and not (role == "stream" and options["episode"] is not None):
            free = [name for name in unused_columns(table, roles) if name not in held]
            roles[role] = usual_columns(table, role, free, roles.get("stream", []) + roles.get("episode", []))
    if "state" not in roles:
        roles["state"] = find_states(table, unused_columns(table, roles))
    if held:
        roles["state"] = list(dict.fromkeys([*roles["state"], *held]))
        _refuse_shared_columns(table, roles)
    missing = [role for role in ("state", "action", "reward") if not roles[role] and role not in computed]
    if missing:
        remedy = ", ".join(option(role) for role in missing)
        if "reward" in missing:
            remedy += (
                f". If no reward was recorded, pass {option('hold', 'COLUMN=VALUE')}, or write a function of the "
                "batched tensors (x, u, next_x) and pass reward=function (--reward file.py:function)"
            )
        if not table.has_header:
            remedy += f". There is no header, so give positions, or {option('names')}"
        problem = (
            f"found no {' or '.join(missing)} column; pass {remedy}. `torchrl-fe inspect` proposes a command"
        )
        raise MissingRoles(str(table.column_error(problem)))
    if "next_state" not in roles:
        whole_state = options["state"] is None
        roles["next_state"] = find_next_states(
            table, roles["state"], unused_columns(table, roles), whole_state
        )
    elif not set(roles["next_state"]) <= set(_as_list(options["next_state"])):
        roles["next_state"] = pair_next_states(roles["state"], roles["next_state"])
    order = dict.fromkeys(["state", "action", "reward", "next_state", *roles])
    return {role: roles[role] for role in order if roles[role]}


def unused_columns(table: LogTable, roles: Roles) -> list[str]:
    """The columns that have no role yet."""
    taken = {name for names in roles.values() for name in names}
    return [name for name in dict.fromkeys(table.names) if name not in taken]


def _as_list(given: Columns) -> list[str]:
    patterns = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str | Integral) and not isinstance(pattern, bool) for pattern in patterns):
        raise ValueError(f"a column option takes a name or a list of names or positions, got {given!r:.80}")
    return [str(pattern) for pattern in patterns if pattern != ""]


def columns_named(table: LogTable, options: Mapping[str, Any]) -> list[str]:
    """Those that the options of `read_log` give a role."""
    index = NameIndex(table.names)
    roles = [
        role
        for role in ("state", "action", "next_state", "episode", "step", "time", "duration")
        if options.get(role)
    ]
    return [name for role in roles for name in _chosen(table, index, role, options[role])]


def one_column(table: LogTable, role: str, given: str) -> str:
    """The column that an option names."""
    found = _chosen(table, NameIndex(table.names), role, given)
    if len(found) != 1:
        raise table.column_error(f"{option(role)} takes one column, but {given!r} matches {listing(found)}")
    return found[0]


def _chosen(table: LogTable, index: NameIndex, role: str, given: Columns) -> list[str]:
    chosen: list[str] = []
    for pattern in _as_list(given):
        is_a_position = pattern.isdecimal() and pattern not in table.names
        found = table.names[int(pattern) :][:1] if is_a_position else index.matching(pattern)
        if not found:
            raise table.column_error(f"no column matches {pattern!r}, given as {option(role)}")
        chosen += found
    if role in _SINGLE_COLUMN and len(chosen) > 1:
        raise table.column_error(f"{option(role)} takes one column, but matches {listing(chosen)}")
    return chosen


def _refuse_shared_columns(table: LogTable, roles: Roles) -> None:
    owners: dict[str, str] = {}
    for role, names in roles.items():
        # The step may also be a state variable, and a variable that never changes is its own next state.
        for name in () if role in ("step", "time", "next_state") else names:
            if name in owners:
                raise table.error(f"{name!r} is given twice, as {option(owners[name])} and {option(role)}")
            owners[name] = role
