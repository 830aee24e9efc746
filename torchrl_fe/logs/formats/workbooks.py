"""Excel workbooks. A sheet is read as the text that it would be saved as, so titles and units work alike."""

import csv
import dataclasses
import datetime
import io
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_fe.logs.formats.stored import reading
from torchrl_fe.logs.formats.text_files import text_table
from torchrl_fe.logs.formats.text_layout import MAYBE_THOUSANDS
from torchrl_fe.logs.table import LogTable, listing, option
from torchrl_fe.support.memory import require_memory

_MEMORY_PER_BYTE = 100  # of the file, which is compressed
_NOTES = 0.1  # a sheet with under this share of the numbers of the fullest one holds notes or settings
_UNCALCULATED = "#UNCALCULATED!"
_LIBRARIES_VERSION = 124519  # of the calculation, which XlsxWriter and openpyxl both claim
_FIRST_REAL_YEAR = 1905  # an earlier date is a time that has run past 24 hours

Grid = list[list[Any]]


def read_workbook(path: Path, sheet: str | None, is_named: bool) -> LogTable:
    """The sheet that was named, or the only one with a log's worth of numbers."""
    import openpyxl

    require_memory(_MEMORY_PER_BYTE * path.stat().st_size, "cpu", str(path), "save a shorter log")
    with reading(f"{path}: the workbook"), path.open("rb") as file:
        book = openpyxl.load_workbook(file)
        chosen = [each for each in book.worksheets if sheet in (None, each.title)]
        sheets = {each.title: [list(row) for row in each.values] for each in chosen}
        formulas = {
            each.title: [cell for row in each.rows for cell in row if cell.data_type == "f"]
            for each in chosen
        }
        if any(formulas.values()):
            saved = openpyxl.load_workbook(file, data_only=True)
            for title, cells in formulas.items():
                _put_results(sheets[title], cells, saved[title])
    counts = {
        title: sum(isinstance(cell, int | float) for row in rows for cell in row)
        for title, rows in sheets.items()
    }
    full = [title for title, count in counts.items() if count >= _NOTES * max(counts.values())]
    if len(full) != 1:
        raise ValueError(
            f"{path}: choose one of the sheets {listing(full or book.sheetnames)} with {option('sheet')}"
        )
    rows = sheets[full[0]]
    _unmerge(rows, sorted(each.bounds for each in book[full[0]].merged_cells.ranges))
    filled = {column for row in rows for column, cell in enumerate(row) if cell is not None}
    columns = slice(min(filled, default=0), max(filled, default=0) + 1)
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerows([_spelled(cell, book.epoch) for cell in row[columns]] for row in rows)
    table = text_table(f"{path}, sheet {full[0]!r}", text.getvalue().encode(), is_named)

    def load(name: str) -> np.ndarray:
        cells = table.load(name)
        if cells.dtype.kind == "O" and (cells == _UNCALCULATED).any():
            raise table.error(
                f"{name!r} holds formulas that were never calculated; open the workbook and save it again"
            )
        return cells

    return dataclasses.replace(table, kind="Excel", load=load)


def _put_results(rows: Grid, formulas: list[Any], saved: Any) -> None:
    """A program that writes formulas and cannot calculate them saves nothing, or 0, for every one."""
    results = [saved[cell.coordinate].value for cell in formulas]
    if not any(results) and (results[0] is None or saved.parent.calculation.calcId == _LIBRARIES_VERSION):
        results = [_UNCALCULATED] * len(results)
    for cell, result in zip(formulas, results, strict=True):
        rows[cell.row - 1][cell.column - 1] = result


def _unmerge(rows: Grid, ranges: list[tuple[int, int, int, int]]) -> None:
    """A value fills its cells. A name over several columns numbers them, unless they have names of their own below."""
    groups: dict[int, list[range]] = {}
    for left, top, right, bottom in ranges:
        value = rows[top - 1][left - 1]
        if left < right and isinstance(value, str):
            groups.setdefault(top - 1, []).append(range(left - 1, right))
        else:
            for row in rows[top - 1 : bottom]:
                row[left - 1 : right] = [value] * (right - left + 1)
    for index, spans in groups.items():
        names = rows[index]
        spanned = {column for span in spans for column in span}
        is_full = all(
            isinstance(name, str) or column in spanned for column, name in _above_cells(rows, index)
        )
        if (
            is_full and sum(name is not None for name in names) > 1 and index + 1 < len(rows)
        ):  # and so is no title
            _name_the_columns(names, rows[index + 1], spans)


def _above_cells(rows: Grid, index: int) -> list[tuple[int, Any]]:
    """The cells of a row that have a filled one below them, with their columns."""
    below = rows[min(index + 1, len(rows) - 1)]
    return [(column, cell) for column, cell in enumerate(rows[index]) if below[column] is not None]


def _name_the_columns(names: list[Any], below: list[Any], spans: list[range]) -> None:
    parts = {column: span for span in spans for column in span}
    own = [below[column] for column in parts]
    has_units = any(
        cell not in (None, names[column]) for column, cell in enumerate(below) if column not in parts
    )
    if has_units or not all(isinstance(name, str) for name in own):
        names[:] = [
            f"{names[parts[column][0]]} {parts[column].index(column)}" if column in parts else name
            for column, name in enumerate(names)
        ]
        return
    for column, name in enumerate(names):
        if column not in parts:
            below[column] = name
        elif len(set(own)) < len(own):
            below[column] = f"{names[parts[column][0]]}/{below[column]}"
    names[:] = [None] * len(names)


def _spelled(cell: Any, epoch: datetime.datetime) -> str:
    if isinstance(cell, float):  # a fourth decimal shows that the point does not separate thousands
        return repr(cell) + "0" * bool(MAYBE_THOUSANDS.fullmatch(repr(cell)))
    if isinstance(cell, datetime.timedelta):
        return _spelled(cell.total_seconds(), epoch)
    if isinstance(cell, datetime.datetime) and cell.year < _FIRST_REAL_YEAR:
        from openpyxl.utils.datetime import to_excel

        return f"{24 * int(to_excel(cell, epoch)) + cell.hour}:{cell:%M:%S.%f}"
    return "" if cell is None else " ".join(str(cell).split())
