"""Tells termination from time limits."""

import numpy as np

from torchrl_fe.logs.episodes import Episodes
from torchrl_fe.logs.roles import Roles
from torchrl_fe.logs.rows import Rows
from torchrl_fe.logs.table import Table, option


def find_terminations(table: Table, roles: Roles, rows: Rows, episodes: Episodes) -> tuple[np.ndarray, str]:
    """Where nothing follows, in order of time, and a sentence on how that was decided."""
    closing = rows.closing[episodes.order]

    def flag(role: str) -> np.ndarray:
        # A flag on the final observation belongs to the step that led there.
        flags = rows.flag(role)[episodes.order]
        inherited = np.append((flags & closing & ~episodes.opens & ~episodes.after_gap)[1:], False)
        return (flags | inherited) & ~closing

    if "terminated" in roles:
        return flag("terminated"), f"{roles['terminated'][0]!r} marks termination; other ends are cut-offs"
    if "done" not in roles:
        return np.zeros(len(rows), bool), "no column marks termination, so every end is a cut-off"
    name = roles["done"][0]
    if "truncated" in roles:
        how = f"{name!r} marks termination, except where {roles['truncated'][0]!r} marks a time limit"
        return flag("done") & ~flag("truncated"), how
    return _lone_done(table, name, flag("done"), rows, episodes)


def _lone_done(
    table: Table, name: str, done: np.ndarray, rows: Rows, episodes: Episodes
) -> tuple[np.ndarray, str]:
    """A time limit shows as several episodes that end at the same length, which none exceeds."""
    if not done.any():
        return done, f"{name!r} is never set, so every end is a cut-off"
    longest = int(episodes.elapsed[~rows.closing[episodes.order]].max())
    at_longest = done & (episodes.elapsed == longest)
    if not episodes.in_sequence or at_longest.sum() == done.sum() == 1:
        cause = "it ends only one episode" if episodes.in_sequence else "the rows are not in order of time"
        raise table.error(
            f"cannot tell whether {name!r} marks termination or a time limit, because {cause}; "
            f"pass {option('terminated', name)} or {option('truncated', name)}"
        )
    if at_longest.sum() < 2:
        return done, f"{name!r} marks termination, since the longest episodes have no common length"
    cut = at_longest
    if rows.steps is None:  # an episode that lacks rows may have reached the limit too
        cut = cut | (done & np.isin(episodes.index, episodes.index[episodes.after_gap]))
    how = (
        f"{name!r} is a time limit of {longest} steps in {cut.sum()} episodes and termination in "
        f"{(done & ~cut).sum()}; pass {option('terminated', name)} if it always means termination"
    )
    return done & ~cut, how
