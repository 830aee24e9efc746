"""The average reward, the stationary distribution and a warm start, against independent answers."""

import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.bellman import stationary

STATES = 9


def finite(chances, rewards):
    count, actions = rewards.shape
    chances, rewards = torch.tensor(chances), torch.tensor(rewards)
    shocks = fe.Shocks(range(count), lambda x, u: chances[x[:, 0].long(), u.long()])
    box = fe.Box([0], [count - 1], "wall", integer=[0])
    return fe.System(
        lambda x, u, w: (w[:, None], rewards[x[:, 0].long(), u.long()], False),
        range(actions),
        box,
        1,
        shocks=shocks,
    )


def drawn(seed):
    """With so few links that many are periodic, or have several closed classes."""
    random = np.random.default_rng(seed)
    chances = np.zeros((STATES, 2, STATES))
    for row in chances.reshape(-1, STATES):
        links = 1 + (random.random() < 0.2)
        np.add.at(row, random.integers(0, STATES, links), random.dirichlet(np.ones(links)))
    return chances, random.normal(size=(STATES, 2))


def gains_by_a_linear_program(chances, rewards):
    own, onward = np.eye(STATES).repeat(2, 0), chances.reshape(-1, STATES)
    bounds = np.block([[onward - own, 0 * own], [-own, onward - own]])
    limits = np.append(0 * rewards, -rewards)
    import scipy.optimize

    return scipy.optimize.linprog(np.repeat([1, 0], STATES), bounds, limits, bounds=(None, None)).x[:STATES]


def limit_of(matrix):
    return np.linalg.matrix_power((matrix + np.eye(len(matrix))) / 2, 2**20)


def test_random_chains_get_the_right_gain_and_bias_or_a_refusal():
    states = np.arange(STATES)
    refused = 0
    for seed in range(40):
        chances, rewards = drawn(seed)
        gains = gains_by_a_linear_program(chances, rewards)
        system = finite(chances, rewards)
        if np.ptp(gains) > 1e-9:
            refused += 1
            with pytest.raises(ValueError, match="depends on the start"):
                fe.solve_dp(system, average=True)
            continue
        policy = fe.solve_dp(system, average=True)
        assert policy.report["gain"] == pytest.approx(gains[0], abs=1e-8)
        taken = policy.act(states[:, None]).numpy()
        matrix, limit = chances[states, taken], limit_of(chances[states, taken])
        bias = np.linalg.solve(np.eye(STATES) - matrix + limit, rewards[states, taken] - gains)
        np.testing.assert_allclose(policy.value(states[:, None]), bias, atol=1e-5)
    assert 0 < refused < 20


@pytest.mark.parametrize("factorises", [True, False])
def test_the_long_run_of_random_chains(factorises, monkeypatch):
    if not factorises:
        monkeypatch.setattr(stationary, "is_worth_factorising", lambda rows: False)
        monkeypatch.setattr(stationary, "_ALWAYS_FACTORISED_NODES", 0)
    several = 0
    for seed in range(25):
        chances, rewards = drawn(seed)
        system, limit = finite(chances, rewards), limit_of(chances[:, 0])
        found = fe.long_run(lambda x: 0 * x[:, 0], system, starts=[[0], [5]])
        np.testing.assert_allclose(found.shares, limit[[0, 5]].mean(0), atol=1e-6)
        assert found.reward == pytest.approx(limit[[0, 5]].mean(0) @ rewards[:, 0], abs=1e-6)
        if np.ptp(limit, axis=0).max() > 1e-6:
            several += 1
            with pytest.raises(ValueError, match=r"closed classes.*starts="):
                fe.long_run(lambda x: 0 * x[:, 0], system)
        else:
            np.testing.assert_allclose(fe.long_run(lambda x: 0 * x[:, 0], system).shares, limit[0], atol=1e-8)
    assert several


def queue(room):
    def step(x, u, w):
        joins = (w == 0) & (u > 0) & (x[:, 0] < room)
        return (
            x + joins[:, None].double() - ((w == 1) & (x[:, 0] > 0))[:, None].double(),
            20 * joins - x[:, 0] / 1.9,
            False,
        )

    box = fe.Box([0], [room], "wall", integer=[0])
    return fe.System(step, [0, 1], box, 0.9, shocks=fe.Shocks([0, 1], [0.9 / 1.9, 1 / 1.9]))


def naor(threshold):
    shares = 0.9 ** np.arange(threshold + 1)
    shares /= shares.sum()
    return (18 * (1 - shares[-1]) - shares @ np.arange(threshold + 1)) / 1.9, shares


def test_admission_to_a_queue(device, tmp_path):
    best = max(range(30), key=lambda threshold: naor(threshold)[0])
    gain, shares = naor(best)
    policy = fe.solve_dp(queue(30), average=True, device=device)
    assert abs(policy.report["gain"] - gain) <= min(policy.report["error_bound"], 1e-12)
    found = fe.long_run(policy, queue(30))
    np.testing.assert_allclose(found.shares.cpu(), np.pad(shares, (0, 30 - best)), atol=1e-12)
    assert float(found.mean()) == pytest.approx(shares @ np.arange(best + 1))
    (panel,) = fe.plot_long_run(found).axes
    assert [bar.get_height() for bar in panel.patches][: best + 1] == pytest.approx(shares)
    policy.save(tmp_path / "p.safetensors")
    checked = fe.check(fe.load(tmp_path / "p.safetensors"), queue(30))
    assert checked.promised.tolist() == pytest.approx([gain] * 64)
    assert float(checked.earned.mean()) == pytest.approx(gain, abs=4 * checked.standard_error)


def test_a_queue_too_long_to_sweep():
    gain = max(naor(threshold)[0] for threshold in range(30))
    assert fe.solve_dp(queue(25_000), average=True, max_sweeps=5000).report["gain"] == pytest.approx(gain)


def test_a_regulator_under_shocks_with_no_cells():
    shocks = fe.Shocks([-0.5, 0.5], [0.5, 0.5])
    system = fe.System(
        lambda x, u, w: (x + (u + w)[:, None], -(x[:, 0] ** 2) - u**2, False),
        fe.Interval(-6, 6),
        fe.Box([-4], [4], "wall"),
        1,
        shocks=shocks,
    )
    policy = fe.solve_dp(system, average=True)
    golden = (1 + 5**0.5) / 2
    assert policy.report["accuracy_reached"]
    assert policy.report["gain"] == pytest.approx(-golden / 4, rel=1e-3)
    assert float(policy.value([2.0]) - policy.value([0.0])) == pytest.approx(-4 * golden, rel=1e-3)


def test_an_equation_with_noise():
    problem = fe.ControlProblem(
        lambda x, u: u[:, None] - x / 2,
        fe.Interval(-4, 4),
        fe.Box([-2], [2], "wall"),
        1,
        lambda x, u: -(x[:, 0] ** 2) - u**2,
        noise=lambda x, u: 0.5 + 0 * x[..., None],
    )
    policy = fe.solve_hjb(problem, 200, average=True)
    slope = (5**0.5 - 1) / 2
    assert policy.report["gain"] == pytest.approx(-slope / 4, rel=5e-3)
    assert float(fe.long_run(policy, problem).mean(lambda x: x[:, 0] ** 2)) == pytest.approx(
        0.25 / (1 + 2 * slope), rel=0.01
    )


def test_a_server_whose_speed_is_chosen():
    def jumps(x, u):
        return torch.stack([x + 1, x - 1], 1).clamp(0, 25), torch.stack(
            [1.0 * (x[:, 0] < 25), u * (x[:, 0] > 0)], 1
        )

    def cost(speeds):
        shares = np.cumprod(np.append(1, 1 / speeds))
        return shares @ (np.arange(26) + np.append(0, speeds) ** 2 / 2) / shares.sum()

    box = fe.Box([0], [25], "wall", integer=[0])
    problem = fe.ControlProblem(
        lambda x, u: 0 * x, fe.Interval(0, 6), box, 1, lambda x, u: -x[:, 0] - u**2 / 2, jumps=jumps
    )
    import scipy.optimize

    best = scipy.optimize.minimize(cost, np.full(25, 2.0), bounds=[(0.1, 6)] * 25, tol=1e-14).fun
    assert fe.solve_hjb(problem, average=True).report["gain"] == pytest.approx(-best, rel=1e-5)


def test_the_fastest_shuttle_between_two_limits():
    box = fe.Box([-1, -2], [1, 2], ["limit", "wall"])
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([x[:, 1], u], 1), [-1.0, 0, 1], box, 1, lambda x, u: x[:, 1].abs()
    )
    policy = fe.solve_hjb(problem, 80, average=True)
    assert policy.report["gain"] == pytest.approx(0.5**0.5, rel=0.02)
    assert fe.long_run(policy, problem).reward == pytest.approx(0.5**0.5, rel=0.03)


def test_a_flow_that_would_move_by_whole_cells():
    box = fe.Box([0, -1.5], [math.tau, 1.5], ["periodic", "wall"])
    problem = fe.ControlProblem(
        lambda x, u: torch.stack([1 + 0 * u, u], 1),
        [-1.0, 0, 1],
        box,
        1,
        lambda x, u: x[:, 0].cos() ** 2 - (x[:, 1] - x[:, 0].sin()) ** 2,
    )
    assert fe.solve_hjb(problem, 64, average=True).report["gain"] == pytest.approx(0.5, rel=0.02)


def test_the_golden_rule_of_growth():
    system = fe.System(
        lambda x, u: (x**0.3 - u[:, None], u.log(), False),
        fe.Interval(0, lambda x: x[:, 0] ** 0.3),
        fe.Box([0], [1], "wall"),
        1,
    )
    capital = 0.3 ** (1 / 0.7)
    assert fe.solve_dp(system, 400, average=True).report["gain"] == pytest.approx(
        math.log(capital**0.3 - capital), rel=1e-4
    )


def test_what_has_no_long_run_is_refused():
    with pytest.raises(ValueError, match="goes on for ever"):
        fe.solve_hjb(fe.systems.line(), 8, average=True)
    with pytest.raises(ValueError, match="can end at"):
        fe.long_run(fe.solve_hjb(fe.systems.line(), 8), fe.systems.line())
    with pytest.raises(ValueError, match="horizon"):
        fe.solve_dp(queue(5), average=True, horizon=3)
    with pytest.raises(ValueError, match="give cells="):
        fe.long_run(lambda x: x[:, 0], fe.systems.savings())


def assets_by_endogenous_grids(interest, wage, labour, matrix):
    grid = 60 * np.linspace(0, 1, 1500) ** 2
    cash = (1 + interest) * grid[:, None] + wage * labour
    spent = cash
    for _ in range(700):
        wanted = 1 / (0.96 * (1 + interest) * (1 / spent) @ matrix.T)
        saved = np.stack([np.interp(cash[:, i], wanted[:, i] + grid, grid) for i in range(2)], 1)
        spent = cash - saved
    lower = (np.searchsorted(grid, saved, "right") - 1).clip(0, len(grid) - 2)
    upward = (saved - grid[lower]) / np.diff(grid)[lower]
    shares = np.full_like(cash, 1 / cash.size)
    for _ in range(2500):
        moved = [
            np.bincount(
                np.append(lower[:, i], lower[:, i] + 1),
                np.tile(shares[:, i], 2) * np.append(1 - upward[:, i], upward[:, i]),
                len(grid),
            )
            for i in range(2)
        ]
        shares = np.stack(moved, 1) @ matrix
    return shares.sum(1) @ grid


def test_aiyagaris_equilibrium():
    """The manual finds 2.46% by `long_run`, which its own test checks."""
    labour, matrix = np.array([0.3, 1.7]), np.array([[0.9, 0.1], [0.1, 0.9]])

    def excess(interest):
        capital = (0.36 / (interest + 0.08)) ** (1 / 0.64)
        return assets_by_endogenous_grids(interest, 0.64 * capital**0.36, labour, matrix) - capital

    def step(x, u, w):
        cash = 1.02 * x[:, 0] + 1.3 * torch.tensor(labour)[x[:, 1].long()]
        return torch.stack([(1 - u) * cash, w], 1), (u * cash).log(), False

    box = fe.Box([0, 0], [60, 1], "wall", integer=[1])
    system = fe.System(step, fe.Interval(0.01, 1), box, 0.96, shocks=fe.Shocks.markov(matrix, axis=1))
    assets = fe.long_run(fe.solve_dp(system, 1500), system).mean()[0]
    assert float(assets) == pytest.approx(assets_by_endogenous_grids(0.02, 1.3, labour, matrix), rel=5e-3)
    import scipy.optimize

    assert scipy.optimize.brentq(excess, 0.0, 0.04, xtol=1e-7) == pytest.approx(0.0246, abs=5e-5)


@pytest.mark.parametrize("options", [{}, {"average": True}])
def test_a_warm_start_changes_no_answer_and_saves_sweeps(options):
    near, wanted = fe.systems.savings(3, -0.0205), fe.systems.savings(3, -0.02)
    start = fe.solve_dp(near, 100, **options)
    cold, warm = fe.solve_dp(wanted, 100, **options), fe.solve_dp(wanted, start=start, **options)
    x = wanted.domain.sample(200, torch.Generator().manual_seed(0))
    torch.testing.assert_close(warm.value(x), cold.value(x), atol=2e-3, rtol=0)
    assert warm.report["sweeps"] < cold.report["sweeps"]


def test_a_poor_start_changes_no_answer():
    pendulum = fe.systems.pendulum()
    hanging = fe.solve_hjb(pendulum.replace(running_reward=lambda x, u: -100 * x[:, 0].cos()), 12)
    cold, warm = (fe.solve_hjb(pendulum, 40, start=start, tol=1e-8) for start in (None, hanging))
    torch.testing.assert_close(warm.values, cold.values, atol=1e-7, rtol=0)
    with pytest.raises(ValueError, match="start must be a policy on a mesh with 1 axes"):
        fe.solve_dp(queue(5), start=hanging)


def walk(chance_to_go_up):
    def step(x, u, w):
        return (x + w[:, None]).clamp(0, 100), 0.0, False

    def chances(x, u):
        up = chance_to_go_up(x[:, 0])
        return torch.stack([1 - up, up], 1)

    return fe.System(
        step, [0], fe.Box([0], [100], "wall", integer=[0]), 1, shocks=fe.Shocks([-1, 1], chances)
    )


@pytest.mark.parametrize("starts", [None, [[3]]])
def test_a_class_whose_parts_hardly_ever_meet_is_refused(starts):
    two_wells = walk(lambda x: 0.2 + 0.6 * (x > 40).double())
    with pytest.raises(ValueError, match="billion steps"):
        fe.long_run(lambda x: 0, two_wells, starts=starts)


def test_states_that_are_hardly_ever_reached_are_no_reason_to_refuse():
    shares = fe.long_run(lambda x: 0, walk(lambda x: 0.2 + 0 * x)).shares
    np.testing.assert_allclose(shares[:10], 0.75 * 0.25 ** np.arange(10), rtol=1e-6)


def test_the_long_run_under_a_network_and_under_a_function_that_writes_to_its_states():
    system = fe.System(lambda x, u: (u[:, None], 0.0, False), fe.Interval(0, 4), fe.Box([0], [4], "wall"), 1)
    network = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(network.weight)
    torch.nn.init.constant_(network.bias, 3)
    for controller in (network, lambda x: x.fill_(3)[:, 0]):
        spent = fe.long_run(controller, system, cells=4)
        assert spent.states[:, 0].tolist() == [0, 1, 2, 3, 4]
        assert spent.shares.tolist() == [0, 0, 0, 1, 0]


def test_tol_is_in_the_gains_own_unit():
    problem = fe.systems.pendulum(gusts=0.3)
    for tol in (1e-2, 1e-3, 1e-4):
        assert fe.solve_hjb(problem, 24, average=True, dt=0.02, tol=tol).report["error_bound"] <= tol


def test_a_start_may_be_on_another_device(pretended):
    start = fe.solve_hjb(fe.systems.pendulum(), 8)
    found = fe.solve_hjb(fe.systems.pendulum(), start=start, device=pretended)
    torch.testing.assert_close(found.values.cpu(), start.values, rtol=0, atol=1e-4)
