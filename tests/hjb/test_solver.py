import math

import problems
import pytest
import torch

import torchrl_fe as fe

both_methods = pytest.mark.parametrize("method", ["paper", "default"])


def at_rest(gamma=0.9, **changes):
    problem = fe.ControlProblem(lambda x, u: 0 * x, [0], fe.Box([0], [1], "exit"), gamma, lambda x, u: 1)
    return problem.replace(**changes)


@both_methods
def test_an_equilibrium_is_worth_its_discounted_reward(method):
    values = fe.solve_hjb(at_rest(), 4, method=method).value([[0], [0.3], [1]])
    assert values.tolist() == pytest.approx([9.49122] * 3, abs=1e-5)


@both_methods
@pytest.mark.parametrize("options", [{}, {"dt": 0.05}, {"horizon": 1}, {"backend": "torch"}, {"tol": 1e-12}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_line_with_every_option(method, options, dtype):
    policy = fe.solve_hjb(fe.systems.line(1, gamma=0.9).replace(dtype=dtype), 64, method=method, **options)
    assert policy.act([[0.25], [0.75]]).tolist() == [-1, 1]
    assert policy.value([0.5]).item() == pytest.approx(0.948683, abs=1e-5)
    assert policy.value([[1], [1.5]]).tolist() == pytest.approx([1, 1])


@both_methods
def test_every_backend_gives_the_same_values(tuned, method):
    problem = fe.systems.pendulum().replace(gamma=0.3)
    found, expected = (fe.solve_hjb(problem, 6, method=method, **o) for o in (tuned, {"backend": "torch"}))
    torch.testing.assert_close(found.values.cpu(), expected.values, rtol=0, atol=1e-5)


@both_methods
def test_a_horizon_needs_no_discount_and_makes_the_policy_depend_on_time(method):
    still = fe.solve_hjb(at_rest(gamma=1), 9, method=method, horizon=2, final_reward=lambda x: x[:, 0])
    assert still.value([[0.5]] * 2, t=[0, 1.3]).tolist() == pytest.approx([2.5, 1.2])
    policy = fe.solve_hjb(fe.systems.line(5, gamma=0.9), 200, method=method, horizon=1)
    assert policy.act([[0.2]] * 2, t=[0, 0.6]).tolist() == [1, -1]  # the far prize is soon out of reach
    assert policy.value([[0.2]] * 3, t=[0, 0.6, 0.95]).tolist() == pytest.approx(
        [5 * 0.9**0.8, 0.9**0.2, 0], abs=0.02
    )


@both_methods
def test_a_wall_holds_the_state(method):
    pushed = at_rest(dynamics=lambda x, u: 1 + 0 * x, running_reward=lambda x, u: x[:, 0])
    policy = fe.solve_hjb(pushed.replace(domain=fe.Box([0], [1], [("exit", "wall")])), 200, method=method)
    rate = math.log(1 / 0.9)
    assert policy.value([[0], [1]]).tolist() == pytest.approx([0.1 / rate**2, 1 / rate], abs=3e-3)


@both_methods
def test_a_discount_near_1_takes_few_sweeps(method):
    problem = fe.systems.pendulum().replace(gamma=0.9999 ** (1 / 0.3))
    policy = fe.solve_hjb(problem, 64, method=method, max_sweeps=10_000)  # plain iteration needs 140,000
    assert policy.value([0, 0]).item() == pytest.approx(-1 / math.log(problem.gamma), rel=2e-6)


def test_a_start_from_a_coarser_mesh_gives_the_same_values(monkeypatch):
    started = fe.solve_hjb(fe.systems.pendulum(), 200, tol=1e-8)
    monkeypatch.setattr("torchrl_fe.methods.hjb.coarse_start._WORTH_A_COARSE_START", math.inf)
    cold = fe.solve_hjb(fe.systems.pendulum(), 200, tol=1e-8)
    assert (started.values - cold.values).abs().max() <= 2e-8
    assert started.report["sweeps"] < cold.report["sweeps"]


@both_methods
@pytest.mark.parametrize("thickness", [0.6, 1.5])
def test_a_thin_obstacle_is_neither_jumped_nor_seen_through(method, thickness):
    problem = problems.leaving_a_cube()[0].replace(
        actions=[[1, 0.3], [-1, 0.2], [0.2, -1]],
        terminal_reward=lambda x: x[:, 0] == 1,
        is_terminal=lambda x: (x[:, 0] - 16.5 / 32).abs() < thickness / 64,
    )
    policy = fe.solve_hjb(problem, 32, method=method)
    assert policy.value(problems.uniform([0, 0], [0.5, 1])).max() < 1e-6
    assert policy.value([0.7, 0.5]) == pytest.approx(0.3**0.3, abs=0.01)


@both_methods
@pytest.mark.parametrize("with_obstacle", [False, True])
@pytest.mark.parametrize("radius", [0.012, 1e-9])
def test_a_target_that_the_mesh_cannot_see_is_an_error(method, with_obstacle, radius):
    def in_target(x):
        return (x - 0.44).norm(dim=1) < radius

    problem = problems.leaving_a_cube()[0].replace(
        terminal_reward=in_target, is_terminal=lambda x: in_target(x) | (x[:, 0] > 0.8) & with_obstacle
    )
    with pytest.raises(ValueError, match=r"cannot see.*raise cells"):
        fe.solve_hjb(problem, 8, method=method)


def test_a_narrow_prize_on_an_exit_is_a_target_too():
    problem = problems.leaving_a_cube()[0].replace(terminal_reward=lambda x: (x[:, 0] - 0.44).abs() < 0.02)
    with pytest.raises(ValueError, match=r"cannot see the target near \[0.4"):
        fe.solve_hjb(problem, 8)


def test_regulation_to_a_point_is_not_overshot():
    problem = at_rest(
        dynamics=lambda x, u: u[:, None],
        actions=[-1, 0, 1],
        domain=fe.Box([-1], [1], "wall"),
        running_reward=lambda x, u: -x[:, 0].abs(),
    )
    x, rate = problems.uniform([0], [1]), math.log(1 / 0.9)
    exact = (1 - 0.9 ** x[:, 0]) / rate**2 - x[:, 0] / rate
    assert (fe.solve_hjb(problem, 100).value(x) - exact).abs().max() < 0.06  # one long hold is off by 0.86


def test_a_mesh_that_cannot_fit_is_refused_before_any_work():
    problem = at_rest(dynamics=lambda x, u: 1 / 0, domain=fe.Box([0] * 8, [1] * 8, "wall"))
    with pytest.raises(ValueError, match=r"needs about [\d,.]+ GB"):
        fe.solve_hjb(problem, 50)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dynamics": lambda x, u: u}, r"dynamics returned shape \[\d+\] for \d+ states such as \["),
        ({"dynamics": lambda x, u: x.log()}, r"dynamics returned \[-inf\] at the state \[0.0\]"),
        ({"running_reward": lambda x, u: x}, "running_reward returned shape"),
        ({"running_reward": lambda x, u: (0.5 - x[:, 0]).sqrt()}, "running_reward returned nan at the state"),
        ({"is_terminal": lambda x: x[:, 0]}, "is_terminal.*booleans"),
        (
            {"is_terminal": lambda x: x[:, 0] > 0.5, "terminal_reward": lambda x: x},
            "terminal_reward returned",
        ),
        ({"gamma": 1}, "no finite value"),
        ({"actions": [1, 1]}, "twice"),
    ],
)
def test_a_faulty_problem_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        fe.solve_hjb(at_rest(**changes), 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], [0], "wall"), "below"),
        (([0], [1], "soft"), "one of"),
        (([0], [1], ["wall", "exit"]), "list of 1"),
        (([0], [1], [("periodic", "wall")]), "both faces"),
    ],
)
def test_a_faulty_box_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fe.Box(*arguments)
