"""Finds the separator, the decimal mark and the header of a table from its first lines."""

import csv
import re
from dataclasses import dataclass
from itertools import pairwise

WHITESPACE = " "
# What people and programs write for a reading that they do not have.
MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null"}
# Not a spreadsheet's error, such as #N/A or #DIV/0!, nor a label such as #12.
COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|\d)")
# With either mark, 1.002 may be about one or about a thousand.
MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_SEPARATORS = ("\t", ";", ",", "|")
_GROUP = re.compile(r"0\d\d(\.\d*)?")  # as follows a thousands separator
_CLOCK = re.compile(r"time|date|step|milli|^t\b", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\u2212]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """How a table is written."""

    separator: str
    decimal: str
    # Whether a number such as 0.5 shows that the marks in this file do not separate thousands.
    shows_decimals: bool
    header: list[str] | None
    # The row of units below the header, if there is one.
    units: list[str]
    lines_above_data: int


def find_layout(lines: list[str], is_named: bool = False) -> Layout:
    """The layout of the table that starts with these lines. The caller may have names for all its columns."""
    separator, rows = _split(lines)
    header_line, start = _find_header(rows)
    header = None
    units: list[str] = []
    if header_line is not None:
        header = _names(rows[header_line], max(map(len, rows[start:]), default=0))
        if start < len(rows) and _word_count(rows[start]) and not _number_count(rows[start]):
            units = [] if _is_comment(rows[start]) else rows[start]
            start += 1
        body = [row for row in rows[start:] if _number_count(row)]
        width = filled_width(body[len(body) // 2]) if body else 0
        named = header[: filled_width(header)]
        if width > len(header) and (is_named or _are_first_columns(named, body, separator)):
            header = named + [str(position) for position in range(len(named), width)]
    numbers = [cell for row in rows[start:] if not _is_comment(row) for cell in row if is_number(cell)]
    marked = [cell for cell in numbers if "." in cell or "," in cell]
    shows_decimals = not all(map(MAYBE_THOUSANDS.fullmatch, marked))
    return Layout(separator, _decimal_mark(marked, separator), shows_decimals, header, units, start)


def is_number(cell: str) -> bool:
    """Whether the cell is a number, with either decimal mark."""
    return _NUMBER.fullmatch(cell) is not None


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line, without their quotes and padding."""
    line = " ".join(line.split()) if separator == WHITESPACE else line.rstrip("\r\n")
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def filled_width(cells: list[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    return max((position + 1 for position, cell in enumerate(cells) if cell), default=0)


def _split(lines: list[str]) -> tuple[str, list[list[str]]]:
    """The right separator is the one that sets the most numbers free."""
    # The first stands for a single column too.
    present = [each for each in _SEPARATORS if each == _SEPARATORS[0] or any(each in line for line in lines)]
    splits = {separator: [split_line(line, separator) for line in lines] for separator in present}
    numbers = {separator: sum(map(_number_count, rows)) for separator, rows in splits.items()}
    best = max(numbers, key=lambda separator: numbers[separator])
    if numbers[best]:
        return best, splits[best]
    return WHITESPACE, [split_line(line, WHITESPACE) for line in lines]


def _is_comment(row: list[str]) -> bool:
    return bool(row and COMMENT.match(row[0]))


def _number_count(row: list[str]) -> int:
    return 0 if _is_comment(row) else sum(map(is_number, row))


def _word_count(row: list[str]) -> int:
    return sum(cell != "#" and cell.casefold() not in MISSING and not is_number(cell) for cell in row)


def _find_header(rows: list[list[str]]) -> tuple[int | None, int]:
    """The row of column names, if there is one, and the first row below it."""
    with_numbers = [index for index, row in enumerate(rows) if _number_count(row)]
    if not with_numbers:
        return None, len(rows)
    first = with_numbers[0]
    if _is_numbered_header(rows, first):
        return first, first + 1
    start = _first_data_row(rows, with_numbers)
    width = len(rows[start])
    typical = with_numbers[len(with_numbers) // 2]

    def rank(index: int) -> tuple[float, bool]:
        """The header has more words than titles and units, though a sentence may have more still."""
        return min(_word_count(rows[index]), width), not _is_comment(rows[index])

    fitting = [index for index in range(start) if _word_count(rows[index]) <= width]
    for candidates in (fitting, range(start)):
        best = max(candidates, key=rank, default=start)
        words = _word_count(rows[best])
        is_wide = 2 * sum(map(bool, rows[best])) > filled_width(rows[start]) or words > 1
        is_sentence = _is_comment(rows[best]) and abs(words - width) > 1
        is_data = _number_count(rows[best]) >= _number_count(rows[typical])  # with a remark beside it
        has_one_bad_cell = words == 1 and sum("." in cell and is_number(cell) for cell in rows[best]) > 1
        if (
            is_wide
            and not (is_sentence or is_data or has_one_bad_cell)
            and words > _word_count(rows[start])
            and (best <= first or words > 1)
        ):
            return best, best + 1
    # Rows of missing readings count, or a file of states would lose its alignment.
    while first and len(rows[first - 1]) == width and not _word_count(rows[first - 1]):
        first -= 1
    return None, first


def _is_numbered_header(rows: list[list[str]], index: int) -> bool:
    """pandas numbers the columns of a DataFrame without names. Among whole numbers, that row is just data."""
    row = rows[index]
    if len(row) < 2 or any(map(any, rows[:index])):
        return False
    counting = [str(position) for position in range(len(row))]
    among_floats = any("." in cell for each in rows for cell in each)
    return row == ["", *counting[:-1]] or (row == counting and among_floats)


def _first_data_row(rows: list[list[str]], with_numbers: list[int]) -> int:
    """Settings such as `seed,42` hold numbers too, but do not look like the rows further down."""
    typical = with_numbers[len(with_numbers) // 2]
    usual_words = _word_count(rows[typical])
    usual_numbers = _number_count(rows[typical])

    def is_data(row: list[str]) -> bool:
        if _word_count(row) == 0:
            return _number_count(row) > 0
        return _word_count(row) <= usual_words and 2 * _number_count(row) > usual_numbers

    for index in with_numbers:
        if index == typical:
            break
        is_named = index > 0 and _word_count(rows[index - 1]) >= len(rows[index]) > 1
        if is_data(rows[index]) and (is_named or is_data(rows[index + 1])):
            return index
    return typical


def _names(header: list[str], width: int) -> list[str]:
    """numpy.savetxt puts '# ' before the header. Over a column of its own, '#' heads the row numbers."""
    names = [header[0].removeprefix("#").strip(), *header[1:]]
    return names[1:] if header[0] == "#" and filled_width(names) > width else names


def _are_first_columns(header: list[str], body: list[list[str]], separator: str) -> bool:
    """Whether a header is merely short. Rows also get longer when cells hold the separator, or start with a label."""
    cells = [cell for row in body for cell in row[1:]]
    if separator == WHITESPACE or not header[0] or _word_count(cells):
        return False
    if separator == "," and (not any("." in cell for cell in cells) or any(map(_GROUP.fullmatch, cells))):
        return False
    firsts = [row[0] for row in body]
    if not all(map(is_number, firsts)):  # dates, or labels in words
        return len(set(firsts)) < len(firsts) / 2 or _CLOCK.search(header[0]) is not None
    numbers = [float(cell.replace(",", ".").replace("\u2212", "-")) for cell in firsts]
    strides = {later - earlier for earlier, later in pairwise(numbers)}
    are_labels = strides == {1} and numbers[0] in (0, 1) and filled_width(body[0]) == len(header) + 1
    return not are_labels and (min(strides, default=0) <= 0 or _CLOCK.search(header[0]) is not None)


def _decimal_mark(marked: list[str], separator: str) -> str:
    with_comma = [cell for cell in marked if "," in cell]
    if separator != ";":  # 1,234 may be a thousand, so it proves nothing
        with_comma = [cell for cell in with_comma if not MAYBE_THOUSANDS.fullmatch(cell)]
    return "," if len(with_comma) > sum("." in cell for cell in marked) else "."
