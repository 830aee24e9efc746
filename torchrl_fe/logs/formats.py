"""Picks the reader for a file by its suffix."""

import os
from collections.abc import Callable
from pathlib import Path

from torchrl_fe.logs.array_files import read_npy, read_npz
from torchrl_fe.logs.table import Table
from torchrl_fe.logs.text_files import read_text

FilePath = str | os.PathLike[str]

_READERS: dict[str, Callable[[Path], Table]] = {
    ".csv": read_text,
    ".tsv": read_text,
    ".txt": read_text,
    ".npz": read_npz,
    ".npy": read_npy,
}


def read_table(path: FilePath) -> Table:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be the name of a file, got {type(path).__name__}")
    path = Path(os.path.expanduser(path))
    kinds = ", ".join(_READERS)
    try:
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file")
        if not path.is_file():
            raise ValueError(f"{path}: not a file; give one that ends in {kinds}")
        if path.suffix.lower() not in _READERS:
            raise ValueError(f"{path}: unknown kind of file; the name must end in {kinds}")
        if path.stat().st_size == 0:
            raise ValueError(f"{path}: the file is empty")
        return _READERS[path.suffix.lower()](path)
    except PermissionError:
        raise ValueError(f"{path}: no permission to read the file") from None
