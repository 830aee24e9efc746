import math

import problems
import pytest
import torch

import torchrl_fe as fe

RATE = math.log(2)  # of the discount, for gamma 0.5


def constant(matrix):
    return lambda x, u: x.new_tensor(matrix).expand(len(x), -1, -1)


def linear_quadratic():
    """dx = u dt + 0.5 dW with cost x^2 + u^2 has V = -p (x^2 + 0.25 / RATE), where p^2 + RATE p = 1."""
    problem = fe.ControlProblem(
        lambda x, u: u[:, None],
        torch.linspace(-2, 2, 81),
        fe.Box([-3], [3], "wall"),
        0.5,
        lambda x, u: -(x[:, 0] ** 2) - u**2,
        noise=constant([[0.5]]),
    )
    x, p = problems.uniform([-1], [1]), (math.sqrt(RATE**2 + 4) - RATE) / 2
    return problem, x, -p * (x[:, 0] ** 2 + 0.25 / RATE)


def exit_time(boundary="exit"):
    """E gamma^tau for a Brownian motion with drift 0.3 along the first axis. The second axis only stirs."""
    problem = fe.ControlProblem(
        lambda x, u: x.new_tensor([0.3, 0]).expand_as(x),
        [0],
        fe.Box([0, 0], [1, 1], [boundary, "periodic"]),
        0.5,
        terminal_reward=lambda x: 1,
        noise=constant([[0.3, 0.4], [0.2, -0.1]]),
    )
    x = problems.uniform([0, 0], [1, 1])
    roots = torch.tensor(
        [(-0.3 + sign * math.sqrt(0.09 + 0.5 * RATE)) / 0.25 for sign in (1, -1)], dtype=x.dtype
    )
    left = (torch.ones_like(roots), 1) if boundary == "exit" else (roots, 0)
    blend = torch.linalg.solve(torch.stack([left[0], roots.exp()]), roots.new_tensor([left[1], 1]))
    return problem, x, (x[:, :1] * roots).exp() @ blend


def leaving_a_disc():
    """V = 1 - |x|^2 solves this by design, and the terminal set cuts the mesh at every angle."""
    problem = fe.ControlProblem(
        lambda x, u: 0 * x,
        [0],
        fe.Box([-1.1, -1.1], [1.1, 1.1], "wall"),
        0.5,
        lambda x, u: RATE * (1 - x.square().sum(1)) + 0.5,
        is_terminal=lambda x: x.norm(dim=1) >= 1,
        noise=constant([[0.5, 0], [0, 0.5]]),
    )
    x = problems.uniform([-0.7, -0.7], [0.7, 0.7])
    return problem, x, 1 - x.square().sum(1)


@pytest.mark.parametrize(
    ("case", "meshes", "order", "error"),
    [
        (linear_quadratic, (48, 192, 768), 0.7, 0.002),
        (exit_time, (8, 16, 32, 64), 1.2, 0.003),
        (lambda: exit_time(("wall", "exit")), (8, 16, 32, 64), 1.2, 0.003),
        (leaving_a_disc, (16, 32, 64), 1.2, 0.002),
    ],
)
def test_order_and_final_error(real_device, case, meshes, order, error):
    problem, x, exact = case()
    errors = [
        (fe.solve_hjb(problem, cells, device=real_device).value(x).cpu() - exact).abs().mean()
        for cells in meshes
    ]
    assert problems.fitted_order(meshes, errors) > order
    assert errors[-1] < error


@pytest.mark.parametrize(
    ("case", "cells", "dt", "steps"), [(linear_quadratic, 768, 0.05, 240), (exit_time, 64, 0.1, 80)]
)
def test_the_value_is_the_mean_of_simulated_returns(case, cells, dt, steps):
    problem, x, exact = case()
    policy = fe.solve_hjb(problem, cells)
    misses = fe.rollout(policy, problem.simulator(dt, substeps=4), x, steps, gamma=0.5).returns - exact
    assert misses.mean().abs() < 4 * misses.std() / len(x) ** 0.5
    assert (policy.value(x) - exact - misses).mean().abs() < 0.03


def test_the_simulator_is_seeded_and_has_the_right_covariance():
    problem, x = exit_time("periodic")[0], torch.full((20_000, 2), 0.5)
    first, again, other = (problem.simulator(0.02, seed=seed)(x, x[:, 0]).next_states for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert (first.T.cov() / 0.02).flatten().tolist() == pytest.approx([0.25, 0.02, 0.02, 0.05], abs=0.006)


@pytest.mark.parametrize("make", [fe.systems.pendulum, fe.systems.double_integrator])
def test_zero_noise_gives_the_deterministic_answer(make):
    plain, quiet = make(), make().replace(noise=constant([[0, 0], [0, 0]]))
    first, second = (fe.solve_hjb(problem, 24, tol=1e-9) for problem in (plain, quiet))
    torch.testing.assert_close(first.values, second.values, rtol=0, atol=1e-6)
    runs = [fe.rollout(first, problem.simulator(0.1), plain.starts[:5], 20) for problem in (plain, quiet)]
    torch.testing.assert_close(runs[0].states, runs[1].states)


def test_methods_that_cannot_honour_noise_refuse_it():
    problem = fe.systems.pendulum(gusts=0.3)
    for use in (
        lambda: fe.solve_hjb(problem, 8, method="paper"),
        lambda: fe.learn_ferl(problem, 8, 100),
        lambda: fe.lookahead(fe.solve_hjb(problem, 8), problem, 0.1),
    ):
        with pytest.raises(ValueError, match="cannot honour the problem's noise"):
            use()
    with pytest.raises(ValueError, match=r"noise returned shape .* must return \[\d+, 2, q\]"):
        fe.solve_hjb(problem.replace(noise=lambda x, u: x), 8)


@pytest.mark.parametrize(("cells", "offset"), [(64, 0), (63, 0), (57, 0.2), (75, -0.13)])
@pytest.mark.parametrize("actions", [fe.Interval(-5, 5), torch.linspace(-3, 3, 41)])
def test_a_coarse_mesh_adds_no_noise_of_its_own(cells, offset, actions):
    problem = linear_quadratic()[0].replace(
        actions=actions, discount_rate=0.2, domain=fe.Box([offset - 3], [offset + 3], "wall")
    )
    x = torch.tensor([[0.0], [0.5], [1]], dtype=torch.float64)
    exact = -(math.sqrt(4.04) - 0.2) / 2 * (x[:, 0] ** 2 + 1.25)
    torch.testing.assert_close(fe.solve_hjb(problem, cells).value(x), exact, rtol=0.07, atol=0)


@pytest.mark.parametrize("cells", [200, 173])
@pytest.mark.parametrize("is_continuous", [False, True])
def test_mertons_portfolio(cells, is_continuous):
    """The actions are the share in stock and the rate of consumption. Both ends pay Merton's own value."""
    factor = -((2 / (0.05 + 0.03 + 0.05**2 / (4 * 0.2**2))) ** 2)
    listed = torch.cartesian_prod(torch.linspace(0, 1.25, 11), torch.linspace(0.02, 0.1, 17))
    problem = fe.ControlProblem(
        lambda x, u: x * (0.03 + 0.05 * u[:, :1] - u[:, 1:]),
        fe.Interval([0, 0.02], [1.25, 0.1]) if is_continuous else listed,
        fe.Box([0.1], [20], "exit"),
        discount_rate=0.05,
        running_reward=lambda x, u: -1 / (u[:, 1] * x[:, 0]),
        terminal_reward=lambda x: factor / x[:, 0],
        noise=lambda x, u: (0.2 * u[:, :1] * x)[..., None],
    )
    policy = fe.solve_hjb(problem, cells)
    wealth = torch.tensor([[1.0], [2], [5], [12]], dtype=torch.float64)
    torch.testing.assert_close(policy.value(wealth), factor / wealth[:, 0], rtol=0.02, atol=0)
    assert policy.act(wealth)[:, 0].tolist() == pytest.approx([0.625] * 4, abs=0.04)


def test_a_check_does_not_take_the_paths_that_have_survived_so_far_to_go_on_for_ever():
    """A firm pays out 0.8 until it is ruined, and its reserves drift up by 0.2."""
    firm = fe.ControlProblem(
        lambda x, u: 0.2 + 0 * x,
        [0],
        fe.Box([0], [60], [("exit", "wall")]),
        discount_rate=0.1,
        running_reward=lambda x, u: 0.8,
        noise=lambda x, u: 1.5 + 0 * x[..., None],
    )
    root = (0.2 + (0.2**2 + 2 * 0.1 * 1.5**2) ** 0.5) / 1.5**2
    result = fe.check(fe.solve_hjb(firm, 2000), firm, starts=[[3.0]], dt=0.004)
    exact = 8 * (1 - math.exp(-3 * root))
    assert float(result.earned) == pytest.approx(exact, abs=3 * result.standard_error)
