"""Recognises rows that were shuffled, or that take turns between several systems."""

import numpy as np

from torchrl_fe.logs.columns.roles import Roles, unused_columns
from torchrl_fe.logs.columns.rows import Rows
from torchrl_fe.logs.table import Table, option

# The tests below are statistical, and need this many pairs of rows. More than the most add nothing.
_LEAST_PAIRS = 200
_MOST_PAIRS = 4000
_MOST_COLUMNS = 8
# In standard errors. Doubt lets a log pass, so it takes less to see a sequence than to miss one.
_SOME_SIGN = 3.5
_CLEAR_SIGN = 8
_MOST_SYSTEMS = 64
# The step from a system's last row, as a share of that from the row above.
_FAR_NEARER = 0.5


def refuse_shuffled_rows(table: Table, rows: Rows, order: np.ndarray, linked: np.ndarray) -> None:
    """Refuses rows whose columns depend on each other, while nothing depends on the row before."""
    pairs = np.flatnonzero(linked)
    pairs = pairs[:: 1 + len(pairs) // _MOST_PAIRS]
    if len(pairs) < _LEAST_PAIRS or (rows.actions == rows.actions[0]).all():  # then no choice depends on it
        return
    now = order[pairs]
    states = list(rows.states[now, :_MOST_COLUMNS].T)
    causes = [*states, *rows.actions.reshape(len(rows), -1)[now, :_MOST_COLUMNS].T, rows.rewards[now]]
    following = rows.states[order[pairs + 1], :_MOST_COLUMNS].T
    moving = [each for each in following if len(np.unique(each)) > 1]
    if not moving or any(_dependence(cause, each) > _SOME_SIGN for cause in causes for each in moving):
        return
    if any(
        _dependence(state, each) > _CLEAR_SIGN for state in states for each in causes if each is not state
    ):
        raise table.error(
            "no state depends on the row before it, so the rows seem shuffled; put them in order of time, or name "
            f"the column that gives it with {option('step')} or {option('time')}. If the states are really drawn "
            f"afresh, pass {option('episode', '')}"
        )


def _dependence(cause: np.ndarray, effect: np.ndarray) -> float:
    """In standard errors: whether rows with a similar cause have a similar effect, in any way at all."""
    ties = np.random.default_rng(0).random(len(cause))
    ranks = np.searchsorted(np.sort(effect), effect)[np.lexsort((ties, cause))].astype(float)
    ranks -= ranks.mean()
    if not ranks.any():
        return 0.0
    trend = abs(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1])
    likeness = ranks[1:] @ ranks[:-1] / (ranks @ ranks)
    return float(max(trend, likeness) * np.sqrt(len(ranks)))


def refuse_rows_in_turns(table: Table, roles: Roles, rows: Rows, order: np.ndarray) -> None:
    """Refuses rows that continue the last one with the same label in an unused column, and not the one above."""
    early = order[:_MOST_PAIRS]
    if table.peek is None or len(early) < _LEAST_PAIRS / 4:
        return
    import pandas as pd

    states = rows.states[early].astype(float)
    actions = rows.actions.reshape(len(rows), -1)[early, 0]
    from_above = np.nanmedian(abs(np.diff(states, axis=0)), axis=0)
    for name in unused_columns(table, roles) if from_above.any() else ():
        try:
            labels, seen = pd.factorize(table.peek(name, rows.origins[early].max() + 1)[rows.origins[early]])
        except (ValueError, TypeError):  # a column that is not in use may hold anything
            continue
        if not 1 < len(seen) <= min(_MOST_SYSTEMS, len(early) / 10) or (np.diff(labels) != 0).mean() < 0.4:
            continue
        grouped = np.argsort(labels, kind="stable")
        same = np.diff(labels[grouped]) == 0
        if not np.diff(actions[grouped])[same].any():  # it only shows the action, as a relay's lamp does
            continue
        from_own = np.nanmedian(abs(np.diff(states[grouped], axis=0))[same], axis=0)
        if (from_own <= _FAR_NEARER * from_above)[from_above > 0].all():
            raise table.error(
                f"the rows take turns between the systems that {name!r} names; pass {option('episode', name)}"
            )
