"""Finds the separator, the decimal mark and the header of a table from its first lines."""

import csv
import re
from dataclasses import dataclass

WHITESPACE = r"\s+"
_SEPARATORS = ("\t", ";", ",", "|")
_NUMBER = re.compile(r"[-+\u2212]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal: str
    header: list[str] | None
    rows_above_data: int
    width: int


def find_layout(lines: list[str]) -> Layout:
    separator, rows = _split(lines)
    header, start = _header(rows)
    width = max(map(len, [header or [], *rows[start:]]))
    return Layout(separator, _decimal_mark(rows[start:], separator), header, start, width)


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _split(lines: list[str]) -> tuple[str, list[list[str]]]:
    """The right separator is the one that sets the most numbers free."""
    splits = {separator: _rows(lines, separator) for separator in _SEPARATORS}
    numbers = {key: sum(is_number(cell) for row in rows for cell in row) for key, rows in splits.items()}
    best = max(numbers, key=lambda separator: numbers[separator])
    if numbers[best]:
        return best, splits[best]
    return WHITESPACE, _rows([" ".join(line.split()) for line in lines], " ")


def _rows(lines: list[str], separator: str) -> list[list[str]]:
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows]


def _header(rows: list[list[str]]) -> tuple[list[str] | None, int]:
    """The column names, if there are any, and the row where the data starts."""
    sizes = [sum(map(bool, row)) for row in rows]
    words = [sum(bool(cell) and not is_number(cell) for cell in row) for row in rows]
    data = [index for index in range(len(rows)) if sizes[index] > words[index]]
    if not data:
        return None, len(rows)
    first = rows[data[0]]
    # pandas numbers the columns of a DataFrame without names. Among whole numbers, that row is just data.
    counting = [str(position) for position in range(len(first))]
    among_floats = any("." in cell for index in data for cell in rows[index])
    is_first = not any(sizes[: data[0]])
    if (
        is_first
        and len(first) > 1
        and (first == ["", *counting[:-1]] or (first == counting and among_floats))
    ):
        return first, data[0] + 1
    # The header has more words than the titles and notes above it and than the data below it.
    typical = data[len(data) // 2]
    best = max(range(typical + 1), key=lambda index: words[index])
    is_wide = 2 * sizes[best] > sizes[typical] or (len(rows[best]) > 1 and words[best] > 1)
    if is_wide and words[best] > words[typical] and (best <= data[0] or words[best] > 1):
        has_units = data[0] == best + 2  # a row without numbers between the names and the data
        return rows[best], best + 1 + has_units
    return None, data[0]


def _decimal_mark(rows: list[list[str]], separator: str) -> str:
    numbers = [cell for row in rows for cell in row if is_number(cell)]
    with_comma = [cell for cell in numbers if "," in cell]
    if separator != ";":  # 1,234 may be a thousand, so it proves nothing
        with_comma = [cell for cell in with_comma if not _MAYBE_THOUSANDS.fullmatch(cell)]
    return "," if len(with_comma) > sum("." in cell for cell in numbers) else "."
