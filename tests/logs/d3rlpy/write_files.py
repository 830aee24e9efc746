"""Writes the HDF5 files beside it with d3rlpy 2.8.1, which needs an environment of its own (an old Gymnasium)."""

from pathlib import Path

import h5py
import numpy as np
from d3rlpy.dataset import MDPDataset, load_v1

folder = Path(__file__).parent
# Episodes of 3, 3 and 1 steps. The second is cut off.
arrays = {
    "observations": np.float32([[x, -x] for x in (0, 1, 2, 10, 11, 12, 20)]),
    "actions": np.array([0, 1, 2, 2, 1, 0, 1]),
    "rewards": np.arange(7, dtype=np.float32),
    "terminals": np.float32([0, 0, 1, 0, 0, 0, 1]),
}
timeouts = np.float32([0, 0, 0, 0, 0, 1, 0])
with (folder / "episodes.h5").open("w+b") as file:
    MDPDataset(**arrays, timeouts=timeouts).dump(file)

# d3rlpy now only reads its first layout, so its reader vouches for this file.
with h5py.File(folder / "flat.h5", "w") as flat:
    flat.update(arrays, episode_terminals=arrays["terminals"] + timeouts, discrete_action=True, version="1.0")
with (folder / "flat.h5").open("rb") as file:
    assert [episode.transition_count for episode in load_v1(file)] == [3, 2, 1]
