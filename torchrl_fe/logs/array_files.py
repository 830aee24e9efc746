"""NPZ and NPY files. Pickles are never loaded, so a file cannot run code."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from torchrl_fe.logs.table import Table, one_line
from torchrl_fe.memory import require_memory

# What zipfile and NumPy's header parser raise on damaged bytes.
_DAMAGE = (
    ValueError,
    EOFError,
    OSError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_npz(path: Path) -> Table:
    with _reading(f"{path}: the NPZ archive"), zipfile.ZipFile(path) as archive:
        sizes = {m.filename[:-4]: m.file_size for m in archive.infolist() if m.filename.endswith(".npy")}
    if not sizes:
        raise ValueError(f"{path}: the archive holds no arrays; write it with numpy.savez")

    @cache
    def load(name: str) -> np.ndarray:
        subject = f"{path}: array {name!r}"
        require_memory(sizes[name], "cpu", subject, "save a shorter log")
        with _reading(subject), zipfile.ZipFile(path) as archive, archive.open(f"{name}.npy") as member:
            return _read_array(member)

    return Table(str(path), list(sizes), load)


def read_npy(path: Path) -> Table:
    require_memory(path.stat().st_size, "cpu", str(path), "save fewer rows")
    with _reading(f"{path}: the array"), path.open("rb") as file:
        array = _read_array(file)
    return Table(str(path), ["array"], lambda name: array, has_header=False)


def _read_array(file: IO[bytes]) -> np.ndarray:
    array = np.atleast_1d(np.lib.format.read_array(file, allow_pickle=False))
    if array.dtype.kind not in "biufUS":
        raise ValueError(f"it holds {array.dtype}, not real numbers or words")
    return array.astype(str) if array.dtype.kind == "S" else array


@contextmanager
def _reading(subject: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ValueError(f"{subject} declares more data than memory holds") from None
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            raise ValueError(f"{subject} is a pickle, which is never loaded; save plain numbers") from None
        raise ValueError(f"{subject} is damaged or cannot be read ({one_line(error)})") from None
