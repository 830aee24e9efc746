"""Against what Minari, TorchRL and d3rlpy themselves produce."""

import gc
import warnings
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch

from torchrl_fe import Transitions, fit_vrl, read_log

# The libraries' own deprecations and advice are not this package's to fix.
pytestmark = pytest.mark.filterwarnings(r"ignore:::(minari|torchrl|tensordict|torch\.jit).*")


def record_with_minari(env, data_format):
    """The dataset, and each step as the environment gave it."""
    minari = pytest.importorskip("minari")
    env, steps = minari.DataCollector(env, data_format=data_format, record_infos=True), []
    env.action_space.seed(0)
    for seed in range(12):  # more than ten, since episode_10 sorts before episode_2
        state, ended = env.reset(seed=seed)[0], False
        while not ended:
            action = env.action_space.sample()
            arrival, reward, terminated, truncated, _ = env.step(action)
            steps.append((state, action, reward, arrival, terminated))
            state, ended = arrival, terminated or truncated
    dataset = env.create_dataset("random-v0")
    env.close()
    del env
    gc.collect()  # its temporary folder warns when it goes
    return dataset, steps


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("nested", [False, True])
def test_minari(tmp_path, monkeypatch, data_format, nested):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gym.make("CartPole-v1", max_episode_steps=15)
    env = gym.wrappers.TransformAction(env, lambda action: action - 3, gym.spaces.Discrete(2, start=3))
    if nested:
        half = gym.spaces.Box(-np.inf, np.inf, (2,))
        space = gym.spaces.Dict([("position", half), ("angle", half)])  # not in the order of their names
        env = gym.wrappers.TransformObservation(env, lambda x: {"position": x[:2], "angle": x[2:]}, space)
    with warnings.catch_warnings(action="ignore"):  # about a missing author and the like
        dataset, steps = record_with_minari(env, data_format)
    states, actions, rewards, arrivals, terminated = zip(*steps, strict=True)
    assert 0 < sum(terminated) < 12
    folder = tmp_path / "random-v0"
    paths = [folder, folder / "data", *folder.glob("data/*.hdf5")]
    for data in (Transitions.from_minari(dataset), *map(read_log, paths)):
        for found, seen in ((data.states, states), (data.next_states, arrivals)):
            assert found.tolist() == [gym.spaces.flatten(env.observation_space, x).tolist() for x in seen]
        assert (data.actions.tolist(), data.rewards.tolist()) == (list(actions), list(rewards))
        assert data.terminated.tolist() == list(terminated)
        assert (data.states.dtype, len(data.episode_returns())) == (torch.float32, 12)


def test_minari_episode_that_lacks_rows(save):
    arrays = {"observations": [0.0, 1, 2], "actions": [0], "rewards": [1, 1], "terminations": [0, 1]}
    path = save("a.hdf5", **{f"episode_0/{name}": array for name, array in arrays.items()})
    with pytest.raises(ValueError, match="'actions' has 1 rows in episode 0, which has 2 steps"):
        read_log(path)
    with h5py.File(path, "a") as file:
        file["episode_1/rewards"] = [1]
    with pytest.raises(ValueError, match="episode 1 has no 'actions'"):
        read_log(path)


@pytest.mark.parametrize("name", ["episodes.h5", "flat.h5"])
def test_d3rlpy(name):
    data = read_log(Path(__file__).parent / "d3rlpy" / name)
    assert data.states.tolist() == [[x, -x] for x in (0, 1, 2, 10, 11, 20)]
    assert data.next_states[:, 0].tolist() == [1, 2, 2, 11, 12, 20]
    assert (data.actions.tolist(), data.rewards.tolist()) == ([0, 1, 2, 2, 1, 1], [0, 1, 2, 3, 4, 6])
    assert data.terminated.tolist() == [False, False, True, False, False, True]
    assert data.episodes.tolist() == [0, 0, 0, 1, 1, 2]


@pytest.mark.parametrize("flags", [["terminals"], ["terminals", "episode_terminals"]])
def test_early_d3rlpy_pays_on_the_row_of_arrival(save, flags):
    arrays = {"observations": [0, 1, 0, 2] * 5, "actions": [0, 0, 1, 0] * 5, "rewards": [0, 1, 0, -1] * 5}
    data = read_log(save("a.hdf5", **arrays, **dict.fromkeys(flags, [0, 1, 0, 1] * 5), discrete_action=True))
    assert data.next_states[:, 0].tolist() == [1, 2] * 5
    assert data.source["dropped"] == {"final observation of an episode": 10}
    assert fit_vrl(data, gamma=0.9).q_values([0.0]).tolist() == pytest.approx([1, -1])


def test_early_d3rlpy_episode_that_was_cut_off(save):
    arrays = {"observations": [0, 1, 2, 7, 8], "actions": [0, 1, 0, 1, 0], "rewards": [0, 3, 4, 0, 5]}
    flags = {"terminals": [0, 0, 0, 0, 1], "episode_terminals": [0, 0, 1, 0, 1]}
    data = read_log(save("a.hdf5", **arrays, **flags, discrete_action=True))
    assert (data.next_states[:, 0].tolist(), data.rewards.tolist()) == ([1, 2, 8], [3, 4, 5])
    assert data.terminated.tolist() == [False, False, True]


def test_torchrl_one_hot_observations_become_an_index():
    env = pytest.importorskip("torchrl.envs").GymEnv("FrozenLake-v1")
    torch.manual_seed(0)
    env.set_seed(0)
    steps = env.rollout(100, break_when_any_done=False)
    data = Transitions.from_tensordict(steps)
    assert data.states.tolist() == steps["observation"].nonzero()[:, 1:].tolist()
    assert data.next_states.tolist() == steps["next", "observation"].nonzero()[:, 1:].tolist()


def torchrl_cartpole(**options):
    envs = pytest.importorskip("torchrl.envs")
    env = envs.TransformedEnv(envs.GymEnv("CartPole-v1", **options), envs.StepCounter(15))
    torch.manual_seed(0)
    env.set_seed(0)
    return env


def assert_same_steps(data, steps):
    actions = steps["action"]
    assert torch.equal(data.states, steps["observation"])
    assert torch.equal(data.next_states, steps["next", "observation"])
    assert torch.equal(data.actions, actions.argmax(1) if actions.ndim == 2 else actions)
    assert torch.equal(data.rewards, steps["next", "reward"][:, 0])
    assert torch.equal(data.terminated, steps["next", "terminated"][:, 0])


@pytest.mark.parametrize("categorical", [False, True])
def test_torchrl_rollout(categorical):
    steps = torchrl_cartpole(categorical_action_encoding=categorical).rollout(120, break_when_any_done=False)
    assert 0 < steps["next", "terminated"].sum() < steps["next", "done"].sum()
    assert_same_steps(Transitions.from_tensordict(steps), steps)
    assert_same_steps(read_log(steps.reshape(4, 30)), steps)
    sample = steps[torch.randint(120, (50,))]
    assert_same_steps(read_log(sample), sample)
    lone = read_log(steps.exclude(("next", "terminated"), ("next", "truncated")))
    assert torch.equal(lone.terminated, steps["next", "done"][:, 0])
    assert len(lone.episode_returns()) == steps["next", "done"][:-1].sum() + 1


def test_torchrl_padded_batch():
    collectors = pytest.importorskip("torchrl.collectors")
    collector = collectors.Collector(
        torchrl_cartpole(), frames_per_batch=100, total_frames=100, split_trajs=True
    )
    batch = next(iter(collector))
    collector.shutdown()
    data = read_log(batch)
    assert_same_steps(data, batch[batch["collector", "mask"]])
    assert (len(data), data.source["dropped"]) == (100, {"padding": batch.numel() - 100})
    assert len(data.episode_returns()) == len(batch)
