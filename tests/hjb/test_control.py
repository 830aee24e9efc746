"""The simulator against closed forms, and policies rolled out in it."""

import math

import problems
import pytest
import torch

import torchrl_fe as fe


def test_the_simulator_locates_an_exit_inside_the_step(device):
    growth = fe.ControlProblem(
        lambda x, u: x, [0], fe.Box([0], [1], "exit"), 0.5, lambda x, u: x[:, 0], lambda x: 3 * x[:, 0]
    )
    x = torch.tensor([[0.1], [0.7], [0.95], [1.0], [0.0]], dtype=torch.float64, device=device)
    step = growth.simulator(0.5)(x, x[:, 0] * 0)
    durations = (-x[:, 0].log()).clamp(max=0.5)
    torch.testing.assert_close(step.durations, durations, rtol=0, atol=1e-7)
    torch.testing.assert_close(step.rewards, x[:, 0] * durations.expm1(), rtol=0, atol=1e-7)
    assert step.terminated.tolist() == [False, True, True, True, False]
    assert step.terminal_rewards.tolist() == [0, 3, 3, 3, 0]


def test_the_simulator_wraps_holds_at_walls_and_stops_at_a_thin_obstacle():
    problem = fe.ControlProblem(
        lambda x, u: u,
        [[1.0, 1.0]],
        fe.Box([0, 0], [1, 1], ["periodic", "wall"]),
        0.9,
        is_terminal=lambda x: (x[:, 0] - 0.502).abs() <= 0.002,
    )
    step = problem.simulator(0.4)([[0.8, 0.9], [0.3, 0], [0.501, 0]], [[1, 1]] * 3)
    torch.testing.assert_close(step.next_states, torch.tensor([[0.2, 1], [0.5, 0.2], [0.501, 0]]).double())
    assert step.durations.tolist() == pytest.approx([0.4, 0.2, 0])


def test_discounted_returns_do_not_depend_on_the_control_period():
    problem, x, exact = problems.converging_flow()
    policy, clear = fe.solve_hjb(problem, 32), x[:, 0] > 0.5
    for dt in (0.07, 0.9):
        run = fe.rollout(policy, problem.simulator(dt), x[clear], steps=10, gamma=problem.gamma)
        torch.testing.assert_close(run.returns, exact[clear], rtol=0, atol=1e-6)


def test_looking_ahead_loses_less_next_to_a_target():
    problem, x, exact = problems.double_integrator()
    policy = fe.solve_hjb(problem, 128)
    plain, ahead = (
        (exact[:200] - fe.rollout(acting, problem.simulator(0.02), x[:200], 300, gamma=0.5).returns).mean()
        for acting in (policy, fe.lookahead(policy, problem, 0.02))
    )
    assert 0 <= ahead < 0.015
    assert ahead < plain < 0.03


@pytest.mark.parametrize(
    ("name", "cells", "axis", "dt"), [("pendulum", 64, 0, 0.05), ("cart_pole", [12, 16, 40, 40], 2, 0.02)]
)
def test_it_swings_up_and_stays_up(device, name, cells, axis, dt):
    problem = getattr(fe.systems, name)()
    run = fe.rollout(fe.solve_hjb(problem, cells, device=device), problem.simulator(dt), problem.starts, 700)
    assert run.states[:, 0, axis].abs().max() == math.pi
    assert not run.terminated.any()
    assert run.states[:, 400:, axis].abs().max() < 0.3


def test_the_dubins_car_reaches_its_target():
    problem = fe.systems.dubins_car()
    policy, x = fe.solve_hjb(problem, 32), problem.domain.sample(500, torch.Generator().manual_seed(0))
    x = x[~problem.is_terminal(x) & (policy.value(x) > 0.1)]
    assert len(x) > 300
    assert (fe.rollout(policy, problem.simulator(0.05), x, 200).returns == 1).double().mean() >= 0.95


def test_the_two_cars_on_the_hill_move_alike():
    data = fe.systems.car_on_the_hill().sample(300)
    step = fe.systems.continuous_car_on_the_hill().simulator(0.1)(data.states, data.actions)
    assert (step.next_states - data.next_states)[~step.terminated].abs().max() < 0.01


@pytest.mark.parametrize(("cells", "half_width"), [(20, 0.03), (20, 0.1), (64, 0.03)])
def test_the_policy_alone_steers_round_a_wall(cells, half_width):
    def in_target(x):
        return (x - x.new_tensor([0.6, -0.5])).norm(dim=1) < 0.15

    problem = fe.ControlProblem(
        lambda x, u: u,
        [[math.cos(turn * math.pi / 4), math.sin(turn * math.pi / 4)] for turn in range(8)],
        fe.Box([-1, -1], [1, 1], "wall"),
        0.5,
        terminal_reward=in_target,
        is_terminal=lambda x: in_target(x) | ((x[:, 0] - 0.05).abs() < half_width) & (x[:, 1] < 0.5),
    )
    starts = problems.uniform([-1, -1], [-0.1, 1], 200)
    assert (
        fe.rollout(fe.solve_hjb(problem, cells), problem.simulator(0.05), starts, 120).returns.mean() >= 0.99
    )
