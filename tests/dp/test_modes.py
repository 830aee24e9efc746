"""Whole-number axes and time in `solve_hjb`, against fine tables and closed forms."""

import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe


def still(x):
    return torch.zeros_like(x[:, 0])


def test_a_thermostat_pays_for_each_switch(device):
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([0.3 * (12 - x[:, 0]) + 5 * x[:, 1], still(x)], 1),
        [0.0, 1.0],
        fe.Box([14, 0], [26, 1], "wall", integer=[1]),
        discount_rate=0.2,
        running_reward=lambda x, u: -((x[:, 0] - 20) ** 2),
        switch=lambda x, u: (torch.stack([x[:, 0], u], 1), -1.5 * (u != x[:, 1])),
    )
    grid = np.linspace(14, 26, 4001)
    dt = 0.01
    values = np.zeros((2, len(grid)))
    moved = [grid + dt * (0.3 * (12 - grid) + 5 * on) for on in (0, 1)]
    for _ in range(5000):
        held = [
            math.exp(-0.2 * dt) * np.interp(y, grid, v) - dt * ((y + grid) / 2 - 20) ** 2
            for y, v in zip(moved, values, strict=True)
        ]
        values = np.maximum(held, np.array(held[::-1]) - 1.5)
    policy = fe.solve_hjb(problem, 600, device=device)
    result = fe.check(policy, problem, starts=[[17, 0], [20, 1], [23, 1]])
    exact = [values[0, 1000], values[1, 2000], values[1, 3000]]
    assert result.promised.tolist() == pytest.approx(exact, rel=0.01)
    assert result.earned.tolist() == pytest.approx(exact, rel=0.01)


def test_income_jumps_between_two_levels():
    def flip(x, u):
        return torch.stack([x[:, 0], 1 - x[:, 1]], 1), 0.6 - 0.3 * x[:, 1]

    problem = fe.ControlProblem(
        lambda x, u: torch.stack([0.03 * x[:, 0] + 0.5 + x[:, 1] - u, still(x)], 1),
        fe.Interval(0.1, 3),
        fe.Box([0, 0], [8, 1], [("limit", "wall"), "wall"], integer=[1]),
        discount_rate=0.1,
        running_reward=lambda x, u: u.log(),
        jumps=flip,
    )
    # Upwind differences (Achdou, Han, Lasry, Lions and Moll 2022).
    assets = np.linspace(0, 8, 401)
    incomes = 0.03 * assets + np.array([[0.5], [1.5]])
    values = np.log(incomes + 0.07 * assets) / 0.1
    for _ in range(12000):
        slopes = np.diff(values) / 0.02
        spent = np.clip(1 / slopes, 0.1, 3)
        gains = np.log(incomes)
        for side, way in ((np.s_[:, :-1], 1), (np.s_[:, 1:], -1)):
            drift = incomes[side] - spent
            gains[side] = np.maximum(
                gains[side], np.where(way * drift > 0, np.log(spent) + slopes * drift, -np.inf)
            )
        values += 0.008 * (gains + np.array([[0.6], [0.3]]) * (values[::-1] - values) - 0.1 * values)
    policy = fe.solve_hjb(problem, 200)
    starts = [[0, 0], [1, 0], [4, 1]]
    exact = [values[0, 0], values[0, 50], values[1, 200]]
    assert policy.value(starts).tolist() == pytest.approx(exact, abs=0.03)
    result = fe.check(policy, problem, starts=starts)
    assert result.gap < 4 * result.standard_error + 0.02
    assert not result.violated.any()


def test_a_queue_in_continuous_time_is_solved_exactly():
    def arrive_or_leave(x, u):
        return torch.stack([x + 1, x - 1], 1), torch.stack([torch.full_like(u, 0.8), u], 1)

    box = fe.Box([0], [9], "wall", integer=[0])
    problem = fe.ControlProblem(
        lambda x, u: 0 * x,
        [0.5, 2.0],
        box,
        discount_rate=0.1,
        running_reward=lambda x, u: -x[:, 0] - u**2,
        jumps=arrive_or_leave,
    )
    lengths = np.arange(10)
    values = np.zeros(10)
    for _ in range(2000):
        up, down = values[(lengths + 1).clip(max=9)], values[(lengths - 1).clip(min=0)]
        values = np.max([(0.8 * up + u * down - lengths - u**2) / (0.9 + u) for u in (0.5, 2)], 0)
    assert fe.solve_hjb(problem, tol=1e-8).value(lengths[:, None]).tolist() == pytest.approx(values, abs=1e-7)


@pytest.mark.parametrize("spread", [0, 0.4])
def test_a_moving_set_point_is_tracked(spread):
    from scipy.integrate import solve_ivp

    problem = fe.ControlProblem(
        lambda t, x, u: (u + 0.5 * t.cos())[:, None],
        fe.Interval(-4, 4),
        fe.Box([-3], [3.2], "wall"),
        1,
        lambda x, u, t: -4 * (x[:, 0] - (2 * t).sin()) ** 2 - u**2,
        noise=(lambda x, u: torch.full_like(x, spread)[..., None]) if spread else None,
    )

    def riccati(t, cost):  # p x^2 + 2 q x + r
        p, q, _ = cost
        target = math.sin(2 * t)
        push = 0.5 * math.cos(t)
        return [
            p * p - 4,
            p * q + 4 * target - p * push,
            q * q - 4 * target**2 - 2 * q * push - spread**2 * p,
        ]

    p, q, r = solve_ivp(riccati, [3, 0], [0, 0, 0], rtol=1e-9).y[:, -1]
    result = fe.check(fe.solve_hjb(problem, 200, horizon=3), problem, starts=[[1.5]])
    assert [float(result.promised), float(result.earned)] == pytest.approx(
        [-(2.25 * p + 3 * q + r)] * 2, rel=0.02
    )


def test_a_door_opens_and_a_ban_ends_at_their_times():
    problem = fe.ControlProblem(
        lambda x, u: u[:, None],
        [0.0, 1.0],
        fe.Box([0], [4], "wall"),
        1,
        lambda x, u: x[:, 0],
        clearance=lambda x, t: 1 + 9 * (t > 3) - x[:, 0],
        allowed=lambda x, t: torch.stack([t >= 0, t >= 1], 1),
    )
    # Wait until 1, walk to the door by 2, wait until 3 and walk on: 0 + 1/2 + 1 + 4.
    result = fe.check(fe.solve_hjb(problem, 160, horizon=5), problem, starts=[[0.0]])
    assert float(result.earned) == pytest.approx(5.5, rel=0.02)
    assert not result.violated.any()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"running_reward": lambda x, u, t: t}, {}, "needs a horizon"),
        ({"running_reward": lambda x, u, t: t}, {"horizon": 1, "method": "paper"}, "dependence on t"),
        ({"clearance": lambda x: x[:, 0]}, {"max_vertices": 99}, "limits"),
        ({"clearance": lambda x: x[:, 0], "noise": lambda x, u: x[..., None]}, {}, "noise"),
        ({"domain": fe.Box([0], [3], "exit", integer=[0])}, {}, "switch="),
        ({"switch": lambda x, u: x}, {}, "switch must return"),
        ({"jumps": lambda x, u: (x, -1.0)}, {}, "negative rate"),
    ],
)
def test_what_cannot_be_honoured_is_refused(changes, options, message):
    with pytest.raises(ValueError, match=message):
        fe.solve_hjb(fe.systems.line().replace(**changes), 8, **options)


def test_a_jump_whose_rate_is_minus_zero_never_comes():
    box = fe.Box([-1], [1], "wall")
    problem = fe.ControlProblem(lambda x, u: 0 * x, [-1.0], box, 0.5, jumps=lambda x, u: (-x, 0 * u))
    assert (fe.rollout(lambda x: -1 + 0 * x[:, 0], problem.simulator(0.1), [[0.5]], 5).states == 0.5).all()
