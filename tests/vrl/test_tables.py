"""Logs of ids."""

import math

import plants
import pytest
import torch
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
    """From each start the log paid 2 or 1 to reach the end. A third of its starts were seen only once."""
    starts = [*range(100, 9100, 100), *[7] * 180]
    costly = [number % 2 for number in range(270)]
    states = [state for start in starts for state in (start, 1, 2, 3, 4)]
    arrivals = [state for _ in starts for state in (1, 2, 3, 4, 5)]
    actions = [action for last in costly for action in (0, 0, 0, 0, last)]
    data = fe.Transitions(states, actions, [-1 - u for u in actions], arrivals, [y == 5 for y in arrivals])
    assert fe.fit_vrl(data).report["verdict"] == "no better"
    assert fe.fit_vrl(data[450:]).report["verdict"] == "better"


def test_at_an_unseen_id_a_cheap_mistake_is_preferred_to_a_dear_one():
    ids = torch.tensor([0, 1, 2, 3, 5, 6, 7]).repeat_interleave(2).repeat(20)
    actions = torch.arange(len(ids)) % 2
    rewards = torch.where(ids < 4, 1.0, -10.0) * actions  # action 1 is best at four of the seven
    data = fe.Transitions(ids[:, None], actions, rewards, ids[:, None], torch.ones_like(ids).bool())
    assert fe.fit_vrl(data).act([[3], [4]]).tolist() == [1, 0]


def test_at_an_unseen_id_the_neighbours_vote_and_it_stays_remote():
    ids = [0, 1, 2, 3, 5, 6, 7, 8] * 3
    policy = fe.fit_vrl(
        fe.Transitions(ids, [id_ == 3 for id_ in ids], [9 * (id_ == 3) for id_ in ids], ids), gamma=0.5
    )
    assert policy.act([[3], [4]]).tolist() == [True, False]
    assert policy.remoteness([4]) > policy.remoteness([3])
