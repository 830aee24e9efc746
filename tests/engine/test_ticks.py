"""Uneven axes, in every solver and file."""

import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe

CUBIC = torch.linspace(0, 1, 41, dtype=torch.float64) ** 3
BOX = fe.Box([0, -1, 0], [1, 1, 2], ["wall", "periodic", "wall"], integer=[2])


def drawn(box, count=500):
    return box.sample(count, torch.Generator().manual_seed(0))


def graded(low, high, count):
    shares = torch.linspace(-1.5, 1.5, count + 1, dtype=torch.float64).sinh() / math.sinh(1.5)
    return (low + high + (high - low) * shares) / 2


def test_one_axis_is_read_as_numpy_interpolates(tuned):
    box = fe.Box([0], [1], "wall")
    mesh = fe.KuhnMesh(box, [CUBIC], **tuned)
    x = 1.2 * drawn(box) ** 4 - 0.01
    found = mesh.interpolate(CUBIC.sqrt().to(mesh.device), x.to(mesh.device))
    np.testing.assert_allclose(found.cpu(), np.interp(x[:, 0], CUBIC, CUBIC.sqrt()), atol=1e-12)


def test_the_corners_of_a_point_average_to_it_and_a_periodic_axis_wraps():
    mesh = fe.KuhnMesh(BOX, [CUBIC, [-1, -0.2, 0, 0.1, 1]])
    x = drawn(BOX)
    vertices, weights = mesh.corners(x + torch.tensor([0, 4, 0]))
    offsets = BOX.displacement(x.repeat_interleave(4, 0), mesh.states(vertices).flatten(0, 1)).view(-1, 4, 3)
    assert mesh.shape == [41, 4, 3]
    assert (weights >= 0).all()
    assert (offsets * weights[..., None]).sum(1).abs().max() < 1e-12


@pytest.mark.parametrize("form", [np.array, list, torch.Tensor.float], ids=["numpy", "list", "float32"])
def test_even_ticks_are_the_count(form):
    problem = fe.systems.pendulum()
    ticks = torch.linspace(problem.domain.low[1], problem.domain.high[1], 17, dtype=torch.float64)
    given = form(ticks.tolist() if form is list else ticks.numpy() if form is np.array else ticks)
    assert torch.equal(fe.solve_hjb(problem, [16, given]).values, fe.solve_hjb(problem, 16).values)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ([[0, 0.6, 0.5, 1], 4], "must rise, but 0.5 follows 0.6"),
        ([[0, 0.5, 0.5, 1], 4], "must rise"),
        ([[0, 0.5], 4], "begin and end on the faces"),
        ([[0, math.nan, 1], 4], "ticks of axis 0"),
        ([[[0, 1]], 4], "list of numbers"),
        ([[], 4], "ticks of axis 0"),
        ([4, 4, [0, 2]], "a tick on each whole number"),
        ([4, 4, 4, 4], "for each of the 2 axes"),
    ],
)
def test_bad_ticks_are_refused(cells, reason):
    with pytest.raises(ValueError, match=reason):
        fe.KuhnMesh(BOX, cells)


@pytest.mark.parametrize("cells", [[CUBIC], CUBIC], ids=["an entry", "alone"])
def test_a_cake_is_eaten_better_on_ticks_that_crowd_where_the_value_bends(cells, device):
    cake = fe.System(
        lambda x, u: (x - u[:, None], u.sqrt(), False),
        fe.Interval(0, lambda x: x[:, 0]),
        fe.Box([0], [1], "wall"),
        0.9,
    )
    x = torch.tensor([[0.01], [0.1], [1]], dtype=torch.float64)
    uneven, even = (fe.solve_dp(cake, each, device=device).cpu() for each in (cells, 40))
    errors = [(policy.value(x) / (x[:, 0] / 0.19).sqrt() - 1).abs().max() for policy in (uneven, even)]
    assert errors[0] < 0.05 < 0.3 < errors[1]
    torch.testing.assert_close(uneven.gradient(x[:2]), 0.5 / (0.19 * x[:2]).sqrt(), rtol=0.05, atol=0)


def test_noise_diffuses_at_its_own_rate_across_uneven_cells():
    problem = fe.ControlProblem(
        lambda x, u: 0 * x,
        [0],
        fe.Box([-1], [1], "exit"),
        1,
        lambda x, u: -1,
        noise=lambda x, u: 1 + 0 * x[:, :, None],
    )
    x = torch.linspace(-0.9, 0.9, 19, dtype=torch.float64)
    values = fe.solve_hjb(problem, [2 * CUBIC ** (2 / 3) - 1]).value(x[:, None])
    torch.testing.assert_close(values, x**2 - 1, rtol=0, atol=0.02)


@pytest.mark.parametrize("options", [{}, {"max_vertices": 3000}, {"horizon": 30}], ids=str)
def test_an_equation_on_ticks_has_the_values_of_a_fine_even_mesh_and_saves(options, tmp_path):
    problem = fe.systems.pendulum()
    ticks = [
        graded(axis.low, axis.high, 16 if "max_vertices" in options else 96) for axis in problem.domain.axes
    ]
    policy = fe.solve_hjb(problem, ticks, **options)
    x = 0.6 * drawn(problem.domain)
    fine = fe.solve_hjb(problem, 200).value(x)
    assert (policy.value(x) - fine).abs().mean() < 0.03 * (fine.max() - fine.min())
    policy.save(tmp_path / "policy")
    assert torch.equal(fe.load(tmp_path / "policy").q_values(x), policy.q_values(x))


def test_a_safe_set_on_ticks_is_inside_the_braking_distance_and_saves(tmp_path):
    problem = fe.SafetyProblem(
        lambda x, u: torch.stack([x[:, 1], u], 1),
        [-1, 1],
        fe.Box([-1.3, -2.5], [1.3, 2.5], "open"),
        lambda x: 1 - x[:, 0].abs(),
    )
    fe.solve_safety(problem, [graded(-1.3, 1.3, 64), graded(-2.5, 2.5, 64)]).save(tmp_path / "safe")
    x = drawn(problem.domain, 20_000)
    is_safe = ((x[:, 0] + x[:, 1] * x[:, 1].abs() / 2).abs() <= 1) & (x[:, 0].abs() <= 1)
    accepted = fe.load(tmp_path / "safe").contains(x)
    assert not (accepted & ~is_safe).any()
    assert accepted.sum() > 0.9 * is_safe.sum()


def test_a_learner_on_ticks_learns_saves_and_refines(tmp_path):
    problem = fe.systems.line()
    ticks = torch.lerp(problem.domain.low, problem.domain.high, CUBIC ** (1 / 2))
    learner = fe.FERL(problem.domain, problem.actions, gamma=problem.gamma, cells=[ticks])
    policy = fe.learn_ferl(problem, total_steps=40_000, learner=learner, seed=0)
    x = drawn(problem.domain)
    exact = fe.solve_hjb(problem, 1000).value(x)
    assert (policy.value(x) - exact).abs().mean() < 0.01 * exact.abs().mean()
    learner.save(tmp_path / "learner")
    torch.testing.assert_close(fe.FERL.load(tmp_path / "learner").refine().mesh.ticks[0][::2], ticks)


def test_given_ticks_stay_where_they_are_beside_a_set_point():
    problem = fe.ControlProblem(
        lambda x, u: u,
        fe.Interval([-1, -1], [1, 1]),
        fe.Box([0, 0], [1, 1], "wall"),
        1,
        lambda x, u: -((x - 0.33) ** 2 + u**2).sum(1),
    )
    given, counted = fe.solve_hjb(problem, [[0, 0.25, 0.5, 0.75, 1], 4]).mesh.ticks
    assert given.tolist() == [0, 0.25, 0.5, 0.75, 1]
    assert counted[1].item() == pytest.approx(0.33)


def test_the_published_methods_need_even_cells():
    problem = fe.systems.line()
    ticks = torch.lerp(problem.domain.low, problem.domain.high, CUBIC)
    with pytest.raises(ValueError, match="needs even cells"):
        fe.solve_hjb(problem, [ticks], method="paper")
    with pytest.raises(ValueError, match="needs even cells"):
        fe.learn_ferl(problem, [ticks], 100, method="paper")


def test_a_linear_law_takes_over_between_ticks(device):
    box = fe.Box([-1], [1], "limit")
    problem = fe.ControlProblem(
        lambda x, u: x + u[:, None], fe.Interval(-3, 3), box, 1, lambda x, u: -(x[:, 0] ** 2) - u**2
    )
    policy = fe.solve_hjb(problem, [[-1, -0.3, 0, 0.5, 1]], device=device)
    assert policy.act([0.1]).item() == pytest.approx(-0.1 * (1 + math.sqrt(2)), rel=1e-6)
