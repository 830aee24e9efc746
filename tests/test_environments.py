import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import torchrl_fe as fe


class Counter(gymnasium.Env):
    """Counts in an array that it reuses, and is cut off at 2."""

    observation_space = gymnasium.spaces.Box(0, 9, (1,))
    action_space = gymnasium.spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros(1, np.float32)
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, float(action), False, bool(self.count[0] == 2), {}


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_reset_is_never_a_transition(mode):
    env = Counter() if mode is None else SyncVectorEnv([Counter] * 3, autoreset_mode=mode)
    data = fe.collect(env, 24)
    pairs = torch.cat([data.states, data.next_states], 1).tolist()
    assert sorted(pairs) == [[0, 1]] * 12 + [[1, 2]] * 12
    assert not data.terminated.any()
    assert torch.equal(data.rewards, data.actions.double())
    assert data.episodes.bincount().tolist() == [2] * 12


def test_collection_is_seeded_and_keeps_actions_as_asked():
    first, again, other = (fe.collect("Pendulum-v1", 3000, seed=seed, keep_action=0.7) for seed in (0, 0, 1))
    assert torch.equal(first.states, again.states)
    assert not torch.equal(first.actions, other.actions)
    assert first.actions.unique().tolist() == [-2, 0, 2]
    assert (first.actions.diff() == 0).double().mean().item() == pytest.approx(0.7 + 0.3 / 3, abs=0.03)


@pytest.mark.parametrize("mode", ["id", "instance", *AutoresetMode])
def test_evaluation_equals_a_plain_loop(mode):
    policy, env, expected = fe.fit_vrl(fe.collect("CartPole-v1", 300)), gymnasium.make("CartPole-v1"), []
    for seed in range(7, 12):
        observation, total, over = env.reset(seed=seed)[0], 0, False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.act(observation).item())
            total, over = total + reward, terminated or truncated
        expected.append(total)
    if isinstance(mode, AutoresetMode):
        env = SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2, autoreset_mode=mode)
    assert fe.evaluate(policy, "CartPole-v1" if mode == "id" else env, 5, seed=7).returns.tolist() == expected


def test_evaluation_discounts_on_request_and_stops_at_the_horizon():
    data = fe.collect(Counter(), 40)
    assert fe.evaluate(fe.fit_vrl(data), Counter(), 1, gamma=0.5).returns.tolist() == [9]
    score = fe.evaluate(fe.fit_vrl(data, horizon=1), Counter(), 1)
    assert (score.returns.tolist(), score.unfinished.tolist()) == ([6], [True])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("Nowhere-v0", "cannot make"),
        ("CartPole-v1", "4 state variable"),
        ("FrozenLake-v1", "action 5 is not in"),
    ],
)
def test_the_wrong_environment_is_named(env, message):
    with pytest.raises(ValueError, match=message):
        fe.evaluate(fe.fit_vrl(fe.collect(Counter(), 40)), env, 1)


def test_word_actions_are_never_sent_in_alphabetical_order():
    data = fe.collect("CartPole-v1", 500)
    words = ["push left", "go right"]
    policy = fe.fit_vrl(data.replace(actions=[words[action] for action in data.actions]))
    with pytest.raises(ValueError, match="action_names"):
        fe.evaluate(policy, "CartPole-v1", 3)
    expected = fe.evaluate(fe.fit_vrl(data), "CartPole-v1", 3).returns
    assert torch.equal(fe.evaluate(policy, "CartPole-v1", 3, action_names=words).returns, expected)


def test_a_list_of_infos_with_same_step_resets():
    env = SyncVectorEnv([Counter] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    data = fe.collect(gymnasium.wrappers.vector.DictInfoToList(env), 24)
    assert sorted(torch.cat([data.states, data.next_states], 1).tolist()) == [[0, 1]] * 12 + [[1, 2]] * 12


def test_a_natively_vectorised_environment_starts_each_episode_from_its_own_seed():
    policy = fe.fit_vrl(fe.collect("CartPole-v1", 2000))
    single = gymnasium.make("CartPole-v1", max_episode_steps=150)
    native = gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=150)
    assert not hasattr(native, "envs")
    for force in (10, 1):
        single.unwrapped.force_mag = native.force_mag = force
        expected = fe.evaluate(policy, single, 7, seed=4).returns
        assert torch.equal(fe.evaluate(policy, native, 7, seed=4).returns, expected)
    doubled = gymnasium.wrappers.vector.TransformReward(native, lambda rewards: 2 * rewards)
    assert torch.equal(fe.evaluate(policy, doubled, 7, seed=4).returns, 2 * expected)
    assert doubled.env is native
