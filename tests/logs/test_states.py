import numpy as np
import pytest
import torch

from torchrl_fe.logs import read_states


@pytest.mark.parametrize(
    "lines",
    [
        ["V,time,x", "2,0,1.5", "4,1,3"],
        ["obs_1,reward,obs_0,next_obs_0", "2,0,1.5,9", "4,1,3,9"],
        [",a,b,note", "0,1.5,2,first", "1,3,4,second"],
        [",0,1", "0,1.5,2", "1,3,4"],
        ["1.5,2", "3,4"],
        ["1,5;2", "3;4"],
        ["1.5 2", "", "3 4"],
        ["Starts", "1.5,2,", "3,4,"],
    ],
)
def test_text(csv, lines):
    states = read_states(csv(*lines), 2, ["x", "v"])
    assert (states.tolist(), states.dtype) == ([[1.5, 2], [3, 4]], torch.float64)


def test_one_variable_and_one_state(csv):
    assert read_states(csv("0", "0.5"), 1).tolist() == [[0], [0.5]]
    assert read_states(csv("x", "0.5"), 1).tolist() == [[0.5]]
    assert read_states(csv("0,1"), 2).tolist() == [[0, 1]]


def test_arrays(tmp_path, npz):
    states = torch.arange(6.0).reshape(3, 2)
    for array, expected in ((states, states), (states[0], states[:1])):
        np.save(tmp_path / "states.npy", array.numpy())
        torch.testing.assert_close(read_states(tmp_path / "states.npy", 2), expected)
    torch.testing.assert_close(read_states(npz(arr_0=states), 2), states)
    torch.testing.assert_close(read_states(npz(obs=states, rewards=[1]), 2), states)
    torch.testing.assert_close(read_states(npz(v=states[:, 1], x=states[:, 0]), 2, ["x", "v"]), states)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a,b,c", "1,2,3"], r"2 variable.*'x', 'v'.*found 3.*'a', 'b', 'c'"),
        (["1,2,3"], "found 3"),
        (["v,position", "1,2"], "named 'x', 'v'"),
        (["x,v", "1,2", "3,"], "line 3, column 'v' is empty"),
        (["1,2", "3,oops", "5,6"], "line 2.*'oops'"),
        (["1,oops", "3,4"], "could be a state or a header"),
        (["0,1", "0.5,0.25"], "could be a state or a header"),
    ],
)
def test_unclear_files(csv, lines, message):
    with pytest.raises(ValueError, match=message):
        read_states(csv(*lines), 2, ["x", "v"])
