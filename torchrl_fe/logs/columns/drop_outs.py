"""Missing readings: a few cost their own transitions, and many are an error."""

from collections.abc import Sequence

import numpy as np

from torchrl_fe.logs.table import LogTable

# Past this share of the rows, a column is probably sampled more slowly, or is the wrong one.
_MOST_SHARE = 0.1
# So that a short log may have drop-outs too.
_ALWAYS_FEW = 5


def are_many(count: int, rows: int) -> bool:
    """Whether so many drop-outs are more than bad luck."""
    return count == rows or count > max(_ALWAYS_FEW, _MOST_SHARE * rows)


def too_many(table: LogTable, name: str, missing: np.ndarray, count: int, rows: int) -> ValueError:
    """The error for `count` drop-outs, which names the first row where the column `name` is `missing`."""
    return table.cell_error(
        name,
        int(missing.min()),
        f"{count} of {rows} rows lack a reading, too many to drop; fill them in, or use other columns",
    )


def refuse_many(table: LogTable, names: Sequence[str], missing: np.ndarray, rows: int) -> None:
    """Refuses a log in which these rows of the table, if they are many, lack the columns `names`."""
    if are_many(len(missing), rows):
        raise too_many(table, names[0], missing, len(missing), rows)
