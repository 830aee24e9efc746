"""The linear law at a set point, against SciPy's Riccati solvers and saturated LQR."""

import math

import numpy as np
import pytest
import regulators
import torch
from compiled import needs, run_c
from regulators import tensor
from scipy.linalg import expm, solve_continuous_are, solve_discrete_are

import torchrl_fe as fe
from torchrl_fe.methods.regulation.riccati import LinearQuadratic, solve_riccati

A = np.array([[0.1, 1, 0], [0, -0.2, 1], [0.3, 0, -1]])
B = np.array([[0, 0.1], [0.5, 0], [1, -1]])
NEAR = 0.3 * (2 * torch.rand(50, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64) - 1)


def cost(x, u):
    return x.square().sum(1) + u.square().sum(1)


def linear(x, u):
    return x @ tensor(A.T).to(x) + u @ tensor(B.T).to(u)


@pytest.mark.parametrize("rate", [0, 0.2])
def test_a_linear_plant_gets_riccatis_law_and_value_on_a_coarse_mesh(rate):
    centre, holding = tensor([300, -2, 0.01]), tensor([7, -7])

    def shifted(function):
        return lambda x, u: function(x - centre.to(x), u - holding.to(u))

    box = fe.Box(centre - 2, centre + 3, "wall")
    actions = fe.Interval(holding - 4, holding + 5)
    reward = shifted(lambda x, u: -cost(x, u))
    problem = fe.ControlProblem(shifted(linear), actions, box, discount_rate=rate, running_reward=reward)
    policy = fe.solve_hjb(problem, 4)
    p = tensor(solve_continuous_are(A - rate / 2 * np.eye(3), B, np.eye(3), np.eye(2)))
    torch.testing.assert_close(policy.act(centre + NEAR), holding - NEAR @ p @ tensor(B), rtol=0, atol=1e-5)
    torch.testing.assert_close(policy.value(centre + NEAR), -((NEAR @ p) * NEAR).sum(1), rtol=0.02, atol=0)


@pytest.mark.parametrize("gamma", [1, 0.9])
def test_a_linear_system_gets_the_discrete_law(gamma):
    system = fe.System(
        lambda x, u: (x + 0.3 * linear(x, u), -cost(x, u), False),
        fe.Interval([-5, -5], [5, 6]),
        fe.Box([-2] * 3, [3] * 3, "wall"),
        gamma,
    )
    policy = fe.solve_dp(system, 4)
    a, b = gamma**0.5 * (np.eye(3) + 0.3 * A), gamma**0.5 * 0.3 * B
    p = solve_discrete_are(a, b, np.eye(3), np.eye(2))
    gain = np.linalg.solve(np.eye(2) + b.T @ p @ b, b.T @ p @ a)
    torch.testing.assert_close(policy.act(NEAR), -NEAR @ tensor(gain.T), rtol=0, atol=1e-6)
    torch.testing.assert_close(policy.value(NEAR), -((NEAR @ tensor(p)) * NEAR).sum(1), rtol=0.02, atol=0)


def test_with_dt_the_law_is_made_for_actions_that_are_held_so_long():
    dt = 0.8
    box = fe.Box([-2], [2], "wall")
    problem = fe.ControlProblem(
        lambda x, u: x + u[:, None], fe.Interval(-9, 9), box, 1, lambda x, u: -(x[:, 0] ** 2) - u**2
    )
    flow = np.array([[1.0, 1], [0, 0]])
    both = expm(dt * np.block([[-flow.T, np.eye(2)], [np.zeros((2, 2)), flow]]))  # Van Loan's integral
    (a, b), weights = both[2, 2:], both[2:, 2:].T @ both[:2, 2:]
    p = solve_discrete_are(a, b, weights[0, 0], weights[1, 1], s=weights[0, 1]).item()
    gain = (a * b * p + weights[0, 1]) / (weights[1, 1] + b * b * p)
    assert fe.solve_hjb(problem, 6, dt=dt).act([0.01]).item() == pytest.approx(-0.01 * gain, rel=2e-3)


def test_the_set_point_is_the_best_steady_state_where_holding_it_costs_something():
    rate = 0.5
    box = fe.Box([-1], [2], "wall")
    problem = fe.ControlProblem(
        lambda x, u: u[:, None] - x,
        fe.Interval(-4, 4),
        box,
        discount_rate=rate,
        running_reward=lambda x, u: -((x[:, 0] - 1) ** 2) - u**2,
    )
    # V = -(p x^2 - 2 q x + c), from the equation of Hamilton, Jacobi and Bellman term by term.
    p = (-(2 + rate) + math.sqrt((2 + rate) ** 2 + 4)) / 2
    q = 1 / (1 + rate + p)
    c = (1 - q * q) / rate
    x = tensor([[0.1], [0.4], [0.9]])
    policy = fe.solve_hjb(problem, 3)
    torch.testing.assert_close(policy.act(x), q - p * x[:, 0], rtol=0, atol=1e-5)
    torch.testing.assert_close(policy.value(x), -(p * x**2 - 2 * q * x + c)[:, 0], rtol=2e-3, atol=0)


def test_growth_settles_on_the_golden_rule_though_the_reward_ignores_the_state():
    ramsey = fe.ControlProblem(
        lambda x, u: x**0.3 - 0.05 * x - u[:, None],
        fe.Interval(0.5, 2),
        fe.Box([1], [10], "limit"),
        discount_rate=0.05,
        running_reward=lambda x, u: u.log(),
    )
    capital = 3 ** (1 / 0.7)
    assert fe.solve_hjb(ramsey, 20).act([capital]).item() == pytest.approx(
        capital**0.3 - 0.05 * capital, rel=1e-6
    )


@pytest.mark.parametrize("penalty", [100, math.inf])
def test_the_linear_law_is_not_used_where_its_step_lands_on_an_obstacle(penalty):
    def step(x, u):
        after = x + 0.1 * u
        is_inside = (after - tensor([0.3, 0.2])).norm(dim=1) < 0.03
        return after, torch.where(is_inside, -penalty, -cost(x, u)), False

    system = fe.System(step, fe.Interval([-1, -1], [1, 1]), fe.Box([-1, -1], [1, 1], "wall"), 0.95)
    root = 0.95**0.5
    p = solve_discrete_are(root, 0.1 * root, 1, 1).item()
    gain = 0.095 * p / (1 + 0.0095 * p)
    behind = tensor([[0.325, 0.225]])  # a vertex
    assert step(behind, -gain * behind)[1] == -penalty
    policy = fe.solve_dp(system, 80)
    assert step(behind, policy.act(behind))[1] > -2
    torch.testing.assert_close(policy.act(-0.2 * behind), 0.2 * gain * behind, rtol=1e-5, atol=0)


def test_the_mesh_keeps_its_gain_away_from_where_it_stalls():
    problem = fe.ControlProblem(
        lambda x, u: x + u[:, None],
        fe.Interval(-1, 1),
        fe.Box([-2], [2], "exit"),
        1,
        lambda x, u: -(x[:, 0] ** 2) - u**2,
        terminal_reward=lambda x: -3,
    )
    # To coast out from 1.9 costs 3 + (4 - 1.9^2) / 2, and a push makes it cheaper.
    result = fe.check(fe.solve_hjb(problem, 100), problem, starts=[[1.9]])
    assert -3.195 < result.earned.item() == pytest.approx(result.promised.item(), rel=2e-3)


def test_a_set_point_on_the_seam_of_an_angle_is_held_from_both_sides():
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], x[:, 0].sin() + u], 1),
        fe.Interval(-3, 3),
        fe.Box([0, -4], [2 * math.pi, 4], ["periodic", "wall"]),
        1,
        lambda x, u: 2 * (x[:, 0].cos() - 1) - x[:, 1] ** 2 - u**2,
    )
    p = solve_continuous_are([[0, 1], [1, 0]], [[0], [1]], np.eye(2), 1)
    actions = fe.solve_hjb(problem, 12).act([[0.01, 0], [2 * math.pi - 0.01, 0]])
    assert actions.tolist() == pytest.approx([-0.01 * p[1, 0], 0.01 * p[1, 0]], rel=1e-5)


def test_a_prize_beside_the_set_point_is_not_passed_over():
    problem = fe.ControlProblem(
        lambda x, u: u[:, None],
        fe.Interval(-2, 2),
        fe.Box([-1], [1], [("wall", "exit")]),
        0.5,
        lambda x, u: -(x[:, 0] ** 2) - u**2,
        terminal_reward=lambda x: 10,
    )
    assert (fe.solve_hjb(problem, 40).act([[-0.05], [0.0], [0.05]]) > 0.5).all()


@pytest.mark.parametrize(
    ("make", "cells"), [(regulators.levitator, 10), (regulators.cart_pole, 6), (regulators.quadrotor, 2)]
)
def test_even_a_poor_mesh_is_no_worse_than_saturated_lqr(make, cells):
    plant = make()
    policy = fe.solve_hjb(plant.problem, cells)
    for share in (0.1, 1):
        ours, theirs = (plant.costs(each, plant.starts(share)) for each in (policy, plant.lqr))
        assert ours.mean() <= 1.01 * theirs.mean()
        assert (ours / theirs).quantile(0.95) <= 1.01


def test_the_mesh_beats_lqr_where_the_action_saturates():
    plant = regulators.weak_cart()
    policy = fe.solve_hjb(plant.problem, 96)
    ours, theirs = (plant.costs(each, plant.starts(1)) for each in (policy, plant.lqr))
    assert ours.mean() < 0.96 * theirs.mean()
    assert (ours / theirs).max() < 1.02


def test_limits_are_kept_from_every_feasible_start_where_lqr_breaks_them():
    plant = regulators.weak_cart()
    problem = plant.problem.replace(domain=fe.Box([-6, -1.1], [6, 1.1], "limit"))
    policy = fe.solve_hjb(problem, 40)
    starts = problem.domain.sample(500, torch.Generator().manual_seed(9))
    starts = starts[policy.is_feasible(starts)]
    assert len(starts) > 400
    assert fe.check(plant.lqr, problem, starts=starts).violated.sum() > 100
    assert not fe.check(policy, problem, starts=starts).violated.any()


def test_the_linear_law_keeps_limits_that_a_coarse_mesh_cannot():
    plant = regulators.cart_pole("limit")
    policy = fe.solve_hjb(plant.problem, 6)
    assert policy.is_feasible(plant.starts(0.3)).all()
    starts = plant.problem.domain.sample(4000, torch.Generator().manual_seed(9))
    assert not fe.check(policy, plant.problem, starts=starts[policy.is_feasible(starts)]).violated.any()


@needs("cc")
def test_a_saved_or_exported_policy_hands_over_as_it_does_itself(tmp_path):
    plant = regulators.weak_cart()
    solved = fe.solve_hjb(plant.problem, [6 * torch.linspace(-1, 1, 41).double() ** 3, 30])
    solved.save(tmp_path / "policy")
    policy = fe.load(tmp_path / "policy")
    x = torch.cat([plant.starts(0.01), plant.starts(1)])
    assert torch.equal(policy.act(x), solved.act(x))
    torch.testing.assert_close(policy.act(x[:100]), plant.lqr(x[:100]), rtol=0, atol=1e-6)
    assert (policy.act(x) - plant.lqr(x)).abs().max() > 0.3
    policy.export(tmp_path / "c.c", precision="float64")
    np.testing.assert_allclose(run_c(tmp_path / "c.c", state=x)[1][:, 0], policy.act(x), atol=1e-9)
    policy.export(tmp_path / "c.onnx", precision="float64")
    found = (
        pytest.importorskip("onnxruntime")
        .InferenceSession(tmp_path / "c.onnx")
        .run(["action", "value"], {"state": x.numpy()})
    )
    np.testing.assert_allclose(found, [policy.act(x), policy.value(x)], atol=1e-9)


@needs("cc")
def test_the_qube_swings_up_and_balances_from_a_compact_export(tmp_path):
    plant = regulators.qube()
    policy = fe.solve_hjb(plant.problem, [10, 24, 10, 20])
    assert policy.export(tmp_path / "qube.c", max_bytes=128_000)["is_compact"]
    law = regulators.exported_law(tmp_path / "qube.c")
    hanging, near = plant.problem.starts[:2]
    spent, last = regulators.simulated_by_scipy(plant, law, hanging.tolist(), 4, 0.01)
    assert spent < 20
    assert np.abs([last[0], math.sin(last[1] / 2), *last[2:]]).max() < 0.01
    assert law(near.tolist()) == pytest.approx(plant.lqr(near[None]).item(), rel=1e-4)


@pytest.mark.parametrize("is_a_cost", [False, True])
def test_a_table_that_loses_much_of_the_score_is_refused(is_a_cost, tmp_path):
    plant = regulators.weak_cart()
    policy = fe.solve_hjb(plant.problem.replace(actions=[-0.5, 0, 0.5], gamma=0.9), 60)

    def score(each):
        return plant.costs(each, plant.starts(0.2)).mean() * (1 if is_a_cost else -1)

    assert policy.export(tmp_path / "fine.c", max_bytes=4000, score=score)["is_compact"]
    with pytest.raises(ValueError, match="where the policy scores"):
        policy.export(tmp_path / "poor.c", max_bytes=900, score=score)
    assert not (tmp_path / "poor.c").exists()


def test_without_a_score_a_table_is_judged_by_q(tmp_path):
    def step(x, u):
        return x, u * (20 * x[:, 0]).sin(), False

    policy = fe.solve_dp(fe.System(step, [-1.0, 1.0], fe.Box([0], [100], "wall"), 0.5), 8000)
    assert policy.export(tmp_path / "fine.c", max_bytes=1600)["is_compact"]
    with pytest.raises(ValueError, match="acting at random"):
        policy.export(tmp_path / "poor.c", max_bytes=640)


@pytest.mark.parametrize(
    ("motion", "weights"),
    [([[1.0, 0]], [1.0, 1]), ([[0.0, 1]], [1.0, 0]), ([[0.0, 1]], [-1.0, 1])],
    ids=["uncontrollable", "a free action", "a reward for straying"],
)
def test_riccatis_equation_gives_no_law_where_there_is_none(motion, weights):
    assert solve_riccati(LinearQuadratic(np.array(motion), np.diag(weights), 0, False)) is None


def test_least_time_with_an_interval_takes_its_ends():
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], u], 1),
        fe.Interval(-1, 1),
        fe.Box([-2, -2], [2, 2], "wall"),
        1,
        lambda x, u: -1,
        is_terminal=lambda x: (x.abs() <= 0.1).all(1),
    )
    earned = fe.check(fe.solve_hjb(problem, 160), problem, starts=[[1.0, 0]]).earned.item()
    assert -earned == pytest.approx(2 * math.sqrt(0.905) - 0.1, rel=0.05)


def test_the_value_has_no_seam_opposite_the_set_point():
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], x[:, 0].sin() - 0.1 * x[:, 1] + u], 1),
        fe.Interval(-0.5, 0.5),
        fe.Box([-torch.pi, -4], [torch.pi, 4], ["periodic", "wall"]),
        discount_rate=0.1,
        running_reward=lambda x, u: x[:, 0].cos() - 1 - 0.05 * x[:, 1] ** 2 - 0.1 * u**2,
    )
    starts = torch.cartesian_prod(torch.tensor([-3.13, 3.11, 3.13]), torch.tensor([-3.5, -2.5, 2.5, 3.5]))
    result = fe.check(fe.solve_hjb(problem, 64), problem, starts=starts.double())
    torch.testing.assert_close(result.promised, result.earned, rtol=0.1, atol=0)
