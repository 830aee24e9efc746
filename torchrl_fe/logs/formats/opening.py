"""Picks the reader for a file by its suffix, and for an object by what it offers."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torchrl_fe.logs.formats.array_files import read_npy, read_npz
from torchrl_fe.logs.formats.arrow_files import read_imitation_folder, read_parquet
from torchrl_fe.logs.formats.decoding import COMPRESSIONS, read_as_utf8
from torchrl_fe.logs.formats.frames import frame_table
from torchrl_fe.logs.formats.hdf5_files import read_hdf5
from torchrl_fe.logs.formats.json_lines import json_lines_table
from torchrl_fe.logs.formats.matlab_files import read_matlab
from torchrl_fe.logs.formats.minari_datasets import minari_table, read_minari_folder
from torchrl_fe.logs.formats.stored import matrix_table
from torchrl_fe.logs.formats.tensordicts import tensordict_table
from torchrl_fe.logs.formats.text_files import text_table
from torchrl_fe.logs.formats.workbooks import read_workbook
from torchrl_fe.logs.table import LogTable, option

FilePath = str | os.PathLike[str]
Reader = Callable[[Path], LogTable]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".log", *_JSON_SUFFIXES)
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_BINARY_READERS: dict[str, Reader] = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".npz": read_npz,
    ".npy": read_npy,
    ".mat": read_matlab,
    ".hdf5": read_hdf5,
    ".h5": read_hdf5,
}
_JSON_OBJECTS = re.compile(rb'\s*\{\s*".*\}\s*\{')


def open_columns(source: Any, names: Sequence[str] | None, sheet: str | None) -> LogTable:
    """`open_table` for a log, in which a lone matrix is taken apart and the columns may be given `names`."""
    table = open_table(source, sheet, is_named=names is not None)
    if table.kind == "NPY":
        table = matrix_table(table.label, table.kind, table.cells(table.names[0]))
    return table if names is None else table.renamed(names)


def open_table(source: Any, sheet: str | None = None, is_named: bool = False) -> LogTable:
    """The table that a file, a folder or a library's object holds. The caller closes it.

    Args:
        is_named: whether the caller will name the columns, so that a short header leaves no doubt.
    """
    import pandas as pd

    is_a_path = isinstance(source, str | os.PathLike)
    if sheet is not None and not (is_a_path and Path(source).suffix.lower() in _WORKBOOK_SUFFIXES):
        raise ValueError(f"{option('sheet')} applies only to a workbook")
    if is_a_path:
        return _open_path(Path(os.path.expanduser(source)), sheet, is_named)
    if isinstance(source, pd.DataFrame):
        return frame_table(source)
    # By their methods, so that neither library has to be installed.
    if hasattr(source, "flatten_keys"):
        return tensordict_table(source)
    if hasattr(source, "iterate_episodes"):
        return minari_table(source)
    raise ValueError(
        "path must be the name of a file, a DataFrame, a TensorDict or a Minari dataset, "
        f"got {type(source).__name__}"
    )


def _open_path(path: Path, sheet: str | None, is_named: bool) -> LogTable:
    try:
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file")
        if path.is_dir():
            return (read_imitation_folder if (path / "state.json").is_file() else read_minari_folder)(path)
        if not path.is_file():
            raise ValueError(f"{path}: not a file; save the log to one first")
        read = _reader(path, sheet, is_named)
        if path.stat().st_size == 0:
            raise ValueError(f"{path}: the file is empty")
        return read(path)
    except PermissionError:
        raise ValueError(f"{path}: no permission to read the file") from None


def _reader(path: Path, sheet: str | None, is_named: bool) -> Reader:
    suffix = path.suffix.lower()
    if suffix in COMPRESSIONS:
        inner = Path(path.stem).suffix.lower()
        if inner == ".tar" or inner in (*_BINARY_READERS, *_WORKBOOK_SUFFIXES):
            raise ValueError(f"{path}: only a single text file is read compressed; unpack this one first")
        return partial(_read_text, suffix=inner, is_named=is_named)
    if suffix in _TEXT_SUFFIXES:
        return partial(_read_text, suffix=suffix, is_named=is_named)
    if suffix in _WORKBOOK_SUFFIXES:
        return partial(read_workbook, sheet=sheet, is_named=is_named)
    if suffix not in _BINARY_READERS:
        known = ", ".join([*_TEXT_SUFFIXES, *_WORKBOOK_SUFFIXES, *_BINARY_READERS])
        raise ValueError(f"{path}: unknown kind of file; the name must end in {known}")
    return _BINARY_READERS[suffix]


def _read_text(path: Path, suffix: str, is_named: bool) -> LogTable:
    """Names such as run.log and Archive.zip do not say which kind of text they hold."""
    content = read_as_utf8(path)
    is_json = suffix in _JSON_SUFFIXES or _JSON_OBJECTS.match(content)
    return json_lines_table(str(path), content) if is_json else text_table(str(path), content, is_named)
