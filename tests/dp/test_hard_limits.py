"""Hard constraints in both solvers, against linear programs, geometry and a published optimum."""

import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.systems.stocks import hourly_price


def drawn(box, count=400):
    return box.sample(count, torch.Generator().manual_seed(3))


def best_trade(start, hours, least_at_the_end=0.0):
    from scipy.optimize import linprog

    prices = hourly_price(torch.arange(hours).double()).numpy()
    change = np.hstack([np.tri(hours), -np.tri(hours)])
    room = np.concatenate([np.full(hours, 10 - start), np.full(hours, start)])
    room[-1] -= least_at_the_end
    return -linprog(
        np.concatenate([prices / 0.92, -prices * 0.92]), np.vstack([change, -change]), room, bounds=(0, 3)
    ).fun


@pytest.mark.parametrize("least", [0.0, 6.3])
def test_the_battery_earns_what_its_linear_program_does(device, least):
    system = fe.systems.battery()
    final = {"final_clearance": lambda x: x[:, 0] - least}
    policy = fe.solve_dp(system, 64, horizon=48, device=device, **final)
    result = fe.check(policy, system, starts=[[0.0], [3.3], [10]], **final)
    assert result.earned.tolist() == pytest.approx(
        [best_trade(x, 48, least) for x in (0.0, 3.3, 10.0)], rel=0.005
    )
    assert not result.violated.any()


def fishery(actions):
    return fe.ControlProblem(
        lambda x, u: 0.02 * (x - x**2 / 1000) - u[:, None],
        actions,
        fe.Box([0], [1000], "limit"),
        1,
        lambda x, u: u,
    )


@pytest.mark.parametrize(("actions", "loss"), [(fe.Interval(0, 10), 0.001), (np.linspace(0, 10, 21), 0.01)])
def test_the_fishery_of_sundstrom_and_guzzella(actions, loss):
    problem = fishery(actions)
    policy = fe.solve_hjb(problem, 50, horizon=200, final_clearance=lambda x: x[:, 0] - 750)
    dt = policy.report["control_period"]
    run = fe.rollout(policy, problem.simulator(dt), [250.0], round(200 / dt))
    assert float(run.returns) == pytest.approx(450.7, rel=loss)
    assert float(policy.value([250.0])) == pytest.approx(450.7, rel=2 * loss)
    assert float(run.states[-1]) >= 750
    # Left alone for 100 days, 288.8 fish become 750.
    assert policy.is_feasible([[270.0], [310.0]], 100).tolist() == [False, True]
    assert policy.value([270.0], 100) == -math.inf


@pytest.mark.parametrize("actions", [[-1.0, 0, 1], fe.Interval(-1, 1)])
def test_an_empty_battery_sells_nothing(actions):
    box = fe.Box([0], [1], "limit")
    flow = fe.ControlProblem(lambda x, u: -u[:, None], actions, box, 0.9, lambda x, u: u - 0.1 * u.abs())
    steps = fe.System(lambda x, u: (x - 0.3 * u[:, None], u - 0.1 * u.abs(), False), actions, box, 0.9)
    for problem, solve in ((flow, fe.solve_hjb), (steps, fe.solve_dp)):
        result = fe.check(solve(problem, 40), problem, starts=[[0.0], [0.77]])
        assert [float(result.promised[0]), float(result.earned[0])] == pytest.approx([0, 0], abs=2e-3)
        assert result.earned[1] > 0.6
        assert not result.violated.any()


def test_the_check_sees_a_limit_being_crossed():
    walled = fe.ControlProblem(
        lambda x, u: -u[:, None], [0.0, 1], fe.Box([0], [1], "wall"), 0.5, lambda x, u: u
    )
    limited = walled.replace(domain=fe.Box([0], [1], "limit"))
    assert "100% break a constraint" in str(fe.check(fe.solve_hjb(walled, 9), limited, starts=[[0.5]]))


def cart(kind, actions):
    """It is paid for being far to the right, and must be able to stop."""
    box = fe.Box([-1, -2.3], [1, 2.3], "limit")
    if kind == "flow":
        return fe.ControlProblem(
            lambda x, u: torch.stack([x[:, 1], u], 1), actions, box, 0.7, lambda x, u: x[:, 0]
        )

    def step(x, u):
        return x + 0.1 * torch.stack([x[:, 1] + 0.05 * u, u], 1), 0.1 * x[:, 0], False

    return fe.System(step, actions, box, 0.7**0.1)


def solved(problem, cells, **options):
    return (fe.solve_dp if isinstance(problem, fe.System) else fe.solve_hjb)(problem, cells, **options)


@pytest.mark.parametrize("kind", ["flow", "steps"])
@pytest.mark.parametrize("actions", [[-1.0, 0, 1], fe.Interval(-1, 1)])
def test_no_feasible_start_of_a_cart_runs_off_its_track(kind, actions):
    problem = cart(kind, actions)
    policy = solved(problem, [47, 53])
    x = drawn(problem.domain)
    can_stop = (x[:, 0] + x[:, 1] * x[:, 1].abs() / 2).abs() <= 1
    feasible = policy.is_feasible(x)
    assert not (feasible & ~can_stop).any()
    assert feasible.sum() > 0.88 * can_stop.sum()
    assert not fe.check(policy, problem, starts=x[feasible]).violated.any()


@pytest.mark.parametrize(
    "actions", [[[a, b] for a in (-1.0, 0, 1) for b in (-1.0, 0, 1)], fe.Interval([-1, -1], [1, 1])]
)
def test_a_point_goes_round_a_disc_to_where_it_must_end(actions, tmp_path):
    problem = fe.ControlProblem(
        lambda x, u: u,
        actions,
        fe.Box([-2, -1.5], [2.1, 1.6], "limit"),
        1,
        lambda x, u: -u.square().sum(1),
        clearance=lambda x: x.norm(dim=1) - 0.6,
    )
    final = {"final_clearance": lambda x: 0.4 - (x - x.new_tensor([1.4, 0.1])).norm(dim=1)}
    policy = fe.solve_hjb(problem, [31, 25], horizon=4, **final)
    x = drawn(problem.domain)
    result = fe.check(policy, problem, starts=x, **final)
    feasible = result.promised.isfinite()
    assert feasible.sum() > 0.9 * (x.norm(dim=1) > 0.6).sum()
    assert not result.violated[feasible].any()
    agrees_in_files(policy, x, tmp_path)


def test_an_unstable_pendulum_that_is_paid_for_leaning_never_falls():
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], 2 * x[:, 0].sin() + u], 1),
        fe.Interval(-1, 1),
        fe.Box([-0.9, -2], [0.8, 2.1], "limit"),
        0.6,
        lambda x, u: (x[:, 0] - 0.1) ** 2,
    )
    policy = fe.solve_hjb(problem, [41, 44])
    x = drawn(problem.domain, 1500)
    result = fe.check(policy, problem, starts=x[policy.is_feasible(x)])
    assert len(result.starts) > 350  # of about 520 that can be held
    assert not result.violated.any()


def test_a_limit_holds_under_the_worst_shock(tmp_path):
    def step(x, u, w):
        return x + (w - u)[:, None], u.sqrt(), False

    shocks = fe.Shocks([-0.4, 0.5, 2], [0.02, 0.68, 0.3])
    dam = fe.System(step, fe.Interval(0, 3), fe.Box([0], [7], [("limit", "wall")]), 0.9, shocks=shocks)
    policy = fe.solve_dp(dam, 70, horizon=5)
    assert policy.is_feasible([[1.9], [2.1]]).tolist() == [False, True]
    assert not fe.check(policy, dam, starts=[[2.1], [5.0]]).violated.any()
    agrees_in_files(policy, drawn(dam.domain), tmp_path)


def test_a_policy_with_actions_ruled_out_saves_and_exports(tmp_path):
    def step(x, u, w):
        spent = x[:, 0] + x[:, 1] - u
        return torch.stack([u, w], 1), spent.log().where(spent > 0, -math.inf), False

    box = fe.Box([0, 1], [3, 2], "wall", integer=[1])
    policy = fe.solve_dp(fe.System(step, np.linspace(0, 3, 13), box, 0.9, shocks=fe.Shocks([1, 2])), 10)
    x = drawn(box)
    assert (policy.act(x) < x.sum(1)).all()
    agrees_in_files(policy, x + 0.2, tmp_path)


def agrees_in_files(policy, x, folder):
    import onnxruntime

    policy.save(folder / "p.safetensors")
    fe.load(folder / "p.safetensors").export(folder / "p.onnx", precision="float64")
    t = torch.linspace(0, 0.99 * (policy.horizon or 0), len(x), dtype=torch.float64)
    inputs = {"state": x.numpy()} | ({"t": t.numpy()} if policy.horizon else {})
    exported = onnxruntime.InferenceSession(folder / "p.onnx").run(["action", "value", "q_values"], inputs)
    for found, question in zip(exported, (policy.act, policy.value, policy.q_values), strict=True):
        assert found == pytest.approx(question(x, t).numpy(), rel=1e-6, abs=1e-6)


def test_a_slow_leak_dooms_every_start():
    tank = fe.System(lambda x, u: (x - u[:, None], u, False), [0.1, 0.5], fe.Box([0], [100], "limit"), 0.9)
    assert not fe.solve_dp(tank, 100).is_feasible(drawn(tank.domain)).any()


@pytest.mark.parametrize(
    ("bound", "actions"),
    [(torch.square, fe.Interval(0, 9)), (torch.abs, fe.Interval(1, 2)), (torch.abs, [1, 2])],
)
def test_no_feasible_start_takes_an_action_that_is_ruled_out(bound, actions):
    def step(x, u):
        return x - 0.3 * u[:, None], u.where(u <= bound(x[:, 0]), -math.inf), False

    system = fe.System(step, actions, fe.Box([0.1], [2.9], "wall"), 0.9)
    policy = fe.solve_dp(system, 77, horizon=3)
    x = drawn(system.domain)
    assert policy.is_feasible(x).sum() > 150
    assert fe.rollout(policy, system, x[policy.is_feasible(x)], 3).returns.isfinite().all()


@pytest.mark.parametrize(
    "stated", [{"domain": fe.Box([0], [5], "limit", [0])}, {"clearance": lambda x: 5 - x[:, 0]}]
)
def test_a_full_queue_admits_nobody(stated):
    queue = fe.ControlProblem(
        lambda x, u: 0 * x,
        [0.0, 1],
        fe.Box([0], [7], "wall", [0]),
        None,
        lambda x, u: u,
        discount_rate=0.25,
        jumps=lambda x, u: (x + 1, u),
    )
    assert float(fe.solve_hjb(queue.replace(**stated)).value([0])) == pytest.approx(
        4 * (1 - 0.8**5), rel=1e-5
    )


def test_a_switch_cannot_sell_what_is_not_there():
    store = fe.ControlProblem(
        lambda x, u: 0 * x, [0.0, 2], fe.Box([0], [5], "wall"), 0.9, switch=lambda x, u: (x - u[:, None], u)
    )
    limited = store.replace(domain=fe.Box([0], [5], "limit"))
    assert fe.solve_hjb(limited, 20, dt=0.01).value([[1.0], [4.5]]).tolist() == pytest.approx(
        [0, 4], abs=0.01
    )
    assert fe.check(fe.solve_hjb(store, 20), limited, starts=[[1.0]]).violated
