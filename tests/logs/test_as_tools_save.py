"""Layouts that MATLAB, dSPACE, Simulink, Excel and imitation give their files."""

import datetime
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
import scipy.io

import torchrl_fe as fe

T = np.arange(40) / 10
X, V, U = np.sin(T), np.cos(T), np.where(np.arange(40) % 3, 2.0, 0.0)


def structs(**fields):
    """A struct array, from a list for each field."""
    rows = list(zip(*fields.values(), strict=True))
    return np.array(rows, dtype=[(name, object) for name in fields])


def cells(*arrays):
    array = np.empty(len(arrays), object)
    array[:] = arrays
    return array


@pytest.fixture
def mat(tmp_path):
    def write(**variables):
        scipy.io.savemat(tmp_path / "log.mat", variables)
        return tmp_path / "log.mat"

    return write


@pytest.fixture
def sheet(tmp_path):
    def write(*rows, merged=()):
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        for cells in merged:
            book.active.merge_cells(cells)
        book.save(tmp_path / "log.xlsx")
        return tmp_path / "log.xlsx"

    return write


def assert_is_the_run(data):
    assert data.next_states.tolist() == np.stack([X, V], 1)[1:].tolist()
    assert data.actions.tolist() == U[:-1].tolist()


def test_dspace_channels_are_named_columns(mat):
    channels = structs(Name=["x", "v", "u"], Data=[X, V, U], Unit=["m", "m/s", "V"])
    path = mat(run={"X": {"Name": "", "Data": T}, "Y": channels})
    data = fe.read_log(path, state=["x", "v"], action="u", time="time", hold={"x": 0})
    assert_is_the_run(data)
    assert data.durations.tolist() == pytest.approx([0.1] * 39)


def test_simulink_signals_keep_their_labels(mat):
    signals = structs(values=[X, V, U], dimensions=[1] * 3, label=["x", "v", "u"], blockName=["m/Scope"] * 3)
    path = mat(ScopeData={"time": T, "signals": signals})
    assert_is_the_run(fe.read_log(path, state=["x", "v"], action="u", time="time", hold={"x": 0}))


@pytest.mark.parametrize("first", [20, 22])
def test_a_cell_for_each_trial_gives_episodes(mat, first):
    trials = {"obs": np.stack([X, V], 1), "action": U, "reward": T}
    data = fe.read_log(mat(**{name: cells(*np.split(array, [first])) for name, array in trials.items()}))
    assert data.episodes.bincount().tolist() == [first - 1, 39 - first]
    assert data.next_states[:, 0].tolist() == np.delete(X, [0, first]).tolist()


def test_short_trials_with_a_setting_each(mat):
    obs, action, reward = (np.split(each, 8) for each in (X, U, T))
    data = fe.read_log(
        mat(trials=structs(obs=obs, action=action, reward=reward, goal=range(8))), state=["obs", "goal"]
    )
    assert data.next_states.tolist() == [[X[row], row // 5] for row in range(40) if row % 5]


def test_whole_doubles_that_matlab_packs_as_bytes_do_not_wrap(mat):
    path = mat(obs=X, action=U.astype(np.uint8), reward=T)
    flags = b"\x06\0\0\0\x08\0\0\0"  # the tag before an array's class, which is 9 for uint8 and 6 for double
    assert path.read_bytes().count(flags + b"\x09") == 1
    path.write_bytes(path.read_bytes().replace(flags + b"\x09", flags + b"\x06"))
    assert (fe.read_log(path).actions - 1).tolist() == (U[:-1] - 1).tolist()


def test_a_name_merged_over_two_columns_names_both(sheet):
    rows = np.column_stack([X, V, U, T]).round(6).tolist()
    data = fe.read_log(sheet(["obs", None, "action", "reward"], *rows, merged=["A1:B1"]))
    assert data.states.tolist() == [row[:2] for row in rows[:-1]]


def test_a_merged_name_with_names_below_it(sheet):
    rows = np.column_stack([X, V, U, T]).round(6).tolist()
    header = ["State", None, "action", "reward"], ["x", "v", None, None]
    data = fe.read_log(sheet(*header, *rows, merged=["A1:B1", "C1:C2", "D1:D2"]), state=["x", "v"])
    assert data.states.tolist() == [row[:2] for row in rows[:-1]]


def test_a_merged_episode_holds_for_all_its_rows(sheet):
    rows = [[{0: "first", 3: "second"}.get(row), row, 0, 0] for row in range(6)]
    data = fe.read_log(sheet(["episode", "obs", "action", "reward"], *rows, merged=["A2:A4", "A5:A7"]))
    assert data.next_states[:, 0].tolist() == [1, 2, 4, 5]


@pytest.mark.parametrize("form", ["[h]:mm:ss", "h:mm:ss"])
def test_a_clock_runs_on_past_24_hours(tmp_path, form):
    book = openpyxl.Workbook()
    book.active.append(["clock", "obs", "action", "reward"])
    for row in range(30):
        book.active.append([datetime.timedelta(hours=2 * row), row, 0, 0])
        book.active.cell(row + 2, 1).number_format = form
    book.save(tmp_path / "log.xlsx")
    assert fe.read_log(tmp_path / "log.xlsx", time="clock").durations.tolist() == [7200] * 29


def test_formulas_that_were_never_calculated_are_named(sheet):
    path = sheet(["obs", "action", "reward"], *([row, 0, f"=-A{row + 2}"] for row in range(9)))
    with pytest.raises(ValueError, match="'reward' holds formulas that were never calculated"):
        fe.read_log(path)
    assert len(fe.read_log(path, hold={"obs": 0})) == 8


def test_the_folder_that_imitation_saves(tmp_path):
    lengths = [3, 5, 5]
    episodes = pa.table(
        {
            "obs": [
                [[10.0 * number + step, 0.5] for step in range(n + 1)] for number, n in enumerate(lengths)
            ],
            "acts": [[1] * n for n in lengths],
            "infos": [["{}"] * n for n in lengths],
            "terminal": [True] * 3,
            "rews": [[2.0] * n for n in lengths],
        }
    )
    with pa.ipc.new_stream(tmp_path / "data-0.arrow", episodes.schema) as stream:
        stream.write(episodes)
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-0.arrow"}]}))
    data = fe.read_log(tmp_path)
    assert data.next_states[:, 0].tolist() == [1, 2, 3, *range(11, 16), *range(21, 26)]
    assert data.terminated.nonzero()[:, 0].tolist() == [2]
