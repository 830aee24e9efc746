"""Recognises state columns, and pairs each with its next-state column."""

from collections import defaultdict

from torchrl_fe.logs.columns.names import in_numbered_order, is_next, state_parts, words
from torchrl_fe.logs.table import LogTable, listing, option


def usual_states(names: list[str]) -> list[list[str]]:
    """Each family of columns that looks like a state: obs_0, obs_1, ... or state_x, state_v, ..."""
    families: dict[tuple[str, bool, bool], list[str]] = {}
    for name in names:
        stem, variable = state_parts(name)
        if stem and not is_next(name):
            families.setdefault((stem, variable.isdigit(), not variable), []).append(name)
    return [in_numbered_order(family) for family in families.values()]


def find_states(table: LogTable, free: list[str]) -> list[str]:
    """The columns with a state's usual name, or else those that have a next-state twin."""
    families = usual_states(free)
    if len(families) > 1:
        choices = " or ".join(listing(family) for family in families)
        raise table.column_error(f"the state could be {choices}; choose with {option('state')}")
    pairs = _Twins(free)
    states = families[0] if families else [name for name in free if not is_next(name) and pairs.of(name)]
    if len({state_parts(name) for name in states}) < len(states):
        raise table.column_error(f"{listing(states)} repeat a variable; choose with {option('state')}")
    return in_numbered_order(states)


def find_next_states(table: LogTable, states: list[str], free: list[str], whole_state: bool) -> list[str]:
    """The twin of every state column, or none. `whole_state` says that the user left no variable out."""
    pairs = _Twins(free)
    twins = [pairs.of(name) for name in states]
    paired = [name for found in twins for name in found]
    taken = set(paired)
    strays = [name for name in free if is_next(name) and state_parts(name)[0] and name not in taken]
    if not whole_state:
        strays = [] if paired else [name for name in strays if not pairs.has_current(name)]
    if not strays and (not paired or all(len(found) == 1 for found in twins)):
        return paired
    raise table.column_error(
        f"cannot pair the next-state columns {listing(paired + strays)} with the state columns "
        f"{listing(states)}; name them with {option('state')} and {option('next_state')}"
    )


def pair_next_states(states: list[str], next_states: list[str]) -> list[str]:
    """Puts what a pattern matched in the order of the states, if the names show it."""
    for key in (lambda name: state_parts(name)[1], lambda name: "".join(words(name)[-1:])):
        by_key = {key(name): name for name in next_states}
        if len(by_key) == len(next_states) and sorted(by_key) == sorted(map(key, states)):
            return [by_key[key(name)] for name in states]
    return next_states


class _Twins:
    """Columns by the variable that they hold, now and next."""

    def __init__(self, names: list[str]) -> None:
        self._next: dict[str, list[str]] = defaultdict(list)
        self._current: dict[tuple[str | None, str], list[str]] = defaultdict(list)
        for name in names:
            if is_next(name):
                self._next[state_parts(name)[1]].append(name)
            else:
                self._current[state_parts(name)].append(name)

    def of(self, state: str) -> list[str]:
        stem, variable = state_parts(state)
        alike = self._next[variable]
        exact = [name for name in alike if state_parts(name)[0] == stem]
        # obs_0 may go with next_state_0, unless that belongs to a state_0.
        return exact or [name for name in alike if not self.has_current(name, but=state)]

    def has_current(self, next_name: str, but: str = "") -> bool:
        return any(name != but for name in self._current[state_parts(next_name)])
