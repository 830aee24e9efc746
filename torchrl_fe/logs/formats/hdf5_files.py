"""HDF5 files: Minari's, d3rlpy's, and flat ones such as D4RL's. Nothing outside the file is ever read."""

import dataclasses
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_fe.logs.formats.buffers import with_a_row_for_each_step
from torchrl_fe.logs.formats.episode_arrays import (
    d3rlpy_arrays,
    early_d3rlpy_arrays,
    minari_arrays,
    minari_metadata,
)
from torchrl_fe.logs.formats.stored import Arrays, Refusal, Stored, reading, stored_table
from torchrl_fe.logs.table import FINAL_OBSERVATION, LogTable

_MINARI = re.compile(r"episode_(?P<episode>\d{1,18})/(?P<name>.+)")
_D3RLPY = re.compile(r"(?P<name>[a-z]+)_(?P<episode>\d{1,18})(?P<part>_\d+)?")
_FLAT_D3RLPY = {"observations", "actions", "rewards", "terminals", "discrete_action"}


def read_hdf5(path: Path) -> LogTable:
    """A row for each step, whichever library's layout the file has."""
    import h5py

    with ExitStack() as opened:
        with reading(f"{path}: the HDF5 file"):
            file = opened.enter_context(h5py.File(path, "r"))
            arrays = _arrays(file)
        kind = "HDF5"
        left_out = {}
        if "num_episodes" in arrays and (episodes := _by_episode(arrays, _D3RLPY)):
            kind = "d3rlpy"
            arrays = d3rlpy_arrays(str(path), episodes)
        elif arrays.keys() >= _FLAT_D3RLPY and "version" not in arrays:
            kind = "d3rlpy up to 1.0"
            arrays, left_out[FINAL_OBSERVATION] = early_d3rlpy_arrays(stored_table(str(path), kind, arrays))
        elif episodes := _by_episode(arrays, _MINARI):
            kind = "Minari"
            arrays = minari_arrays(str(path), episodes, minari_metadata(path.parent) or file.attrs)
        table = with_a_row_for_each_step(stored_table(str(path), kind, arrays, left_out=left_out))
        return dataclasses.replace(table, close=opened.pop_all().close)


def _arrays(file: Any) -> Arrays:
    import h5py

    links: dict[str, Any] = {}
    file.visititems_links(links.__setitem__)  # lists links without following them
    arrays = {}
    for name, link in links.items():
        if not isinstance(link, h5py.HardLink):
            arrays[name] = Stored(0, _refuse_link)
        elif isinstance(node := file[name], h5py.Dataset):
            size = (node.size or 0) * max(8, node.dtype.itemsize)
            arrays[name] = Stored(size, partial(read_dataset, node))
    return arrays


def read_dataset(dataset: Any) -> np.ndarray:
    """Its values, if they are in the file."""
    if dataset.external or dataset.is_virtual:
        _refuse_link()
    return (dataset.asstr() if dataset.dtype.kind == "O" else dataset)[()]


def _refuse_link() -> np.ndarray:
    raise Refusal("is a link to data elsewhere, which is never followed; store the values in the file")


def _by_episode(arrays: Arrays, pattern: re.Pattern[str]) -> dict[int, Arrays]:
    episodes: dict[int, Arrays] = {}
    for path, array in arrays.items():
        if found := pattern.fullmatch(path):
            # Each library has its way to number the parts of a tuple.
            name = found["name"].replace("/_index_", "/") + (found.groupdict().get("part") or "")
            episodes.setdefault(int(found["episode"]), {})[name] = array
    return dict(sorted(episodes.items()))
