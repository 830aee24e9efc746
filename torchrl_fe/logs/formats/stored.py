"""Arrays that a binary file declares, read only when they are used and only if they fit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from torchrl_fe.logs.table import LogTable, one_line
from torchrl_fe.support.memory import require_memory

_COPIES = 4  # of a column, between the file and `Transitions`


class Stored(NamedTuple):
    """An array that has not been read yet."""

    size: int  # in bytes, as declared
    read: Callable[[], np.ndarray]


Arrays = dict[str, Stored]


class Refusal(ValueError):
    """What is wrong with a sound file, as opposed to a library's complaint about damaged bytes."""


def stored_table(label: str, kind: str, arrays: Arrays, **details: Any) -> LogTable:
    """A table that loads each array on first use. `details` are further fields of `LogTable`."""

    @cache
    def load(name: str) -> np.ndarray:
        subject = f"{label}: array {name!r:.80}"
        require_memory(_COPIES * arrays[name].size, "cpu", subject, "save a shorter log")
        with reading(subject):
            array = np.atleast_1d(arrays[name].read())
            if array.dtype.kind not in "biufUSO":
                raise Refusal(f"holds {array.dtype}, not real numbers or words")
            return array.astype(str) if array.dtype.kind == "S" else array

    return LogTable(label, kind, list(arrays), load, **details)


def matrix_table(label: str, kind: str, matrix: np.ndarray) -> LogTable:
    """Its columns, which have only their positions for names."""
    columns = matrix.reshape(len(matrix), -1).T
    arrays = {str(position): in_memory(column) for position, column in enumerate(columns)}
    return stored_table(label, kind, arrays, has_header=False)


def in_memory(value: Any) -> Stored:
    """An array that is already loaded."""
    return Stored(0, lambda: unmasked(value))


def unmasked(value: Any) -> np.ndarray:
    """A plain array, with NaN for whatever a masked array hides."""
    if np.ma.is_masked(value):
        return value.astype(np.promote_types(value.dtype, np.float32)).filled(np.nan)
    return np.asarray(value)


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested dictionaries and tuples, with names such as `observations/angle`."""
    for key, value in tree.items():
        if isinstance(value, dict | tuple):
            branch = value if isinstance(value, dict) else dict(enumerate(value))
            yield from flattened(branch, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


@contextmanager
def reading(subject: str) -> Iterator[None]:
    """Turns a failure to decode `subject` into one line."""
    try:
        yield
    except Refusal as error:
        raise ValueError(f"{subject} {error}") from None
    except MemoryError:
        raise ValueError(f"{subject} declares more data than memory holds") from None
    except (PermissionError, ImportError):
        raise
    except Exception as error:  # between them, the decoders raise almost every kind on damaged bytes
        if "allow_pickle" in str(error):
            raise ValueError(f"{subject} is a pickle, which is never loaded; save plain numbers") from None
        raise ValueError(f"{subject} is damaged or cannot be read ({one_line(error)})") from None
