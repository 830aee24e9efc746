import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe

GOOD = {"states": [[0, 1], [2, 3]], "actions": [0, 1], "rewards": [1, 2], "next_states": [[2, 3], [4, 5]]}


def test_lists_become_float64_and_arrays_keep_their_type():
    data = fe.Transitions(**GOOD)
    assert (data.states.dtype, data.actions.dtype) == (torch.float64, torch.int64)
    assert data.terminated.tolist() == [False, False]
    single = np.ones((2, 2), np.float32)
    assert data.replace(states=single, next_states=single).states.dtype == torch.float32


def test_selecting_rows_keeps_every_column():
    data = fe.Transitions(**GOOD, terminated=[0, 1], durations=0.5, terminal_rewards=[9, 4], episodes=[7, 3])
    assert data.episode_returns().tolist() == [6, 1]
    assert (data[1:].total_rewards().tolist(), data[1:].durations.tolist()) == ([6], [0.5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [1, math.nan]}, "rewards holds nan in row 1"),
        ({"rewards": [1]}, "rewards has shape"),
        ({"states": []}, "states is empty"),
        ({"states": [[0, 1], [2]]}, "rectangular"),
        ({"next_states": [1, 2]}, "next_states has shape"),
        ({"actions": [0]}, "actions has shape"),
        ({"terminated": [0, 0.5]}, "terminated holds 0.5 in row 1"),
        ({"durations": [1, -1]}, "durations holds -1.0 in row 1"),
        ({"device": "gpu"}, "device 'gpu' is unknown"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        fe.Transitions(**GOOD | change)
