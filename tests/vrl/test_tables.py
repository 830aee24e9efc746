"""Logs of ids."""

import math

import plants
import pytest
from plants import Environment, at_random, following, log_of, mean_return

import torchrl_fe as fe


def test_an_untried_action_is_not_borrowed_from_another_id(device):
    data = fe.Transitions([0, 0, 0, 1], [0, 0, 1, 0], [5, 5, 10, -1], [0, 1, 1, 1], device=device)
    policy = fe.fit_vrl(data, gamma=0.95)
    assert policy.value([[0], [1]]).tolist() == pytest.approx([-4.5 / 0.525, -20], abs=1e-4)
    assert policy.q_values([1])[1] == -math.inf


def test_a_state_where_nothing_was_logged_is_worth_the_least():
    data = fe.Transitions([0, 0, 0, 0, 7, 7], [0, 0, 1, 1, 0, 0], [1, 1, 1, 1, 9, 9], [0, 0, 8, 8, 7, 7])
    assert fe.fit_vrl(data, gamma=0.5).q_values([0]).tolist() == pytest.approx([2, 2])


@pytest.mark.parametrize(
    ("name", "size", "least"), [("Taxi-v4", 20_000, 5), ("FrozenLake8x8-v1", 10_000, 0.7)]
)
def test_a_controller_with_random_slips_is_improved(name, size, least):
    plant = Environment(name, 200)
    policy = fe.fit_vrl(log_of(plant, at_random(0.2, plants.best_of_the_table), size, 0))
    assert policy.report["verdict"] == "better"
    assert mean_return(plant, following(policy), 1) > least


def test_ferl_puts_its_vertices_on_whole_numbers():
    ids = list(range(11)) * 400
    assert fe.learn_ferl(fe.Transitions(ids, [0] * len(ids), ids, ids)).report["cells"] == [10]


def test_starts_that_the_log_may_have_missed_count_against_the_verdict():
    plant = Environment("Taxi-v4", 200)
    data = log_of(plant, at_random(0.2, plants.best_of_the_table), 4000, 0)
    policy = fe.fit_vrl(data)
    assert mean_return(plant, following(policy), 1) < data.episode_returns().mean() - 10
    assert policy.report["verdict"] == "no better"
