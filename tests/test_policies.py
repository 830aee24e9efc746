import copy
import json
import math
import os
import pickle

import numpy as np
import pytest
import torch

import torchrl_fe as fe


def log():
    random = np.random.default_rng(0)
    states = random.integers(0, 9, (300, 2)) + 1e4
    actions = random.choice(["left", "right"], 300)
    return fe.Transitions(states, actions, random.normal(size=300), states[::-1], state_names=["a", "b"])


MAKERS = {
    "default": lambda: fe.fit_vrl(log(), gamma=0.9, periods={1: 9}, norm=math.inf),
    "paper": lambda: fe.fit_vrl(log(), horizon=4, method="paper"),
    "displacement": lambda: fe.fit_vrl(log(), gamma=0.9, displacement=True),
    "learned mesh": lambda: fe.learn_ferl(fe.systems.pendulum(), 8, 500),
    "tree": lambda: fe.solve_hjb(fe.systems.pendulum(), 4, max_vertices=100),
    "mesh": lambda: fe.solve_hjb(fe.systems.pendulum(), 12),
    "mesh with a horizon": lambda: fe.solve_hjb(fe.systems.double_integrator(), 12, horizon=2),
}


@pytest.fixture(params=MAKERS)
def policy(request):
    return MAKERS[request.param]()


@pytest.fixture
def x(policy):
    low, _, high = policy.bounds
    return low + (high - low) * torch.from_numpy(np.random.default_rng(1).random((4, 5, policy.dimension)))


def test_a_saved_policy_acts_the_same(policy, x, tmp_path, device):
    policy.save(tmp_path / "policy.safetensors")
    loaded = fe.load(tmp_path / "policy.safetensors", device)
    tolerance = 1e-12 if device == "cpu" else 1e-9  # a GPU sums in another order
    torch.testing.assert_close(loaded.q_values(x, t=1).cpu(), policy.q_values(x, t=1), rtol=0, atol=tolerance)
    assert (loaded.report, loaded.action_names, loaded.state_names) == (
        policy.report,
        policy.action_names,
        policy.state_names,
    )


def test_casts_and_copies_change_nothing(policy, x):
    expected = policy.q_values(x)
    for changed in (
        copy.deepcopy(policy).half(),
        pickle.loads(pickle.dumps(policy)),
        policy.to(torch.float32),
    ):
        assert torch.equal(changed.q_values(x), expected)
        assert changed.values.dtype == torch.float64


def test_any_batch_gives_what_its_states_give_alone(policy, x):
    assert policy.q_values(x).shape == (4, 5, len(policy.actions))
    assert policy.act(x[:0]).shape == (0, 5)
    assert policy(x[1, 2].tolist()) == policy.act(x.numpy()[::-1])[2, 2]
    assert torch.equal(policy.value(x.repeat(2000, 1, 1))[-4:], policy.value(x))


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ([0, math.nan], "x holds nan"),
        ([[0, math.inf]], "x holds inf"),
        ([0, 1, 2], "has 2 variable"),
        ("a", "numbers"),
    ],
)
def test_a_bad_query_is_an_error(policy, query, message):
    with pytest.raises(ValueError, match=message):
        policy.act(query)


@pytest.mark.parametrize("t", [4, 5, -1, [0, 4]])
def test_time_outside_the_horizon_is_an_error(t):
    with pytest.raises(ValueError, match="below the horizon"):
        MAKERS["paper"]().act([[0, 0], [1, 1]], t)


def test_a_state_dict_carries_the_settings_too():
    first, second = (fe.fit_vrl(log(), horizon=2, scale=scale) for scale in ([1, 30], [30, 1]))
    first.load_state_dict(second.state_dict())
    assert torch.equal(first.q_values(log().states + 0.4), second.q_values(log().states + 0.4))


def test_changing_the_log_afterwards_does_not_change_the_policy():
    data = log()
    policy, x = fe.fit_vrl(data, horizon=3, method="paper"), data.states.clone()
    expected = policy.plan(x)
    for column in (data.states, data.next_states, data.rewards, data.actions):
        column.zero_()
    assert torch.equal(policy.plan(x).states, expected.states)
    assert torch.equal(policy.plan(x).returns, expected.returns)


def test_damaged_foreign_and_newer_files_are_refused(tmp_path):
    import safetensors.torch

    path = tmp_path / "policy.safetensors"
    MAKERS["paper"]().save(path)
    whole = path.read_bytes()
    for content, message in [
        (whole[:-9], "damaged"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "checksum"),
        (pickle.dumps({}), "damaged"),
        (safetensors.torch.save({"weight": torch.ones(1)}), "did not write it"),
        (whole.replace(b'"version":"1"', b'"version":"9"'), "upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            fe.load(path)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path, policy = tmp_path / "policy.safetensors", MAKERS["paper"]()
    policy.save(path)
    before = path.read_bytes()

    def fill_the_disk(tensors, partial, metadata):
        partial.write_text(json.dumps(metadata))
        raise OSError("no space left")

    monkeypatch.setattr("safetensors.torch.save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        policy.save(path)
    assert path.read_bytes() == before
    assert os.listdir(tmp_path) == [path.name]


def test_global_state_is_left_alone():
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), torch.get_num_threads()

    before = state()
    fe.evaluate(fe.fit_vrl(fe.collect("CartPole-v1", 200)), "CartPole-v1", episodes=2)
    assert state() == before


def test_a_mesh_covers_its_box_and_a_periodic_axis_has_no_outside():
    policy = fe.solve_hjb(fe.systems.pendulum(), 8, horizon=1)
    assert policy.covers([[0, 4], [99, -4], [0, 4.01]]).tolist() == [True, True, False]


def test_a_log_covers_where_it_went_and_not_the_gap_between():
    states = (
        torch.randn(600, 2, generator=torch.Generator().manual_seed(0))
        + 20 * (torch.arange(600) % 2)[:, None]
    )
    policy = fe.fit_vrl(fe.Transitions(states, torch.arange(600) // 300, states[:, 0], states), neighbours=4)
    assert policy.covers([[0, 0], [20, 20], [10, 10], [0, 20]]).tolist() == [True, True, False, False]
