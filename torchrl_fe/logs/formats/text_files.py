"""CSV, TSV and other delimited text, parsed by pandas."""

import csv
import io
import re
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from torchrl_fe.logs.formats.text_layout import MAYBE_THOUSANDS, WHITESPACE, Layout, find_layout
from torchrl_fe.logs.formats.text_lines import Body, find_body
from torchrl_fe.logs.table import LogTable, one_line
from torchrl_fe.support.memory import require_memory

if TYPE_CHECKING:
    import pandas as pd

UNNAMED = "Unnamed: "  # as pandas calls a column without a name
# The layout is taken from this many lines.
_SAMPLE_LINES = 500
# The parser keeps two pointers for each cell, beside its value.
_MEMORY_PER_CELL = 24
_HUNDREDS = re.compile(r"[-+]?\d{3}")


def text_table(label: str, content: bytes, is_named: bool = False) -> LogTable:
    """The table that delimited text in UTF-8 holds."""
    if not content or content.isspace():
        raise ValueError(f"{label}: the file has no rows of numbers")
    try:
        layout = find_layout([line.decode() for line in islice(io.BytesIO(content), _SAMPLE_LINES)], is_named)
        body = find_body(label, content, layout)
    except csv.Error as error:
        raise ValueError(f"{label}: the table is damaged ({one_line(error)})") from None
    frame = _parse(label, body, layout)
    header = layout.header or [str(position) for position in range(body.width)]
    names = []
    positions = {}
    for position, name in enumerate(header[: body.width]):
        if not (name and layout.header) and frame[position].isna().all():
            continue  # left by a separator at the end of each line
        names.append(name or f"{UNNAMED}{position}")
        positions[names[-1]] = position

    @cache
    def texts() -> "pd.DataFrame":
        return _parse(label, body, layout, dtype=str)

    def spelled(name: str) -> np.ndarray:
        return texts()[positions[name]].fillna("").to_numpy(object)

    @cache
    def load(name: str) -> np.ndarray:
        cells = frame[positions[name]].to_numpy()
        if not layout.shows_decimals and _may_hold_thousands(cells):
            _refuse_thousands(table, name, spelled(name), layout)
        return cells

    table = LogTable(
        label,
        "delimited text",
        names,
        load,
        body.lines,
        has_header=layout.header is not None,
        decimal=layout.decimal,
        spelled=spelled,
        peek=lambda name, rows: frame[positions[name]].iloc[:rows].to_numpy(),
        units=dict(zip(header, layout.units, strict=False)),
        restarts=body.restarts,
        left_out=body.left_out,
    )
    return table


def _parse(label: str, body: Body, layout: Layout, **options: Any) -> "pd.DataFrame":
    import pandas as pd

    # From pandas 3.1 floats are always read exactly, and asking for it is deprecated.
    if tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1):
        options["float_precision"] = "round_trip"
    # Rows are filled up to the widest, so the table can be far larger than the file.
    require_memory(_MEMORY_PER_CELL * body.width * len(body.lines), "cpu", label, "use a part of the file")
    try:
        frame = pd.read_csv(
            body.open(),
            sep=r"\s+" if layout.separator == WHITESPACE else layout.separator,
            decimal=layout.decimal,
            header=None,
            names=range(body.width),
            skip_blank_lines=False,  # those that are left stand for missing rows
            skipinitialspace=True,
            keep_default_na=False,  # "None" may be the name of an action
            na_values=["", "nan", "NaN"],
            low_memory=False,
            **options,
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise ValueError(f"{label}: the table is damaged ({one_line(error)})") from None
    if frame.empty:
        raise ValueError(f"{label}: the file has no rows of numbers")
    if len(frame) != len(body.lines):
        raise ValueError(f"{label}: the table is damaged, since its quotes do not pair up")
    return frame


def _may_hold_thousands(cells: np.ndarray) -> bool:
    return cells.dtype.kind == "f" and not (abs(cells) >= 1000).any()


def _refuse_thousands(table: LogTable, name: str, texts: np.ndarray, layout: Layout) -> None:
    """Nothing in the file shows that the mark in 1.002 is a decimal mark, and something speaks against it."""
    distinct = {text.strip() for text in set(texts)}
    marked = {text for text in distinct if layout.decimal in text}
    if not marked or not all(map(MAYBE_THOUSANDS.fullmatch, marked)):
        return
    # Where semicolons separate cells, a point usually separates thousands.
    if (layout.separator, layout.decimal) == (";", ".") or any(map(_HUNDREDS.fullmatch, distinct)):
        row = next(row for row, text in enumerate(texts) if text.strip() in marked)
        raise table.error(
            f"{table.place(row)}, column {name!r} holds {texts[row]!r}, in which {layout.decimal!r} may mark "
            "decimals or thousands; save the file without thousands separators, or with a fourth decimal"
        )
