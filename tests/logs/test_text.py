"""Text files as loggers leave them: in any encoding, restarted, or cut off."""

import zipfile

import numpy as np
import pytest

from torchrl_fe import read_log

CUT_OFF = "last line, which is cut off"


@pytest.mark.parametrize("delimiter", [" ", ",", "\t"])
def test_numpy_header_shifts_no_column(tmp_path, delimiter):
    rows = [[10, 0, 5, 77], [11, 1, 6, 77], [12, 0, 7, 77]]
    header = "A run of the rig in the lab\n" + delimiter.join(["obs", "action", "reward", "battery"])
    np.savetxt(tmp_path / "a.txt", rows, header=header, delimiter=delimiter)
    data = read_log(tmp_path / "a.txt")
    assert (data.states.tolist(), data.actions.tolist(), data.rewards.tolist()) == (
        [[10], [11]],
        [0, 1],
        [5, 6],
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["Temp (°C)", "µ", "Größe"])
def test_encodings(tmp_path, encoding, name):
    (tmp_path / "a.csv").write_text(f"{name},action,reward\n1,0,0\n2,0,0\n", encoding)
    data = read_log(tmp_path / "a.csv", state=name)
    assert (data.state_names, data.next_states.tolist()) == ([name], [[2]])


@pytest.mark.parametrize("name", ["a.json", "a.log"])
def test_json_lines_under_another_name(csv, name):
    path = csv(*(f'{{"obs": {x}, "action": 0, "reward": 1}}' for x in (3, 4)), "# the end", name=name)
    assert read_log(path).next_states.tolist() == [[4]]


def test_a_zip_made_by_finder(tmp_path):
    with zipfile.ZipFile(tmp_path / "Archive.zip", "w") as archive:
        archive.writestr("runs/", "")
        archive.writestr("runs/a.csv", "obs,action,reward\n1,0,0\n2,0,0\n")
        archive.writestr("__MACOSX/runs/._a.csv", b"\0\5\26\7")
    assert read_log(tmp_path / "Archive.zip").next_states.tolist() == [[2]]
    with zipfile.ZipFile(tmp_path / "Archive.zip", "a") as archive:
        archive.writestr("runs/b.csv", "")
    with pytest.raises(ValueError, match="holds 2 files"):
        read_log(tmp_path / "Archive.zip")


def test_a_path_from_the_home_folder(csv, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    csv("obs,action,reward", "1,0,0", "2,0,0")
    assert len(read_log(["~/log.csv"])) == 1


@pytest.mark.parametrize(
    ("form", "lost"),
    [("{:.6e}", 2), ("{:.6e}", 3), ("{:.6e}", 6), ("{:.3f}", 1), ("{!r}", 14), ("{:.3f}", 7)],
)
def test_a_last_line_that_is_cut_off_is_not_data(tmp_path, form, lost):
    values = np.random.default_rng(0).normal(size=30).tolist()
    text = "reward,action,obs\n" + "\n".join(f"1,0,{form.format(value)}" for value in values)
    (tmp_path / "whole.csv").write_text(text)
    (tmp_path / "cut.csv").write_text(text[:-lost])
    whole = read_log(tmp_path / "whole.csv")
    cut = read_log(tmp_path / "cut.csv")
    assert len(whole) == 29
    assert cut.next_states.tolist() == whole.next_states[:-1].tolist()
    assert (cut.source["dropped"][CUT_OFF], cut.source["rows"]) == (1, 30)


def test_a_json_line_that_is_cut_off_is_not_data(tmp_path):
    lines = [f'{{"action": 0, "reward": 1, "obs": {x}}}' for x in (10, 11, 12)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines)[:-2])
    data = read_log(tmp_path / "a.jsonl")
    assert (data.next_states.tolist(), data.source["dropped"][CUT_OFF]) == ([[11]], 1)


@pytest.mark.parametrize("row", [3, 700])
@pytest.mark.parametrize(("separator", "end"), [(",", ""), (" ", ""), (",", ","), (",", ',"a,b"')])
def test_a_row_short_of_one_cell_is_named(csv, separator, end, row):
    header = "obs,action,reward,battery" + (",note" if '"' in end else end)
    lines = [header, *(f"{x},0,1,77{end}" for x in range(800))]
    lines[row] = f"0,1,77{end}"
    with pytest.raises(ValueError, match=f"line {row + 1} has fewer cells"):
        read_log(csv(*(line.replace(",", separator) for line in lines)))


@pytest.mark.parametrize("before", [1, 200, 600])
@pytest.mark.parametrize("header", [["obs,extra,action,reward"], []])
def test_a_restart_with_one_more_channel_is_named(csv, before, header):
    lines = ["obs,action,reward", *["1,0,1"] * before, *header, *["1,5,0,1"] * 1000]
    with pytest.raises(ValueError, match=f"line {before + 2} .*split the file"):
        read_log(csv(*lines))


def test_a_repeated_header_starts_an_episode(csv):
    heading = ["Rig 3", "obs,action,reward", "m,V,J"]
    data = read_log(csv(*heading, "0,0,1", "1,0,1", *heading, "7,0,1", "8,0,1"))
    assert (data.next_states.tolist(), data.episodes.tolist()) == ([[1], [8]], [0, 1])


def test_a_row_turned_into_a_comment_is_a_gap(csv):
    data = read_log(csv("obs,action,reward", "0,0,1", "1,0,1", "# 2,0,1", "3,0,1", "# note", "4,0,1"))
    assert data.next_states.tolist() == [[1], [4]]


def test_nul_bytes_within_a_file_are_named(csv):
    with pytest.raises(ValueError, match="line 3 holds NUL bytes"):
        read_log(csv("obs,action,reward", "0,0,1", "1,0,1\0\0\0\0" + "5,0,1", "6,0,1"))


@pytest.mark.parametrize("above", [1, 600])
@pytest.mark.parametrize(("separator", "thousand"), [(";", "1.002"), (";", "1,002"), ("\t", "1.002")])
def test_a_mark_that_may_separate_thousands_is_refused(csv, separator, thousand, above):
    rows = [["obs", "action", "reward"], *[["985", "0", "1"]] * above, [thousand, "0", "1"]]
    with pytest.raises(ValueError, match=f"line {above + 2}, column 'obs' holds '{thousand}'"):
        read_log(csv(*map(separator.join, rows)))


def test_another_number_shows_that_the_mark_is_decimal(csv):
    assert read_log(csv("obs;action;reward", "985;0;0.5", "1.002;0;1")).next_states.tolist() == [[1.002]]
