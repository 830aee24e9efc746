import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchrl_fe as fe


def random_system(seed, norm=2):
    """A step function with its exact Lipschitz constants."""
    random = np.random.default_rng(seed)
    matrix, direction, pushes = (
        random.normal(size=(2, 2)) * 0.7,
        random.normal(size=2),
        random.normal(size=(2, 2)),
    )

    def step(x, u):
        x, u = np.asarray(x), np.asarray(u)
        return np.sin(x @ matrix.T + pushes[u]), np.abs(x @ direction) + 0.3 * u, False

    dual = {1: np.inf, 2: 2, np.inf: 1}[norm]
    constants = {
        "lipschitz_dynamics": np.linalg.norm(matrix, norm),
        "lipschitz_reward": np.linalg.norm(direction, dual),
    }
    return fe.System(step, [0, 1], fe.Box([-1, -1], [1, 1], "wall"), 1), constants


def true_returns(system, start, sequences, gamma):
    x, total = np.tile(start, (len(sequences), 1)), 0
    for time, u in enumerate(np.array(sequences).T):
        x, reward, _ = system.step(x, u)
        total = total + gamma**time * reward
    return total


@given(
    seed=st.integers(0, 10_000),
    count=st.sampled_from([2, 9, 60, 500]),
    horizon=st.integers(1, 5),
    gamma=st.sampled_from([1.0, 0.7]),
    norm=st.sampled_from([1, 2, np.inf]),
)
def test_the_bounds_hold_against_enumeration(seed, count, horizon, gamma, norm):
    system, constants = random_system(seed, norm)
    data = system.sample(count, seed)
    starts = np.concatenate([np.random.default_rng(seed).uniform(-1, 1, (3, 2)), data.states[:1]])
    bounds = fe.certify(data, starts, horizon=horizon, gamma=gamma, norm=norm, **constants)
    for start, actions, lower, upper in zip(starts, bounds.actions, bounds.lower, bounds.upper, strict=True):
        assert lower <= true_returns(system, start, [actions.tolist()], gamma)[0]
        assert (
            true_returns(system, start, list(itertools.product([0, 1], repeat=horizon)), gamma).max() <= upper
        )


def test_each_jump_is_charged_the_constant_of_the_steps_left():
    data = fe.Transitions([0.0, 1.0], [0, 0], [5, 6], [0.75, 1.0])
    bounds = fe.certify(data, [0.1], horizon=2, lipschitz_dynamics=2, lipschitz_reward=3)
    assert (bounds.lower, bounds.upper) == pytest.approx((11 - 9 * 0.1 - 3 * 0.25, 11 + 9 * 0.1 + 3 * 0.25))


@pytest.mark.parametrize("seed", range(3))
def test_the_gap_shrinks_with_the_sparsity(seed):
    (system, constants), gaps, sparsities = random_system(seed), [], []
    for count in (50, 500, 10_000):
        data = system.sample(count, seed)
        bounds = fe.certify(data, system.sample(50, 9).states, horizon=4, **constants)
        gaps.append((bounds.upper - bounds.lower).mean())
        sparsities.append(fe.sparsity(data, system.domain, probes=10_000).estimate)
    assert sparsities[0] > 2 * sparsities[1] > 4 * sparsities[2]
    assert gaps[0] > 2 * gaps[1] > 4 * gaps[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"next_states": [0, 9, 1, 7]},
            "lipschitz_dynamics = 2 contradicts the log: rows 2 and 3 need at least 6",
        ),
        ({"rewards": [0, 0, 4, 4]}, "lipschitz_reward = 1 .* rows 0 and 2 need at least 4"),
        ({"terminated": [0, 1, 0, 0]}, "row 1 terminates"),
    ],
)
def test_what_cannot_be_proven_is_refused(changes, message):
    data = fe.Transitions([0, 0, 1, 2], [0, 1, 0, 0], [0] * 4, [0, 9, 1, 2]).replace(**changes)
    with pytest.raises(ValueError, match=message):
        fe.certify(data, [0], horizon=2, lipschitz_dynamics=2, lipschitz_reward=1)


def test_radii_and_suggestions_on_a_line():
    data = fe.Transitions([0.1, 0.3, 0.9, 0.5], [0, 0, 0, 1], [0] * 4, [0] * 4)
    found = fe.sparsity(data, fe.Box([0], [1.1], "wall"), probes=1101, suggestions=3)
    assert found.radius_estimates.tolist() == pytest.approx([0.1, 0.3, 0.3, 0.6], abs=1.1e-3)
    assert found.estimate <= 0.6 + 1e-12 <= found.upper_bound < 0.601
    assert found.suggested_states[:, 0].tolist()[:2] == pytest.approx([1.1, 0])
    assert found.suggested_actions.tolist()[:2] == [1, 1]
    assert fe.sparsity(data, fe.Box([0], [1], "periodic")).estimate == pytest.approx(0.5, abs=1e-4)


def test_an_explanation_gives_the_rows_that_make_up_q():
    data = random_system(0)[0].sample(300)
    data = data.replace(terminated=[True] * 300)
    why = fe.fit_vrl(data, penalty=0, scale=1).explain([[0.2, 0.1], [1.6, 0]])
    torch.testing.assert_close((why.weights * data.rewards[why.rows]).sum(2), why.q_values)
    torch.testing.assert_close(
        why.distances[0], (data.states[why.rows[0]] - torch.tensor([0.2, 0.1]).double()).norm(dim=2)
    )
    assert (data.actions[why.rows] == torch.tensor([[0], [1]])).all()
    assert why.outside.tolist() == [False, True]


def test_the_held_out_estimate_tells_a_good_learner_from_a_bad_one():
    data = fe.collect("Pendulum-v1", 20_000)
    good, bad = (fe.estimate_return(data, gamma=0.99, method=method) for method in ("default", "paper"))
    assert (good.steps, len(good.returns)) == (200, 100)
    assert good.logged == pytest.approx(data.episode_returns().mean().item())
    assert good.mean == pytest.approx(fe.evaluate(fe.fit_vrl(data), "Pendulum-v1").mean, abs=60)
    assert good.mean > bad.mean + 200
