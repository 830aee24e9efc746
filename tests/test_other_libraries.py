"""Policies inside the real Stable-Baselines3, TorchRL and Gymnasium."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import torchrl_fe as fe

pytestmark = pytest.mark.filterwarnings("ignore")  # their warnings about each other are not ours to mend
TASKS = [("CartPole-v1", None), ("Pendulum-v1", None), ("Pendulum-v1", 200)]


def fitted(env, horizon):
    return fe.fit_vrl(fe.collect(env, 1500), gamma=0.95, horizon=horizon)


@pytest.mark.parametrize(("env", "horizon"), TASKS)
def test_stable_baselines_evaluates_it(env, horizon):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    policy = fitted(env, horizon)
    returns, _ = evaluate_policy(policy, make_vec_env(env, 2, seed=5), 4, return_episode_rewards=True)
    for expected in fe.evaluate(policy, env, 2, seed=5).returns.tolist():
        assert np.abs(np.array(returns) - expected).min() < 1e-3


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize(("env", "horizon"), TASKS)
def test_torchrl_rolls_it_out(env, horizon, categorical):
    from torchrl.envs import GymEnv, StepCounter

    policy = fitted(env, horizon)
    wrapped = GymEnv(env, categorical_action_encoding=categorical).append_transform(StepCounter())
    steps = wrapped.rollout(30, policy.as_tensordict_module(wrapped))
    actions = (
        steps["action"].argmax(1) if env == "CartPole-v1" and not categorical else steps["action"].flatten()
    )
    assert torch.equal(actions, policy.act(steps["observation"], torch.arange(len(steps))))


def test_a_plain_tensordict_module_holds_it():
    from tensordict.nn import TensorDictModule
    from torchrl.envs import GymEnv

    policy, env = fitted("CartPole-v1", None), GymEnv("CartPole-v1", categorical_action_encoding=True)
    steps = env.rollout(30, TensorDictModule(policy, ["observation"], ["action"]))
    assert torch.equal(steps["action"], policy.act(steps["observation"]))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_predict_steps_a_vector_environment(env, mode):
    policy = fitted(env, None)
    envs = gymnasium.make_vec(env, 3, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode})
    observations, returns, running = envs.reset(seed=0)[0], np.zeros(3), np.ones(3, bool)
    while running.any():
        actions = policy.predict(observations)[0]
        assert envs.action_space.contains(actions)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        returns, running = returns + running * rewards, running & ~(terminated | truncated)
        if mode == AutoresetMode.DISABLED and (terminated | truncated).any():
            observations = envs.reset(options={"reset_mask": terminated | truncated})[0]
    np.testing.assert_allclose(returns, fe.evaluate(policy, env, 3).returns)


def test_tuple_and_one_hot_observations():
    from torchrl.envs import GymEnv

    policy, hands = fitted("Blackjack-v1", None), gymnasium.make_vec("Blackjack-v1", 3).reset(seed=0)[0]
    assert policy.predict(hands)[0].tolist() == [policy.act(hand) for hand in zip(*hands, strict=True)]
    policy, env = fitted("FrozenLake-v1", None), GymEnv("FrozenLake-v1")
    steps = env.rollout(5, policy.as_tensordict_module(env))
    assert torch.equal(steps["action"].argmax(1), policy.act(steps["observation"].argmax(1, keepdim=True)))
