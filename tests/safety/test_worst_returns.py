"""`disturbances=` on a problem with rewards."""

import numpy as np
import pytest
import torch

import torchrl_fe as fe


@pytest.mark.parametrize("actions", [[-1, 1], fe.Interval(-1, 1)])
@pytest.mark.parametrize("horizon", [None, 3])
def test_least_time_against_a_current(actions, horizon, device):
    problem = fe.ControlProblem(
        lambda x, u, d: (u + d)[:, None],
        actions,
        fe.Box([0], [1], [("wall", "exit")]),
        1,
        lambda x, u: -1,
        disturbances=[-0.4, 0, 0.4],
        starts=[[0.1], [0.55]],
    )
    result = fe.check(fe.solve_hjb(problem, 100, horizon=horizon, device=device), problem)
    assert result.promised.tolist() == pytest.approx([-1.5, -0.75], rel=0.02)
    assert result.earned.tolist() == pytest.approx([-1.5, -0.75], rel=0.02)


def test_a_game_in_steps_with_shocks_is_solved_exactly(device):
    def step(x, u, d, w):
        stock = x[:, 0] + u - d - w
        return (
            stock.clamp(0, 9)[:, None],
            5 * stock.clamp(max=0) - 0.3 * stock.abs() - u**0.5 + 0.2 * d,
            False,
        )

    shocks = fe.Shocks([0, 2], [0.7, 0.3])
    system = fe.System(
        step, range(5), fe.Box([0], [9], "wall", [0]), 0.9, shocks=shocks, disturbances=[0, 1, 3]
    )
    x, u, d, w = np.ix_(range(10), range(5), [0, 1, 3], [0, 2])
    stock, values = x + u - d - w, np.zeros(10)
    for _ in range(300):
        rewards = 5 * np.minimum(stock, 0) - 0.3 * abs(stock) - u**0.5 + 0.2 * d
        values = ((rewards + 0.9 * values[stock.clip(0, 9)]) @ [0.7, 0.3]).min(2).max(1)
    policy = fe.solve_dp(system, tol=1e-9, device=device)
    states = torch.arange(10.0)[:, None]
    np.testing.assert_allclose(policy.value(states).cpu(), values, atol=1e-7)
    assert fe.check(policy, system, starts=states).earned.mean().item() == pytest.approx(
        values.mean(), rel=0.01
    )


def test_a_limit_is_kept_whatever_the_disturbance():
    system = fe.System(
        lambda x, u, d: (x + (u + d)[:, None], x[:, 0] + u, False),
        fe.Interval(-0.5, 0.5),
        fe.Box([0], [1], "limit"),
        0.5,
        disturbances=[-0.2, 0, 0.2],
    )
    policy = fe.solve_dp(system, 50)
    assert policy.act([0.6]).item() == pytest.approx(0.2, abs=0.02)
    assert not fe.check(policy, system).violated.any()


def test_a_learner_refuses_disturbances():
    problem = fe.systems.line().replace(dynamics=lambda x, u, d: (u + d)[:, None], disturbances=[-1, 1])
    with pytest.raises(ValueError, match="cannot honour the problem's disturbances"):
        fe.learn_ferl(problem, 4, 100)


def test_a_parameter_with_a_default_is_not_given_the_disturbance():
    problem = fe.ControlProblem(
        lambda x, u, d: (u + d)[:, None],
        [0],
        fe.Box([0], [1], "wall"),
        None,
        lambda x, u, price=3.0: -price,
        discount_rate=1,
        disturbances=[-0.1, 0.1],
    )
    assert fe.solve_hjb(problem, 4).value([0.5]).item() == pytest.approx(-3, rel=1e-3)
