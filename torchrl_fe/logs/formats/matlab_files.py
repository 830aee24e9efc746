"""MATLAB files: up to version 7 through SciPy, and version 7.3, which is HDF5, through h5py."""

from pathlib import Path
from typing import Any

import numpy as np

from torchrl_fe.logs.formats.hdf5_files import read_dataset
from torchrl_fe.logs.formats.stored import Refusal, flattened, in_memory, matrix_table, reading, stored_table
from torchrl_fe.logs.table import Table
from torchrl_fe.support.memory import require_memory

_MEMORY_PER_BYTE = 10  # of the file, which is compressed
_SETTINGS = 0.2  # of the longest array; a shorter one holds gains or headers
_LONGEST_STATE = 16


def read_matlab(path: Path) -> Table:
    """A column for each vector, and for each column of a matrix. Single numbers and texts are settings."""
    import h5py
    from scipy.io import loadmat

    require_memory(_MEMORY_PER_BYTE * path.stat().st_size, "cpu", str(path), "save a shorter log")
    with reading(f"{path}: the MATLAB file"):
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                variables = _from_hdf5(file)
        else:
            variables = loadmat(path, simplify_cells=True, mat_dtype=False)
        found = dict(
            flattened({name: _by_field(value) for name, value in variables.items() if name[0] != "_"})
        )
    arrays = {name: array for name, value in found.items() if (array := _as_signal(value)) is not None}
    if not arrays:
        raise ValueError(
            f"{path}: the file holds no vector or matrix of numbers. Objects such as table and timeseries can be "
            "read only by MATLAB; save plain arrays, or use writetable"
        )
    owners = {name.partition("/")[0] for name in arrays}
    if len(owners) == 1 and all("/" in name for name in arrays):
        arrays = {name.partition("/")[2]: array for name, array in arrays.items()}
    rows = max(max(array.shape) for array in arrays.values())
    arrays = {name: _time_first(array) for name, array in arrays.items()}
    signals = [array for array in arrays.values() if len(array) > _SETTINGS * rows]
    if len(signals) == 1:
        return matrix_table(str(path), "MATLAB", signals[0])
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        columns |= (
            {name: array} if array.ndim == 1 else {f"{name}_{i}": each for i, each in enumerate(array.T)}
        )
    return stored_table(str(path), "MATLAB", {name: in_memory(column) for name, column in columns.items()})


def _by_field(value: Any) -> Any:
    """A struct array has a struct for each step, or for each trial, or in Simulink's form for each signal."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        value = {field: [each[field] for each in value] for field in value[0]}
    if not isinstance(value, dict):
        return value
    if not value or not all(isinstance(each, list) for each in value.values()):
        return {field: _by_field(each) for field, each in value.items()}
    if {"values", "dimensions"} <= value.keys():
        return dict(enumerate(value["values"]))
    fields = {field: [_time_first(each) for each in column] for field, column in value.items()}
    lengths = [max(map(len, entries)) for entries in zip(*fields.values(), strict=False)]
    if max(lengths) <= _LONGEST_STATE:
        return {field: _by_field(each) for field, each in value.items()}
    trials = {
        field: np.concatenate(each) for field, each in fields.items() if list(map(len, each)) == lengths
    }
    return {"episode": np.repeat(range(len(lengths)), lengths)} | trials


def _time_first(value: Any) -> np.ndarray:
    """Simulink's To File block, among others, puts time along the rows."""
    array = np.atleast_1d(value)
    return array.T if array.shape[-1] > len(array) else array


def _as_signal(value: Any) -> np.ndarray | None:
    if isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
        if len({np.shape(each) for each in value}) != 1:
            return None
        value = list(value)
    array = np.squeeze(np.asarray(value))
    return array if array.ndim in (1, 2) and array.size > 1 and array.dtype.kind in "biufU" else None


def _from_hdf5(node: Any) -> Any:
    """MATLAB stores each array transposed, and the cells of a cell or struct array by reference."""
    import h5py

    if isinstance(node, h5py.Group):
        if not all(isinstance(node.get(name, getlink=True), h5py.HardLink) for name in node):
            raise Refusal("links to data elsewhere, which is never followed")
        return {name: _from_hdf5(node[name]) for name in node if not name.startswith("#")}
    if "MATLAB_object_decode" in node.attrs or node.attrs.get("MATLAB_empty"):
        return None
    require_memory(8 * node.size, "cpu", f"{node.name!r:.80}", "save a shorter log")
    if h5py.check_ref_dtype(node.dtype):
        return [_from_hdf5(node.file[reference]) for reference in node[()].ravel()]
    array = np.squeeze(read_dataset(node).T)
    return "".join(map(chr, array.ravel())) if node.attrs.get("MATLAB_class") == b"char" else array
