"""A set is handed over only once it has survived an attack, and "for ever" cannot be fooled."""

import contextlib
import math
from functools import cache

import pytest
import torch
from safety_plants import BRAKING, cooling_saves, drawn, hardest, pendulum, reactor, reactor_problem

import torchrl_fe as fe
from torchrl_fe.methods.on_mesh import repair as constraint_repair
from torchrl_fe.methods.on_mesh import viability
from torchrl_fe.methods.safety import repair


@cache
def safe_reactor():
    return fe.solve_safety(reactor_problem(), 48)


def test_the_reactor_is_repaired_and_never_overheats():
    safe = safe_reactor()
    assert safe.report["trial"]["repairs"] > 0
    assert safe.report["trial"]["lost"] == 0
    x = drawn(reactor_problem(), 20_000)
    is_saved, is_contained = cooling_saves(x), safe.contains(x)
    assert is_contained[is_saved].double().mean() > 0.95
    x = hardest(safe, x, 100)
    for _ in range(400):
        u = safe.filter(x, 320.0, dt=0.2)
        for _ in range(4):
            x = x + 0.05 * reactor(x + 0.025 * reactor(x, u, 3), u, 3)
            assert x[:, 1].max() < 400


def test_a_set_that_cannot_be_repaired_is_refused(monkeypatch):
    monkeypatch.setattr(repair, "_MOST_REPAIRS", 0)
    with pytest.raises(ValueError, match=r"still defeats \d+ of \d+ starts on the edge"):
        fe.solve_safety(reactor_problem(), 24)


def test_an_upright_pendulum_keeps_most_of_its_true_set():
    problem, can_recover = pendulum()
    x = drawn(problem, 20_000)
    is_true, is_contained = can_recover(x), fe.solve_safety(problem, 64).contains(x)
    assert is_true[is_contained].all()
    assert is_contained[is_true].double().mean() > 0.8


@pytest.fixture
def paid_to_fall(monkeypatch):
    """With too little of a margin, so that the first policy does lose."""
    bends_of = viability.bends_of
    monkeypatch.setattr(viability, "bends_of", lambda *given: 0.4 * bends_of(*given))
    problem, _ = pendulum()
    return fe.ControlProblem(
        problem.dynamics,
        problem.actions,
        fe.Box(problem.domain.low, problem.domain.high, "wall"),
        discount_rate=0.5,
        running_reward=lambda x, u: x[:, 0].abs(),
        clearance=problem.clearance,
        disturbances=problem.disturbances,
    )


def test_a_hard_constraint_is_attacked_from_its_edge_and_repaired(paid_to_fall):
    problem = paid_to_fall
    policy = fe.solve_hjb(problem, 64)
    assert policy.report["trial"]["repairs"] > 0
    x = drawn(problem, 20_000)
    is_true, is_feasible = pendulum()[1](x), policy.is_feasible(x)
    assert is_true[is_feasible].all()
    assert is_feasible[is_true].double().mean() > 0.8
    assert not fe.check(policy, problem, starts=x[is_feasible]).violated.any()


def test_a_hard_constraint_that_cannot_be_repaired_is_refused(paid_to_fall, monkeypatch):
    monkeypatch.setattr(constraint_repair, "_MOST_REPAIRS", 0)
    with pytest.raises(ValueError, match="feasible starts still break a constraint"):
        fe.solve_hjb(paid_to_fall, 64)


def test_the_attack_plays_a_rare_shock_at_every_step():
    """Two lakes in a row. A flood that comes once in a hundred steps must overflow neither."""

    def step(x, u, w):
        return torch.stack([x[:, 0] + w - u, x[:, 1] + u - 3], 1), u * (1 + 0.01 * x[:, 0]), False

    box = fe.Box([100, 0], [140, 20], "limit")
    lakes = fe.System(step, fe.Interval(0, 5), box, 1, shocks=fe.Shocks([1, 3, 4.5], [0.2, 0.79, 0.01]))
    policy = fe.solve_dp(lakes, 40, horizon=8, final_clearance=lambda x: x[:, 0] - 110)
    assert policy.report["trial"]["repairs"] > 0
    starts = drawn(lakes, 100_000)
    starts = starts[policy.is_feasible(starts)]
    for inflow in (1, 4.5):
        x = starts
        for t in range(8):
            x = step(x, policy.act(x, t), inflow)[0]
            assert ((x >= box.low - 1e-6) & (x <= box.high + 1e-6)).all()


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_units_of_the_parts_of_a_clearance_do_not_matter(scale):
    def clearance(x):
        return (1 - x[:, 0].abs()).minimum(scale * (1.2 - x[:, 1].abs()))

    x = drawn(BRAKING, 20_000)
    is_true = (clearance(x) >= 0) & ((x[:, 0] + x[:, 1] * x[:, 1].abs() / 1.4).abs() <= 1)
    safe = fe.solve_safety(BRAKING.replace(clearance=clearance), 64)
    constrained = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], 0.7 * u], 1),
        [-1.0, 0, 1],
        fe.Box([-1.5, -2], [1.5, 2], "wall"),
        0.5,
        lambda x, u: -((x[:, 0] - 0.5) ** 2),
        clearance=clearance,
    )
    for is_accepted in (safe.contains(x), fe.solve_hjb(constrained, 64).is_feasible(x)):
        assert is_true[is_accepted].all()
        assert is_accepted[is_true].double().mean() > 0.95
    assert safe.value([0.0, 0.0]) == pytest.approx(min(1, 1.2 * scale), rel=0.1)  # in the user's units


@pytest.mark.parametrize("role", ["clearance", "target"])
def test_nor_do_those_of_moving_walls_or_of_a_target(role):
    def solved(scale):
        def window(x, t):
            return (0.6 - (x[:, 0] - 0.3 * torch.sin(t + 0 * x[:, 0])).abs()).minimum(
                scale * (1 - x[:, 1].abs())
            )

        return fe.solve_safety(BRAKING.replace(**{role: window}), 40, 2).contains(drawn(BRAKING, 5000))

    alike, unlike = solved(0.75), solved(1000)
    assert alike.double().mean() > 0.1
    assert (alike != unlike).sum() < 0.05 * alike.sum()


@pytest.mark.parametrize("fastest", [2.0, 2.05, 3.0])
def test_nor_do_they_when_one_part_has_no_zero_in_the_box(fastest):
    def clearance(x):
        return (1000 - 1000 * x[:, 0].abs()).minimum(fastest - x[:, 1].abs())

    x = drawn(BRAKING, 5000)
    is_true = (x[:, 0].abs() <= 1) & ((x[:, 0] + x[:, 1] * x[:, 1].abs() / 1.4).abs() <= 1)
    is_contained = fe.solve_safety(BRAKING.replace(clearance=clearance), 48).contains(x)
    assert is_true[is_contained].all()
    assert is_contained[is_true].double().mean() > 0.93


def test_a_slow_drift_is_not_feasible_for_ever(monkeypatch):
    monkeypatch.setattr(viability, "_MOST_ROUNDS", 50)
    creeping = fe.ControlProblem(
        lambda x, u: torch.stack([u, 1e-4 + 0 * u], 1),
        [-1, 0, 1],
        fe.Box([-1.5, 0], [1.5, 3], ["wall", "periodic"]),
        0.5,
        lambda x, u: -u * u,
        clearance=lambda x: (1 - x[:, 0].abs()).minimum((x[:, 1] - 1.5).abs() - 0.3),
    )
    with pytest.raises(fe.NotConverged, match="still shrinking"):
        fe.solve_hjb(creeping, 24)


def test_a_ball_that_was_changed_in_place_is_taken_as_it_is():
    ball = fe.points_in_ball(0.1)
    ball *= 6
    problem = fe.SafetyProblem(lambda x, u, d: d, [0], BRAKING.domain, BRAKING.clearance, ball)
    assert torch.equal(problem.as_problem().disturbances.points, ball)


def test_a_slow_drift_is_not_safe_for_ever():
    winding = fe.SafetyProblem(
        lambda x, u: torch.stack([1000 * (u - x[:, 0]), 0.1 * (1 + x[:, 0] ** 2)], 1),
        [-1.0, 0, 1],
        fe.Box([-1, 20], [1, 100], "open"),
        lambda x: 80 - x[:, 1],
    )
    with pytest.raises(fe.NotConverged, match="part of the system is slow"):
        fe.solve_safety(winding, 32, max_sweeps=500)


def test_nor_does_it_hide_beside_a_bend_of_the_value():
    creeping = fe.SafetyProblem(
        lambda x, u: torch.stack([0.77 * u * (1 + 0.3 * x[:, 0] ** 2) + 0.1 * x[:, 0], 1e-6 + 0 * u], 1),
        [-1, 0, 1],
        fe.Box([-1.5, 0], [1.5, 3], "open"),
        lambda x: (1 - x[:, 0].abs()).minimum(1.2 - x[:, 1]),
    )
    with pytest.raises(fe.NotConverged, match="part of the system is slow"):
        fe.solve_safety(creeping, 24, max_sweeps=500)


@pytest.mark.parametrize("dt", [1e-5, 1e-9, 1e-12])
def test_a_tiny_step_is_not_taken_for_rest(dt):
    with pytest.raises((fe.NotConverged, ValueError), match=r"still moves|cannot resolve"):
        fe.solve_safety(BRAKING, 32, dt=dt, max_sweeps=500)


def test_a_long_period_does_not_freeze_the_disturbance():
    """A push that is held for a whole swing does nothing. One that follows the swing builds it up without end."""
    spring = fe.SafetyProblem(
        lambda x, u, d: torch.stack([x[:, 1], -((2 * math.pi) ** 2) * x[:, 0] - 0.3 * x[:, 1] + u + d], 1),
        fe.points_in_box(-0.5, 0.5),
        fe.Box([-1.5, -10], [1.5, 10], "open"),
        lambda x: 1 - x[:, 0].abs(),
        fe.points_in_box(-3, 3),
    )
    safe = fe.solve_safety(spring, 24, dt=1.0)
    assert not safe.contains([0.0, 0.0])
    assert fe.check(safe, spring, starts=[[0.0, 0.0]]).violated.all()


def test_nor_does_it_under_a_hard_constraint():
    spring = fe.ControlProblem(
        lambda x, u, d: torch.stack([x[:, 1], -((2 * math.pi) ** 2) * x[:, 0] - 0.3 * x[:, 1] + u + d], 1),
        [-0.5, 0, 0.5],
        fe.Box([-1.5, -10], [1.5, 10], "wall"),
        0.9,
        lambda x, u: -(u**2),
        clearance=lambda x: 1 - x[:, 0].abs(),
        disturbances=[-3, 0, 3],
    )
    with contextlib.suppress(ValueError):  # to refuse is right too
        assert not fe.solve_hjb(spring, 24, dt=1.0).is_feasible([0.0, 0.0])


def test_a_longer_period_is_offered_only_as_far_as_it_survives():
    """Held for T, a full force carries the state from the middle to e^T - 1. Beyond 1 it cannot recover."""
    box = fe.Box([-3], [3], "open")
    problem = fe.SafetyProblem(lambda x, u: x + u[:, None], [-1, 1], box, lambda x: 2 - x[:, 0].abs())
    safe = fe.solve_safety(problem, 200, dt=0.3)
    assert safe.report["longest_period"] == pytest.approx(0.6)
    with pytest.raises(ValueError, match="act more often"):
        safe.filter([0.0], 1.0, dt=0.9)


def test_forgotten_disturbances_are_refused():
    with pytest.raises(ValueError, match="takes a disturbance, but none is listed"):
        fe.SafetyProblem(lambda x, u, d: x, [-1, 1], BRAKING.domain, BRAKING.clearance)


@pytest.mark.parametrize("dimension", [2, 3])
def test_a_ball_of_disturbances_is_enclosed_unasked(dimension):
    directions = torch.randn(500, dimension, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    directions /= directions.norm(dim=1, keepdim=True)
    box = fe.Box([-1] * dimension, [1] * dimension, "open")
    ball = fe.points_in_ball(1, [0] * dimension)
    problem = fe.SafetyProblem(lambda x, u, d: u + d, ball, box, lambda x: x[:, 0], ball)
    assert (directions @ problem.as_problem().disturbances.points.T).amax(1).min() >= 1 - 1e-9
    assert problem.actions.norm(dim=1).max() <= 1 + 1e-9


def test_a_check_from_outside_the_box_is_refused():
    pendulum_policy = fe.solve_hjb(fe.systems.pendulum(), 8)
    with pytest.raises(ValueError, match="outside the problem's box"):
        fe.check(pendulum_policy, fe.systems.pendulum(), starts=[[0.0, 99.0]])
    with pytest.raises(ValueError, match="outside the problem's box"):
        fe.check(fe.solve_safety(BRAKING, 8), BRAKING, starts=[[10.0, 0.0]])


def test_sliding_along_one_limit_does_not_hide_the_next():
    box = fe.Box([-1, -2], [1, 2], "limit")
    safe = fe.solve_safety(fe.SafetyProblem(lambda x, u: torch.stack([x[:, 1], u], 1), [-1, 0, 1], box), 40)
    assert safe.value([0.5, 2.0]) < -0.5  # it stops at 2.5
