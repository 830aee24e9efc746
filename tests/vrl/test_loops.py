"""Logs of control loops, scored in the true plants against the controller that made them or against LQR."""

import math
from functools import cache

import numpy as np
import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.laws.between_levels import BetweenLevels

VALVE = fe.Interval(0, 100)


def one_run(states, actions, rewards):
    return fe.Transitions(states[:-1], actions[:-1], rewards[:-1], states[1:])


def furnace(act, count, steps, seed):
    """Its temperatures and its actions `[steps, count]`, against a load that drifts and is not logged."""
    rng = np.random.default_rng(seed)
    warmth, load, rows = np.full(count, 60.0), np.zeros(count), []
    for _ in range(steps):
        u = np.clip(act(warmth), 0, 100)
        rows.append((warmth, u))
        warmth = rng.normal(warmth + 0.05 * (20 + 0.8 * (u + load) - warmth), 0.02)
        load = rng.normal(0.998 * load, 0.6)
    return np.array(rows).swapaxes(0, 1)


def pi(dither=0.0):
    total, rng = 50.0, np.random.default_rng(2)

    def act(warmth):
        nonlocal total
        total = total + 0.2 * (60 - warmth)
        return rng.normal(total + 4 * (60 - warmth), dither)

    return act


@cache
def furnace_log(dither=0.0):
    warmth, u = furnace(pi(dither), 1, 6000, 0)[..., 0]
    return one_run(warmth, u, -((warmth - 60) ** 2))


@cache
def pi_clone():
    return fe.fit_vrl(furnace_log(), actions=VALVE)


def furnace_error(act):
    return np.sqrt(np.mean((furnace(act, 40, 900, 1)[0, 300:] - 60) ** 2))


def running(policy):
    runner = policy.runner()
    return lambda *readings: runner.act(np.column_stack(readings)).cpu().numpy()


def test_a_pi_loop_against_an_unlogged_load_is_matched_and_no_more_is_claimed():
    policy = pi_clone()
    assert furnace_error(running(policy)) == pytest.approx(furnace_error(pi()), rel=0.01)
    assert policy.report["verdict"] == "unknown"
    assert "add random steps of about" in policy.report["reason"]
    assert fe.diagnose(furnace_log()).confounded
    assert math.isnan(fe.estimate_return(furnace_log(), policy=policy).mean)


def test_with_dither_the_same_loop_is_beaten(device):
    policy = fe.fit_vrl(furnace_log(2.0).to(device), actions=VALVE)
    assert policy.report["verdict"] == "better"
    assert furnace_error(running(policy)) < 0.5 * furnace_error(pi())


def test_a_clone_takes_over_from_the_action_in_force_and_then_integrates():
    runner = pi_clone().runner()
    assert runner.act([60.0], applied=37).item() == pytest.approx(37, abs=0.01)
    assert runner.act([59.0]).item() == pytest.approx(37 + 4 + 0.2, abs=0.01)
    assert runner.act([59.0], applied=10).item() == pytest.approx(10.2, abs=0.01)
    with pytest.raises(ValueError, match=r"policy\.runner"):
        pi_clone().act([60.0])
    assert fe.fit_vrl(furnace_log(), history=0).act([60.0]).shape == ()


def test_a_clones_integrator_freezes_at_a_stop():
    runner = pi_clone().runner()
    runner.act([60.0], applied=50)
    asked = runner.act([40.0])
    for _ in range(200):
        asked = runner.act([40.0], applied=asked)
    assert asked.item() == 100
    assert runner.act([60.0]).item() == pytest.approx(50, abs=0.5)


def test_without_an_interval_actions_keep_to_the_logged_range():
    data = furnace_log()
    runner = fe.fit_vrl(data).runner()
    runner.act([[60.0], [60.0]], applied=50)
    assert runner.act([[200.0], [0.0]]).tolist() == [data.actions.min(), data.actions.max()]


def tank(act, count, steps, seed):
    """Its levels, its set points and its actions. The set point steps now and then."""
    rng = np.random.default_rng(seed)
    level, wanted, rows = np.full(count, 50.0), np.full(count, 50.0), []
    for _ in range(steps):
        u = np.clip(act(level, wanted), 0, 100)
        rows.append((level, wanted, u))
        level = rng.normal(level + 0.1 * (u - level), 0.05)
        wanted = np.where(rng.random(count) < 0.01, rng.uniform(30, 70, count), wanted)
    return np.array(rows).swapaxes(0, 1)


def slow_pi():
    total = 50.0

    def act(level, wanted):
        nonlocal total
        total = total + 0.1 * (wanted - level)
        return total + 0.5 * (wanted - level)

    return act


@cache
def tank_policy():
    import pandas as pd

    level, wanted, u = tank(slow_pi(), 1, 10_000, 0)[..., 0]
    frame = pd.DataFrame({"level": level, "wanted": wanted, "valve": u})
    data = fe.read_log(frame, action="valve", state=["level", "wanted"], hold={"level": "wanted"})
    return fe.fit_vrl(data, actions=VALVE)


def test_steps_of_a_set_point_are_followed_as_fast_as_the_valve_allows():
    def error(act):
        level, wanted, _ = tank(act, 50, 400, 1)
        return np.mean((level[1:] - wanted[:-1]) ** 2)

    policy = tank_policy()
    assert (type(policy), policy.report["verdict"]) == (fe.RiccatiPolicy, "better")
    assert error(running(policy)) < 1.1 * error(lambda level, wanted: 10 * wanted - 9 * level)


def kiln(act, seed):
    """Its readings, set points and actions over eight firings, each a ramp, a soak and a fall."""
    rng = np.random.default_rng(seed)
    heat, wanted, rate, rows = np.full(8, 200.0), np.full(8, 200.0), rng.uniform(1, 3, 8), []
    for t in range(300):
        reading = rng.normal(heat, 0.2)
        u = np.clip(act(reading, wanted), 0, 100)
        rows.append((reading, wanted, u))
        heat = heat + 0.03 * (20 + 10 * u - heat)
        wanted = wanted + rate * (1 if t < 120 else 0 if t < 200 else -0.7)
    return np.array(rows).transpose(1, 2, 0)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_set_point_that_ramps_is_not_taken_for_something_to_steer(seed):
    total = np.full(8, 18.0)
    heat, wanted, u = kiln(
        lambda y, goal: np.add(total, 0.02 * (goal - y), out=total) + 0.5 * (goal - y), seed
    )
    x = np.stack([heat, wanted], 2)
    errors = abs(heat - wanted)[:, 1:]
    data = fe.Transitions(
        x[:, :-1].reshape(-1, 2), u[:, :-1].ravel(), -errors.ravel(), x[:, 1:].reshape(-1, 2)
    )
    heat, wanted, _ = kiln(running(fe.fit_vrl(data, actions=VALVE)), seed)
    assert abs(heat - wanted).mean() < errors.mean()


@pytest.mark.parametrize(("rows", "decimals", "seed"), [(3000, 1, 0), (3000, 1, 2), (10_000, 0, 0)])
def test_a_motor_with_sixteen_levels_holds_its_speed_from_anywhere(rows, decimals, seed):
    rng = np.random.default_rng(seed)
    u = np.repeat(rng.choice(np.arange(0, 256, 17), rows // 5), 5)
    speeds = np.zeros(rows)
    for t in range(rows - 1):
        speeds[t + 1] = rng.normal(speeds[t] + 0.1 * (12 * u[t] - speeds[t]), 2)
    speeds = speeds.round(decimals)
    for reward in (-((speeds - 1500) ** 2), -np.sqrt(abs(speeds - 1500))):  # the second is for the planners
        policy = fe.fit_vrl(one_run(speeds, u, reward))
        x = torch.linspace(0, 2800, 8, dtype=torch.float64)
        for _ in range(100):
            x = x + 0.1 * (12 * policy.act(x[:, None]) - x)
        assert (x - 1500).abs().max() < (15 if isinstance(policy, fe.RiccatiPolicy) else 120)


def test_a_log_under_an_unlogged_set_point_gives_feedback_of_the_right_sign():
    level, _, u = tank(slow_pi(), 1, 6000, 0)[..., 0]
    below, above = running(fe.fit_vrl(one_run(level, u, -((level - 45) ** 2))))([40.0, 50.0])
    assert below > 45 > above


def test_a_step_test_of_a_plant_that_inverts_gives_feedback_of_the_right_sign():
    rng = np.random.default_rng(0)
    u = np.repeat([2.2, 2.5, 2.2, 2.5, 2.2], 200)
    y = np.full(1000, 15.0)
    for t in range(999):
        y[t + 1] = y[t] + 0.02 * (37 - 10 * u[t] - y[t])
    y = rng.normal(y, 0.05).round(1)
    data = one_run(y, u, -((y - 13.5) ** 2))
    assert running(fe.fit_vrl(data))([12.5, 14.5]).tolist() == [2.2, 2.5]
    assert fe.diagnose(data).closed_loop is None


def test_a_log_that_supports_no_controller_is_refused_with_a_remedy():
    """Every action that the actuator now allows drives the state away from the goal."""
    rng = np.random.default_rng(0)
    x, u = np.zeros(3000), np.zeros(3000)
    for t in range(2999):
        u[t] = -0.5 * x[t] + 0.2 * rng.normal()
        x[t + 1] = 0.9 * x[t] + u[t] + 0.01 * rng.normal()
    with pytest.raises(ValueError, match=r"supports no controller.*add random steps"):
        fe.fit_vrl(one_run(x, u, -((x - 0.2) ** 2)), actions=fe.Interval(0.3, 1))


def test_the_law_of_a_linear_plant_is_riccatis():
    import scipy.linalg

    a, b = np.array([[0.95, 0.1], [-0.1, 0.9]]), np.array([[0.0], [0.2]])
    rng = np.random.default_rng(0)
    x, u = np.zeros((6000, 2)), rng.uniform(-1, 1, 6000)
    for t in range(5999):
        x[t + 1] = a @ x[t] + b[:, 0] * u[t] + 0.01 * rng.normal(size=2)
    policy = fe.fit_vrl(one_run(np.add(x, [300, 0]), u, -(x**2).sum(1) - 0.5 * u**2), gamma=0.98)
    p = scipy.linalg.solve_discrete_are(0.98**0.5 * a, 0.98**0.5 * b, np.eye(2), 0.5)
    gain = np.linalg.solve(0.5 + 0.98 * b.T @ p @ b, 0.98 * b.T @ p @ a)[0]
    assert policy.act([[300.3, 0], [300, 0.3]]).tolist() == pytest.approx(-0.3 * gain, rel=0.15)


def test_a_linear_law_goes_the_shorter_way_round():
    rng = np.random.default_rng(0)
    x, u = np.zeros(4000), rng.uniform(-1, 1, 4000)
    for t in range(3999):
        x[t + 1] = 0.95 * x[t] + 5 * u[t]
    policy = fe.fit_vrl(one_run((x + 358) % 360, u, -(x**2) - u**2), periods=[360])
    assert isinstance(policy, fe.RiccatiPolicy)
    before, at, after = policy.act([[355.0], [358.0], [1.0]]).tolist()
    assert (before, at) == pytest.approx((-after, 0), abs=0.02)
    assert before > 0.2


def test_a_signal_that_the_action_cannot_move_is_not_steered():
    level, wanted, u = tank(slow_pi(), 1, 6000, 0)[..., 0]
    system = fe.identify(one_run(np.column_stack([level, wanted]), u, -((level - wanted) ** 2)))
    moves = system.step(torch.full((2001, 2), 50.0), torch.linspace(0, 100, 2001)).next_states - 50
    assert moves[:, 1].median() == 0
    assert (moves[-1, 0] - moves[0, 0]).item() == pytest.approx(10, rel=0.05)


def test_the_peak_between_levels_is_that_of_the_parabola():
    levels = torch.cartesian_prod(torch.tensor([0.0, 1, 3]), torch.tensor([-2.0, 0, 2])).double()
    peaks = torch.tensor([[1.4, 0.3], [0.8, -0.9], [2.9, 0.5]], dtype=torch.float64)
    q = -(levels - peaks[:, None]).square().sum(2)
    expected = [[1.4, 0.3], [0.8, -0.9], [3, 0.5]]  # it stays on the end of a range
    np.testing.assert_allclose(BetweenLevels.of(levels).actions(q, q.argmax(1)), expected)


@cache
def continuous_planner():
    """A well on either side, which no quadratic fits."""
    rng = np.random.default_rng(0)
    x, u = rng.uniform(-2, 2, 4000), rng.uniform(-1, 1, 4000)
    return fe.fit_vrl(fe.Transitions(x, u, -(((x + u / 2) ** 2 - 1) ** 2), x + u / 2), gamma=0.5)


def test_a_planner_acts_between_its_levels():
    policy = continuous_planner()
    x = torch.tensor([-1.12, 0.88, 1.12])
    assert type(policy) is fe.VoronoiPolicy
    assert policy.act(x[:, None]).tolist() == pytest.approx(2 * (x.sign() - x), abs=0.12)


@pytest.mark.parametrize("fitted", [pi_clone, tank_policy, continuous_planner])
def test_whatever_is_chosen_saves_exports_and_explains(fitted, tmp_path):
    import onnxruntime

    policy = fitted()
    low, _, high = policy.bounds[:, : policy.observed]
    readings = torch.lerp(
        low,
        high,
        2 * torch.rand(30, 1, policy.observed, generator=torch.Generator().manual_seed(0)).double() - 0.5,
    )
    policy.save(tmp_path / "policy")
    policy.export(tmp_path / "c.onnx", precision="float64")
    session = onnxruntime.InferenceSession(tmp_path / "c.onnx")
    runner, loaded = policy.runner(), fe.load(tmp_path / "policy").runner()
    memory = {"memory": np.zeros((1, policy.memory.size))} if policy.memory else {}
    for x in readings:
        action, *kept = session.run(
            ["action", *["next_memory"] * len(memory)], {"state": x.numpy(), **memory}
        )
        memory = dict(zip(memory, kept, strict=True))
        expected = runner.act(x)
        assert torch.equal(loaded.act(x), expected)
        np.testing.assert_allclose(action, expected, atol=1e-6)
    state = policy.bounds[1]
    assert policy.covers(state)
    assert policy.plan(state, steps=3).actions[0] == policy.explain(state).actions
    assert len(fe.plot_policy(policy, at=state, resolution=8).axes) >= 2


@pytest.mark.parametrize(
    ("interval", "message"),
    [(fe.Interval(200, 300), "shows nothing of their effect"), (fe.Interval([0, 0], [1, 1]), "has 1 number")],
)
def test_an_interval_that_does_not_suit_the_log_is_refused(interval, message):
    with pytest.raises(ValueError, match=message):
        fe.fit_vrl(furnace_log(), actions=interval)


def levitate(act, gaps_wanted, seed, dither=0.0):
    """The reading, the set point and the current, until the ball is lost. The pull goes as (current / gap)^2."""
    rng = np.random.default_rng(seed)
    gap, speed, rows = 10.0, 0.0, []
    for wanted in gaps_wanted:
        reading = round(rng.normal(gap, 0.002), 3)
        current = np.clip(rng.normal(act(reading, wanted), dither), 0, 2.5)
        for _ in range(4):
            speed += 0.0005 * 9810 * (1 - (10 * current / gap) ** 2)
            gap += 0.0005 * speed
        rows.append((reading, wanted, current))
        if not 2 < gap < 25:
            break
    return np.array(rows)


def test_a_plant_that_looks_linear_is_not_trusted_far_beyond_the_logged_actions():
    readings = [10.0]

    def pd(reading, wanted):
        readings.append(reading)
        return reading / 10 + 0.02 * (reading - wanted) + reading - readings[-2]

    wanted = np.random.default_rng(0).uniform(8, 12, 40).round(1).repeat(200)
    log = levitate(pd, wanted, 0, dither=0.02)
    data = one_run(log[:, :2], log[:, 2], np.zeros(len(log)))
    policy = fe.fit_vrl(data, actions=fe.Interval(0, 2.5), reward=lambda x, u, y: -((y[:, 0] - x[:, 1]) ** 2))
    runner = policy.runner()
    run = levitate(lambda *state: float(runner.act(state)), wanted, 1)
    assert len(run) == len(wanted)
    assert np.square(run[:, 0] - run[:, 1]).mean() < np.square(log[:, 0] - log[:, 1]).mean()
