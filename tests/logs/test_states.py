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
        ["v [m/s],x [m]", "2,1.5", "4,3"],
        ["v[1/s],x[m]", "2,1.5", "4,3"],
        ["# v x", "2 1.5", "4 3"],
        ["x,v", "1.5,2", "3,4", ",", ","],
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
        (["v_m_s,x_m", "1,2"], "named 'x', 'v'"),
        (["x,v", ",", "1,2"], "line 2, column 'x' is empty"),
        (["x,v", "1,2", "nan,nan", "3,4"], "line 3, column 'x' is empty"),
        (["NA,NA", "1,2", "3,4"], "line 1, column '0' holds 'NA'"),
        (["id,x,v", "1,1,2", "2,3,4", "Total,4,6"], "line 4.*'Total'.*summary"),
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


def test_a_state_in_another_unit_is_refused(csv):
    with pytest.raises(ValueError, match=r"'angle \[deg\]' is in 'deg'.*'angle \(rad\)'"):
        read_states(csv("angle [deg]", "90"), 1, ["angle (rad)"])


def test_no_state_is_left_out(tmp_path):
    (tmp_path / "a.csv").write_text("x,v\n1.250,2.500\n3.000,4.1")
    with pytest.raises(ValueError, match="last line seems to be cut off"):
        read_states(tmp_path / "a.csv", 2)


def test_names_must_fit_the_dimension(csv):
    with pytest.raises(ValueError, match="names needs 2"):
        read_states(csv("x,v", "1,2"), 2, ["x"])
