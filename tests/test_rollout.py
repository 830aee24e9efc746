import math

import pytest
import torch

import torchrl_fe as fe


def always_one(device="cpu", **options):
    return fe.fit_vrl(fe.Transitions([0], [1], [0], [0], device=device), **options)


def count_to_three(x, u):
    x += u[:, None]  # in place, as users write it
    return x.where(x <= 3, math.nan), torch.ones(len(x)), x[:, 0] >= 3


def test_trajectories_stop_earning_when_they_end(device):
    run = fe.rollout(always_one(device), count_to_three, [[0], [2], [-9]], steps=5)
    assert run.returns.tolist() == run.lengths.tolist() == [3, 1, 5]
    assert run.terminated.tolist() == [True, True, False]
    assert run.states[0, :, 0].tolist() == [0, 1, 2, 3, 3, 3]
    assert fe.rollout(always_one(device), count_to_three, [0], steps=50, gamma=0.5).returns == 1.75


def test_durations_and_terminal_rewards_are_discounted():
    def step(x, u):
        return fe.Step(x + 1, 0.5, x[:, 0] >= 3, durations=0.25, terminal_rewards=10)

    expected = 2 * (1 - 0.8) / math.log(1 / 0.8) + 0.8 * 10
    assert fe.rollout(always_one(), step, [0], steps=9, gamma=0.8).returns.item() == pytest.approx(expected)
    assert fe.rollout(always_one(), step, [0], steps=9).returns == 12


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x, u: x, "step must return"),
        (lambda x, u: (x[:, 0], 0, False), r"next_states of shape \[1\]"),
        (lambda x, u: (x - 1, x[:, 0].sqrt(), False), r"NaN.* from the state \[-1.0\]"),
        (lambda x, u: (x, 0, False), "past the policy's horizon"),
    ],
)
def test_faults_are_named(step, message):
    with pytest.raises(ValueError, match=message):
        fe.rollout(always_one(horizon=4), step, [1], steps=5)
