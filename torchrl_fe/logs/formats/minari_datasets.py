"""A Minari dataset, as a folder or as the library's object."""

from pathlib import Path
from typing import Any

from torchrl_fe.logs.formats.arrow_files import arrow_arrays, parquet_arrays
from torchrl_fe.logs.formats.episode_arrays import minari_arrays, minari_metadata
from torchrl_fe.logs.formats.hdf5_files import read_hdf5
from torchrl_fe.logs.formats.stored import flattened, in_memory, stored_table
from torchrl_fe.logs.table import LogTable

_EPISODE_READERS = {"part-0.arrow": arrow_arrays, "part-0.parquet": parquet_arrays}
_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations", "infos")


def read_minari_folder(path: Path) -> LogTable:
    """The steps of a dataset on disk, without needing Minari."""
    data = path / "data" if (path / "data").is_dir() else path
    if (data / "main_data.hdf5").is_file():
        return read_hdf5(data / "main_data.hdf5")
    folders = {int(folder.name): folder for folder in data.iterdir() if folder.name.isdecimal()}
    for name, read in _EPISODE_READERS.items():
        if any((folder / name).is_file() for folder in folders.values()):
            episodes = {number: read(folders[number] / name) for number in sorted(folders)}
            return stored_table(
                str(path), "Minari", minari_arrays(str(path), episodes, minari_metadata(data), True)
            )
    raise ValueError(
        f"{path}: not a file, nor the folder of a dataset from Minari or imitation; name the log files themselves"
    )


def minari_table(dataset: Any) -> LogTable:
    """The steps of a `MinariDataset`."""
    label = f"Minari dataset {dataset.id}"
    episodes = {}
    for number, episode in enumerate(dataset.iterate_episodes()):
        fields = {name: value for name in _FIELDS if (value := getattr(episode, name)) is not None}
        episodes[number] = {name: in_memory(value) for name, value in flattened(fields)}
    if not episodes:
        raise ValueError(f"{label} has no episodes")
    return stored_table(
        label, "Minari", minari_arrays(label, episodes, minari_metadata(Path(dataset.spec.data_path)))
    )
