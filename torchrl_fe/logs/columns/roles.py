"""Decides which columns of a table serve which role."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.columns.names import NameIndex, in_numbered_order, plain, unit, words
from torchrl_fe.logs.columns.state_columns import find_next_states, find_states, pair_next_states
from torchrl_fe.logs.table import Table, listing, option

Columns = str | int | Sequence[str | int] | None
Roles = dict[str, list[str]]

# For each role, groups of usual names. A later group counts only if no earlier one is in the file.
_USUAL_NAMES = {
    "reward": ["reward rewards rew rews"],
    "terminated": [
        "terminated terminateds termination terminations",
        "terminal terminals isterminal absorbing",
    ],
    "truncated": ["truncated truncateds truncation truncations", "timeout timeouts timelimittruncated"],
    "done": ["done dones isdone", "episodeterminals episodeend episodeends"],
    "start": ["episodestart episodestarts isfirst isinit"],
    "episode": [
        "episodeid episodeids episodeindex episodeidx",
        "episode episodes episodenumber episodenum episodeno ep epid epsid",
        "trajectory trajectoryid traj trajid trajids",
    ],
    "stream": ["envid envids envindex envidx env", "workerid runid"],
    "step": [
        "episodestep stepinepisode transitionnumber",
        "step stepid stepindex stepidx stepnumber stepnum stepcount",
    ],
}
# These may mean something else (T a temperature, timestep a duration), so their values must agree.
_POSSIBLE_COUNTERS = ("steps", "timestep", "timesteps", "t", "time")
# "Env (C)" is a temperature and "Ep (J)" an energy.
_POSSIBLE_IDS = ("env", "ep")
_ACTION_STEMS = ("action", "actions", "act", "acts")
# Of a counter's strides. The rest may be missing rows.
_EVEN_SHARE = 0.75
_SINGLE_COLUMN = ("reward", "terminated", "truncated", "step", "time", "duration")
_MAY_BE_FUNCTIONS = ("reward", "terminated")


class MissingRoles(ValueError):
    """The file is sound, but the user must say what its columns are."""


def assign_roles(table: Table, options: Mapping[str, Any], held: Sequence[str] = ()) -> Roles:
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
        roles["action"] = _usual_actions(table, unused_columns(table, roles))
    for role in _USUAL_NAMES:
        if role not in roles and not (role == "stream" and options["episode"] is not None):
            roles[role] = _usual(table, role, unused_columns(table, roles))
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
    if options["step"] is None and not roles["step"]:
        free = unused_columns(table, roles)
        candidates = (name for usual in _POSSIBLE_COUNTERS for name in free if plain(name) == usual)
        roles["step"] = [name for name in candidates if _counts_evenly(table.cells(name))][:1]
    order = dict.fromkeys(["state", "action", "reward", "next_state", *roles])
    return {role: roles[role] for role in order if roles[role]}


def unused_columns(table: Table, roles: Roles) -> list[str]:
    """The columns that have no role yet."""
    taken = {name for names in roles.values() for name in names}
    return [name for name in dict.fromkeys(table.names) if name not in taken]


def _as_list(given: Columns) -> list[str]:
    patterns = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str | Integral) and not isinstance(pattern, bool) for pattern in patterns):
        raise ValueError(f"a column option takes a name or a list of names or positions, got {given!r:.80}")
    return [str(pattern) for pattern in patterns if pattern != ""]


def columns_named(table: Table, options: Mapping[str, Any]) -> list[str]:
    """Those that the options of `read_log` give a role."""
    index = NameIndex(table.names)
    roles = [
        role
        for role in ("state", "action", "next_state", "episode", "step", "time", "duration")
        if options.get(role)
    ]
    return [name for role in roles for name in _chosen(table, index, role, options[role])]


def one_column(table: Table, role: str, given: str) -> str:
    """The column that an option names."""
    found = _chosen(table, NameIndex(table.names), role, given)
    if len(found) != 1:
        raise table.column_error(f"{option(role)} takes one column, but {given!r} matches {listing(found)}")
    return found[0]


def _chosen(table: Table, index: NameIndex, role: str, given: Columns) -> list[str]:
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


def _refuse_shared_columns(table: Table, roles: Roles) -> None:
    owners: dict[str, str] = {}
    for role, names in roles.items():
        # The step may also be a state variable, and a variable that never changes is its own next state.
        for name in () if role in ("step", "time", "next_state") else names:
            if name in owners:
                raise table.error(f"{name!r} is given twice, as {option(owners[name])} and {option(role)}")
            owners[name] = role


def _usual(table: Table, role: str, free: list[str]) -> list[str]:
    for group in _USUAL_NAMES[role]:
        found = [name for name in free if plain(name) in group.split() and _suits(table, role, name)]
        if len(found) > 1 and role != "stream":
            remedy = f"choose with {option(role)}" if role not in ("done", "start") else "keep only one"
            raise table.column_error(f"{listing(found)} could each be the {role} column; {remedy}")
        if found:
            return found
    return []


def _suits(table: Table, role: str, name: str) -> bool:
    """Whether the cells agree with a usual name that often means something else."""
    if role == "step":  # a recipe has steps too, such as "heat" and "cool"
        values, labels = cells.labels(table, name)
        return labels is None and (len(values) == 1 or not (values == values[0]).all())
    if plain(name) in _POSSIBLE_IDS:
        values, _ = cells.labels(table, name)
        is_fraction = values != values.round()
        is_fraction &= np.isfinite(values)
        is_measured = is_fraction.any() and (values[1:] != values[:-1]).sum() > len(values) / 2
        return unit(name) is None and not is_measured and not (role == "stream" and is_fraction.any())
    return True


def _usual_actions(table: Table, free: list[str]) -> list[str]:
    found = [name for name in free if plain(name).rstrip("0123456789") in _ACTION_STEMS]
    kinds = {(words(name)[0], len(words(name))) for name in found}
    if len(kinds) > 1 or len({plain(name) for name in found}) < len(found):
        raise table.column_error(f"{listing(found)} could each be the action; choose with {option('action')}")
    return in_numbered_order(found)


def _counts_evenly(column: np.ndarray) -> bool:
    if column.dtype.kind not in "iuf" or column.ndim != 1:
        return False
    values = np.unique(column[np.isfinite(column)]).astype(float)
    if len(values) < 2:
        return False
    strides = np.diff(values)
    is_even = np.isclose(strides, strides.min(), rtol=1e-3).mean() >= _EVEN_SHARE
    return values[0] in (0, strides[0]) and bool(is_even)
