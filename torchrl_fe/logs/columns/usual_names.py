"""Finds the columns that have a role by their names alone, if their cells agree."""

import numpy as np

from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.columns.names import in_numbered_order, plain, unit, words
from torchrl_fe.logs.table import LogTable, listing, option

# For each role, groups of usual names. A later group counts only if no earlier one is in the file.
USUAL_NAMES = {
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
        *("steps", "timestep", "timesteps", "t", "time"),
    ],
}
FLAGS = ("terminated", "truncated", "done", "start")
# These often mean something else: a reference to follow, an energy, a temperature, a duration.
_POSSIBLE_IDS = ("env", "ep", "trajectory", "traj")
_POSSIBLE_COUNTERS = ("steps", "timestep", "timesteps", "t", "time")
_ACTION_STEMS = ("action", "actions", "act", "acts")
_EVEN_SHARE = 0.75  # of a counter's strides; the rest may be missing rows


def usual_columns(table: LogTable, role: str, free: list[str], ids: list[str]) -> list[str]:
    """Among the `free` ones. `ids` are the columns that identify an episode, as far as they are known."""
    for group in USUAL_NAMES[role]:
        found = [
            name for name in free if plain(name) in group.split() and _suits(table, role, name, free, ids)
        ]
        if len(found) > 1 and role != "stream":
            remedy = f"choose with {option(role)}" if role not in ("done", "start") else "keep only one"
            raise table.column_error(f"{listing(found)} could each be the {role} column; {remedy}")
        if found:
            return found
    return []


def usual_actions(table: LogTable, free: list[str]) -> list[str]:
    """Among the `free` columns."""
    found = [name for name in free if plain(name).rstrip("0123456789") in _ACTION_STEMS]
    kinds = {(words(name)[0], len(words(name))) for name in found}
    if len(kinds) > 1 or len({plain(name) for name in found}) < len(found):
        raise table.column_error(f"{listing(found)} could each be the action; choose with {option('action')}")
    return in_numbered_order(found)


def _suits(table: LogTable, role: str, name: str, free: list[str], ids: list[str]) -> bool:
    if role in FLAGS:
        return cells.holds_flags(table, name) and (unit(name) is None or not cells.holds_amounts(table, name))
    if role == "step":
        return _counts_steps(table, name, ids)
    if plain(name) in _POSSIBLE_IDS:
        return unit(name) is None and _is_an_id(table, name, free)
    return True


def _is_an_id(table: LogTable, name: str, free: list[str]) -> bool:
    """An id keeps its rows together, or takes its turn. A signal comes back to a value at any time."""
    values = cells.labels(table, name)[0][:, 0]
    values = values[values == values]
    if (values != values.round()).any():
        return False
    order = np.argsort(values, kind="stable")
    strides = np.diff(order)[np.diff(values[order]) == 0]
    if not len(strides):
        return len(values) < 3
    counters = " ".join(USUAL_NAMES["step"]).split()
    return strides.max() <= 2 * np.median(strides) or any(
        plain(other) in counters and 2 * len(np.unique(table.cells(other).astype(str))) <= len(values)
        for other in free
    )


def _counts_steps(table: LogTable, name: str, ids: list[str]) -> bool:
    """A recipe has steps too, such as "heat" and "cool", or 1 and 2 for many rows each."""
    is_doubtful = plain(name) in _POSSIBLE_COUNTERS
    if is_doubtful and table.cells(name).dtype.kind not in "iuf":
        return False
    values, labels = cells.labels(table, name)
    if labels is not None or values.shape[1] != 1:
        return False
    values = values[:, 0].astype(float)
    distinct = np.unique(values[values == values])
    if len(distinct) < 2:
        return len(values) == 1 and not is_doubtful
    strides = np.diff(distinct)
    is_even = np.isclose(strides, strides.min(), rtol=1e-3).mean() >= _EVEN_SHARE
    if is_doubtful and not (is_even and distinct[0] in (0, strides[0])):
        return False
    # Rows that are in order show it by rising, or starting again. Others need the step to tell them apart.
    advances = np.diff(values)
    restarts = (advances < 0) & (values[1:] == distinct[0])
    if ((advances > 0) | restarts).mean() >= _EVEN_SHARE:
        return True
    if not is_even or distinct[0] < 0:
        return False
    episodes = cells.identifiers(table, ids) if ids else np.zeros(len(values))
    is_distinct = len(
        np.unique(np.column_stack([episodes[: len(values)], values]), axis=0)
    ) >= _EVEN_SHARE * len(values)
    return is_distinct or (not is_doubtful and (np.diff(values) != 0).mean() > 1 - _EVEN_SHARE)
