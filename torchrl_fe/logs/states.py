"""A file of states to act on."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
from torch import Tensor

from torchrl_fe.logs.columns import cells
from torchrl_fe.logs.columns.names import NameIndex, unit
from torchrl_fe.logs.columns.state_columns import usual_states
from torchrl_fe.logs.columns.totals import refuse_totals
from torchrl_fe.logs.formats.opening import FilePath, open_table
from torchrl_fe.logs.formats.text_files import UNNAMED
from torchrl_fe.logs.formats.text_layout import is_number
from torchrl_fe.logs.table import CUT_OFF, LogTable, listing
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.options import as_count


def read_states(path: FilePath, dimension: int, names: Sequence[str] | None = None) -> Tensor:
    """`[B, dimension]` from an NPY file or any table that a log may be. Text needs no header.

    Columns are found by `names` if they are all there, else by the usual names of states, else the file
    must have exactly `dimension` columns of numbers. No row is left out, so a missing reading is an error.
    """
    dimension = as_count("dimension", dimension)
    names = [names] if isinstance(names, str) else list(names or [])
    if names and len(names) != dimension:
        raise ValueError(f"names needs {dimension} name(s), one for each variable; got {listing(names)}")
    with closing(open_table(path)) as table:
        if CUT_OFF in table.left_out:
            raise table.error("the last line seems to be cut off; remove it, or end it with a line break")
        columns = _state_columns(table, dimension, names)
        if len({len(table.cells(name)) for name in columns}) > 1:
            raise table.error(f"{listing(columns)} differ in length; each needs one row per state")
    states = cells.numbers(table, columns)
    refuse_totals(table, columns, [states])
    cells.refuse_cells(table, columns, np.isnan(states), "a state needs every variable")
    if table.lines is None and len(columns) == 1 and table.cells(columns[0]).shape == (dimension,):
        states = states.reshape(1, dimension)
    if states.shape[1] != dimension:
        wanted = f" ({listing(names)})" if names else ""
        problem = f"a state has {dimension} variable(s){wanted}, but found {states.shape[1]}"
        raise table.column_error(problem) if table.has_header else table.error(problem)
    return as_floats("states", states)


def _state_columns(table: LogTable, dimension: int, names: list[str]) -> list[str]:
    if not table.has_header:
        return table.names
    index = NameIndex(table.names)
    named = [index.same(name) for name in names]
    if named and all(len(found) == 1 for found in named):
        columns = [found[0] for found in named]
        for name, column in zip(names, columns, strict=True):
            _require_same_unit(table, name, column)
        return columns
    families = usual_states(table.names)
    if len(families) == 1:
        return families[0]
    columns = [name for name in table.names if not name.startswith(UNNAMED) and _holds_numbers(table, name)]
    # Going by position must not contradict the names that are there, such as speed_rad_s for speed.
    alike = [set(index.matching(name)) for name in names]
    misplaced = any(found and found.isdisjoint(columns[i : i + 1]) for i, found in enumerate(alike))
    if not columns or (misplaced and len(columns) == dimension):
        wanted = f"named {listing(names)}" if names else "of numbers"
        raise table.column_error(f"expected {dimension} column(s) {wanted}")
    if len(columns) == len(table.names) and any(map(is_number, columns)):
        raise table.error(
            f"the first row, {listing(columns)}, could be a state or a header; put names above the states"
        )
    return columns


def _require_same_unit(table: LogTable, name: str, column: str) -> None:
    found = cells.column_unit(table, column)
    if found and unit(name) and found != unit(name):
        raise table.error(f"{column!r} is in {found!r}, but the state is {name!r}; convert the column")


def _holds_numbers(table: LogTable, name: str) -> bool:
    return cells.labels(table, name)[1] is None
