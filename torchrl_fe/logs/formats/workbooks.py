"""Excel workbooks. A sheet is read as the text that it would be saved as, so titles and units work alike."""

import csv
import dataclasses
import io
from contextlib import closing
from pathlib import Path
from typing import Any

from torchrl_fe.logs.formats.stored import reading
from torchrl_fe.logs.formats.text_files import text_table
from torchrl_fe.logs.formats.text_layout import MAYBE_THOUSANDS
from torchrl_fe.logs.table import Table, listing, option
from torchrl_fe.support.memory import require_memory

_MEMORY_PER_BYTE = 50  # of the file, which is compressed
_NOTES = 0.1  # a sheet with under this share of the numbers of the fullest one holds notes or settings


def read_workbook(path: Path, sheet: str | None, is_named: bool) -> Table:
    """The sheet that was named, or the only one with a log's worth of numbers."""
    import openpyxl

    require_memory(_MEMORY_PER_BYTE * path.stat().st_size, "cpu", str(path), "save a shorter log")
    with (
        reading(f"{path}: the workbook"),
        path.open("rb") as file,
        closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
    ):
        titles = book.sheetnames
        sheets = {each.title: _rows(each) for each in book.worksheets if sheet in (None, each.title)}
    counts = {
        title: sum(isinstance(cell, int | float) for row in rows for cell in row)
        for title, rows in sheets.items()
    }
    full = [title for title, count in counts.items() if count >= _NOTES * max(counts.values())]
    if len(full) != 1:
        raise ValueError(f"{path}: choose one of the sheets {listing(full or titles)} with {option('sheet')}")
    rows = sheets[full[0]]
    filled = {column for row in rows for column, cell in enumerate(row) if cell is not None}
    columns = range(min(filled, default=0), max(filled, default=0) + 1)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerows(
        [_spelled(row[column] if column < len(row) else None) for column in columns] for row in rows
    )
    table = text_table(f"{path}, sheet {full[0]!r}", text.getvalue().encode(), is_named)
    return dataclasses.replace(table, kind="Excel")


def _rows(sheet: Any) -> list[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state a wrong size
    return list(sheet.iter_rows(values_only=True))


def _spelled(cell: Any) -> str:
    if isinstance(cell, float):  # a fourth decimal shows that the point does not separate thousands
        return repr(cell) + "0" * bool(MAYBE_THOUSANDS.fullmatch(repr(cell)))
    if hasattr(cell, "total_seconds"):
        return _spelled(cell.total_seconds())
    return "" if cell is None else " ".join(str(cell).split())
