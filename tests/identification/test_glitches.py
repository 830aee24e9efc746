"""One wrong reading must not move the result, and a rare true extreme must survive."""

import numpy as np
import pytest
import torch

import torchrl_fe as fe

CAR = fe.collect("MountainCar-v0", 4000, keep_action=0.9)
SWING = fe.collect("Pendulum-v1", 4000)


def misread(data, row, axis, value):
    states = data.states.clone()
    arrivals = data.next_states.clone()
    states[row, axis] = arrivals[row - 1, axis] = value
    return data.replace(states=states, next_states=arrivals)


def paying(data, rows, value):
    return data.replace(rewards=data.rewards.index_fill(0, torch.as_tensor(rows), value))


def leaving_out(data, rows):
    return data[np.setdiff1d(np.arange(len(data)), rows)]


@pytest.mark.parametrize("learn", [fe.fit_vrl, fe.learn_ferl])
@pytest.mark.parametrize(
    ("damaged", "rows"),
    [
        (misread(CAR, 1234, 1, 99), [1233, 1234]),
        (misread(SWING, 77, 2, -65535), [76, 77]),
        (paying(SWING, [700], 9999), [700]),
        (paying(SWING, [5, 950, 1811, 2500, 3333], -999), [5, 950, 1811, 2500, 3333]),
    ],
)
def test_a_glitch_costs_only_its_own_rows(learn, damaged, rows):
    policy = learn(damaged)
    assert policy.report["set_aside"] == rows
    x = leaving_out(damaged, rows).states[::20]
    assert torch.equal(policy.q_values(x), learn(leaving_out(damaged, rows)).q_values(x))


def test_a_spike_within_the_range_is_found():
    row = int(CAR.states[:190, 0].argmin())
    assert fe.diagnose(misread(CAR, row, 0, CAR.states[:, 0].quantile(0.9))).outliers.rows == [row - 1, row]


def test_explanations_still_number_the_rows_of_the_whole_log():
    policy = fe.fit_vrl(paying(SWING, [700], 9999))
    column = policy.actions.flatten().tolist().index(SWING.actions[900].item())
    assert policy.nearest_rows(SWING.states[900])[column] == 900


def test_the_published_method_keeps_every_row():
    assert fe.fit_vrl(paying(SWING, [700], 9999), method="paper").report["set_aside"] == []


def rare_and_true():
    by_speed = SWING.next_states[:, 2].argsort()
    near = (SWING.next_states - SWING.next_states[500]).norm(dim=1).argsort()
    pushed = (SWING.actions.flatten() > 0).nonzero()[::120, 0]
    ending = torch.zeros(4000, dtype=torch.bool).index_fill(0, torch.arange(199, 4000, 200), True)
    return {
        "a goal that was met a few times": paying(SWING, near[:5], 5000),
        "a goal at the edge of the log": paying(
            CAR.replace(rewards=-CAR.states[:, 1].abs()), [CAR.next_states[:, 0].argmax()], 100
        ),
        "a failure at speed": paying(SWING, by_speed[:40:8], -5000),
        "a jackpot of one action": paying(SWING, pushed, 5000),
        "the only reward": paying(SWING.replace(rewards=0 * SWING.rewards), [700], 1),
        "crashes among landings": paying(SWING.replace(terminated=ending), [199, 999, 1799, 2599], -100),
    }


@pytest.mark.parametrize("name", rare_and_true())
def test_rare_true_rewards_survive(name):
    assert not fe.diagnose(rare_and_true()[name]).outliers


def test_a_flag_that_is_seldom_set_is_no_glitch():
    flag = torch.zeros(4001, 1).index_fill(0, torch.tensor([300]), 1)
    states = torch.cat([CAR.states, flag[:-1]], 1)
    assert not fe.diagnose(
        CAR.replace(states=states, next_states=torch.cat([CAR.next_states, flag[1:]], 1))
    ).outliers


def test_in_a_table_only_the_same_step_contradicts_a_reward():
    ids = torch.arange(600) % 6
    data = fe.Transitions(ids, 0 * ids, ids % 3, (ids + 1) % 6)
    assert fe.diagnose(paying(data, [40], 500)).outliers.rows == [40]
    arrivals = data.next_states.index_fill(0, torch.tensor([40]), 0)
    assert not fe.diagnose(paying(data, [40], 500).replace(next_states=arrivals)).outliers
