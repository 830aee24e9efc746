"""The default method against a plain statement of it, and the logs that trip it up."""

import math

import numpy as np
import oracles
import pytest
import torch
from oracles import policy_iteration

import torchrl_fe as fe

both_methods = pytest.mark.parametrize("method", ["paper", "default"])


def smooth_log(count=90, seed=0):
    random = np.random.default_rng(seed)
    states, actions = random.normal(size=(count, 2)) * [1, 30], random.integers(2, size=count)
    states[actions == 1, 0] += 3  # so that the support rule has something to rule out
    next_states = 0.9 * states + random.normal(size=(count, 2)) * [0.1, 3]
    return fe.Transitions(states, actions, random.normal(size=count), next_states, random.random(count) < 0.1)


@pytest.mark.parametrize("weighting", ["inverse", "uniform"])
def test_values_follow_the_documented_formula(weighting):
    data = smooth_log()
    x, u, r, y, ended = (
        c.numpy() for c in (data.states, data.actions, data.rewards, data.next_states, data.terminated)
    )
    gaps = np.linalg.norm((y[:, None] - x) / x.std(0), axis=2)
    rows = np.stack([np.where(u == action, gaps, np.inf).argsort(1)[:, :16] for action in (0, 1)], 1)
    distances = np.take_along_axis(gaps[:, None], rows, 2)
    unsupported = distances.mean(2) > 3 * distances.mean(2).min(1, keepdims=True)
    spacing = distances[~ended[:, None] & ~unsupported].mean()
    weights = 1 / (distances + 0.001 * spacing) if weighting == "inverse" else np.ones_like(distances)
    weights /= weights.sum(2, keepdims=True)
    rewards = (weights * (r[rows] - 0.2 * np.abs(r).mean() * distances / spacing)).sum(2)
    rewards[unsupported] = -np.inf
    moves = np.zeros((len(x), 2, len(x)))
    np.put_along_axis(moves, rows, 0.9 * weights * ~ended[rows], 2)
    expected = rewards + moves @ policy_iteration(rewards, moves)
    assert np.isinf(expected).any()
    policy = fe.fit_vrl(data, gamma=0.9, tol=1e-10, weighting=weighting)
    np.testing.assert_allclose(policy.q_values(y), expected, atol=1e-9)


@both_methods
@pytest.mark.parametrize(
    ("gamma", "terminated", "expected"), [(0.9, False, 10), (0.9, True, 1), (0.999, False, 1000)]
)
def test_a_self_loop(device, method, gamma, terminated, expected):
    data = fe.Transitions(torch.zeros(1), [0], [1], torch.zeros(1), [terminated], device=device)
    assert abs(fe.fit_vrl(data, gamma=gamma, method=method, tol=1e-7).value([0.0]) - expected) <= 1e-7


@pytest.mark.parametrize("horizon", [None, 3])
def test_a_noisy_tabular_log_gives_the_values_of_its_own_counts(device, horizon):
    random = np.random.default_rng(0)
    states, actions = random.integers(6, size=4000), random.integers(2, size=4000)
    next_states = (states + actions + random.integers(-1, 2, 4000)) % 6
    rewards, ended = states * (actions - 0.4) + random.normal(size=4000), random.random(4000) < 0.02 * states
    counts, paid, moves = np.zeros((6, 2)), np.zeros((6, 2)), np.zeros((6, 2, 6))
    np.add.at(counts, (states, actions), 1)
    np.add.at(paid, (states, actions), rewards / counts[states, actions])
    np.add.at(moves, (states, actions, next_states), 0.95 * ~ended / counts[states, actions])
    values = np.zeros(6) if horizon else policy_iteration(paid, moves)
    for _ in range((horizon or 1) - 1):
        values = (paid + moves @ values).max(1)
    data = fe.Transitions(states, actions, rewards, next_states, ended, device=device)
    policy = fe.fit_vrl(data, gamma=0.95, horizon=horizon, tol=1e-9)
    assert policy.report["sites"] == 12
    np.testing.assert_allclose(policy.q_values(np.arange(6)[:, None]).cpu(), paid + moves @ values, atol=1e-8)


def test_units_and_constant_columns_change_nothing():
    data = smooth_log()

    def convert(x):
        return torch.cat(
            [x * torch.tensor([1e-6, 1e5]) + 1e-3, torch.full((len(x), 1), 0.1, dtype=x.dtype)], 1
        )

    converted = data.replace(states=convert(data.states), next_states=convert(data.next_states))
    found = fe.fit_vrl(converted, gamma=0.9).q_values(convert(data.next_states) + torch.tensor([0, 0, 5]))
    torch.testing.assert_close(
        found, fe.fit_vrl(data, gamma=0.9).q_values(data.next_states), atol=1e-4, rtol=0
    )


def test_a_rare_action_is_used_where_it_was_seen_and_rules_out_no_other():
    states = [*np.linspace(0, 1, 200), 0.3, 0.7]
    data = fe.Transitions(states, [0] * 200 + [1, 2], [0] * 200 + [5, -5], states, [True] * 202)
    policy = fe.fit_vrl(data)
    assert policy.act([[0.3], [0.301], [0.7], [0.7001], [0.9]]).tolist() == [1, 1, 0, 0, 0]
    assert policy.q_values([0.9])[1] == -math.inf


@both_methods
def test_durations_and_terminal_rewards_are_discounted_per_unit_of_time(method):
    data = fe.Transitions(
        [0, 1], [0, 0], [0.5, 6], [1, 1], [False, True], durations=[0.5, 2], terminal_rewards=[99, 7]
    )
    rate = math.log(1 / 0.9)
    last = 3 * (1 - 0.9**2) / rate + 0.9**2 * 7
    expected = (1 - 0.9**0.5) / rate + 0.9**0.5 * last
    policy = fe.fit_vrl(data, gamma=0.9, method=method, tol=1e-10)
    assert policy.value([0]).item() == pytest.approx(expected, abs=1e-9)
    assert policy.plan([0], steps=5).returns.item() == pytest.approx(expected, abs=1e-9)


def test_a_horizon_is_in_the_units_of_the_durations():
    policy = fe.fit_vrl(fe.Transitions([0], [0], [1], [0], durations=0.1), horizon=0.7)
    assert policy.value([[0]] * 3, t=[0, 0.1 + 0.2, 0.69]).tolist() == [7, 4, 1]
    with pytest.raises(ValueError, match="row 2 lasts 3"):
        fe.fit_vrl(fe.Transitions([0] * 3, [0] * 3, [1] * 3, [0] * 3, durations=[1, 1, 3]), horizon=4)


def test_the_closed_loop_keeps_time_when_the_horizon_is_not_whole_steps():
    policy = fe.fit_vrl(fe.Transitions([0, 0], [0, 1], [1, 5], [0, 0], [0, 1], durations=0.3), horizon=1)
    run = fe.rollout(policy, lambda x, u: fe.Step(x, 1 + 4 * u, u == 1, 0.29), [0], steps=3)
    assert run.actions.tolist() == policy.plan([0]).actions.tolist() == [0, 0, 1]


def linear_log(noise, count=3000):
    random = np.random.default_rng(0)
    x, u = random.uniform(-1, 1, (count, 3)), random.integers(-1, 2, count)
    y = 0.9 * x + 0.1 * u[:, None] * [1, 0, 0] + noise * random.normal(size=x.shape)
    return fe.Transitions(x, u, -np.abs(x[:, 0]), y)


def test_displacement_is_chosen_for_clean_logs_only_and_predicts_a_linear_system_exactly():
    assert not fe.fit_vrl(linear_log(0.3), gamma=0.5).report["displacement"]
    plan = fe.fit_vrl(linear_log(0), gamma=0.5).plan([0.8, 0.3, -0.2], steps=2)
    assert plan.actions.tolist() == [-1, -1]
    assert plan.states[2].tolist() == pytest.approx([0.458, 0.243, -0.162], abs=1e-5)


def test_a_rare_random_event_is_not_averaged_away():
    data, random = linear_log(0), np.random.default_rng(1)
    broken = torch.from_numpy(random.random(3000) < 0.3)
    breaks = broken | (data.actions == 1) & torch.from_numpy(random.random(3000) < 0.2)
    x, y = (
        torch.cat([a, flag[:, None]], 1) for a, flag in ((data.states, broken), (data.next_states, breaks))
    )
    assert not fe.fit_vrl(data.replace(states=x, next_states=y), gamma=0.5).report["displacement"]


@pytest.mark.parametrize("periods", [None, {1: 2}])
def test_the_quick_path_for_acting_gives_the_values_of_the_table(periods):
    data = linear_log(0, 600)
    policy = fe.fit_vrl(data, horizon=3, displacement=True, periods=periods)
    each_its_own_time = policy.q_values(1.2 * data.states, t=torch.ones(600))
    torch.testing.assert_close(policy.q_values(1.2 * data.states, t=1), each_its_own_time, rtol=0, atol=1e-12)


def test_axes_that_the_value_ignores_are_shrunk():
    scale = fe.fit_vrl(linear_log(0), gamma=0.9).report["scale"]
    assert scale[0] == pytest.approx(1 / math.sqrt(3), rel=0.05)
    assert min(scale[1:]) > 5 * scale[0]


def test_where_nothing_ends_a_constant_added_to_the_rewards_changes_no_action():
    data = linear_log(0)
    first, second = (
        fe.fit_vrl(data.replace(rewards=data.rewards + c), gamma=0.9, scale="std", tol=1e-9) for c in (0, 50)
    )
    torch.testing.assert_close(first.q_values(data.states) + 500, second.q_values(data.states))


def test_a_column_that_only_jitters_in_its_last_bit_is_constant():
    x = torch.stack([torch.arange(50.0), 9.81 + 1e-6 * (torch.arange(50) % 2)], 1)
    policy = fe.fit_vrl(fe.Transitions(x, [0] * 50, x[:, 0], x, [True] * 50))
    assert policy.value([7, 9.8]) == 7


def test_displacement_moves_the_state_itself():
    states = np.arange(0, 10.0, 2)
    data = fe.Transitions(states, [0] * 5, states, states + 2)
    policy = fe.fit_vrl(data, horizon=3, neighbours=1, penalty=0, displacement=True, trend=False)
    assert policy.plan([0.25]).states[:, 0].tolist() == [0.25, 2.25, 4.25, 6.25]
    assert policy.value([0.25]) == 0 + 2 + 4


@both_methods
def test_actions_come_back_as_they_were_given(method):
    def best(taken, **options):
        data = fe.Transitions([0] * 3, taken, [1, 3, 3], [0] * 3)
        return fe.fit_vrl(data, gamma=0.5, method=method, **options)

    assert best([7, 4, -4]).act([0]).item() == -4
    assert best([7, 4, -4], actions=[4, 7, -4]).act([0]).item() == 4
    assert best([[0, 0.5], [1, 0.5], [1, -0.5]]).act([[0]]).tolist() == [[1, -0.5]]
    words = best(["off", "warm", "hot"])
    assert words.action_names[words.act([0])] == "hot"
    assert words.action_names[best(["off", "warm", "hot"], actions=["off", "warm", "hot"]).act([0])] == "warm"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1}, "needs a horizon"),
        ({"gamma": 1.5}, "gamma must be"),
        ({"horizon": 2.5}, "horizon must be a whole number"),
        ({"method": "Paper"}, "method must be one of"),
        ({"neighbours": 0}, "neighbours must be"),
        ({"norm": 3}, "norm must be one of"),
        ({"scale": [1, 0]}, "scale must be positive"),
        ({"periods": [1]}, "periods needs 2"),
        ({"tol": 0}, "tol must be"),
        ({"backend": "fast"}, "backend must be"),
        ({"actions": [0, 1, 2]}, "never takes the action 2"),
        ({"actions": [0]}, "takes the action 1, which is not in"),
        ({"horizon": 10**12}, "GB of memory"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fe.fit_vrl(smooth_log(), **options)


def test_continuous_actions_are_refused_only_by_the_published_method():
    data = smooth_log().replace(actions=np.linspace(0, 1, 90))
    with pytest.raises(ValueError, match="looks continuous"):
        fe.fit_vrl(data, method="paper")
    assert len(fe.fit_vrl(data).actions) == 5


@pytest.mark.parametrize(
    ("env", "steps", "keep_action", "least"),
    [
        ("CartPole-v1", 100_000, 0, 450),
        ("MountainCar-v0", 50_000, 0.9, -135),
        ("Acrobot-v1", 20_000, 0.7, -160),
        ("Pendulum-v1", 20_000, 0, -160),
    ],
)
def test_random_logs_give_working_controllers(env, steps, keep_action, least):
    policy = fe.fit_vrl(fe.collect(env, steps, seed=0, keep_action=keep_action), gamma=0.99)
    assert fe.evaluate(policy, env, episodes=100, seed=1000).mean >= least


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_displacement_equals_a_plain_implementation(device, backend):
    random = np.random.default_rng(3)
    x, u, queries = (
        random.normal(size=(150, 2)),
        random.integers(2, size=150),
        2 * random.normal(size=(40, 2)),
    )
    log = x, u, np.cos(x[:, 0]) - 0.2 * u, 0.8 * x + 0.3 * np.sin(x[:, ::-1]) + 0.2 * u[:, None]
    options = {"neighbours": 5, "scale": 1, "support": math.inf, "penalty": 0.3, "backend": backend}
    policy = fe.fit_vrl(fe.Transitions(*log, device=device), gamma=0.8, displacement=True, **options)
    expected = oracles.displaced_q_values(log, queries, gamma=0.8, k=5, penalty=0.3)
    np.testing.assert_allclose(policy.q_values(queries).cpu(), expected, rtol=0, atol=1e-4)
