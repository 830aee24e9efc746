"""Turns columns into numbers, flags or labels, and names the cell that is none of these."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from torchrl_fe.logs.columns.names import natural_order, plain_unit, unit
from torchrl_fe.logs.formats.text_layout import MISSING, is_number
from torchrl_fe.logs.table import LogTable

MISSING_NUMBER = MISSING | {"none", "-", "--"}  # among words, these may name an action
_TRUTH = {"true": 1.0, "t": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "f": 0.0, "no": 0.0, "n": 0.0}
_WITH_A_UNIT = re.compile(r"[-+\u2212]?[\d.,]*\d\s*(?P<unit>(?:[%°/²³]|[^\W\d_])+)")
_BOOLEANS = {"true": 1.0, "false": 0.0}


def numbers(table: LogTable, names: Sequence[str]) -> np.ndarray:
    """`[n, k]` in the file's own type, with NaN for empty cells."""
    remedy = "it must be a number" + (" with a decimal comma" if table.decimal == "," else "")
    values = np.concatenate([_parsed(table, name, _BOOLEANS, remedy) for name in names], axis=1)
    refuse_cells(
        table, names, np.isinf(values), "it must be a finite number, or empty if there was no reading"
    )
    return values


def flags(table: LogTable, name: str) -> np.ndarray:
    """`[n]` of 0 and 1, with NaN for empty cells."""
    remedy = "it must be 0 or 1, true or false, yes or no"
    values = single(table, name, _parsed(table, name, _TRUTH, remedy))
    refuse(table, name, (values != 0) & (values != 1) & ~np.isnan(values), remedy)
    return values


def holds_flags(table: LogTable, name: str) -> bool:
    """Whether most of its cells that are filled are 0 or 1, or words for those. The rest are then slips."""
    codes, texts = _distinct(matrix(table, name))
    values = np.array([_number(text, _TRUTH, table.decimal) for text in texts], object)
    counts = np.bincount(codes.ravel())
    return bool(2 * counts[(values == 0) | (values == 1)].sum() >= counts[values == values].sum())


def holds_amounts(table: LogTable, name: str) -> bool:
    """Whether any cell is a number other than 0 or 1."""
    values = matrix(table, name)
    return values.dtype.kind in "iuf" and bool(((values != 0) & (values != 1) & (values == values)).any())


def labels(
    table: LogTable, name: str, key: Callable[[str], str] = str
) -> tuple[np.ndarray, list[str] | None]:
    """`[n, k]` numbers; or, for a column of words, indices into the sorted words.

    Empty cells are NaN. Words with the same `key` are one word.
    """
    cells = matrix(table, name)
    if cells.dtype.kind in "biuf":
        return cells, None
    codes, texts = _distinct(cells)
    parsed = [_number(text, _BOOLEANS, table.decimal) for text in texts]
    is_word = np.array([value is None for value in parsed])
    is_numeric = np.array([value is not None and value == value for value in parsed])
    if is_word[codes].sum() <= is_numeric[codes].sum():  # a word among numbers is a typing slip
        return numbers(table, [name]), None
    commonest_last = np.argsort(-np.bincount(codes.ravel()), kind="stable")[::-1]  # its spelling wins
    present = [texts[code] for code in commonest_last if texts[code].casefold() not in MISSING]
    spellings = {key(text): unicodedata.normalize("NFKC", text) for text in present}
    keys = sorted(spellings, key=lambda each: spellings[each])
    index = {each: position for position, each in enumerate(keys)}
    values = np.array([index.get(key(text), np.nan) for text in texts], float)
    return values[codes], [spellings[each] for each in keys]


def loose_spelling(word: str) -> str:
    """The same for "Turn  left." and "turn left", and for each way that Unicode has to write a letter."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().removesuffix(".").split())


def identifiers(table: LogTable, names: Sequence[str]) -> np.ndarray:
    """`[n]` whole numbers that are equal where all the columns are, in the order of their values.

    A row that lacks an id gets -1.
    """
    combined = np.zeros(1, np.int64)
    missing = np.zeros(1, bool)
    for name in names:
        values, words = labels(table, name)
        values = single(table, name, values)
        missing = missing | np.isnan(values)
        if not words and values.dtype.kind == "f":
            refuse(table, name, abs(values) >= 2**53, "as a float this id cannot be told from its neighbours")
            if table.spelled and (values % 1 > 0).any():  # episode 1.10 is not episode 1.1
                values, words = _distinct(table.spelled(name))
        if words:
            ranks = np.argsort(sorted(range(len(words)), key=lambda i: natural_order(words[i])))
            values = ranks[np.nan_to_num(values).astype(np.int64)]
        codes = np.unique(values, return_inverse=True)[1]
        combined = combined * (codes.max() + 1) + codes
    return np.where(missing, -1, combined)


def single(table: LogTable, name: str, values: np.ndarray) -> np.ndarray:
    """The one column of `[n, 1]` values."""
    if values.shape[1] != 1:
        raise table.error(f"{name!r} has shape {list(values.shape)}; it must hold one value per step")
    return values[:, 0]


def refuse_cells(table: LogTable, names: Sequence[str], bad: np.ndarray, remedy: str) -> None:
    """Names the first of the `[n, k]` cells that is bad, if any is."""
    if bad.any():
        row, column = np.argwhere(bad)[0]
        owners = [name for name in names for _ in range(width(table, name))]
        raise table.cell_error(owners[column], int(row), remedy)


def variable_names(table: LogTable, columns: Sequence[str]) -> list[str]:
    """A name for each number in the columns: `obs_0` and `obs_1` for a column `obs` of pairs."""
    widths = {name: width(table, name) for name in columns}
    return [name if widths[name] == 1 else f"{name}_{i}" for name in columns for i in range(widths[name])]


def column_unit(table: LogTable, name: str) -> str | None:
    """The unit in a column's name or below it."""
    return unit(name) or plain_unit(table.units.get(name, "").strip("-"))


def refuse(table: LogTable, name: str, bad: np.ndarray, remedy: str) -> None:
    """Names the first of the column's rows that is bad, if any is."""
    if bad.any():
        raise table.cell_error(name, int(bad.argmax()), remedy)


def width(table: LogTable, name: str) -> int:
    """How many numbers each cell of the column holds."""
    return matrix(table, name).shape[1]


def matrix(table: LogTable, name: str) -> np.ndarray:
    """The column's cells as `[n, k]`, unparsed."""
    cells = table.cells(name)
    if cells.size == 0 or sum(size > 1 for size in cells.shape[1:]) > 1:
        raise table.error(f"{name!r} has shape {list(cells.shape)}; it must be [n] or [n, k], a row per step")
    return cells.reshape(len(cells), -1)


def _parsed(table: LogTable, name: str, words: dict[str, float], remedy: str) -> np.ndarray:
    cells = matrix(table, name)
    if cells.dtype.kind in "biuf":
        return cells
    codes, texts = _distinct(cells)
    values = [_number(text, words, table.decimal) for text in texts]
    refuse(table, name, np.array([value is None for value in values])[codes].any(axis=1), remedy)
    return np.array(values, float)[codes]


def _distinct(cells: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each different text is looked at once, however many rows hold it."""
    import pandas as pd

    codes, values = pd.factorize(cells.ravel(), use_na_sentinel=False)
    texts = [str(value).strip() for value in values]
    amounts = [_WITH_A_UNIT.fullmatch(text) for text in texts if text.casefold() not in MISSING_NUMBER]
    if len({amount and amount["unit"] for amount in amounts}) == 1 and amounts[0]:  # one unit in every cell
        texts = [text.removesuffix(amounts[0]["unit"]).strip() for text in texts]
    return codes.reshape(cells.shape), texts


def _number(text: str, words: dict[str, float], decimal: str) -> float | None:
    text = text.casefold()
    if text in MISSING_NUMBER:
        return np.nan
    other_mark = "." if decimal == "," else ","
    if is_number(text) and other_mark not in text:
        return float(text.replace(",", ".").replace("\u2212", "-"))
    return words.get(text)
