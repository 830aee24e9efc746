"""NPZ and NPY files. Pickles are never loaded, so a file cannot run code."""

import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from torchrl_fe.logs.formats.buffers import with_a_row_for_each_step
from torchrl_fe.logs.formats.stored import Stored, reading, stored_table
from torchrl_fe.logs.table import LogTable


def read_npz(path: Path) -> LogTable:
    """A column for each array in the archive."""

    def read(member: str) -> np.ndarray:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with reading(f"{path}: the NPZ archive"), zipfile.ZipFile(path) as archive:
        arrays = {
            member.filename.removesuffix(".npy"): Stored(member.file_size, partial(read, member.filename))
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
    if not arrays:
        raise ValueError(f"{path}: the archive holds no arrays; write it with numpy.savez")
    return with_a_row_for_each_step(stored_table(str(path), "NPZ", arrays))


def read_npy(path: Path) -> LogTable:
    """One array, as a table without a header."""

    def read() -> np.ndarray:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    return stored_table(str(path), "NPY", {"array": Stored(path.stat().st_size, read)}, has_header=False)
