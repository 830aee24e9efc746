"""`method="paper"` against enumeration, and the cells against known answers."""

import itertools
import math

import numpy as np
import pytest
import torch
from oracles import model_return, nearest
from properties import given, st

import torchrl_fe as fe

ACTIONS = [-4, 0, 4]


def tied_log(seed, count=30):
    random = np.random.default_rng(seed)
    states, next_states = random.integers(-2, 3, (2, count, 2)).astype(float)
    actions = random.permutation(np.resize(ACTIONS, count))
    return (
        states,
        actions,
        random.integers(-2, 3, count).astype(float),
        next_states,
        random.random(count) < 0.1,
    )


def cells_of(states, device="cpu", **options):
    count = len(states)
    data = fe.Transitions(states, np.zeros(count), np.zeros(count), states, device=device)
    return fe.fit_vrl(data, horizon=1, **{"method": "paper"} | options)


@given(
    seed=st.integers(0, 10_000),
    horizon=st.integers(1, 4),
    gamma=st.sampled_from([1.0, 0.5]),
    norm=st.sampled_from([1, 2, math.inf]),
    period=st.sampled_from([math.inf, 5.0]),
    backend=st.sampled_from(["torch", "numba"]),
)
def test_plans_are_the_first_of_the_best_sequences(seed, horizon, gamma, norm, period, backend):
    log, starts = tied_log(seed), np.random.default_rng(seed).integers(-4, 5, (3, 2)) / 2
    options = {"norm": norm, "periods": [period, math.inf]}
    policy = fe.fit_vrl(
        fe.Transitions(*log),
        horizon=horizon,
        gamma=gamma,
        method="paper",
        scale=[1, 2],
        backend=backend,
        **options,
    )
    plan, sequences = policy.plan(starts), list(itertools.product(ACTIONS, repeat=horizon))
    for number, start in enumerate(starts):
        returns = [model_return(log, start, s, gamma, weights=[1, 0.5], **options) for s in sequences]
        length = plan.lengths[number]
        assert plan.returns[number] == max(returns) == policy.value(start)
        assert tuple(plan.actions[number, :length].tolist()) == sequences[np.argmax(returns)][:length]


@pytest.mark.parametrize("options", [{"method": "paper"}, {}, {"displacement": True}])
def test_every_backend_gives_the_same_policy(tuned, options):
    data, x = fe.Transitions(*tied_log(1)), np.random.default_rng(0).integers(-4, 5, (9, 2)) / 2
    found, expected = (fe.fit_vrl(data, gamma=0.5, **options, **o) for o in (tuned, {"backend": "torch"}))
    assert torch.equal(found.nearest_rows(x).cpu(), expected.nearest_rows(x))
    torch.testing.assert_close(found.q_values(x).cpu(), expected.q_values(x), rtol=0, atol=1e-5)


def test_the_closed_loop_in_the_model_is_the_plan(device):
    log = tied_log(3)
    log[4][:] = log[2] == 2
    log[2][log[4]] = 9  # a prize, so that some plans end early
    data = fe.Transitions(*log, device=device)
    policy = fe.fit_vrl(data, horizon=6, method="paper")

    def model(x, u):
        rows = [np.flatnonzero(log[1] == action) for action in u.tolist()]
        rows = [
            among[nearest(log[0][among], state)[0]]
            for among, state in zip(rows, x.cpu().numpy(), strict=True)
        ]
        return data.next_states[rows], data.rewards[rows], data.terminated[rows]

    starts = np.random.default_rng(0).uniform(-2, 2, (4, 5, 2))
    plan, run = policy.plan(starts), fe.rollout(policy, model, starts, steps=6)
    assert plan.states.shape == (4, 5, 7, 2)
    assert plan.terminated.any()
    for field in vars(plan).keys() - {"untraced"}:
        assert torch.equal(getattr(plan, field), getattr(run, field)), field


@pytest.mark.parametrize("method", ["paper", "default"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_close_float32_states_far_from_zero_keep_their_own_cells(device, method, backend):
    states = (20000 + 0.25 * torch.arange(40.0))[:, None]
    policy = cells_of(states, device, method=method, backend=backend)
    assert policy.nearest_rows(states)[:, 0].tolist() == list(range(40))
    assert [policy.nearest_rows(state).item() for state in states] == list(range(40))


@pytest.mark.parametrize("method", ["paper", "default"])
def test_ties_among_many_copies_go_to_the_lowest_row(device, method):
    policy = cells_of(np.repeat([3.0, 5.0], 50_000), device, method=method)
    assert policy.nearest_rows([[3.2], [4.8], [4.0]])[:, 0].tolist() == [0, 50_000, 0]


def test_distinct_states_are_their_own_neighbours_without_a_dense_matrix(device):
    states = np.random.default_rng(0).random((80_000, 5), dtype=np.float32)
    assert torch.equal(cells_of(states, device).nearest_rows(states)[:, 0].cpu(), torch.arange(80_000))


@pytest.mark.parametrize("method", ["paper", "default"])
def test_a_periodic_axis_wraps(device, method):
    data = fe.Transitions([0.1, 6.0], [0, 0], [1.0, 2.0], [0.1, 6.0], device=device)
    policy = fe.fit_vrl(data, gamma=0.5, method=method, periods={0: math.tau})
    assert policy.nearest_rows([6.28]).item() == 0
    assert policy.value([-0.1]).item() == pytest.approx(policy.value([math.tau - 0.1]).item(), abs=1e-12)


def test_a_float64_query_is_not_narrowed_to_a_float32_log():
    assert cells_of(torch.tensor([1.0, 2.0])).nearest_rows([1.5 + 1e-12]).item() == 1
