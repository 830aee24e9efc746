"""pandas objects as tables. A cell may hold a list of numbers."""

from collections.abc import Callable
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from torchrl_fe.logs.formats.stored import Refusal, reading, unmasked
from torchrl_fe.logs.table import LogTable

if TYPE_CHECKING:
    import pandas as pd


def frame_table(frame: "pd.DataFrame") -> LogTable:
    """The frame's columns, and those levels of its index that have names."""
    levels = [
        (name, frame.index.get_level_values(position))
        for position, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]
    labelled: list[tuple[Any, Any]] = [*levels, *frame.items()]
    names = ["/".join(map(str, name)) if isinstance(name, tuple) else str(name) for name, _ in labelled]
    columns = dict(zip(names, (values for _, values in labelled), strict=True))
    return series_table("DataFrame", "DataFrame", names, columns.__getitem__)


def series_table(
    label: str, kind: str, names: list[str], values: Callable[[str], Any], **details: Any
) -> LogTable:
    """A table whose columns are whatever pandas can make a Series of."""

    @cache
    def load(name: str) -> np.ndarray:
        with reading(f"{label}: column {name!r:.80}"):
            return as_cells(values(name), table.place)

    def peek(name: str, rows: int) -> np.ndarray:
        return as_cells(list(islice(values(name), rows)))

    table = LogTable(label, kind, names, load, peek=peek, **details)
    return table


def as_cells(values: Any, place: Callable[[int], str] = "row {}".format) -> np.ndarray:
    """Numbers with NaN where a cell is missing, or else text."""
    import pandas as pd

    series = pd.Series(values)
    if series.dtype.kind == "m":
        series = series.dt.total_seconds()
    cells = series.to_numpy()
    if cells.dtype.kind in "biuf":
        return cells
    cells = series.to_numpy(object)
    missing = series.isna().to_numpy()
    if any(isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) for cell in cells):
        return _stacked(cells, missing, place)
    return np.array(["" if gone else str(cell) for cell, gone in zip(cells, missing, strict=True)], object)


def _stacked(cells: np.ndarray, missing: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    vectors = {row: np.atleast_1d(unmasked(cells[row])) for row in np.flatnonzero(~missing).tolist()}
    vectors = {row: vector for row, vector in vectors.items() if vector.size}
    if not vectors:
        return np.full(len(cells), np.nan)
    shape = next(iter(vectors.values())).shape
    for row, vector in vectors.items():
        if vector.shape != shape:
            raise Refusal(
                f"has {vector.size} value(s) in {place(row)} but {np.prod(shape)} above; "
                "every list must have the same length"
            )
    present = np.array(list(vectors.values()))
    if present.dtype.kind not in "biuf":
        present = present.astype(str).astype(object)
    if len(present) == len(cells):
        return present
    stacked = np.full((len(cells), *shape), np.nan, np.promote_types(present.dtype, np.float32))
    stacked[list(vectors)] = present
    return stacked
