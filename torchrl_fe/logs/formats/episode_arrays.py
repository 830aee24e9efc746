"""Minari and d3rlpy keep each episode apart. Here their arrays become columns with a row for each step."""

import json
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from torchrl_fe.logs.formats.stored import Arrays, Refusal, Stored, flattened, in_memory, reading
from torchrl_fe.logs.table import LogTable

# From an episode's array and its number of steps, to one row for each step.
Cut = Callable[[np.ndarray, int], np.ndarray]


def minari_metadata(folder: Path) -> dict[str, Any]:
    """What lies beside the episodes. Up to Minari 0.4 it was in the HDF5 file."""
    path = folder / "metadata.json"
    with reading(str(path)):
        return json.loads(path.read_bytes()) if path.is_file() else {}


def minari_arrays(
    label: str, episodes: dict[int, Arrays], metadata: Mapping[str, Any], padded: bool = False
) -> Arrays:
    """Observations have a row more than there are steps. If `padded`, so has every array.

    The parts of a space come in its own order, as Gymnasium flattens it. HDF5 sorts them by name.
    """
    with reading(f"{label}: the metadata"):
        spaces = {
            f"{kind}s": _parts(metadata.get(f"{kind}_space", "{}")) for kind in ("observation", "action")
        }
    places = {name: place for place, (name, _) in enumerate(flattened(spaces))}
    columns: dict[str, tuple[str, Cut]] = {}
    for name in sorted(_shared_names(label, episodes), key=lambda name: places.get(name, len(places))):
        group = name.partition("/")[0]
        if group == "observations":
            columns[name] = name, lambda array, steps: array[:-1]
            columns[f"next_{name}"] = name, lambda array, steps: array[1:]
        elif padded or group == "infos":
            columns[name] = name, lambda array, steps: array[:steps]
        else:
            columns[name] = name, _whole
    return _joined(episodes, columns, padded)


def _parts(space: Any) -> Any:
    """Those of a space that Minari has written down, as nested dictionaries."""
    parts = (json.loads(space) if isinstance(space, str) else space).get("subspaces")
    parts = dict(enumerate(parts)) if isinstance(parts, list) else parts
    return parts and {name: _parts(part) for name, part in parts.items()}


def d3rlpy_arrays(label: str, episodes: dict[int, Arrays]) -> Arrays:
    """There is no final observation, and one flag says how the episode ended."""
    columns: dict[str, tuple[str, Cut]] = {name: (name, _whole) for name in _shared_names(label, episodes)}
    if "terminated" in columns:
        columns["terminated"] = "terminated", lambda flag, steps: (np.arange(steps) == steps - 1) * flag
    return _joined(episodes, columns, padded=False)


def early_d3rlpy_arrays(flat: LogTable) -> tuple[Arrays, int]:
    """The steps of a file from d3rlpy 1.0 or earlier, and how many rows only held a final observation.

    Those versions put a step's reward and end flag on the row where it arrives.
    """
    ends_name = "episode_terminals" if "episode_terminals" in flat.names else "terminals"
    observations = flat.cells("observations")
    for name in ("actions", "rewards", "terminals", ends_name):
        if len(flat.cells(name)) != len(observations):
            raise flat.error(f"{name!r} and 'observations' differ in length; the dataset is incomplete")
    ends = (flat.cells(ends_name).ravel() != 0) | (flat.cells("terminals").ravel() != 0)
    steps = np.flatnonzero(~ends[:-1])
    columns = {
        "observations": observations[steps],
        "actions": flat.cells("actions")[steps],
        "rewards": flat.cells("rewards")[steps + 1],
        "next_observations": observations[steps + 1],
        "terminals": flat.cells("terminals")[steps + 1],
        "episode_id": np.cumsum(ends)[steps],
    }
    return {name: in_memory(values) for name, values in columns.items()}, len(observations) - len(steps)


def _whole(array: np.ndarray, steps: int) -> np.ndarray:
    return array


def _shared_names(label: str, episodes: dict[int, Arrays]) -> list[str]:
    names = dict.fromkeys(name for arrays in episodes.values() for name in arrays)
    for number, arrays in episodes.items():
        for name in ("rewards", *names):
            if name not in arrays and not name.startswith("infos/"):
                raise ValueError(f"{label}: episode {number} has no {name!r:.80}; the dataset is incomplete")
    return [name for name in names if all(name in arrays for arrays in episodes.values())]


def _joined(episodes: dict[int, Arrays], columns: dict[str, tuple[str, Cut]], padded: bool) -> Arrays:
    @cache
    def lengths() -> list[int]:
        return [len(arrays["rewards"].read()) - padded for arrays in episodes.values()]

    def read(name: str, cut: Cut) -> np.ndarray:
        pieces = []
        for (number, arrays), steps in zip(episodes.items(), lengths(), strict=True):
            array = arrays[name].read()
            pieces.append(cut(array, steps))
            if len(pieces[-1]) != steps:
                raise Refusal(f"has {len(array)} rows in episode {number}, which has {steps} steps")
        return np.concatenate(pieces)

    def size(name: str) -> int:
        return sum(max(arrays[name].size, arrays["rewards"].size) for arrays in episodes.values())

    joined = {column: Stored(size(name), partial(read, name, cut)) for column, (name, cut) in columns.items()}
    return joined | {"episode_id": Stored(size("rewards"), lambda: np.repeat(list(episodes), lengths()))}
