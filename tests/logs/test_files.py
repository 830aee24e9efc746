import numpy as np
import pandas as pd
import pytest
import torch

from torchrl_fe import read_log

CLEAN = """\
episode,step,obs_0,obs_1,action,reward,terminated
0,0,0.5,-1.25,1,0.5,False
0,1,1.5,2e-3,0,1,True
1,0,7.5,3,1,-2,False
1,1,8.5,4,,,
"""
HEADER, *BODY = CLEAN.splitlines()
SAVED_AS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": "\n".join(
        ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(",")) for line in CLEAN.splitlines()
    ),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",,,", ",nan,nan,nan").replace(",", "  "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "capitals": CLEAN.upper(),
    "padding": CLEAN.replace(",", " , "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,,\n  \n"),
    "title": "Rig 3; pole, cart\nseed,42\n\n" + CLEAN,
    "padded title": "Rig 3,,,,,,\n" + CLEAN,
    "units": "\n".join([HEADER, "-,-,m,m/s,V,J,-", *BODY]),
    "numpy header": "# " + CLEAN,
    "index": "\n".join([f",{HEADER}", *(f"{i},{line}" for i, line in enumerate(BODY))]),
    "trailing separators": "\n".join([HEADER, *(f"{line}," for line in BODY)]),
    "reversed": "\n".join([HEADER, *BODY[::-1]]),
    "yes and no": CLEAN.replace("True", "yes").replace("False", "No"),
    "comments": "\n".join(
        ["# rig 3, motor A, a, b, c, d, e, f, g", HEADER, "# go", *BODY[:2], "#again, now", *BODY[2:]]
    ),
    "header on every row": "\n".join(f"{HEADER}\n{line}" for line in BODY),
    "NUL padding": CLEAN + "\0" * 100,
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "notes over several lines": "\n".join([f"{HEADER},note", *(f'{line},"a,\n\n# b"' for line in BODY)]),
    "inches in a note": "\n".join([f"{HEADER},note", *(f'{line},5" pipe' for line in BODY)]),
    "typographic minus": CLEAN.replace(",-", ",\u2212"),
}


@pytest.mark.parametrize("text", SAVED_AS.values(), ids=SAVED_AS)
def test_tables_as_people_save_them(csv, text):
    data = read_log(csv(text))
    assert data.states.tolist() == [[0.5, -1.25], [1.5, 0.002], [7.5, 3]]
    assert data.next_states.tolist() == [[1.5, 0.002], [1.5, 0.002], [8.5, 4]]
    assert (data.actions.tolist(), data.actions.dtype) == ([1, 0, 1], torch.int64)
    assert data.rewards.tolist() == [0.5, 1, -2]
    assert data.terminated.tolist() == [False, True, False]


@pytest.mark.parametrize(("sep", "decimal"), [(",", "."), (";", ",")])
def test_floats_are_read_exactly(tmp_path, sep, decimal):
    values = np.random.default_rng(0).normal(size=2000)
    frame = pd.DataFrame({"obs": values, "action": 0, "reward": values})
    frame.to_csv(tmp_path / "log.csv", sep=sep, decimal=decimal)
    assert read_log(tmp_path / "log.csv").next_states[:, 0].tolist() == values[1:].tolist()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("oops,0,1,0", "line 6, column 'obs' holds 'oops'"),
        ("1,0,inf,0", "line 6, column 'reward' holds inf"),
        ("1,O,1,0", "line 6, column 'action' holds 'O'"),
        ("1,0,1,2", "line 6, column 'terminated' holds 2"),
        ('"1,234",0,1,0', "line 6, column 'obs' holds '1,234'"),
        ("1,0", "line 6 has fewer cells"),
        ("1,5,0,1,0", "line 6 has more cells than the header"),
        ('"1,0,1,0', "damaged"),
    ],
)
def test_bad_cell_is_named(csv, row, message):
    with pytest.raises(ValueError, match=message):
        read_log(csv("A title", "obs,action,reward,terminated", "0,0,1,0", "0,0,1,0", "", row, "2,0,1,0"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("log.csv", b"", "empty"),
        ("log.csv", b"\n \n", "no rows"),
        ("log.csv", b"obs,action,reward\n", "no rows"),
        ("log.csv", b"obs,action,reward\n1,0,1\n", "no row makes a transition"),
        ("log.csv", b"1,0,1\n2,0,1\n", "There is no header"),
        ("log.csv", CLEAN.encode("utf-16-le"), "NUL bytes.*save it as UTF-8"),
        ("log.npz", CLEAN.encode(), "damaged"),
        ("log.pkl", b"x", "unknown kind of file"),
    ],
    ids=range(8),
)
def test_unusable_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_log(tmp_path / name)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        read_log(tmp_path / "absent.csv")
    with pytest.raises(ValueError, match="not a file"):
        read_log(tmp_path)


def test_npz_keeps_types_and_ignores_other_arrays(npz):
    obs = np.arange(8, dtype=np.float32).reshape(4, 2)
    starts = [True, False, True, False]
    other = {"episode_returns": [2.0, 2.0], "infos": np.array([{}] * 4)}
    data = read_log(
        npz(obs=obs, actions=[[0], [1], [2], [3]], rewards=np.ones(4), episode_starts=starts, **other)
    )
    assert (data.states.dtype, data.state_names) == (torch.float32, ["obs_0", "obs_1"])
    assert data.next_states.tolist() == [[2, 3], [6, 7]]
    assert data.actions.tolist() == [0, 2]
    assert data.source["ignored"] == ["episode_returns", "infos"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": np.array([{}, {}])}, "'observations' is a pickle"),
        ({"observations": np.zeros((2, 3, 3))}, r"shape \[2, 3, 3\]"),
        ({"observations": [[0, 1], [2, np.inf]]}, r"row 1, column 'observations' holds \[2.0, inf\]"),
        ({"rewards": [1, 2, 3]}, "'rewards' has 3 rows but 'actions' has 2"),
        ({"rewards": [1j, 2]}, "complex"),
    ],
)
def test_bad_arrays(npz, change, message):
    with pytest.raises(ValueError, match=message):
        read_log(npz(**{"observations": [0, 1], "actions": [0, 0], "rewards": [1, 1], **change}))


def test_damaged_npz_is_refused_or_read_unchanged(npz):
    path = npz(obs=[0.0, 1.0], actions=[0, 0], rewards=[1, 1])
    whole = path.read_bytes()
    for position in range(0, len(whole), 7):
        path.write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        try:
            assert read_log(path).next_states.tolist() == [[1]]
        except ValueError as error:
            assert str(error).startswith(str(path))  # noqa: PT017
