import gzip
import io
import zipfile

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from torchrl_fe import Transitions, read_log
from torchrl_fe.logs import read_states
from torchrl_fe.support import memory

TEXT = ["a.csv", "a.tsv", "a.jsonl", "a.csv.gz", "a.tsv.bz2", "a.jsonl.xz", "a.csv.zip", "a.jsonl.gz"]
TEXT += ["a.dat", "a.log"]
BINARY = ["a.parquet", "a.npz", "a.hdf5"]
# Episodes of 3, 2 and 3 steps, so `done` is a time limit twice and termination once.
STEPS = {
    "obs": [[x, x + 0.5] for x in (0.0, 1, 2, 10, 11, 20, 21, 22)],
    "action": [0, 1, 0, 1, 0, 1, 0, 1],
    "reward": [1.0, 2, 3, 4, 5, 6, 7, 8],
    "done": [False, False, True, False, True, False, False, True],
}


@pytest.mark.parametrize("name", TEXT + BINARY)
def test_every_format_tells_a_time_limit_from_termination(save, name):
    data = read_log(save(name, **STEPS))
    assert data.states.tolist() == [[x, x + 0.5] for x in (0, 1, 10, 11, 20, 21)]
    assert data.next_states[:, 0].tolist() == [1, 2, 11, 11, 21, 22]
    assert (data.actions.tolist(), data.actions.dtype) == ([0, 1, 1, 0, 1, 0], torch.int64)
    assert data.rewards.tolist() == [1, 2, 4, 5, 6, 7]
    assert data.terminated.tolist() == [False, False, False, True, False, False]
    assert data.state_names == ["obs_0", "obs_1"]
    assert data.source["dropped"] == {"last step of a cut-off episode, with no next state": 2}
    assert read_states(save(name, **STEPS), 2).tolist() == STEPS["obs"]


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.bz2", "a.jsonl.xz", "a.csv.zip", *BINARY])
def test_a_file_cut_short_is_refused_in_one_line(save, name):
    path = save(name, **STEPS)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"\A[^\n]*damaged[^\n]*\Z"):
        read_log(path)


@pytest.mark.parametrize("form", ["frame", "parquet", "jsonl"])
def test_lists_words_and_empty_cells(tmp_path, form):
    source = pd.DataFrame(
        {"obs": [[0, 1], [2, 3], [4, 5]], "action": ["up", "Down", None], "reward": [1, 2, None]}
        | {"next_obs": [[2, 3], [4, 5], None], "terminated": pd.array([False, True, None])}
    )
    source.to_parquet(tmp_path / "a.parquet")
    source.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    data = read_log(source if form == "frame" else tmp_path / f"a.{form}")
    assert (data.next_states.tolist(), data.terminated.tolist()) == ([[2, 3], [4, 5]], [False, True])
    assert (data.action_names, data.actions.tolist()) == (["Down", "up"], [1, 0])


def test_nested_fields_become_columns(tmp_path, csv):
    records = [{"obs": {"x": x, "v": [x + 1, x + 2]}, "action": 0, "reward": 1} for x in (0, 10)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    lines = csv(*(str(record).replace("'", '"') for record in records), name="a.jsonl")
    for path in (lines, tmp_path / "a.parquet"):
        data = read_log(path)
        assert (data.state_names, data.next_states.tolist()) == (
            ["obs/x", "obs/v_0", "obs/v_1"],
            [[10, 11, 12]],
        )


def test_a_frame_s_named_index_counts_as_columns():
    frame = pd.DataFrame({"episode": [1, 0, 1, 0], "step": [1, 1, 0, 0], "x": np.float32([11, 1, 10, 0])})
    data = Transitions.from_dataframe(
        frame.assign(action=0, reward=1).set_index(["episode", "step"]), state="x"
    )
    assert (data.next_states.tolist(), data.states.dtype) == ([[1], [11]], torch.float32)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"obs": [1, 2], "action": 0', "line 3 is not a JSON object"),
        ("[1, 2]", "line 3 is not a JSON object"),
        ("[" * 10**5, "line 3 is not a JSON object"),
        ('{"obs": [1], "action": 0, "reward": 1}', r"'obs' has 1 value\(s\) in line 3 but 2 above"),
        ('{"obs": [1, "x"], "action": 0, "reward": 1}', "line 3, column 'obs'"),
        ('{"obs": [1, 2], "action": 0, "reward": "\\u001b[2J"}', r"holds '\\x1b\[2J'"),
    ],
    ids=range(6),
)
def test_bad_json_line_is_named(csv, line, message):
    with pytest.raises(ValueError, match=message):
        read_log(csv('{"obs": [0, 1], "action": 0, "reward": 1}', "", line, name="a.jsonl"))


def test_d4rl_time_limits(save):
    arrays = {
        "observations": [0, 1, 10, 11],
        "actions": [[0.5]] * 4,
        "rewards": [1] * 4,
        "infos/qpos": [0] * 4,
    }
    arrays |= {"terminals": [[False]] * 4, "metadata/version": 2}
    marked = read_log(save("a.hdf5", **arrays, timeouts=[0, 1, 0, 1]))
    unmarked = save("b.hdf5", **arrays)
    for data in (marked, read_log(unmarked, time_limit=2)):
        assert (data.next_states.tolist(), data.terminated.tolist()) == ([[1], [11]], [False, False])
    assert "--time-limit" in read_log(unmarked).source["ends"]


@pytest.mark.parametrize("way", ["link", "soft link", "raw storage", "virtual"])
def test_hdf5_never_reads_another_file(save, way):
    other, path = str(save("other.hdf5", obs=[0.0, 1])), save("a.hdf5", actions=[0, 0], rewards=[1, 1])
    with h5py.File(path, "a") as file:
        file["outside"] = h5py.ExternalLink(other, "obs")
        if way == "raw storage":
            file.create_dataset("obs", (2,), "u1", external=[(other, 0, 2)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((2,), "f8")
            layout[:] = h5py.VirtualSource(other, "obs", (2,))
            file.create_virtual_dataset("obs", layout)
        else:
            file["obs"] = h5py.ExternalLink(other, "obs") if way == "link" else h5py.SoftLink("/outside")
    with pytest.raises(ValueError, match="'obs' is a link to data elsewhere"):
        read_log(path)
    h5py.File(path, "w").close()  # fails if the reader has left it open


def test_headers_that_declare_too_much(save, tmp_path):
    with h5py.File(save("a.hdf5", actions=[0, 0], rewards=[1, 1]), "a") as file:
        file.create_dataset("obs", (10**13, 4), "f4", chunks=(16, 4))
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**15,)})
    with zipfile.ZipFile(save("a.npz", actions=[0, 0], rewards=[1, 1]), "a") as archive:
        archive.writestr("obs.npy", header.getvalue())
    for name in ("a.hdf5", "a.npz"):
        with pytest.raises(ValueError, match=r"'obs' .* memory"):
            read_log(tmp_path / name)


def test_small_files_that_expand_hugely(tmp_path, monkeypatch, csv):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"0,0,0\n" * 2**20) * 1000)
    with pytest.raises(ValueError, match="expands more than 200-fold"):
        read_log(tmp_path / "a.csv.gz")
    monkeypatch.setattr(memory, "free_memory", lambda device: (10**8, "here"))
    zeros = np.zeros(4_000_000, np.int8)
    pq.write_table(pa.table({"obs": zeros, "action": zeros, "reward": zeros}), tmp_path / "a.parquet")
    np.savez_compressed(tmp_path / "a.npz", obs=zeros, action=zeros, reward=zeros)
    for path in (tmp_path / "a.parquet", tmp_path / "a.npz", csv(*["1,1"] * 5000, "1,1" + "," * 5000)):
        with pytest.raises(ValueError, match="GB of memory"):
            read_log(path)
