"""Problems with known answers, on which a guessed price, a loose tolerance or a sample would mislead."""

import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe


def whole_numbers(low, high):
    return fe.Box([low], [high], "wall", integer=[0])


@pytest.mark.parametrize("chance", [0.05, 0.001])
def test_a_state_that_is_slow_to_end_is_dear_and_not_impossible(chance, device):
    def step(x, u, w):
        return x, -torch.ones_like(u), (w == 1) | (x[:, 0] == 1)

    system = fe.System(step, [0], whole_numbers(0, 1), 1, shocks=fe.Shocks([0, 1], [1 - chance, chance]))
    assert fe.solve_dp(system, device=device).value([0]).item() == pytest.approx(-1 / chance, rel=1e-6)


@pytest.mark.parametrize("tol", [None, 1e-9])
def test_the_time_until_a_queue_is_empty_is_within_its_bound(tol):
    up = 0.9 / 1.9

    def step(x, u, w):
        return x + w[:, None], -torch.ones_like(u), x[:, 0] + w <= 0

    policy = fe.solve_dp(
        fe.System(step, [0], whole_numbers(1, 20), 1, shocks=fe.Shocks([1, -1], [up, 1 - up])), tol=tol
    )
    moves = up * np.eye(20, k=1) + (1 - up) * np.eye(20, k=-1)
    moves[-1, -1] = up
    exact = -np.linalg.solve(np.eye(20) - moves, np.ones(20))[-1]
    assert 0 <= policy.report["error_bound"] <= (tol or 1e-3)
    assert abs(policy.value([20]).item() - exact) <= policy.report["error_bound"] + 1e-10


@pytest.mark.parametrize("risk", [0.3, 1e-3])
def test_no_risk_of_paying_for_ever_is_worth_a_shortcut(risk):
    def step(x, u, w):
        place = x[:, 0]
        cuts = (place == 0) & (u == 1)
        following = torch.where((place == 3) | (cuts & (w == 1)), 3, place + 1)
        return (
            following[:, None],
            torch.where(cuts | (place == 3), -1.0, -100.0),
            (place == 2) | (cuts & (w == 0)),
        )

    policy = fe.solve_dp(
        fe.System(step, [0, 1], whole_numbers(0, 3), 1, shocks=fe.Shocks([0, 1], [1 - risk, risk]))
    )
    assert policy.value([[0], [3]]).tolist() == pytest.approx([-300, -math.inf])
    assert policy.act([0]) == 0


def test_a_reactor_with_no_discount_earns_what_lqr_does():
    """LQR earns -1,033 from the cold steady state."""
    rate_at_rest = 7.2e10 * math.exp(-25)
    concentration = 1 / (1 + rate_at_rest)
    coolant = 350 - 100 * rate_at_rest * concentration

    def reactor(x, u):
        rate = 7.2e10 * (-8750 / x[:, 1]).exp() * x[:, 0]
        heating = 350 - x[:, 1] + 5e4 / 239 * (rate + (u - x[:, 1]) / 100)
        return torch.stack([1 - x[:, 0] - rate, heating], 1) / 60

    def reward(x, u):
        return -100 * (x[:, 0] - concentration) ** 2 - 0.04 * (x[:, 1] - 350) ** 2 - 0.01 * (u - coolant) ** 2

    problem = fe.ControlProblem(reactor, fe.Interval(280, 320), fe.Box([0, 300], [1, 420], "wall"), 1, reward)
    policy = fe.solve_hjb(problem, 64)
    cold = [0.877, 324.5]
    run = fe.rollout(policy, problem.simulator(0.5), [cold], steps=1500)
    assert run.returns.item() > -1033 * 1.02
    assert policy.value(cold).item() == pytest.approx(run.returns.item(), rel=0.15)
    assert run.states[0, -1, 1].item() == pytest.approx(350, abs=0.5)


@pytest.mark.parametrize("penalty", [1e6, 1e9])
def test_a_penalty_that_is_never_paid_does_not_loosen_the_tolerance(penalty):
    """The answer is that of the shop in the manual, which has no penalty."""

    def step(x, u, w):
        stocked = x[:, 0] + u
        left = (stocked - w).clamp(min=0)
        cost = 10 * (u > 0) + 2 * u + 0.5 * left + 8 * (w - stocked).clamp(min=0)
        return left[:, None], -cost - penalty * (stocked > 20).double(), False

    demand = torch.arange(41.0)
    shocks = fe.Shocks(demand, torch.distributions.Poisson(4.0).log_prob(demand).exp())
    policy = fe.solve_dp(fe.System(step, range(16), whole_numbers(0, 25), 0.95, shocks=shocks))
    assert policy.value([0]).item() == pytest.approx(-312.315, abs=2e-3)
    assert policy.act([[0], [3], [4]]).tolist() == [13, 10, 0]


HOUSEHOLD = fe.ControlProblem(
    lambda x, u: torch.stack([0.1 + 0.1 * x[:, 1] + 0.03 * x[:, 0] - u, 0 * u], 1),
    fe.Interval(0.01, 0.6),
    fe.Box([-0.15, 0], [5, 1], [("limit", "wall"), "wall"], integer=[1]),
    discount_rate=0.05,
    running_reward=lambda x, u: -1 / u,
    jumps=lambda x, u: (torch.stack([x[:, 0], 1 - x[:, 1]], 1), 1.2 + 0 * u),
)


@pytest.mark.parametrize("cells", [250, 1000])
def test_a_patient_household_consumes_as_upwind_differences_say(cells):
    """Of Achdou et al. (2022), on 32,000 points."""
    policy = fe.solve_hjb(HOUSEHOLD, cells)
    assert policy.act([0.5, 0]).item() == pytest.approx(0.1948, rel=5 / cells)
    assert policy.value([0.5, 0]).item() == pytest.approx(-119.04, rel=1.5 / cells)


def test_a_cap_that_is_reached_is_an_error():
    with pytest.raises(fe.NotConverged, match="max_sweeps"):
        fe.solve_hjb(HOUSEHOLD, 50, max_sweeps=10)


def test_growth_from_a_box_that_starts_at_nothing():
    """Consumption is (1 - 0.4 * 0.96) of output, and V(1) = -27.029."""

    def step(x, u, w):
        capital = x[:, 0] - u
        return (capital.clamp(min=0) ** 0.4 * w.exp())[:, None], u.log().where(capital >= 0, -math.inf), False

    system = fe.System(
        step, fe.Interval(0, 4), fe.Box([0], [4], "wall"), 0.96, shocks=fe.Shocks.gaussian(0, 0.1)
    )
    policy = fe.solve_dp(system, 500)
    output = torch.linspace(0.2, 3.9, 200, dtype=torch.float64)
    assert not policy.report["untraced"]
    assert policy.is_feasible(output[:, None]).all()
    torch.testing.assert_close(policy.act(output[:, None]), 0.616 * output, rtol=0.01, atol=0)
    assert policy.value([1.0]).item() == pytest.approx(-27.029, abs=0.01)


def test_a_cake_is_eaten_by_a_twentieth_at_a_time():
    def step(x, u):
        return x - u[:, None], u.clamp(min=1e-300).log().where((u > 0) & (u <= x[:, 0]), -math.inf), False

    policy = fe.solve_dp(fe.System(step, fe.Interval(0, 100), fe.Box([0], [100], "wall"), 0.95), 500)
    cakes = [[20.0], [50.0], [100.0]]
    assert policy.act(cakes).tolist() == pytest.approx([1, 2.5, 5], rel=0.02)
    assert policy.value(cakes).tolist() == pytest.approx([-19.49, -1.17, 12.70], abs=0.7)


def test_a_narrow_band_of_possible_actions_is_found():
    def step(x, u):
        return u[:, None], (-((u - 50) ** 2)).where((u - x[:, 0]).abs() <= 3, -math.inf), False

    policy = fe.solve_dp(fe.System(step, fe.Interval(0, 100), fe.Box([0], [100], "wall"), 0.95), 100)
    for output, action in {10: 13, 20: 23, 45: 48, 50: 50, 70: 67}.items():
        value = -sum(0.95**k * max(abs(output - 50) - 3 * (k + 1), 0) ** 2 for k in range(20))
        assert policy.value([output]).item() == pytest.approx(value, rel=2e-3, abs=0.01)
        assert policy.act([output]).item() == pytest.approx(action, abs=0.05)
        assert abs(policy.act([output]).item() - output) <= 3


@pytest.mark.parametrize("peak", [3.0, 41.3, 68.0, 92.9])
def test_a_peak_two_hundredths_of_the_interval_wide_is_found(peak):
    def reward(x, u):
        return 0.5 * (-(((u - 20) / 20) ** 2)).exp() + 2 * (1 - ((u - peak) / 1.5) ** 2).clamp(min=0)

    actions, box = fe.Interval(0, 100), fe.Box([0], [1], "wall")
    in_steps = fe.solve_dp(fe.System(lambda x, u: (x, reward(x, u), False), actions, box, 0.9), 4)
    in_time = fe.solve_hjb(fe.ControlProblem(lambda x, u: -x, actions, box, 0.9, reward), 4)
    assert [policy.act([0.5]).item() for policy in (in_steps, in_time)] == pytest.approx([peak] * 2, abs=0.05)


@pytest.mark.parametrize("cells", [1000, 2000])
@pytest.mark.parametrize("poor", [0, 1])
def test_a_shock_that_matters_at_one_vertex_is_not_taken_for_a_chain(cells, poor):
    """With no assets one may apply for aid, which is paid only if the next income is low."""

    def step(x, u, w):
        cash = 1.02 * x[:, 0] + torch.where(x[:, 1] == poor, 0.3, 1.0)
        spent = u.where(u > 0, 0.5) * cash
        aid = 5 * ((u < 0) & (x[:, 0] == 0) & (w == poor))
        return torch.stack([cash - spent + aid, w], 1), spent.log(), False

    incomes = fe.Shocks.markov([[0.9, 0.1], [0.1, 0.9]], 1)
    actions = [-1.0, *np.linspace(0.02, 1, 50)]
    system = fe.System(step, actions, fe.Box([0, 0], [20, 1], "wall", integer=[1]), 0.95, shocks=incomes)
    assert fe.solve_dp(system, cells).value([0, poor]).item() == pytest.approx(0.062, abs=2e-3)


@pytest.mark.parametrize("rate", [0, 100])
def test_a_converter_between_limits_stays_at_its_set_point(rate):
    def buck(x, u):
        return torch.stack(
            [(12 * u - x[:, 1] - 0.03 * x[:, 0]) / 47e-6, (x[:, 0] - x[:, 1] / 2.5) / 100e-6], 1
        )

    def reward(x, u):
        return -0.02 * (x[:, 0] - 2) ** 2 - (x[:, 1] - 5) ** 2 - 0.5 * (u - 5.06 / 12) ** 2

    box = fe.Box([-1, -0.5], [4, 8], "limit")
    problem = fe.ControlProblem(buck, fe.Interval(0, 1), box, running_reward=reward, discount_rate=rate)
    run = fe.rollout(fe.solve_hjb(problem, 38, dt=5e-6), problem.simulator(5e-6), [[2.0, 5.0]], steps=300)
    assert run.states[0, -1, 1].item() == pytest.approx(5, abs=1e-3)


@pytest.mark.parametrize("horizon", [20, None])
def test_a_checkpoint_of_a_problem_that_differs_only_between_the_levels_is_not_resumed(horizon, tmp_path):
    def solve(is_forbidden, **options):
        def step(x, u):
            earned = -((u - 44) ** 2) / 100 - x[:, 0] ** 2
            return (
                0.9 * x + 0.001 * u[:, None],
                earned.where(~(is_forbidden & (u > 39) & (u < 49)), -math.inf),
                False,
            )

        return fe.solve_dp(
            fe.System(step, fe.Interval(0, 100), fe.Box([0], [1], "wall"), 0.9),
            20,
            horizon=horizon,
            **options,
        )

    checkpoint = fe.Checkpoint(tmp_path / "checkpoint", seconds=0)
    solve(False, checkpoint=checkpoint)
    second = solve(True, checkpoint=checkpoint)
    assert "resumed_from" not in second.report
    assert torch.equal(second.values, solve(True).values)


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda: fe.solve_hjb(fe.systems.pendulum(), 16, dt=1e-9), "dt = 1e-09"),
        (lambda: fe.solve_hjb(fe.systems.pendulum(), 16, dt=1e6), "substeps"),
        (lambda: fe.fit_vrl(fe.systems.car_on_the_hill().sample(50), history=100_000), "history"),
        (lambda: fe.Shocks.gaussian([0] * 12, [1] * 12), "points"),
        (lambda: fe.learn_ferl(fe.systems.pendulum(), 8, total_steps=10**10, trajectories=10**9), "memory"),
    ],
)
def test_work_past_a_limit_is_refused_at_once(work, cause):
    with pytest.raises(ValueError, match=cause):
        work()
