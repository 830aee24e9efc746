"""Policies that remember, and logs that are gathered in rounds."""

import pickle
from functools import cache

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from plants import Pendulum, at_random, following, log_of, mean_return

import torchrl_fe as fe


@cache
def without_speed():
    return fe.fit_vrl(log_of(Pendulum(shows_speed=False), at_random(), 10_000, 0), history=1)


def blind_pendulum():
    space = gymnasium.spaces.Box(-1, 1, (2,))
    return gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), lambda x: x[:2], space)


def test_a_history_makes_up_for_a_delay():
    plant = Pendulum(is_delayed=True)
    policy = fe.fit_vrl(log_of(plant, at_random(), 10_000, 0), history=1)
    assert policy.state_names[-1] == "action (1 back)"
    assert mean_return(plant, following(policy), 1) > -185


def test_a_history_makes_up_for_a_missing_speed_in_evaluate_and_after_a_save(tmp_path):
    without_speed().save(tmp_path / "policy")
    assert fe.evaluate(fe.load(tmp_path / "policy"), blind_pendulum(), 20).mean > -220


def test_a_runner_builds_the_documented_state():
    policy = without_speed()
    assert policy.state_names[2:] == ["change of x0 (1 back)", "change of x1 (1 back)"]
    angles = torch.linspace(-3, 3, 50, dtype=torch.float64)
    before, now = (torch.stack([each.cos(), each.sin()], 1) for each in (angles, angles + 0.2))
    runner = policy.runner()
    assert torch.equal(runner.act(before), policy.act(torch.cat([before, 0 * before], 1)))
    fresh = angles > 0
    runner.reset(fresh)
    assert torch.equal(runner.act(now), policy.act(torch.cat([now, (now - before) * ~fresh[:, None]], 1)))
    with pytest.raises(ValueError, match=r"policy\.runner"):
        policy.act(now)


def test_rollout_predict_and_onnx_remember_as_the_runner_does(tmp_path):
    policy = without_speed()

    def turn(x, u):
        angles = torch.atan2(x[:, 1], x[:, 0]) + 0.1 * u + 0.05
        return torch.stack([angles.cos(), angles.sin()], 1), 0, False

    starts = torch.linspace(-3, 3, 9, dtype=torch.float64)
    run = fe.rollout(policy, turn, torch.stack([starts.cos(), starts.sin()], 1), 12)
    policy.export(tmp_path / "c.onnx", precision="float64")
    session = onnxruntime.InferenceSession(tmp_path / "c.onnx")
    memory = np.zeros((9, session.get_inputs()[1].shape[1]))
    runner = policy.runner()
    kept = None
    for x, expected in zip(run.states.unbind(1), run.actions.unbind(1), strict=False):
        exported, memory = session.run(["action", "next_memory"], {"state": x.numpy(), "memory": memory})
        predicted, kept = policy.predict(x.numpy(), kept)
        assert runner.act(x).tolist() == exported.tolist() == predicted[:, 0].tolist() == expected.tolist()


def test_collect_follows_a_policy_but_for_epsilon():
    def lean(x):
        return (x[:, 2] > 0).long()

    data = fe.collect("CartPole-v1", 3000, policy=lean, epsilon=0.3)
    assert (data.actions != lean(data.states)).double().mean() == pytest.approx(0.15, abs=0.03)


def test_collect_runs_a_policy_with_a_history():
    data = fe.collect(blind_pendulum(), 2000, policy=without_speed(), epsilon=0)
    assert data.episode_returns().mean() > -250


def test_concat_keeps_episodes_apart_and_matches_words():
    first = fe.Transitions([0, 1], ["up", "down"], [1, 2], [1, 2], episodes=[5, 5])
    second = fe.Transitions([2, 9], ["stay", "up"], [4, 8], [3, 9], [False, True], terminal_rewards=[0, 16])
    both = fe.Transitions.concat([first, second, first])
    assert [both.action_names[u] for u in both.actions] == ["up", "down", "stay", "up", "up", "down"]
    assert both.episode_returns().tolist() == [3, 4, 24, 3]
    with pytest.raises(ValueError, match="whether steps have durations"):
        fe.Transitions.concat([first, first.replace(durations=2)])


def test_a_log_with_a_reward_function_can_be_pickled():
    import pandas as pd

    data = fe.read_log(pd.DataFrame({"obs": [1, 2, 3], "action": 0}), reward=lambda x, u, y: y[:, 0])
    assert pickle.loads(pickle.dumps(data)).rewards.tolist() == [2, 3]


def test_a_dead_time_keeps_every_action_on_its_way():
    actions = np.random.default_rng(0).integers(-1, 2, 2003)
    x = np.zeros(2001)
    for t in range(2000):
        x[t + 1] = 0.8 * x[t] + actions[t]
    policy = fe.fit_vrl(fe.Transitions(x[:-1], actions[3:], -abs(x[1:] - 1), x[1:]), gamma=0.8, history=3)
    assert policy.state_names[1:] == [f"action ({back} back)" for back in (1, 2, 3)]
