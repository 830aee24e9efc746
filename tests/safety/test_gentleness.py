"""The filter follows the very proposal for the very period, and changes it as little as it can."""

import math
import subprocess
from functools import cache

import numpy as np
import pytest
import torch
from compiled import build, needs
from safety_plants import BRAKING, car, drawn, hardest, pendulum, robot

import torchrl_fe as fe
from torchrl_fe.laws.filter import Filter


@cache
def safe_robot():
    return fe.solve_safety(robot(), 64)


@pytest.mark.parametrize("dt", [0.125, 0.25, 0.75])
def test_a_proposal_between_the_listed_actions_is_not_let_into_an_obstacle(dt):
    result = fe.check(safe_robot().guard(lambda x: -5 * x, dt=dt), robot())
    assert not result.violated.any()
    assert result.earned.min() < 0.05


def test_the_action_is_near_the_nearest_that_is_safe():
    """From 0.33 it may come to 0.2 and a margin. The safest action would flee at full speed."""
    safe = safe_robot()
    actions, intervened = safe.filter([[0.33, 0.0], [1.0, 0.0]], [-1.0, 0.0], dt=0.25, tell=True)
    nearest = -(0.33 - 0.2 - safe.report["margin"]) / 0.25
    np.testing.assert_allclose(actions, [[nearest, 0], [-1, 0]], atol=0.03)
    assert intervened.tolist() == [True, False]


@pytest.mark.parametrize("angle", [0, 0.4])
def test_it_slides_along_a_wall(angle):
    normal = torch.tensor([math.cos(angle), math.sin(angle)], dtype=torch.float64)
    safe = fe.solve_safety(robot().replace(clearance=lambda x: 1 - x @ normal), 32)
    proposed = torch.tensor([0.8, 0.5], dtype=torch.float64)
    allowed = (0.1 - safe.report["margin"]) / 0.25  # the speed towards the wall
    nearest = proposed - (proposed @ normal - allowed) * normal
    np.testing.assert_allclose(safe.filter(0.9 * normal, proposed, dt=0.25), nearest, atol=0.04)


def crossed_by_a_disc():
    return robot().replace(clearance=lambda x, t: (x[:, 0] - 2 * torch.sin(2 * t)).hypot(x[:, 1]) - 0.4)


def test_an_obstacle_that_outruns_the_robot_does_not_hit_it_between_the_layers():
    problem = crossed_by_a_disc()
    safe = fe.solve_safety(problem, 32, 2)
    daring = safe.guard(lambda x: torch.stack([0 * x[:, 0], -x[:, 1].sign()], 1), dt=0.02)
    assert not fe.check(daring, problem).violated.any()


def test_layers_too_far_apart_for_that_are_not_read_in_between():
    with pytest.raises(ValueError, match=r"only every 0\.25"):
        fe.solve_safety(crossed_by_a_disc(), 16, 1, dt=0.25).filter([0, 1.5], [0, 0], dt=0.02)


def test_in_a_pocket_where_each_listed_action_is_too_much_a_gentler_one_is_found():
    """In a whole period the wind carries it into the near wall, and full speed into the far one."""
    corridor = fe.SafetyProblem(
        lambda x, u, d: (u + d)[:, None],
        [-1, 0, 1],
        fe.Box([-1], [1], "open"),
        lambda x: 0.2 - x[:, 0].abs(),
        [-0.1, 0, 0.1],
    )
    law = fe.solve_safety(corridor, 64, dt=0.1).free_law
    found = Filter(law, 0.5, True, False).apply(
        torch.tensor([[0.17]]), torch.ones(1, 1, dtype=torch.float64), 0.0
    )
    assert abs(0.17 + 0.5 * found.actions.item()) + 0.5 * 0.1 < 0.2


def test_to_be_brought_into_range_is_no_intervention():
    found = safe_robot().filter([1.0, 0.0], [5.0, 0.0], tell=True)
    assert found.actions.tolist() == [1, 0]
    assert not found.intervened


@pytest.mark.parametrize("period", [0.001, 0.02, 0.3])
def test_in_following_it_steps_in_within_a_cell_of_where_it_must(period):
    gaps = torch.arange(2, 60, 0.1, dtype=torch.float64)
    states = torch.stack([gaps, 25 + 0 * gaps, 25 + 0 * gaps], 1)
    actions, intervened = safe_follower().filter(states, 0.5, dt=period, tell=True)
    exact = 2 + 25 * period + 0.25 * period**2 + (25 + 0.5 * period) ** 2 / 10 - 25**2 / 12
    assert exact < gaps[~intervened][0] < exact + 2.5  # half a cell
    assert period < 0.3 or actions.diff().abs().max() < 0.5  # no jump to full braking


@cache
def safe_follower():
    problem = fe.SafetyProblem(
        lambda x, u, d: torch.stack([x[:, 2] - x[:, 1], u, d], 1),
        fe.points_in_box(-5, 2.5),
        fe.Box([0, 0, 0], [160, 36, 36], ["open", "wall", "wall"]),
        clearance=lambda x: x[:, 0] - 2,
        disturbances=fe.points_in_box(-6, 2),
    )
    return fe.solve_safety(problem, 32)


def test_a_relay_gets_only_listed_actions():
    x = drawn(BRAKING, 500)
    safe = fe.solve_safety(BRAKING, 24)
    assert set(safe.filter(x, 0.8, listed=True).tolist()) == {-1, 0, 1}
    assert set(safe.guard(lambda x: 0.8 + 0 * x[:, 0], listed=True).act(x).tolist()) == {-1, 0, 1}


def untraceable(dynamics):
    return lambda x, u, d: torch.tensor(dynamics(x, u, d).tolist(), dtype=torch.float64).view(-1, 2)


def test_dynamics_that_cannot_be_traced_are_tabulated(tmp_path):
    x = drawn(BRAKING, 500)
    safe = fe.solve_safety(BRAKING.replace(dynamics=untraceable(BRAKING.dynamics)), 16, 1)
    assert "dynamics" in safe.report["untraced"]
    safe.save(tmp_path / "safe")
    expected = fe.solve_safety(BRAKING, 16, 1).filter(x, 0.8)
    assert np.isclose(fe.load(tmp_path / "safe").filter(x, 0.8), expected).mean() > 0.99


def test_those_that_are_not_affine_either_give_only_listed_actions():
    cubic = untraceable(lambda x, u, d: BRAKING.dynamics(x, u**3, d))
    safe = fe.solve_safety(BRAKING.replace(dynamics=cubic), 16, 1)
    assert safe.report["filter"] == "gives only listed actions"
    assert safe.filter([0.0, 0.0], 0.8) == 1


def seam():
    """A pendulum must keep away from the top, which is where its angle wraps."""
    return fe.SafetyProblem(
        lambda x, u, d: torch.stack([x[:, 1], u + d - x[:, 0].sin()], 1),
        [-0.6, 0, 0.6],
        fe.Box([-math.pi, -3], [math.pi, 3], ["periodic", "open"]),
        lambda x: math.pi - 0.4 - x[:, 0].abs(),
        [-0.1, 0, 0.1],
    )


@pytest.mark.parametrize(
    ("problem", "cells", "horizon"),
    [
        (seam(), 48, None),
        (BRAKING.replace(target=lambda x: 0.3 - (x - x.new_tensor([0.5, 0])).norm(dim=1)), 48, 3),
        (
            BRAKING.replace(clearance=lambda x, t: 0.6 - (x[:, 0] - 0.5 * torch.sin(t + 0 * x[:, 0])).abs()),
            48,
            4,
        ),
        (car(), [16, 16, 6, 16], 3),
    ],
    ids=["periodic", "target", "moving walls", "car"],
)
def test_a_hostile_controller_loses_no_start(problem, cells, horizon):
    safe = fe.solve_safety(problem, cells, horizon)
    starts = hardest(safe, drawn(problem, 20_000), 300)
    assert len(starts) == 300
    hostile = safe.guard(lambda x, t: 0.9 * safe.actions[safe.q_values(x, t if horizon else 0).argmin(1)])
    result = fe.check(hostile, problem, starts=starts)
    assert not result.violated.any()
    assert not result.unfinished.any()


TELLING = """
#include <math.h>
#include <stdio.h>
#include "ctl.h"
int main(void) {
    float state[2], action, least = 1;
    int told = 0, changed = 0;
    while (fread(state, sizeof state, 1, stdin))
        for (int step = 0; step < 100; step++) {
            const float outwards = state[1] + 3 * state[0] > 0 ? 1.0f : -1.0f, proposed = 3.3f * outwards;
            int intervened;
            if (ctl_filter_and_tell(state, &proposed, &action, &intervened) != CTL_OK) return 1;
            told += intervened;
            changed += action != proposed;
            for (int part = 0; part < 20; part++) {
                state[1] += CTL_PERIOD / 20 * (9.81f * sinf(state[0]) + action + 0.5f * outwards);
                state[0] += CTL_PERIOD / 20 * state[1];
                least = fminf(least, 1 - fabsf(state[0]));
            }
        }
    printf("%g %d %d", (double)least, told, changed);
    return 0;
}
"""


@needs("cc")
def test_the_exported_c_survives_the_attack_and_tells_when_it_intervenes(tmp_path):
    problem, _ = pendulum()
    safe = fe.solve_safety(problem, 48)
    safe.export(tmp_path / "ctl.c", dt=0.02)
    (tmp_path / "main.c").write_text(TELLING)
    build(["cc", "-O2", "main.c", "ctl.c", "-lm"], tmp_path)
    starts = hardest(safe, drawn(problem, 50_000), 300).float().numpy()
    printed = subprocess.run(
        [tmp_path / "a.out"], input=starts.tobytes(), capture_output=True, check=True
    ).stdout
    least, told, changed = map(float, printed.split())
    assert least > 0
    assert 1000 < told == changed < 30_000
