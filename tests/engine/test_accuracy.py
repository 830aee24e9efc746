"""What the solvers choose without `cells`, and what they say of it."""

import itertools
import math
import time

import numpy as np
import pytest
import regulators
import torch
from exam.marking import mark_seed
from exam.programs.continuous import bermudan_put, crra_savings

import torchrl_fe as fe
from torchrl_fe.methods.on_mesh import mesh_choice
from torchrl_fe.methods.on_mesh.repair import Unrepaired


def put(**options):
    """At the money, for three months. A binomial tree gives 2.50."""
    rate, sigma, dt = 0.05, 0.15, 0.25 / 63
    system = fe.System(
        lambda x, u, w: (x * w.exp()[:, None], u * (100 - x[:, 0]), u > 0),
        [0, 1],
        fe.Box([0], [400], "wall"),
        discount_rate=rate * dt,
        shocks=fe.Shocks.gaussian((rate - sigma**2 / 2) * dt, sigma * dt**0.5),
    )
    return fe.solve_dp(system, horizon=63, final_reward=lambda x: (100 - x[:, 0]).clamp(min=0), **options)


def test_the_ticks_of_a_put_crowd_at_its_strike():
    policy = put()
    assert policy.report["accuracy_reached"]
    assert policy.value([100.0], t=0).item() == pytest.approx(2.50, rel=0.01)
    (ticks,) = policy.mesh.ticks
    assert ((ticks - 100).abs() < 20).double().mean() > 0.3


@pytest.mark.parametrize(("family", "seed"), [(bermudan_put, 8), (crra_savings, 9), (crra_savings, 15)])
def test_seeds_of_the_exam_that_even_cells_fail(family, seed):
    passed, detail = mark_seed(family, seed)
    assert passed, detail


def test_the_default_does_not_hang_on_the_clock(monkeypatch):
    policy = put()
    hours = itertools.count(step=3600.0)
    monkeypatch.setattr(time, "perf_counter", lambda: next(hours))
    assert torch.equal(put().values, policy.values)
    assert put(seconds=8).mesh.size < policy.mesh.size


def test_the_ticks_repeat_a_solve():
    policy = put()
    assert torch.equal(put(cells=policy.mesh.ticks).values, policy.values)


def test_a_good_controller_is_told_apart_from_its_poor_promise(monkeypatch, caplog):
    monkeypatch.setattr(mesh_choice, "_WORK", 1e8)
    box = fe.Box([-6, -6], [6, 6], "wall")
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], u], 1),
        fe.Interval(-9, 9),
        box,
        1,
        lambda x, u: -x.square().sum(1) - u**2,
        starts=[[0.5, 0.0]],
    )
    policy = fe.solve_hjb(problem, horizon=8)
    best = 0.25 * math.sqrt(3)
    report = policy.report
    loss, off = -report["check"]["earned"] / best - 1, -policy.value([0.5, 0]).item() / best - 1
    assert loss < 0.01 < 0.03 < off
    assert report["controller_error"] < 0.03 < report["promise_error"]
    assert not report["accuracy_reached"]
    assert report["accuracy"] in caplog.text


def test_an_empty_feasible_set_is_never_accurate():
    sinking = fe.System(lambda x, u: (x - 0.3, u, False), [0, 1], fe.Box([0], [1], "limit"), 0.9)
    report = fe.solve_dp(sinking).report
    assert not report["accuracy_reached"]
    assert report["controller_error"] is None
    assert "no way was found" in report["accuracy"]


def test_limits_that_only_the_linear_law_is_trusted_with_are_said_to_be_so(monkeypatch):
    monkeypatch.setattr(mesh_choice, "first_layout", lambda *_: [6] * 4)
    report = fe.solve_hjb(regulators.cart_pole("limit").problem, seconds=1e-3).report
    assert "only the states from which the linear law" in report["accuracy"]


def test_an_offset_in_the_rewards_does_not_end_a_check_early():
    def problem(offset):
        return fe.ControlProblem(
            lambda x, u: -0.2 * x,
            [0],
            fe.Box([0], [1], "wall"),
            0.98,
            lambda x, u: offset + x[:, 0],
            starts=[[1.0]],
        )

    earned = fe.check(fe.solve_hjb(problem(100), 50), problem(100), dt=0.02).earned.item()
    rate = -math.log(0.98)
    assert earned - 100 / rate == pytest.approx(1 / (0.2 + rate), rel=0.01)


def test_a_start_with_no_way_is_named():
    def step(x, u):
        return 1.5 * x + u[:, None], -(x[:, 0] ** 2), False

    system = fe.System(
        step, np.linspace(-0.25, 0.25, 5), fe.Box([-1], [1], "limit"), 0.9, starts=[[0.2], [0.9]]
    )
    report = fe.solve_dp(system, seconds=1e-3).report
    assert "from 1 of the starts" in report["accuracy"]


def test_a_finer_mesh_that_fails_leaves_the_one_before(monkeypatch):
    from torchrl_fe.methods.dp import solver

    surviving = solver.surviving_policy
    calls = itertools.count()

    def only_once(*arguments):
        if next(calls):
            raise Unrepaired
        return surviving(*arguments)

    monkeypatch.setattr(solver, "surviving_policy", only_once)
    report = put().report
    assert "a finer mesh failed" in report["accuracy"]
    assert not report["accuracy_reached"]
