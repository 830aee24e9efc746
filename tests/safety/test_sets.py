"""Safe sets against closed forms."""

import math

import games
import pytest
import torch

import torchrl_fe as fe


def drawn(problem, count=100_000):
    return problem.domain.sample(count, torch.Generator().manual_seed(0))


def percent(flags):
    return 100 * float(flags.double().mean())


@pytest.mark.parametrize(
    ("game", "cells", "misclassified", "wrongly_safe"),
    [
        (games.braking, 64, 0.03, 0.015),
        (games.rotation, 64, 0.04, 0.005),
        (games.chauffeur, 64, 0.1, 0.005),
        (games.reach_avoid, 48, 1.2, 0.005),
    ],
)
def test_the_share_of_the_box_that_is_wrong(game, cells, misclassified, wrongly_safe, device):
    problem, horizon, exact = game()
    safe = fe.solve_safety(problem, cells, horizon, device=device)
    x = drawn(problem)
    is_safe, is_called_safe = exact(x) >= 0, safe.value(x).cpu() >= 0
    assert percent(is_safe != is_called_safe) < misclassified
    assert percent(is_called_safe & ~is_safe) < wrongly_safe
    assert is_safe[safe.contains(x).cpu()].all()


def test_the_value_is_the_clearance_that_can_be_kept():
    problem, _, exact = games.braking()
    x = drawn(problem, 2000)
    x = x[exact(x) > -1.5]  # deeper values are cut off
    assert (fe.solve_safety(problem, 64).value(x) - exact(x)).abs().mean() < 0.002


@pytest.mark.parametrize(("face", "edge"), [("open", 1.2), ("wall", 1.07)])
@pytest.mark.parametrize("horizon", [None, 9])
def test_a_system_that_tips_over_errs_on_the_side_of_caution(face, edge, horizon):
    """x' = x + u with |u| <= 0.5 can be held just where |x| <= 0.5. A wall makes the failure shallow."""
    box = fe.Box([-edge], [edge], face)
    problem = fe.SafetyProblem(lambda x, u: x + u[:, None], [-0.5, 0, 0.5], box, lambda x: 1 - x[:, 0].abs())
    x = drawn(problem, 5000)
    called_safe = x[fe.solve_safety(problem, 151, horizon).value(x) >= 0]
    assert 0.46 < called_safe.abs().max() <= 0.501


@pytest.mark.parametrize(("face", "edge"), [("open", 1.2), ("wall", 1.1)])
def test_an_upright_pendulum_is_held_within_its_separatrices(face, edge):
    problem = fe.SafetyProblem(
        lambda x, u: torch.stack([x[:, 1], x[:, 0].sin() + u], 1),
        fe.Interval(-0.5, 0.5),
        fe.Box([-edge, -1.5], [edge, 1.5], [face, "open"]),
        lambda x: 1 - x[:, 0].abs(),
    )

    def fastest(angle):
        saddle = math.pi / 6
        energy = math.cos(saddle) + saddle / 2 - angle.cos() - angle / 2
        return (2 * energy).clamp(min=0).sqrt() * (saddle - angle).sign()

    x = drawn(problem, 20_000)
    angle, speed = x.T
    is_safe = (speed <= fastest(angle)) & (-speed <= fastest(-angle)) & (angle.abs() <= 1)
    is_contained = fe.solve_safety(problem, 100).contains(x)
    assert is_safe[is_contained].all()
    assert is_contained[is_safe].double().mean() > 0.85


def test_a_target_alone_is_reached_in_the_time_that_is_left():
    problem = fe.SafetyProblem(
        lambda x, u, d: (u + d)[:, None],
        [-1, 0, 1],
        fe.Box([-3], [3.3], "open"),
        disturbances=fe.points_in_box(-0.25, 0.25),
        target=lambda x: 0.4 - x[:, 0].abs(),
    )
    safe = fe.solve_safety(problem, 200, 2)
    for t, edge in [(0, 1.9), (1, 1.15)]:
        assert safe.value([[edge], [-edge]], t).tolist() == pytest.approx([0, 0], abs=0.01)
    assert fe.solve_safety(problem, 200).contains([[-2.9], [3.2]]).all()


def test_an_obstacle_may_move():
    """A wall at 2 t - 1 chases a runner of speed 1, who escapes until t = 2 from x >= 1 + t."""
    box = fe.Box([-2], [5], "open")
    problem = fe.SafetyProblem(lambda x, u: u[:, None], [-1, 1], box, lambda x, t: x[:, 0] - 2 * t + 1)
    safe = fe.solve_safety(problem, 70, 2)
    assert safe.value([[1], [2], [1.5]], [0, 1, 0]).tolist() == pytest.approx([0, 0, 0.5], abs=1e-6)
    with pytest.raises(ValueError, match="clearance takes the time t, which needs a horizon"):
        fe.solve_safety(problem, 70)


def test_a_limit_is_a_failure():
    problem, _, exact = games.braking()
    fenced = problem.replace(domain=fe.Box([-1, -2], [1, 2], ["limit", "open"]), clearance=None)
    x = drawn(fenced)
    assert percent((fe.solve_safety(fenced, 64).value(x) >= 0) != (exact(x) >= 0)) < 0.1


def test_the_tuned_kernels_agree_with_the_reference(tuned):
    found, expected = (
        fe.solve_safety(fe.systems.air3d(), 5, 1, **options).values
        for options in (tuned, {"backend": "torch"})
    )
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("horizon", [None, 2])
def test_a_checkpoint_is_resumed(horizon, tmp_path):
    first, second = (
        fe.solve_safety(fe.systems.braking(), 16, horizon, checkpoint=fe.Checkpoint(tmp_path / "kept", 0))
        for _ in range(2)
    )
    assert "resumed_from" in second.report
    assert torch.equal(first.values, second.values)


def test_the_lists_hold_the_centre_and_the_extremes():
    assert fe.points_in_box([0, -1], [2, 1]).tolist() == [[1, 0], [0, -1], [0, 1], [2, -1], [2, 1]]
    ball = fe.points_in_ball(2, [1, 1, 1], enclosing=True)
    assert ball[0].tolist() == [1, 1, 1]
    ways = torch.nn.functional.normalize(torch.randn(999, 3, generator=torch.Generator().manual_seed(0)))
    assert 1.995 < (ways.double() @ (ball - 1).T).amax(1).min() < 2.05


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clearance": lambda x: x[:, 0].abs() < 1}, "clearance returned booleans.*signed distance"),
        ({"target": lambda x: x[:, 0] > 0}, "target returned booleans"),
        ({"clearance": lambda x: (x[:, 0] < 1).double()}, "only two values"),
        ({"clearance": None}, "give a clearance to keep, a target"),
        ({"domain": fe.Box([0, 0], [1, 1], "exit")}, "neither safe nor unsafe"),
        ({"dynamics": lambda x, u: x}, "dynamics must take the disturbance"),
    ],
)
def test_what_cannot_be_solved_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        fe.solve_safety(fe.systems.braking().replace(**changes), 8)


def test_an_obstacle_is_not_stepped_over_however_fast_or_thin():
    lane = fe.Box([0], [10], "wall")
    swept = fe.SafetyProblem(
        lambda x, u: u[:, None], [-0.3, 0.3], lane, lambda x, t: (x[:, 0] + 3 - 10 * t).abs() - 0.5
    )
    assert (fe.solve_safety(swept, 50, 2).value(drawn(swept, 999)) < 0).all()
    river = fe.Box([0], [10], "open")
    weir = fe.SafetyProblem(lambda x, u: u[:, None], [0.9, 1], river, lambda x: (x[:, 0] - 8.03).abs() - 0.1)
    assert (fe.solve_safety(weir, 50).value(0.75 * drawn(weir, 999)) < 0).all()


def test_a_slow_drift_is_not_taken_for_rest():
    def warming(x, u):
        return torch.stack([u, (95 - x[:, 1]) / 1000], 1)

    problem = fe.SafetyProblem(
        warming, [-1, 1], fe.Box([0, 20], [1, 100], ["wall", "open"]), lambda x: 80 - x[:, 1]
    )
    with pytest.raises(fe.NotConverged, match="part of the system is slow"):
        fe.solve_safety(problem, 16, max_sweeps=64)
    assert not fe.solve_safety(problem, 16, dt=20).contains(drawn(problem, 999)).any()


def test_limits_in_any_units_keep_the_same_set():
    def kept(unit):
        box = fe.Box([-unit, -2], [unit, 2], "limit")
        problem = fe.SafetyProblem(lambda x, u: torch.stack([unit * x[:, 1], u], 1), [-1, 0, 1], box)
        return percent(fe.solve_safety(problem, 40).contains(drawn(problem, 9999)))

    assert kept(0.001) == pytest.approx(kept(1), abs=0.5)
    assert kept(1) == pytest.approx(100 * 2 / 3, abs=5)
