"""Every path through the engine resumes from its checkpoint, and needs no table."""

import itertools

import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.methods.on_mesh import blocks, scheme
from torchrl_fe.support.checkpoints import CheckpointWriter

LIST = [-1.0, -0.5, 0.0, 0.5, 1.0]
INTERVAL = fe.Interval(-1, 1)


def cart(actions=LIST, faces="wall", gamma=0.8, **options):
    return fe.ControlProblem(
        lambda x, u, d=0: torch.stack([x[:, 1], u + d], 1),
        actions,
        fe.Box([-1, -1], [1, 1], faces),
        gamma,
        lambda x, u: -((x[:, 0] - 0.3) ** 2) - x[:, 1] ** 2 - 0.1 * u**2,
        **options,
    )


def store(actions, faces="wall", gamma=0.9):
    """Its price is a chain of two modes."""

    def step(x, u, w):
        return torch.stack([x[:, 0] + 0.3 * u, w], 1), -u * (1 + x[:, 1]) - 0.2 * u**2, False

    prices = fe.Shocks.markov([[0.8, 0.2], [0.3, 0.7]], 1)
    return fe.System(
        step, actions, fe.Box([0, 0], [1, 1], [faces, "wall"], integer=[1]), gamma, shocks=prices
    )


def trader(actions, faces="wall", clearance=None):
    def step(x, u, t):
        sale = (-u * (2 + (0.7 * t).sin()) - 0.1 * u**2).where(x[:, 0] + u < 3.2, -torch.inf)
        return x + u[:, None], sale, False

    return fe.System(step, actions, fe.Box([0], [3], faces), 1, clearance=clearance)


def equation(problem, cells=10, **stated):
    return lambda **options: fe.solve_hjb(problem, cells, **stated, **options)


def program(system, **stated):
    return lambda **options: fe.solve_dp(system, 12, **stated, **options)


def safety(**stated):
    problem = fe.systems.braking()
    return lambda **options: fe.solve_safety(problem, 12, **stated, **options)


def not_too_fast(x):
    return x[:, 1:].abs() * torch.tensor(LIST).abs() < 0.6


PATHS = {
    "list": equation(cart()),
    "many actions": equation(cart(torch.linspace(-1, 1, 21))),
    "interval": equation(cart(INTERVAL)),
    "horizon": equation(cart(), horizon=2),
    "interval, horizon": equation(cart(INTERVAL), horizon=2),
    "limits": equation(cart(faces="limit")),
    "limits, interval": equation(cart(INTERVAL, "limit")),
    "limits, horizon": equation(cart(faces="limit"), horizon=2),
    "limits, no discount": equation(cart(INTERVAL, "limit", 1)),
    "no discount": equation(cart(gamma=1)),
    "disturbances": equation(cart(disturbances=[-0.2, 0.2])),
    "noise": equation(cart(noise=lambda x, u: 0.1 + 0 * x[:, :, None])),
    "allowed": equation(cart(allowed=not_too_fast)),
    "obstacles": equation(fe.systems.dubins_car(), 8),
    "refinement": equation(cart(), 4, max_vertices=150),
    "paper": equation(cart(), method="paper"),
    "chain": program(store(LIST)),
    "chain, interval, limits": program(store(INTERVAL, "limit")),
    "chain, horizon": program(store(INTERVAL), horizon=9),
    "bounds": program(store(fe.Interval(lambda x: -x[:, 0], 1))),
    "long horizon": program(trader(INTERVAL, "limit"), horizon=300),
    "safety": safety(),
    "safety, horizon": safety(horizon=2),
}


class Killed(Exception):
    pass


def assert_alike(found, expected, tolerance=1e-4):
    low, high = expected.bounds[[0, 2]]
    states = low + (high - low) * torch.rand(300, len(low), generator=torch.Generator().manual_seed(0))
    when = {} if expected.horizon is None else {"t": 0}
    if expected.settings.get("constrained"):
        when["allowed"] = not_too_fast
    values = [policy.value(states, **when) for policy in (found, expected)]
    assert values[1].isfinite().any()
    torch.testing.assert_close(*values, rtol=tolerance, atol=tolerance)
    actions = [policy.act(states, **when) for policy in (found, expected)]
    assert ((actions[0] - actions[1]).abs() < 0.01).double().mean() > 0.98


@pytest.mark.parametrize("path", PATHS)
def test_a_solve_that_was_killed_resumes_to_the_same_answer(path, tmp_path, monkeypatch):
    checkpoint = fe.Checkpoint(tmp_path / "checkpoint", seconds=0)
    rounds = itertools.count(1)
    last = None
    update = CheckpointWriter.update

    def update_until_killed(writer, state):
        update(writer, state)
        if next(rounds) == last:
            raise Killed

    monkeypatch.setattr(CheckpointWriter, "update", update_until_killed)
    whole = PATHS[path](checkpoint=tmp_path / "another")
    last = next(rounds) * 2 // 3
    rounds = itertools.count(1)
    with pytest.raises(Killed):
        PATHS[path](checkpoint=checkpoint)
    resumed = PATHS[path](checkpoint=checkpoint)
    assert resumed.report["resumed_from"] == str(checkpoint.path)
    assert_alike(resumed, whole)


@pytest.mark.parametrize("path", PATHS)
def test_the_answer_is_the_same_without_a_table(path, store_no_table):
    stored = PATHS[path]()
    store_no_table()
    remade = PATHS[path]()
    assert stored.report["table_bytes_per_rank"] > remade.report["table_bytes_per_rank"] == 0
    assert_alike(remade, stored)


@pytest.mark.parametrize("path", ["list", "interval", "limits", "obstacles"])
def test_a_large_law_keeps_q_in_single_precision(path, monkeypatch, tmp_path):
    double = PATHS[path]()
    monkeypatch.setattr(scheme, "_MOST_DOUBLES_OF_Q", 0)
    single = PATHS[path]()
    assert single.law.q.dtype == torch.float32
    single.save(tmp_path / "policy")
    assert_alike(fe.load(tmp_path / "policy"), double)


@pytest.mark.parametrize(
    "system",
    [
        trader(LIST),
        trader(INTERVAL),
        trader(LIST, "limit"),
        trader(INTERVAL, "limit", lambda x: x[:, 0] + 0.1),
        trader(fe.Interval(lambda x, t: -x[:, 0] * (t % 2), 1)),
    ],
)
def test_many_steps_at_once_give_what_single_steps_do(system, monkeypatch, real_device):
    task = {"horizon": 300, "device": real_device, "final_reward": lambda x: x[:, 0]}
    made = []
    run = blocks.Blocks._run
    monkeypatch.setattr(
        blocks.Blocks, "_run", lambda own, count, *rest: made.append(count) or run(own, count, *rest)
    )
    at_once = fe.solve_dp(system, 12, **task)
    assert max(made) > 100
    monkeypatch.setattr(blocks, "_FEWEST_STEPS", 301)
    singly = fe.solve_dp(system, 12, **task)
    states = torch.linspace(0, 3, 300, dtype=torch.float64)[:, None]
    times = torch.arange(300.0)
    torch.testing.assert_close(
        at_once.value(states, t=times), singly.value(states, t=times), rtol=1e-6, atol=0
    )
    torch.testing.assert_close(at_once.act(states, t=times), singly.act(states, t=times), rtol=0, atol=1e-3)


def test_a_run_of_steps_stops_where_the_feasible_set_changes(monkeypatch):
    """At step 100 the store leaks more than can be bought, so it must be nearly full by then."""

    def step(x, u, t):
        return x + (u - 3.5 * (t == 100))[:, None], -u * (2 + t.sin()), False

    system = fe.System(step, INTERVAL, fe.Box([0], [3], "limit"), 1)
    policy = fe.solve_dp(system, 24, horizon=300)
    assert policy.is_feasible([[2.0], [2.9]], t=100).tolist() == [False, True]
    assert policy.is_feasible([[0.0]], t=101).all()
    assert not fe.check(policy, system, starts=[[0.0], [3.0]]).violated.any()


def test_a_checkpoint_of_another_schedule_is_not_resumed_but_one_of_a_shorter_horizon_is(tmp_path):
    def solve(horizon, outages=None):
        def step(x, u, t=0):
            price = 10.0 if outages is None else 10.0 * ((t != outages[0]) & (t != outages[1]))
            return x - u[:, None], price * u * x[:, 0], False

        stated = step if outages else lambda x, u: step(x, u)
        system = fe.System(stated, [0, 1], fe.Box([0], [1], "wall", integer=[0]), 0.8)
        return fe.solve_dp(
            system, horizon=horizon, checkpoint=fe.Checkpoint(tmp_path / "checkpoint", seconds=0)
        )

    assert [solve(8, days).value([1], t=0).item() for days in ((0, 3), (1, 2))] == pytest.approx([8, 10])
    solve(8)
    assert "resumed_from" in solve(12).report
