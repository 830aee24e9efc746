"""Turns columns into numbers, flags or labels, and names the cell that is none of these."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from torchrl_fe.logs.columns.names import natural_order
from torchrl_fe.logs.formats.text_layout import is_number
from torchrl_fe.logs.table import Table

_MISSING = {"", "nan", "na", "n/a", "#n/a", "<na>", "null"}
_MISSING_NUMBER = _MISSING | {"none", "-"}  # among words, these may name an action
_TRUTH = {"true": 1.0, "t": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "f": 0.0, "no": 0.0, "n": 0.0}
_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d")
_BOOLEANS = {"true": 1.0, "false": 0.0}


def numbers(table: Table, names: Sequence[str]) -> np.ndarray:
    """`[n, k]` in the file's own type, with NaN for empty cells."""
    remedy = "it must be a number" + (" with a decimal comma" if table.decimal == "," else "")
    return np.concatenate([_parsed(table, name, _BOOLEANS, remedy) for name in names], axis=1)


def flags(table: Table, name: str, needed: np.ndarray) -> np.ndarray:
    """`[n]` booleans. Cells outside the `needed` rows may be empty."""
    remedy = "it must be 0 or 1, true or false, yes or no"
    values = single(table, name, _parsed(table, name, _TRUTH, remedy))
    refuse(table, name, (values != 0) & (values != 1) & (needed | ~np.isnan(values)), remedy)
    return values == 1


def labels(table: Table, name: str, key: Callable[[str], str] = str) -> tuple[np.ndarray, list[str] | None]:
    """`[n, k]` numbers; or, for a column of words, indices into the sorted words.

    Empty cells are NaN. Words with the same `key` are one word.
    """
    cells = _matrix(table, name)
    if cells.dtype.kind in "biuf":
        return cells, None
    codes, texts = _distinct(cells)
    parsed = [_number(text, _BOOLEANS, table.decimal) for text in texts]
    is_word = np.array([value is None for value in parsed])
    is_numeric = np.array([value is not None and value == value for value in parsed])
    if is_word[codes].sum() <= is_numeric[codes].sum():  # a word among numbers is a typing slip
        return numbers(table, [name]), None
    commonest_last = np.argsort(-np.bincount(codes.ravel()), kind="stable")[::-1]  # its spelling wins
    present = [texts[code] for code in commonest_last if texts[code].casefold() not in _MISSING]
    spellings = {key(text): unicodedata.normalize("NFKC", text) for text in present}
    keys = sorted(spellings, key=lambda each: spellings[each])
    index = {each: position for position, each in enumerate(keys)}
    values = np.array([index.get(key(text), np.nan) for text in texts], float)
    return values[codes], [spellings[each] for each in keys]


def times(table: Table, name: str, needed: np.ndarray) -> np.ndarray:
    """`[n]` numbers, in seconds if the column holds dates or times of day."""
    import pandas as pd

    cells = single(table, name, _matrix(table, name))
    first = str(cells[needed.argmax()])
    if ":" not in first and not _DATE.search(first):
        values = numbers(table, [name])
        require_finite(table, [name], values, needed)
        if values.dtype.kind in "iu":  # nanoseconds since 1970 have more digits than a float
            values = values - values.min()
        return values[:, 0].astype(float)
    texts = pd.Series(cells, dtype=str).str.strip().str.replace(",", ".")
    texts = texts if _DATE.search(first) else "2000-01-01 " + texts
    moments = pd.to_datetime(texts, format="ISO8601", utc=True, errors="coerce")
    remedy = "a time must be a number, or written as 2024-01-31 12:00:00.5 or 12:00:00.5"
    refuse(table, name, moments.isna().to_numpy() & needed, remedy)
    return (moments - moments.min()).dt.total_seconds().to_numpy()


def loose_spelling(word: str) -> str:
    """The same for "Turn  left." and "turn left", and for each way that Unicode has to write a letter."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().removesuffix(".").split())


def identifiers(table: Table, names: Sequence[str]) -> np.ndarray:
    """`[n]` whole numbers that are equal where all the columns are, in the order of their values."""
    combined = np.zeros(1, np.int64)
    for name in names:
        values, words = labels(table, name)
        values = single(table, name, values)
        refuse(table, name, np.isnan(values), "every row needs its episode")
        if words:
            ranks = np.argsort(sorted(range(len(words)), key=lambda i: natural_order(words[i])))
            values = ranks[values.astype(np.int64)]
        elif values.dtype.kind == "f":
            refuse(table, name, abs(values) >= 2**53, "as a float this id cannot be told from its neighbours")
        codes = np.unique(values, return_inverse=True)[1]
        combined = combined * (codes.max() + 1) + codes
    return combined


def single(table: Table, name: str, values: np.ndarray) -> np.ndarray:
    if values.shape[1] != 1:
        raise table.error(f"{name!r} has shape {list(values.shape)}; it must hold one value per step")
    return values[:, 0]


def require_finite(table: Table, names: Sequence[str], values: np.ndarray, needed: np.ndarray) -> None:
    bad = ~np.isfinite(values) & needed[:, None]
    if bad.any():
        row, column = np.argwhere(bad)[0]
        owners = [name for name in names for _ in range(width(table, name))]
        raise table.cell_error(owners[column], int(row), "it must be a finite number")


def refuse(table: Table, name: str, bad: np.ndarray, remedy: str) -> None:
    if bad.any():
        raise table.cell_error(name, int(bad.argmax()), remedy)


def width(table: Table, name: str) -> int:
    return _matrix(table, name).shape[1]


def _matrix(table: Table, name: str) -> np.ndarray:
    cells = table.cells(name)
    if cells.size == 0 or sum(size > 1 for size in cells.shape[1:]) > 1:
        raise table.error(f"{name!r} has shape {list(cells.shape)}; it must be [n] or [n, k], a row per step")
    return cells.reshape(len(cells), -1)


def _parsed(table: Table, name: str, words: dict[str, float], remedy: str) -> np.ndarray:
    cells = _matrix(table, name)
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
    return codes.reshape(cells.shape), [str(value).strip() for value in values]


def _number(text: str, words: dict[str, float], decimal: str) -> float | None:
    text = text.casefold()
    if text in _MISSING_NUMBER:
        return np.nan
    other_mark = "." if decimal == "," else ","
    if is_number(text) and other_mark not in text:
        return float(text.replace(",", ".").replace("\u2212", "-"))
    return words.get(text)
