"""The filter, in closed loop and wherever it is shipped."""

import math
from functools import cache

import games
import numpy as np
import pytest
import torch

import torchrl_fe as fe

BRAKING = fe.systems.braking()
STATES = BRAKING.domain.sample(2000, torch.Generator().manual_seed(0))


@cache
def brakes(horizon=None):
    return fe.solve_safety(BRAKING, 48, horizon)


@cache
def racer():
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], u], 1),
        [-1, 0.3, 1],
        fe.Box([-1.5, -2], [1.5, 2], "wall"),
        0.5,
        lambda x, u: x[:, 0],
    )
    return fe.solve_hjb(problem, 16)


def air3d():
    problem = fe.systems.air3d()
    return problem, None, fe.solve_safety(problem, [70, 54, 70], 5).value


@pytest.mark.parametrize(
    ("game", "cells"), [(games.braking, 64), (games.chauffeur, 64), (air3d, [40, 31, 40])]
)
def test_no_hostile_controller_breaks_the_clearance_from_a_contained_start(game, cells):
    problem, _, exact = game()
    safe = fe.solve_safety(problem, cells)
    x = problem.domain.sample(40_000, torch.Generator().manual_seed(1))
    is_contained = safe.contains(x)
    assert is_contained[exact(x) >= 0].double().mean() >= 0.95
    hostile = safe.guard(lambda x: safe.actions[safe.q_values(x).argmin(1)])
    result = fe.check(hostile, problem, starts=x[is_contained][:10_000])
    assert len(result.starts) == 10_000
    assert not result.violated.any()
    assert result.earned.min() < 2 * safe.report["margin"]  # the attack does come close


def test_the_attack_finds_a_disturbance_that_the_set_was_not_solved_for():
    result = fe.check(brakes().guard(racer()), fe.systems.braking(push=0.6))
    assert result.violated.double().mean() > 0.1
    assert f"{int(result.violated.sum())} of 512 start(s) break" in str(result)


@pytest.mark.parametrize("share", [0.2, 1, 3])
def test_a_proposal_passes_just_where_holding_it_is_safe(share):
    safe, exact = brakes(), games.braking()[2]
    dt = share * safe.report["dt"]
    x = STATES[safe.contains(STATES)]
    proposed = torch.linspace(-1, 1, len(x), dtype=torch.float64)

    def value_after(time):
        pushes = (
            torch.stack([x[:, 1] * time + u * time**2 / 2, u * time], 1)
            for u in (proposed - 0.3, proposed + 0.3)
        )
        return torch.minimum(*(exact(x + push) for push in pushes))

    passes = safe.filter(x, proposed, dt=dt) == proposed
    assert (value_after(dt)[passes] > 0).all()
    assert passes[value_after(max(share, 1) * safe.report["dt"]) > 0.2].double().mean() > 0.85


def test_a_period_that_the_set_does_not_know_is_refused():
    with pytest.raises(ValueError, match="act more often, or solve with dt=9"):
        brakes().guard(racer(), dt=9)


def test_a_guarded_controller_still_reaches_the_target_in_time():
    problem, horizon, _ = games.reach_avoid()
    problem = problem.replace(actions=fe.points_in_ball(1), disturbances=fe.points_in_ball(0.3, count=8))
    guarded = fe.solve_safety(problem, 32, horizon).guard(lambda x: torch.ones_like(x) / 2)
    assert fe.check(guarded, problem).ended.all()


def test_a_network_or_numpy_function_is_guarded(device):
    network = torch.nn.Linear(2, 1, bias=False, device=device)
    torch.nn.init.constant_(network.weight, 0.25)
    safe = fe.solve_safety(BRAKING, 16, device=device)
    expected = safe.filter(STATES, STATES.sum(1) / 4)
    for controller in (network, lambda x: np.sum(x.cpu().numpy(), 1) / 4):
        torch.testing.assert_close(safe.guard(controller).act(STATES), expected, rtol=0, atol=1e-6)


def test_a_set_and_a_guarded_policy_are_saved_whole(tmp_path):
    guarded = brakes().guard(racer(), dt=2 * brakes().report["dt"])
    guarded.save(tmp_path / "guarded")
    loaded = fe.load(tmp_path / "guarded")
    assert torch.equal(loaded.act(STATES), guarded.act(STATES))
    assert torch.equal(loaded.safe.contains(STATES), brakes().contains(STATES))
    assert not torch.equal(loaded.act(STATES), racer().act(STATES))
    with pytest.raises(ValueError, match="holds your code"):
        brakes().guard(lambda x: x[:, 0]).save(tmp_path / "function")


@pytest.mark.parametrize("horizon", [None, 2])
@pytest.mark.parametrize("holds", [1, 3])
def test_onnx_filters_alike(horizon, holds, tmp_path):
    import onnxruntime

    safe, path, x = brakes(horizon), tmp_path / "filter.onnx", 1.1 * STATES
    dt, proposed = holds * safe.report["dt"], np.linspace(-1.2, 1.2, len(x))
    safe.export(path, precision="float64", dt=dt)
    inputs = {"state": x.numpy(), "proposed": proposed}
    actions, values = onnxruntime.InferenceSession(path).run(["action", "value"], inputs)
    np.testing.assert_allclose(values, safe.value(x), atol=1e-3)
    assert np.isclose(actions, safe.filter(x, proposed, dt, 0.7)).mean() > 0.995
    guarded = safe.guard(racer(), dt)
    guarded.export(path, precision="float64")
    (actions,) = onnxruntime.InferenceSession(path).run(["action"], {"state": x.numpy()})
    assert np.isclose(actions, guarded.act(x)).mean() > 0.995


@pytest.mark.parametrize("is_discrete", [False, True])
def test_a_wrapped_environment_is_driven_up_to_the_wall_and_no_further(is_discrete):
    from carts import Cart
    from gymnasium import spaces

    if is_discrete:
        cart, action = Cart(spaces.Discrete(3), [0, -1, 1].__getitem__), 2
    else:
        cart, action = Cart(spaces.Box(-1, 1, (1,)), lambda u: u[0]), np.float32([0.8])
    env = brakes().wrap(cart, dt=0.05)
    env.reset()
    steps = [env.step(action) for _ in range(100)]
    assert 0.85 < max(step[0][0] for step in steps) < 1
    assert not steps[0][4]["intervened"]
    assert any(step[4]["intervened"] for step in steps)


@pytest.mark.parametrize("cells", [60, 64, 200])
@pytest.mark.parametrize("holds", [1, 3])
@pytest.mark.parametrize("proposed", [1, -0.3, -0.8])
def test_a_system_that_tips_over_is_kept_from_its_edge(cells, holds, proposed):
    """On 60 cells the edge, x = 1, is a vertex."""
    box = fe.Box([-3], [3], "open")
    problem = fe.SafetyProblem(lambda x, u: x + u[:, None], [-1, 0, 1], box, lambda x: 2 - x[:, 0].abs())
    safe = fe.solve_safety(problem, cells)
    dt = holds * safe.report["dt"]
    x = torch.linspace(-1.2, 1.2, 2001, dtype=torch.float64)[:, None]
    x = x[safe.contains(x)]
    assert len(x) > 1400
    for _ in range(30):
        x = x * math.exp(dt) + safe.filter(x, proposed, dt)[:, None] * math.expm1(dt)
    assert x.abs().max() < 1


def test_a_proposal_is_brought_into_a_ball_of_actions():
    safe = fe.solve_safety(games.chauffeur()[0], 16)
    found = safe.filter([[0.25, -0.1]] * 2, [[0.5, -0.5], [0.2, -0.1]])
    np.testing.assert_allclose(found, [[0.125**0.5, -(0.125**0.5)], [0.2, -0.1]])


def test_a_set_that_only_avoids_does_not_count_down():
    assert brakes(2).filter([0.2, 1], 1, t=1.95) == brakes(2).filter([0.2, 1], 1) < 0


def test_the_safest_action_makes_for_a_target_with_no_horizon():
    problem = games.reach_avoid()[0].replace(actions=fe.points_in_ball(1), disturbances=[[0, 0]])
    assert fe.check(fe.solve_safety(problem, 32), problem).ended.all()
