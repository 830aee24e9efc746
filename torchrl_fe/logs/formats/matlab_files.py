"""MATLAB files: up to version 7 through SciPy, and version 7.3, which is HDF5, through h5py."""

import warnings
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_fe.logs.formats.hdf5_files import read_dataset
from torchrl_fe.logs.formats.stored import Refusal, flattened, in_memory, matrix_table, reading, stored_table
from torchrl_fe.logs.table import LogTable
from torchrl_fe.support.memory import require_memory

_MEMORY_PER_BYTE = 10  # of the file, which is compressed
_SETTINGS = 0.2  # of the longest array; a shorter one holds gains or headers
_LONGEST_STATE = 8  # a longer vector in each struct is a trial, if no name says which it is


def read_matlab(path: Path) -> LogTable:
    """A column for each vector, and for each column of a matrix. Single numbers and texts are settings."""
    import h5py

    require_memory(_MEMORY_PER_BYTE * path.stat().st_size, "cpu", str(path), "save a shorter log")
    with reading(f"{path}: the MATLAB file"):
        if h5py.is_hdf5(path):
            with h5py.File(path, "r") as file:
                variables = _from_hdf5(file)
        else:
            variables = _from_version_5(path)
        found = dict(
            flattened(_as_columns({name: value for name, value in variables.items() if name[0] != "_"}))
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
    if len(signals) == 1 and (signals[0].ndim == 2 or len(arrays) == 1):
        return matrix_table(str(path), "MATLAB", signals[0])
    columns: dict[str, np.ndarray] = {}
    for name, array in arrays.items():
        columns |= (
            {name: array} if array.ndim == 1 else {f"{name}_{i}": each for i, each in enumerate(array.T)}
        )
    return stored_table(str(path), "MATLAB", {name: in_memory(column) for name, column in columns.items()})


def _from_version_5(path: Path) -> dict[str, Any]:
    """MATLAB stores whole doubles as small integers, which would wrap in a user's arithmetic."""
    from scipy.io import loadmat

    with warnings.catch_warnings(record=True, action="always") as caught:
        variables = loadmat(path, simplify_cells=True, mat_dtype=True)
    # That option would also keep only the real part of a complex array.
    return (
        loadmat(path, simplify_cells=True)
        if any("imaginary" in str(each.message) for each in caught)
        else variables
    )


def _as_columns(struct: dict[str, Any]) -> dict[str, Any]:
    """A struct array has a struct for each step, trial or channel. A cell array may have a cell for each trial."""
    columns: dict[str, Any] = {}
    for name, value in struct.items():
        value = list(value) if getattr(value, "dtype", None) == np.dtype(object) else value
        if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
            value = {field: [each[field] for each in value] for field in value[0]}
        channels = _channels(name, value) if isinstance(value, dict) else None
        columns |= channels or {name: _as_columns(value) if isinstance(value, dict) else value}
        if channels and name == "Y" and "Data" in columns.get("X", ()):  # as dSPACE calls its clock
            columns = {"time": columns.pop("X")["Data"], **columns}
    return _with_trials_joined(columns)


def _channels(owner: str, fields: dict[str, Any]) -> dict[str, Any] | None:
    """Simulink's signals, or dSPACE's. One without a name of its own goes by its place."""
    lower = {field.lower(): value if isinstance(value, list) else [value] for field, value in fields.items()}
    signals, names = lower.get("values", lower.get("data")), lower.get("label", lower.get("name"))
    if signals is None or not (
        "dimensions" in lower or (names and all(np.ndim(each) == 1 for each in signals))
    ):
        return None
    labels = [name if isinstance(name, str) else "" for name in names or [""] * len(signals)]
    is_one_of_many = sum(np.size(each[0]) == np.size(signals[0]) for each in lower.values() if each) > 1
    if len(signals) == 1 and (is_one_of_many or not labels[0]):
        return None
    return {
        label if label and labels.count(label) == 1 else f"{owner}/{place}": signal
        for place, (label, signal) in enumerate(zip(labels, signals, strict=True))
    }


def _with_trials_joined(columns: dict[str, Any]) -> dict[str, Any]:
    """One after another, with an `episode`. An array that lacks a trial's last row gets an empty one."""
    lists = {name: value for name, value in columns.items() if isinstance(value, list) and value}
    others = {name: value for name, value in columns.items() if name not in lists}
    cells = {
        name: value for name, value in lists.items() if all(_as_signal(each) is not None for each in value)
    }
    settings = {name: value for name, value in lists.items() if all(isinstance(each, Real) for each in value)}
    if not cells or not _are_trials(cells, settings):
        return columns
    cells = {name: _each_time_first(value) for name, value in cells.items()}
    lengths = [max(map(len, trial)) for trial in zip(*cells.values(), strict=False)]
    joined = {
        name: np.concatenate([_padded(array, length) for array, length in zip(each, lengths, strict=True)])
        for name, each in cells.items()
        if len(each) == len(lengths)
        and all(len(array) >= length - 1 for array, length in zip(each, lengths, strict=True))
    }
    plain_signals = [each for each in others.values() if np.size(each) > _SETTINGS * sum(lengths)]
    if len(plain_signals) > len(joined):  # the log is in those
        return others
    joined |= {name: np.repeat(each, lengths) for name, each in settings.items() if len(each) == len(lengths)}
    return {"episode": np.repeat(range(len(lengths)), lengths)} | joined | others


def _are_trials(cells: dict[str, list[Any]], numbers: dict[str, list[Any]]) -> bool:
    """Or else each holds the vectors of one step. A lone cell array of vectors of one length is a matrix."""
    shapes = [{np.shape(each) for each in value} for value in cells.values()]
    if any(len(each) > 1 or len(min(each)) > 1 for each in shapes):
        return True
    rewards = [name for name in [*cells, *numbers] if name.lower().startswith("rew")]
    if rewards:
        return rewards[0] in cells
    return len(cells) > 1 and max(min(each)[0] for each in shapes) > _LONGEST_STATE


def _each_time_first(trials: list[Any]) -> list[np.ndarray]:
    """All lie the same way, so a short one goes by the largest."""
    largest = np.asarray(max(trials, key=np.size))
    return [np.transpose(each) if largest.shape[-1] > len(largest) else np.asarray(each) for each in trials]


def _padded(array: np.ndarray, length: int) -> np.ndarray:
    return array if len(array) == length else np.concatenate([array, np.full_like(array[:1], np.nan, float)])


def _time_first(value: Any) -> np.ndarray:
    """Simulink's To File block, among others, puts time along the rows."""
    array = np.atleast_1d(value)
    return array.T if array.shape[-1] > len(array) else array


def _as_signal(value: Any) -> np.ndarray | None:
    if isinstance(value, list) and len({np.shape(each) for each in value}) != 1:
        return None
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
