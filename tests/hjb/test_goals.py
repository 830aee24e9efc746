"""Small goals and targets, on many meshes: these faults hid between the meshes that were tried."""

import itertools
import math

import numpy as np
import problems
import pytest
import torch

import torchrl_fe as fe


def meshes(count, low, high):
    """Seeded cell counts, offsets of the box, and discounts."""
    random = np.random.default_rng(15)
    return [
        (int(random.integers(low, high)), random.uniform(-0.3, 0.3), (0.9, 0.99, 1)[n % 3])
        for n in range(count)
    ]


def band(offset=0.0, gamma=0.9, radius=0.1, actions=(-1, 0, 1)):
    box = fe.Box([offset - 4], [offset + 4], "wall")
    return fe.ControlProblem(
        lambda x, u: u[:, None], actions, box, gamma, lambda x, u: -(x[:, 0].abs() > radius).double()
    )


@pytest.mark.parametrize(("cells", "offset", "gamma"), [(40, 0, 0.9), *meshes(18, 41, 140)])
def test_a_goal_a_cell_wide_is_valued_and_reached(cells, offset, gamma):
    policy = fe.solve_hjb(band(offset, gamma), cells)
    exact = -0.9 if gamma == 1 else (1 - gamma**0.9) / math.log(gamma)
    assert policy.value([1.0]).item() == pytest.approx(exact, abs=0.03)
    x = torch.linspace(0.101, 3.5, 300)[:, None]
    assert (policy.act(x) == -1).all()
    assert (policy.act(-x) == 1).all()


@pytest.mark.parametrize(("cells", "offset", "gamma"), [(64, 0, 0.9), *meshes(3, 50, 80)])
def test_every_start_reaches_a_goal_in_the_plane(cells, offset, gamma):
    problem = fe.ControlProblem(
        lambda x, u: u,
        list(itertools.product([-1.0, 0, 1], repeat=2)),
        fe.Box([offset - 4, -4], [offset + 4, 4], "wall"),
        gamma,
        lambda x, u: -(x.norm(dim=1) > 0.125).double(),
    )
    run = fe.rollout(
        fe.solve_hjb(problem, cells),
        problem.simulator(0.02, 1),
        problems.uniform([-3] * 2, [3] * 2, 100),
        220,
    )
    assert run.states[:, -1].norm(dim=1).max() <= 0.125


def test_a_goal_is_reached_before_a_horizon_too():
    assert fe.solve_hjb(band(0.03, 1), 50, horizon=3).value([1.0]).item() == pytest.approx(-0.9, abs=0.05)


def test_a_goal_between_the_vertices_is_refused_or_found_by_choosing_the_cells():
    with pytest.raises(ValueError, match="cannot see the goal"):
        fe.solve_hjb(band(0.05, radius=0.01), 40)
    policy = fe.solve_hjb(band(0.05, radius=0.01).replace(starts=[[1.0]]), accuracy=0.05)
    assert policy.value([1.0]).item() == pytest.approx((1 - 0.9**0.99) / math.log(0.9), abs=0.03)


@pytest.mark.parametrize(("cells", "offset", "gamma"), [(128, 0, 0.9), *meshes(3, 70, 128)])
def test_hardly_a_start_stalls_beside_a_small_target(cells, offset, gamma):
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], u], 1),
        [-1, 0, 1],
        fe.Box([offset - 3, -3], [offset + 3, 3], "wall"),
        gamma,
        lambda x, u: -1,
        is_terminal=lambda x: x.norm(dim=1) <= 0.05,
    )
    starts = problems.uniform([-1.2] * 2, [1.2] * 2, 200)
    run = fe.rollout(fe.solve_hjb(problem, cells), problem.simulator(0.01, 1), starts, 900)
    assert (~run.terminated).sum() <= 1
