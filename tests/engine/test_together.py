"""Goals, masks and refinement, together with a horizon, limits or disturbances. Each has a closed form."""

import math

import pytest
import torch

import torchrl_fe as fe

STARTS = torch.tensor([[0.25], [0.5], [0.8]], dtype=torch.float64)


def walker(faces="wall", wind=None, **options):
    """It is paid 1 on reaching x < 0.1, which takes (x - 0.1) / speed."""
    return fe.ControlProblem(
        lambda x, u, d=0: (u + d)[:, None],
        [-1.0, -0.5, 1.0],
        fe.Box([0], [1], faces),
        discount_rate=1,
        terminal_reward=lambda x: 1 + 0 * x[:, 0],
        is_terminal=lambda x: x[:, 0] < 0.1,
        disturbances=wind and [-wind, wind],
        **options,
    )


def only_slowly(x):
    return torch.tensor([False, True, True]).expand(len(x), 3)


@pytest.mark.parametrize("horizon", [None, 4])
@pytest.mark.parametrize("wind", [None, 0.2])
@pytest.mark.parametrize("feature", ["limits", "allowed", "allowed and limits", "refinement"])
def test_a_goal_is_reached_as_soon_as_it_can_be(feature, wind, horizon):
    allowed = only_slowly if "allowed" in feature else None
    problem = walker("limit" if "limits" in feature else "wall", wind, allowed=allowed)
    mesh = {"cells": 25, "max_vertices": 200} if feature == "refinement" else {"cells": 200}
    policy = fe.solve_hjb(problem, horizon=horizon, **mesh)
    speed = (0.5 if allowed else 1) - (wind or 0)
    exact = (-(STARTS[:, 0] - 0.1) / speed).exp()
    result = fe.check(policy, problem, starts=STARTS)
    torch.testing.assert_close(result.promised, exact, rtol=0.03, atol=0)
    torch.testing.assert_close(result.earned, exact, rtol=0.01, atol=0)


@pytest.mark.parametrize("options", [{"horizon": 5}, {}])
def test_a_set_point_between_vertices_costs_nothing_within_limits_that_bind(options):
    problem = fe.ControlProblem(
        lambda x, u: u[:, None],
        fe.Interval(-2, 2),
        fe.Box([0], [1], "limit"),
        1,
        lambda x, u: -((x[:, 0] - 1 / math.pi) ** 2) - u**2,
    )
    policy = fe.solve_hjb(problem, 40, **options)
    when = {"t": 0} if options else {}
    assert policy.value([1 / math.pi], **when).item() == pytest.approx(0, abs=1e-6)
    assert policy.value([0.9], **when).item() == pytest.approx(-((0.9 - 1 / math.pi) ** 2), rel=0.1)


def test_refinement_copes_with_the_time_and_a_dead_end():
    def allowed(x):
        return (x < 4).expand(-1, 2)

    problem = fe.ControlProblem(
        lambda x, u: u[:, None],
        [0.0, 1.0],
        fe.Box([0], [5], "wall"),
        1,
        lambda x, u, t: u * (1 + t),
        allowed=allowed,
    )
    policy = fe.solve_hjb(problem, 50, horizon=2, max_vertices=200)
    assert policy.value([0.5], t=0, allowed=allowed).item() == pytest.approx(4, rel=1e-3)
