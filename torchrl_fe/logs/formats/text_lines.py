"""Decides which lines of a table are its rows, and checks that each has all its cells.

A parser fills a short row from the right and trusts a number that was cut off, so this comes first.
Lines are measured all at once, and only those that differ from the rest are looked at one by one.
"""

import io
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from torchrl_fe.logs.formats.text_layout import (
    COMMENT,
    WHITESPACE,
    Layout,
    filled_width,
    is_number,
    split_line,
)
from torchrl_fe.logs.table import CUT_OFF, option

# Blocks that stay in a processor's cache.
_BLOCK_BYTES = 1 << 18
_BLOCK_LINES = 1 << 12
# So many rows show how a file's rows and cells are written.
_ROWS_COMPARED = 500
# With fewer cells, an honest last one is too often the shortest.
_LEAST_COMPARED = 10
# A way to write numbers is foreign to a column if no greater share of its cells has it.
_RARE = 0.02
_UNFINISHED_NUMBER = re.compile(r"[-+]|[-+]?[\d.,]+e[-+]?", re.IGNORECASE)
# Hand-typed numbers vary in length, but three decimals on every row come from a format string.
_FIXED_FORMAT = re.compile(r"0+[.,]000.*")


@dataclass(frozen=True)
class Body:
    """The rows of a table, ready for the parser."""

    content: bytes
    # Where in it the first row starts.
    start: int
    # The file's line for each row.
    lines: np.ndarray
    # The most cells in a row.
    width: int
    # Whether the header was written again just above the row.
    restarts: np.ndarray
    left_out: dict[str, int]

    def open(self) -> io.BytesIO:
        """The rows as a file."""
        file = io.BytesIO(self.content)
        file.seek(self.start)
        return file


class _Lines:
    """The lines of UTF-8 text, counted from 0."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.bytes = np.frombuffer(content, np.uint8)
        self.is_finished = content.endswith(b"\n")
        breaks = [
            np.flatnonzero(self.bytes[start : start + _BLOCK_BYTES] == ord("\n")) + (start + 1)
            for start in range(0, len(content), _BLOCK_BYTES)
        ]
        edges = np.concatenate([[0], *breaks, *([] if self.is_finished else [[len(content)]])])
        self.starts = edges[:-1]
        self.ends = edges[1:]
        self.lengths = self.ends - self.starts
        self.initials = self.bytes[self.starts]

    def __len__(self) -> int:
        return len(self.ends)

    def text(self, first: int, last: int | None = None) -> str:
        return self.content[self.starts[first] : self.ends[first if last is None else last]].decode()

    def count(self, marks: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """How many of each line's bytes the function marks."""
        counts = []
        narrowest = np.min_scalar_type(self.lengths.max() + 1)
        for first in range(0, len(self), _BLOCK_LINES):
            starts = self.starts[first : first + _BLOCK_LINES]
            marked = marks(self.bytes[starts[0] : self.ends[first + len(starts) - 1]])
            counts.append(np.add.reduceat(marked.view(np.uint8), starts - starts[0], dtype=narrowest))
        return np.concatenate(counts)

    def occurrences(self, character: str) -> np.ndarray:
        if character.encode() not in self.content:
            return np.zeros(len(self), np.uint8)
        return self.count(lambda block: block == ord(character))

    def widths(self, separator: str) -> np.ndarray:
        """The number of cells in each line, if quotes mean nothing."""
        if separator != WHITESPACE:
            return self.occurrences(separator).astype(np.int32) + 1
        return self.count(lambda block: (block > ord(" ")) & np.append(True, block[:-1] <= ord(" ")))


def find_body(label: str, content: bytes, layout: Layout) -> Body:
    """The rows below the header, without blank lines, comments, repeated headers and a cut-off last line."""
    lines = _Lines(content)
    top = layout.lines_above_data
    heading = {lines.text(index).strip() for index in range(top)}
    widths = lines.widths(layout.separator)
    bottom = len(lines)
    while bottom > top and not lines.text(bottom - 1).replace(layout.separator, "").strip():
        bottom -= 1
    in_body = np.zeros(len(lines), bool)
    in_body[top:bottom] = True
    is_row = in_body & (lines.initials != ord("\n")) & (lines.initials != ord("\r"))
    if not is_row.any():
        raise ValueError(f"{label}: the file has no rows of numbers")
    is_kept = is_row.copy()
    is_usual = is_row & (widths == np.bincount(widths[is_row][:_ROWS_COMPARED]).argmax())
    example = split_line(lines.text(int(is_usual.argmax())), layout.separator)
    left_out = {}
    if not lines.is_finished and is_row[-1] and _is_cut_off(lines, is_usual, layout, example):
        is_row[-1] = is_kept[-1] = False
        left_out[CUT_OFF] = 1

    quotes = lines.occurrences('"')
    unusual = ~is_usual | (quotes % 2 == 1) | (lines.occurrences("#") > 0) | _resembles(lines, top)
    unusual |= _may_be_blank(lines, widths)
    unusual[is_usual.argmax()] = True
    repeats = []
    struck_out = []
    for index in np.flatnonzero(unusual & is_row).tolist():
        if not is_row[index]:
            continue
        line = lines.text(index)
        cells = split_line(line, layout.separator)
        if not line.strip() and layout.separator not in line.replace(" ", ""):
            is_row[index] = is_kept[index] = False
        elif line.strip() in heading and any(cells):
            is_row[index] = is_kept[index] = False
            repeats.append(index)
        elif COMMENT.match(line):
            if _is_a_row(split_line(line.lstrip("# "), layout.separator), example):
                struck_out.append(index)
            else:
                is_row[index] = is_kept[index] = False
        else:
            last = _last_line_of_row(label, lines, index, layout.separator) if quotes[index] % 2 else index
            is_row[index + 1 : last + 1] = False
            cells = split_line(lines.text(index, last), layout.separator)
            widths[index] = len(cells)
            _require_all_cells(label, index + 1, cells, layout, example)
    rows = np.flatnonzero(is_row)
    restarts = np.zeros(len(rows) + 1, bool)
    restarts[np.searchsorted(rows, repeats)] = True
    width = int(widths[rows].max(initial=len(example)))
    return Body(*_joined(lines, is_kept, struck_out), rows + 1, width, restarts[:-1], left_out)


def _resembles(lines: _Lines, top: int) -> np.ndarray:
    """Where a line starts like one of the first `top` lines, and is as long but for a carriage return."""
    alike = np.zeros(len(lines), bool)
    for initial in set(lines.initials[:top].tolist()):
        alike |= lines.initials == initial
    alike[alike] = np.isin(lines.lengths[alike], lines.lengths[:top, None] + np.array([-1, 0, 1]))
    return alike


def _may_be_blank(lines: _Lines, widths: np.ndarray) -> np.ndarray:
    """In a table of one column, a line of spaces has the usual width."""
    return (widths == 1) & (lines.initials <= ord(" "))


def _is_a_row(cells: list[str], example: list[str]) -> bool:
    return len(cells) == len(example) and sum(map(is_number, cells)) == sum(map(is_number, example))


def _last_line_of_row(label: str, lines: _Lines, index: int, separator: str) -> int:
    """A cell in quotes may hold line breaks. A quote further into a cell, as in 5" pipe, opens nothing."""
    bare = lines.text(index).replace('""', "")
    if not re.search(rf'(^|{re.escape(separator)}) *"[^"]*$', bare):
        return index
    for last in range(index + 1, len(lines)):
        if lines.text(last).count('"') % 2:
            return last
    raise ValueError(f"{label}: the table is damaged, since the quote in line {index + 1} is never closed")


def _require_all_cells(label: str, line: int, cells: list[str], layout: Layout, example: list[str]) -> None:
    if not any(cells):
        return
    needed = filled_width(layout.header or example)
    allowed = len(layout.header or example)
    # Where every line ends in a separator, a short one still has a place for each name.
    is_short = len(cells) < needed or (len(cells) == needed < len(example) and not cells[-1])
    if not is_short and filled_width(cells) <= allowed:
        return
    reference = "the header" if layout.header else "the other rows"
    if not any(map(is_number, cells)):
        raise ValueError(
            f"{label}: line {line} holds the words {layout.separator.join(cells)!r:.60}, which do not fit "
            f"{reference}; remove the line, or split the file there if it is a new header"
        )
    if is_short:
        raise ValueError(
            f"{label}: line {line} has fewer cells than {reference}, so their columns are unknown; "
            "remove the line, or put in an empty cell for each missing reading"
        )
    raise ValueError(
        f"{label}: line {line} has more cells than {reference}; name every column, there or with {option('names')}, "
        "put quotes around cells that hold the separator, or split the file where its columns change"
    )


def _is_cut_off(lines: _Lines, is_usual: np.ndarray, layout: Layout, example: list[str]) -> bool:
    """Many whole files lack their last line break too, so the line must also look unfinished."""
    line = lines.text(-1)
    if COMMENT.match(line):
        return False
    cells = split_line(line, layout.separator)
    if len(cells) < filled_width(layout.header or example) or _UNFINISHED_NUMBER.fullmatch(cells[-1]):
        return True
    above = np.flatnonzero(is_usual[:-1])[-_ROWS_COMPARED:]
    rows = (split_line(lines.text(index), layout.separator) for index in above)
    shapes = Counter(_shape(row[len(cells) - 1]) for row in rows if len(row) >= len(cells))
    is_fixed = len(shapes) == 1 and _FIXED_FORMAT.fullmatch(next(iter(shapes)))
    if not cells[-1] or (shapes.total() < _LEAST_COMPARED and not is_fixed):
        return False
    shape = _shape(cells[-1])
    is_rare = shapes[shape] <= _RARE * shapes.total()
    return is_rare and any(other != shape and other.startswith(shape) for other in shapes)


def _shape(cell: str) -> str:
    """How a cell is written, whatever its digits and signs: -1.25e+03 gives 0.00e00."""
    return re.sub(r"\d", "0", re.sub(r"[-+]", "", cell))


def _joined(lines: _Lines, is_kept: np.ndarray, struck_out: list[int]) -> tuple[bytes, int]:
    """Bytes that hold the kept lines in one stretch, and where it starts."""
    edges = np.flatnonzero(np.diff(is_kept, prepend=False, append=False))
    starts = lines.starts[edges[::2]].tolist()
    ends = lines.ends[edges[1::2] - 1].tolist()
    if len(starts) == 1 and is_kept[-1] and not struck_out:
        return lines.content, starts[0]
    content = bytearray(lines.content)
    for index in struck_out:  # a row that was turned into a comment leaves a gap
        content[lines.starts[index] : lines.ends[index]] = b" " * (lines.lengths[index] - 1) + b"\n"
    view = memoryview(content)
    return b"".join(view[start:end] for start, end in zip(starts, ends, strict=True)), 0
