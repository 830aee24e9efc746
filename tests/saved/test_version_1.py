"""Files of format version 1, which every later release must open. Never write them again."""

from pathlib import Path

import pytest

import torchrl_fe as fe

FOLDER = Path(__file__).parent


@pytest.mark.parametrize("name", ["jump", "displacement", "paper"])
def test_a_policy_from_a_log(name):
    """Two states that stay put; only the action 1 pays, 1 a step at gamma 0.5."""
    policy = fe.load(FOLDER / f"{name}.safetensors")
    assert policy.act([0]) == 1
    assert policy.value([0]).item() == pytest.approx(2, abs=1e-5)


@pytest.mark.parametrize("name", ["mesh", "tree", "learner"])
def test_the_line(name):
    path = FOLDER / f"{name}.safetensors"
    policy = fe.FERL.load(path).policy() if name == "learner" else fe.load(path)
    assert policy.act([[0.25], [0.75]]).tolist() == [-1, 1]
    assert policy.value([0.5]).item() == pytest.approx(0.9**0.5, abs=1e-3)
