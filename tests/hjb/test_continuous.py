"""Intervals of actions, no discount, the check and the choice of cells, against Riccati and published optima."""

import math

import numpy as np
import onnxruntime
import problems
import pytest
import torch
from scipy.linalg import solve_continuous_are

import torchrl_fe as fe

STARTS = torch.tensor([[1.0, 0], [-0.7, 0.9], [1.5, -1]], dtype=torch.float64)


def regulator(gamma=0.9, actions=None, offset=0.0):
    return fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], u], 1),
        fe.Interval(-5, 5) if actions is None else actions,
        fe.Box([offset - 3, -3], [offset + 3, 3], "wall"),
        gamma,
        lambda x, u: -x.square().sum(1) - u**2,
        starts=STARTS,
    )


def riccati(gamma):
    drift = np.array([[0, 1], [0, 0]]) + np.eye(2) * math.log(gamma) / 2
    return torch.from_numpy(solve_continuous_are(drift, np.array([[0], [1.0]]), np.eye(2), np.eye(1)))


def optimum(gamma, x=STARTS):
    return -((x @ riccati(gamma)) * x).sum(1)


@pytest.mark.parametrize(
    ("gamma", "cells", "offset", "limit"),
    [
        (0.9, 128, 0, 5),
        (1, 128, 0, 5),
        (1, 127, 0, 5),
        (0.999, 127, 0, 5),
        (1, 120, 0.31, 5),
        (0.9, 128, 0, 100),
    ],
)
def test_the_regulator_is_riccatis(real_device, gamma, cells, offset, limit):
    problem = regulator(gamma, fe.Interval(-limit, limit), offset)
    result = fe.check(fe.solve_hjb(problem, cells, device=real_device), problem)
    torch.testing.assert_close(result.earned.cpu(), optimum(gamma), rtol=0.01, atol=0)
    torch.testing.assert_close(result.promised.cpu(), optimum(gamma), rtol=0.05, atol=0)


def test_the_gradient_is_the_costate():
    gradient = fe.solve_hjb(regulator(), 128).gradient(STARTS)
    torch.testing.assert_close(gradient, -2 * STARTS @ riccati(0.9), rtol=0.03, atol=0.05)


def test_vector_actions_with_a_coupled_cost_and_a_set_point_off_the_mesh():
    costs = np.array([[2, 0.8], [0.8, 1]])
    goal = torch.tensor([0.237, -0.41], dtype=torch.float64)
    holding = torch.tensor([0.3, -0.1], dtype=torch.float64)
    problem = fe.ControlProblem(
        lambda x, u: u - holding,
        fe.Interval([-2, -3], [3, 2]),
        fe.Box([-2, -2], [2, 2], "wall"),
        1,
        lambda x, u: (
            -(x - goal).square().sum(1) - ((u - holding) @ torch.from_numpy(costs) * (u - holding)).sum(1)
        ),
    )
    policy = fe.solve_hjb(problem, 64)
    p = torch.from_numpy(solve_continuous_are(np.zeros((2, 2)), np.eye(2), np.eye(2), costs))
    result = fe.check(policy, problem, starts=STARTS)
    torch.testing.assert_close(
        result.earned, -((STARTS - goal) @ p * (STARTS - goal)).sum(1), rtol=0.015, atol=0
    )
    assert policy.act(goal).tolist() == pytest.approx(holding.tolist(), abs=1e-3)


def test_a_continuous_action_commits_where_two_ways_are_equal():
    problem = fe.systems.line(1).replace(actions=fe.Interval(-1, 1))
    assert fe.solve_hjb(problem, 9).act([0.5]).abs() > 0.3


@pytest.mark.parametrize("options", [{}, {"horizon": 1}])
def test_a_continuous_policy_on_a_bent_mesh_saves_and_exports(options, tmp_path):
    fe.solve_hjb(regulator(offset=0.2), 15, **options).save(tmp_path / "policy")
    policy = fe.load(tmp_path / "policy")
    assert (policy.mesh.states().abs().sum(1) < 1e-15).sum() == 1
    policy.export(tmp_path / "c.onnx", precision="float64")
    x = problems.uniform([-3.5] * 2, [3.5] * 2, 300)
    t = torch.linspace(0, 0.99, 300, dtype=torch.float64)
    inputs = {"state": x.numpy()} | ({"t": t.numpy()} if options else {})
    actions, values = onnxruntime.InferenceSession(tmp_path / "c.onnx").run(["action", "value"], inputs)
    np.testing.assert_allclose(actions, policy.act(x, t), atol=1e-9)
    np.testing.assert_allclose(values, policy.value(x, t), atol=1e-9)
    assert len(np.unique(actions)) > 100


def test_ferl_learns_a_continuous_action(tmp_path):
    problem = regulator()
    learner = fe.FERL(problem.domain, problem.actions, 0.9, 48)
    learner.save(tmp_path / "learner")
    policy = fe.learn_ferl(problem, total_steps=150_000, learner=fe.FERL.load(tmp_path / "learner"))
    torch.testing.assert_close(fe.check(policy, problem, dt=0.03).earned, optimum(0.9), rtol=0.04, atol=0)


def test_looking_ahead_does_not_park_beside_the_set_point():
    problem = regulator(actions=torch.linspace(-5, 5, 21))
    policy = fe.solve_hjb(problem, 128)
    plain, ahead = (
        fe.check(each, problem, dt=0.04).earned for each in (policy, fe.lookahead(policy, problem, 0.04))
    )
    assert (ahead >= plain).all()


def test_a_discount_rate_is_the_logarithm_of_gamma():
    by_rate = regulator().replace(discount_rate=0.2)
    assert torch.equal(
        *(
            fe.solve_hjb(each, 8).values.round(decimals=9)
            for each in (by_rate, by_rate.replace(gamma=math.exp(-0.2)))
        )
    )
    quick = fe.ControlProblem(
        lambda x, u: 0 * x, [0], fe.Box([0], [1], "wall"), discount_rate=5000, running_reward=lambda x, u: 1
    )
    assert fe.solve_hjb(quick.replace(starts=[[0.5]]), 4).value([0.5]).item() == pytest.approx(1 / 5000)


def walking(**changes):
    """Left of -1 a current is too strong, and carries the walker to the wall."""
    problem = fe.ControlProblem(
        lambda x, u: (u - 2 * (x[:, 0] < -1))[:, None],
        [-1.0, 1.0],
        fe.Box([-2], [2], [("wall", "exit")]),
        1,
        lambda x, u: -1,
    )
    return problem.replace(**changes)


def test_states_that_can_never_arrive_are_reported():
    policy = fe.solve_hjb(walking(), 80, tol=1e-7)
    assert policy.value([[-1.5], [0], [1.5]]).tolist() == pytest.approx([-math.inf, -2, -0.5], abs=1e-6)
    assert policy.is_feasible([[-1.1], [-0.9]]).tolist() == [False, True]
    assert policy.report["never_arrive"] == pytest.approx(0.25, abs=0.02)
    assert policy.report["error_bound"] <= 1e-7


def test_a_prize_with_no_discount_is_still_fetched():
    problem = walking(running_reward=None, terminal_reward=lambda x: 1, actions=[0.0, -1.0, 1.0])
    result = fe.check(fe.solve_hjb(problem, 40), problem, starts=[[0.0], [1.0]])
    assert result.promised.tolist() == result.earned.tolist() == pytest.approx([1, 1])


def test_the_mean_time_for_noise_to_leave():
    problem = walking(
        dynamics=lambda x, u: 0 * x, domain=fe.Box([-1], [1], "exit"), noise=lambda x, u: 1 + 0 * x[..., None]
    )
    assert fe.solve_hjb(problem, 40).value([[0.0], [0.5]]).tolist() == pytest.approx([-1, -0.75], rel=0.02)


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (fe.systems.pendulum().replace(gamma=1), "resting at"),
        (walking(running_reward=lambda x, u: 1), "earning for ever"),
        (regulator(1).replace(running_reward=lambda x, u: -x.square().sum(1) - 0.001), "no place to rest"),
        (regulator(1).replace(noise=lambda x, u: 0.3 + 0 * x[..., None]), "no place to rest"),
    ],
)
def test_a_total_with_no_finite_value_is_an_error(problem, cause):
    with pytest.raises(ValueError, match=f"no finite value.*{cause}"):
        fe.solve_hjb(problem, 16)


def test_the_check_shows_a_wall_and_a_broken_promise():
    battery = fe.ControlProblem(
        lambda x, u: -u[:, None], [0, 1], fe.Box([0], [1], "wall"), 0.5, lambda x, u: u
    )
    result = fe.check(fe.solve_hjb(battery, 8), battery, starts=[[0.0]])
    assert result.on_a_wall.tolist() == [1]
    assert result.earned.item() == pytest.approx(1 / math.log(2), rel=1e-3)
    line = fe.systems.line()
    result = fe.check(
        fe.solve_hjb(line, 50), line.replace(dynamics=lambda x, u: u[:, None] / 2), starts=[[0.8]]
    )
    assert (result.promised.item(), result.earned.item()) == pytest.approx(
        (2 * 0.3**0.2, 2 * 0.3**0.4), abs=1e-3
    )
    assert result.ended.all()
    assert "promises 1.57" in str(result)


def test_lotka_volterra_fishing_earns_its_published_optimum():
    problem = fe.ControlProblem(
        lambda x, u: x * torch.stack([1 - x[:, 1] - 0.4 * u, x[:, 0] - 1 - 0.2 * u], 1),
        fe.Interval(0, 1),
        fe.Box([0.1, 0.1], [2.5, 2.5], "wall"),
        1,
        lambda x, u: -(x - 1).square().sum(1),
        starts=[[0.5, 0.7]],
    )
    assert fe.check(fe.solve_hjb(problem, 48, horizon=12), problem).earned.item() == pytest.approx(
        -1.34408, rel=0.005
    )


def test_goddards_rocket_climbs_to_its_published_height(caplog):
    def dynamics(x, u):
        height, speed, mass = x.T
        thrust = 3.5 * u * (mass > 0.6)
        drag = 310 * speed.abs() * speed * (500 * (1 - height)).exp()
        return torch.stack([speed, (thrust - drag) / mass - height**-2, -2 * thrust], 1)

    box = fe.Box([1, 0, 0.6], [1.015, 0.15, 1], "wall")
    rocket = fe.ControlProblem(dynamics, fe.Interval(0, 1), box, 1, starts=[[1, 0, 1]])
    policy = fe.solve_hjb(rocket, horizon=0.2, final_reward=lambda x: x[:, 0], seconds=1e-3)
    assert policy.report["check"]["earned"] - 1 == pytest.approx(0.01283, rel=0.02)
    assert not policy.report["accuracy_reached"]
    assert "short of 1.00% when the budget" in caplog.text


def test_cells_are_chosen_for_each_axis_until_the_accuracy_is_met():
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([u, -x[:, 1]], 1),
        fe.Interval(-2, 2),
        fe.Box([-2, -1], [2, 1], "wall"),
        1,
        lambda x, u: -(x[:, 0] ** 2) - u**2,
        starts=[[1.0, 0.5]],
    )
    policy = fe.solve_hjb(problem, accuracy=0.02, seconds=math.inf)
    assert policy.report["accuracy_reached"]
    assert policy.value([1, 0.5]).item() == pytest.approx(-1, rel=0.03)
    assert policy.report["cells"][0] > 2 * policy.report["cells"][1]


def test_numpy_functions_work():
    def dynamics(x, u):
        x, u = x.numpy(), u.numpy()
        return np.column_stack([x[:, 1], u])

    found, expected = (
        fe.solve_hjb(each, 12).values for each in (regulator().replace(dynamics=dynamics), regulator())
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fe.Interval(1, 0), "low must be below high"),
        (lambda: fe.Interval([0, 0], [1, 1, 1]), "lists of one length"),
        (lambda: regulator().replace(allowed=lambda x: x), "allowed masks a list"),
        (lambda: fe.solve_hjb(regulator(), 8, method="paper"), "needs a list of actions"),
        (lambda: fe.solve_hjb(fe.systems.line(), method="paper"), "needs cells"),
        (lambda: fe.learn_ferl(regulator(1), 8, 100), "needs a gamma below 1"),
        (lambda: fe.learn_ferl(regulator(), 8, 100, method="online"), "needs a list of actions"),
        (lambda: regulator(None), "give one of gamma and discount_rate"),
    ],
)
def test_what_cannot_be_honoured_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def sliding(actions, box, running_reward, **options):
    return fe.ControlProblem(lambda x, u: u.reshape(x.shape), actions, box, 1, running_reward, **options)


@pytest.mark.parametrize("cells", [33, 50])
def test_continuous_actions_arrive_at_a_wide_target(cells, tmp_path):
    centre = torch.tensor([4.1, 3.2])
    box = fe.Box([0, 0], [7.3, 5.1], "wall")
    problem = sliding(
        fe.Interval([-1, -1], [1, 1]),
        box,
        lambda x, u: -1,
        is_terminal=lambda x: (x - centre).norm(dim=1) <= 0.5,
    )
    policy = fe.solve_hjb(problem, cells)
    assert fe.check(policy, problem, dt=0.04).ended.all()
    policy.save(tmp_path / "p.safetensors")
    fe.load(tmp_path / "p.safetensors").export(tmp_path / "p.onnx", precision="float64")
    x = centre + 0.55 * torch.randn(200, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(["action"], {"state": x.numpy()})
    assert exported == pytest.approx(policy.act(x).numpy(), abs=1e-6)


def test_a_heading_is_right_across_its_seam():
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([u.cos(), u.sin()], 1),
        fe.Interval(-math.pi, math.pi),
        fe.Box([-2, -3.1], [9, 3], "wall"),
        1,
        lambda x, u: -1,
        is_terminal=lambda x: x.norm(dim=1) <= 0.3,
    )
    x = torch.stack([torch.full((60,), 7.0), torch.linspace(-2.5, 2.5, 60)], 1).double()
    headings = fe.solve_hjb(problem, 50).act(x)
    assert (headings - torch.atan2(-x[:, 1], -x[:, 0])).cos().min() > 0.995


def test_every_set_point_is_free():
    def cost(x, u):
        return -torch.minimum((x[:, 0] - 11.71) ** 2, 4 * (x[:, 0] - 15.37) ** 2) - u**2

    policy = fe.solve_hjb(sliding(fe.Interval(-9, 9), fe.Box([10], [17.3], "wall"), cost), 157)
    assert policy.value([[10.4], [16.9]]).tolist() == pytest.approx([-(1.31**2), -2 * 1.53**2], rel=0.03)


@pytest.mark.parametrize(("limit", "spread"), [(500, 0), (1e6, 0), (15, 0.6)])
def test_an_interval_that_stands_for_no_limit_and_noise_that_dies_out(limit, spread):
    problem = fe.ControlProblem(
        lambda x, u: 0.3 * (x - 3.3) + u[:, None],
        fe.Interval(-limit, 1.1 * limit),
        fe.Box([0], [6.1], "wall"),
        1,
        lambda x, u: -((x[:, 0] - 3.3) ** 2) - u**2,
        noise=(lambda x, u: spread * (x[..., None] - 3.3)) if spread else None,
    )
    gain = solve_continuous_are([[0.3 + spread**2 / 2]], [[1]], [[1]], [[1]]).item()
    policy = fe.solve_hjb(problem, 200)
    assert float(policy.value([1.8])) == pytest.approx(-gain * 1.5**2, rel=0.04)
    assert float(policy.act([1.8])) == pytest.approx(gain * 1.5, rel=0.08)


def test_totals_settle_where_the_first_price_of_giving_up_is_too_low():
    drift = torch.tensor([[0, 1, 0], [-1, -0.3, 1], [0, 0, -2.5]], dtype=torch.float64)
    push = torch.tensor([0, 0, 2.5], dtype=torch.float64)
    weights = torch.tensor([2, 0.5, 0.1], dtype=torch.float64)
    problem = fe.ControlProblem(
        lambda x, u: x @ drift.T + u[:, None] * push,
        fe.Interval(-7.7, 7.3),
        fe.Box([-1.8, -2.1, -2.9], [2.1, 1.9, 3.2], "wall"),
        1,
        lambda x, u: -x.square() @ weights - 0.3 * u**2,
    )
    policy = fe.solve_hjb(problem, 12, max_sweeps=5000)
    best = solve_continuous_are(drift, push[:, None], weights.diag(), [[0.3]])[0, 0]
    assert float(fe.check(policy, problem, starts=[[1.0, 0, 0]]).earned) == pytest.approx(-best, rel=0.2)


def test_the_check_waits_for_a_prize_and_says_when_it_was_cut_off():
    problem = sliding(
        [-1.0, 1],
        fe.Box([0], [10], "wall"),
        lambda x, u: -1,
        terminal_reward=lambda x: 50,
        is_terminal=lambda x: x[:, 0] >= 9.5,
    ).replace(discount_rate=0.1, starts=[[0.5]])
    policy = fe.solve_hjb(problem, 400)
    whole, cut = (fe.check(policy, problem, **options) for options in ({}, {"seconds": 1e-9}))
    assert [whole.ended, whole.unfinished, cut.ended, cut.unfinished] == [True, False, False, True]
    assert [float(whole.earned), float(cut.earned)] == pytest.approx([60 * math.exp(-0.9) - 10] * 2, rel=1e-3)
    assert "100% were cut off" in str(cut)


def test_a_cycle_that_cannot_stop_paying_is_an_error():
    problem = sliding(
        [0.8, 1.2], fe.Box([0], [10], "periodic"), lambda x, u: -((x[:, 0] - 5).abs() > 2).double()
    )
    with pytest.raises(ValueError, match="no finite value"):
        fe.solve_hjb(problem, 60)


def test_simulated_noise_does_not_slip_past_a_terminal_set():
    problem = sliding(
        [0.0],
        fe.Box([-3], [3], "wall"),
        lambda x, u: -1,
        is_terminal=lambda x: x[:, 0].abs() >= 1,
        noise=lambda x, u: torch.ones_like(x)[..., None],
    )
    result = fe.check(fe.solve_hjb(problem, 60), problem, starts=[[0.3]])
    assert float(result.earned) == pytest.approx(0.3**2 - 1, rel=0.06)


@pytest.mark.parametrize("limit", [9, 15, 30])
@pytest.mark.parametrize("cells", [77, 100, 140])
def test_no_vertex_is_left_with_a_poor_action(limit, cells):
    problem = fe.ControlProblem(
        lambda x, u: 0.5 * (x - 3.3) + u[:, None],
        fe.Interval(-limit, 1.1 * limit),
        fe.Box([1], [5.4], "wall"),
        1,
        lambda x, u: -((x[:, 0] - 3.3) ** 2) - u**2,
    )
    x = torch.linspace(-2, 2, 200, dtype=torch.float64)
    exact = -(1 + math.sqrt(5)) / 2 * x**2
    assert (fe.solve_hjb(problem, cells).value(x[:, None] + 3.3) - exact).abs().max() < 0.06


def test_a_set_point_near_the_origin_is_found_among_several_actions():
    problem = fe.ControlProblem(
        lambda x, u: u,
        fe.Interval([-2, -2], [2, 2]),
        fe.Box([-1, -1], [1, 1], "wall"),
        1,
        lambda x, u: -(x - 0.07).square().sum(1) - u.square().sum(1),
    )
    assert all((ticks - 0.07).abs().min() < 1e-5 for ticks in fe.solve_hjb(problem, 15).mesh.ticks)


def test_bang_bang_can_coast_where_the_action_has_an_offset():
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], (u - 1400) / 500], 1),
        fe.Interval(1000, 2000),
        fe.Box([-2, -2], [2, 2], "wall"),
        gamma=1,
        running_reward=lambda x, u: -1,
        is_terminal=lambda x: x.abs().amax(1) <= 0.2,
    )
    assert fe.solve_hjb(problem, 24).actions.tolist() == pytest.approx([1000, 1400, 2000])
