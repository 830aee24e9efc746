"""How long each step took, from a column of times."""

from dataclasses import dataclass

import numpy as np

from torchrl_fe.logs.columns.rows import LoggedRows
from torchrl_fe.logs.episodes.boundaries import Episodes
from torchrl_fe.logs.episodes.ordering import PAUSE
from torchrl_fe.logs.table import LogTable, option


@dataclass(frozen=True)
class ClockTiming:
    """Every array is in order of time."""

    durations: np.ndarray
    # For each reason, the rows whose successor does not show what one step did.
    unusable: dict[str, np.ndarray]
    how: str


def time_steps(
    table: LogTable, name: str, rows: LoggedRows, episodes: Episodes, max_gap: float | None
) -> ClockTiming:
    """The durations that the column `name` shows. Where it shows none, a step lasts the usual time."""
    assert rows.times is not None
    if not episodes.in_sequence:
        raise table.error(
            f"{name!r} gives no durations, because the rows are not in order of time; pass "
            f"{option('episode')} and {option('step')}, or {option('duration')}"
        )
    spans = np.where(episodes.followed, np.diff(rows.times[episodes.order], append=np.nan), np.nan)
    repeated = spans == 0
    advancing = spans > 0
    if 4 * repeated.sum() > advancing.sum():  # a few are rows written twice; many are a coarse clock
        stuck = rows.origins[episodes.order[np.roll(repeated, 1)]]
        remedy = f"time must advance; if this is the length of a step, pass {option('duration', name)}"
        raise table.cell_error(name, int(stuck.min()), f"so does the row before it, but {remedy}")
    if not advancing.any():
        raise table.error(f"{name!r} never advances within an episode; pass {option('duration')} instead")
    usual = float(np.quantile(spans[advancing], 0.5, method="lower"))
    longest = PAUSE * usual if max_gap is None else max_gap
    paused = spans > longest
    unusable = {
        "step that takes no time": repeated,
        f"step before a pause of over {longest:g}, see {option('max_gap')}": paused,
    }
    how = f"from {name!r}, usually {usual:g}; gamma is per unit of that time"
    return ClockTiming(np.where(advancing & ~paused, spans, usual), unusable, how)
