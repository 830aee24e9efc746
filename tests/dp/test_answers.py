"""`solve_dp` against closed forms, enumeration and published examples."""

import math

import numpy as np
import pytest
import torch

import torchrl_fe as fe
from torchrl_fe.systems.stocks import income_chain


def policy_iteration(rewards, chances, gamma):
    """`[S, A]` and `[S, A, S]`."""
    states = np.arange(len(rewards))
    choices = rewards.argmax(1)
    for _ in range(200):
        values = np.linalg.solve(
            np.eye(len(states)) - gamma * chances[states, choices], rewards[states, choices]
        )
        choices = (rewards + gamma * chances @ values).argmax(1)
    return values, choices


def tabular(rewards, chances, gamma):
    rewards = torch.tensor(rewards, dtype=torch.float64)
    chances = torch.tensor(chances, dtype=torch.float64)

    def at(table, x, u):
        return table.to(x.device)[x[:, 0].long(), u.long()]

    return fe.System(
        lambda x, u, w: (w[:, None], at(rewards, x, u), False),
        range(rewards.shape[1]),
        fe.Box([0], [len(rewards) - 1], "wall", integer=[0]),
        gamma,
        shocks=fe.Shocks(range(len(rewards)), lambda x, u: at(chances, x, u)),
    )


def numbers(count):
    return torch.arange(count)[:, None]


@pytest.mark.parametrize("spread", [0, 0.1])
def test_growth_saves_the_share_of_brock_and_mirman(device, spread):
    def step(x, u, w):
        output = w.exp() * x[:, 0] ** 0.4
        return (u * output)[:, None], ((1 - u) * output).log(), False

    shocks = fe.Shocks.gaussian(0, spread, 5)
    system = fe.System(step, fe.Interval(0, 1), fe.Box([0.02], [1], "wall"), 0.96, shocks=shocks)
    policy = fe.solve_dp(system, 400, device=device)
    capital = torch.linspace(0.1, 0.9, 17, dtype=torch.float64)
    constant = (math.log(0.616) + 0.384 / 0.616 * math.log(0.384)) / 0.04
    assert policy.act(capital[:, None]).tolist() == pytest.approx([0.384] * 17, abs=0.004)
    assert policy.value(capital[:, None]).tolist() == pytest.approx(
        constant + 0.4 / 0.616 * capital.log(), abs=1e-3
    )


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_the_inventory_is_that_of_enumeration(device, backend):
    rewards = np.zeros((21, 16))
    chances = np.zeros((21, 16, 21))
    for stock, order, demand in np.ndindex(21, 16, 41):
        chance = math.exp(-4) * 4**demand / math.factorial(demand)
        left = min(stock + order, 20) - demand
        rewards[stock, order] -= chance * (
            10 * bool(order) + 2 * order + 0.5 * max(left, 0) + 8 * max(-left, 0)
        )
        chances[stock, order, max(left, 0)] += chance
    values, orders = policy_iteration(rewards, chances, 0.95)
    policy = fe.solve_dp(fe.systems.inventory(), tol=1e-9, device=device, backend=backend)
    assert policy.value(numbers(21)).tolist() == pytest.approx(values, abs=1e-8)
    assert policy.act(numbers(21)).tolist() == orders.tolist()
    assert float(policy.value([0])) == pytest.approx(-312.3, abs=0.05)
    assert policy.value([[2.4], [2.6]]).tolist() == policy.value([[2], [3]]).tolist()


def test_the_forest_of_pymdptoolbox():
    waiting = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]]
    forest = tabular([[0, 0], [0, 1], [4, 2]], [[row, [1, 0, 0]] for row in waiting], 0.9)
    assert fe.solve_dp(forest).value(numbers(3)).tolist() == pytest.approx([26.244, 29.484, 33.484])
    assert fe.solve_dp(forest, horizon=3).value(numbers(3)).tolist() == pytest.approx(
        [2.6973, 5.9373, 9.9373]
    )


def test_putermans_example_rules_an_action_out():
    policy = fe.solve_dp(
        tabular([[5, 10], [-1, -math.inf]], [[[0.5, 0.5], [0, 1]], [[0, 1], [0.5, 0.5]]], 0.95)
    )
    assert policy.value(numbers(2)).tolist() == pytest.approx([-60 / 7, -20], abs=1e-4)
    assert policy.q_values(numbers(2)).isinf().tolist() == [[False, False], [False, True]]


def test_the_growth_model_of_quantecon():
    def step(x, u, w):
        eaten = x[:, 0] - u
        return (u + w)[:, None], eaten.sqrt().where(eaten >= 0, -math.inf), False

    system = fe.System(
        step, range(6), fe.Box([0], [15], "wall", integer=[0]), 0.9, shocks=fe.Shocks(range(11))
    )
    policy = fe.solve_dp(system)
    assert policy.act(numbers(16)).tolist() == [0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 5, 5, 5]
    assert policy.value([[0], [15]]).tolist() == pytest.approx([19.01740222, 23.27761762], abs=1e-4)


def test_a_gambler_with_no_discount_plays_boldly():
    def step(x, u, w):
        wealth = x[:, 0] + u * w
        return (
            wealth[:, None],
            (wealth >= 16).double().where(u <= x[:, 0], -math.inf),
            (wealth >= 16) | (wealth <= 0),
        )

    shocks = fe.Shocks([1, -1], [0.4, 0.6])
    policy = fe.solve_dp(
        fe.System(step, range(1, 9), fe.Box([1], [15], "wall", integer=[0]), 1, shocks=shocks)
    )
    assert policy.value([[4], [8], [12]]).tolist() == pytest.approx([0.16, 0.4, 0.64], abs=1e-5)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_chain_of_incomes_gives_what_its_whole_table_does(device, backend):
    incomes, matrix = income_chain(5)
    assets = np.linspace(0, 12, 121)

    def step(x, u, w):
        spent = 1.02 * x[:, 1] + incomes.to(x.device)[x[:, 0].long()] - u
        return torch.stack([w, u], 1), spent.log().where(spent > 0, -math.inf), False

    box = fe.Box([0, 0], [4, 12], "wall", integer=[0])
    system = fe.System(step, assets, box, 0.95, shocks=fe.Shocks.markov(matrix, 0))
    policy = fe.solve_dp(system, 120, device=device, backend=backend)
    spent = 1.02 * assets[:, None] + incomes.numpy()[:, None, None] - assets
    utility = np.where(spent > 0, np.log(spent.clip(min=1e-300)), -np.inf)
    values = np.zeros((5, 121))
    for _ in range(400):
        values = (utility + 0.95 * (matrix.numpy() @ values)[:, None]).max(2)
    assert policy.value(policy.mesh.states()).tolist() == pytest.approx(values.ravel(), abs=1e-4)
    assert policy.report["table_bytes_per_rank"] < 5 * 121 * 121 * 40


def test_the_savings_earn_what_they_promise():
    system = fe.systems.savings(5)
    result = fe.check(fe.solve_dp(system, 300), system, starts=[[2.0, 1], [9.0, 3]])
    assert result.gap < 4 * result.standard_error + 0.03


def test_a_regulator_with_shocks_and_a_cost_that_changes_follows_riccati():
    def step(x, u, w, t):
        return 1.1 * x + (u + w)[:, None], -(1 + t) * x[:, 0] ** 2 - 2 * u**2, False

    system = fe.System(
        step, fe.Interval(-6, 6), fe.Box([-5], [5.3], "wall"), 0.97, shocks=fe.Shocks.gaussian(0, 0.3)
    )
    policy = fe.solve_dp(system, 300, horizon=6, final_reward=lambda x: -3 * x[:, 0] ** 2)
    weight = 3.0
    constant = 0.0
    for t in reversed(range(6)):
        constant = 0.97 * (constant + 0.09 * weight)
        gain = 0.97 * weight * 1.1 / (2 + 0.97 * weight)
        weight = 1 + t + 2 * 1.1 * gain
        assert float(policy.value([1.7], t)) == pytest.approx(-weight * 1.7**2 - constant, rel=2e-3)
        assert float(policy.act([1.7], t)) == pytest.approx(-gain * 1.7, abs=0.02)


def test_cells_are_chosen_for_the_continuous_axes():
    policy = fe.solve_dp(fe.systems.savings(3), accuracy=0.02, seconds=math.inf)
    assert policy.report["accuracy_reached"]
    assert policy.report["cells"][1] == 2


def test_gaussian_points_have_the_moments():
    from scipy import stats

    shocks = fe.Shocks.gaussian([1, -2], [0.5, 3], 4)
    offsets = shocks.values - torch.tensor([1, -2])
    for power in range(1, 8):
        expected = [stats.norm.moment(power, scale=scale) for scale in (0.5, 3)]
        assert (shocks.probabilities @ offsets**power).tolist() == pytest.approx(expected, abs=1e-8)


def test_shocks_are_drawn_by_their_chances_and_by_the_seed():
    system = tabular([[0], [1]], [[[0.9, 0.1]], [[0.3, 0.7]]], 0.9)
    log = system.sample(8000)
    means = [float(log.next_states[log.states == state].mean()) for state in (0, 1)]
    assert means == pytest.approx([0.1, 0.7], abs=0.025)
    policy = fe.solve_dp(system)
    first, again, other = (fe.rollout(policy, system, numbers(2), 50, seed=seed).states for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def walking(step, **options):
    box = options.pop("box", fe.Box([0], [4], "wall", integer=[0]))
    return fe.System(step, [-1.0, 1.0], box, 0.9, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fe.solve_dp(walking(lambda x, u: (x + torch.randint_like(x, 2), u, False))), "shocks="),
        (lambda: fe.solve_dp(walking(lambda x, u: (x + 0.5, u, False))), "fraction"),
        (lambda: fe.solve_dp(walking(lambda x, u: (x, (u * x[:, 0]).log(), False))), "NaN"),
        (lambda: fe.solve_dp(walking(lambda x, u, t: (x, t, False))), "needs a horizon"),
        (lambda: fe.solve_dp(walking(lambda x, u: (x, u, False), clearance=lambda x: x[:, 0] > 1)), "signed"),
        (lambda: fe.solve_dp(fe.systems.line()), "solve_hjb"),
        (lambda: fe.systems.battery().sample(9), "takes the time"),
        (lambda: fe.learn_ferl(fe.systems.savings(), cells=4, total_steps=9), "shocks"),
        (lambda: fe.Shocks([1, 2], [0.5, 0.6]), "add up"),
        (lambda: fe.Box([0], [2.5], "wall", integer=[0]), "whole numbers"),
    ],
)
def test_what_cannot_be_solved_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_stopped_induction_resumes_from_its_checkpoint(tmp_path):
    options = {"cells": 16, "horizon": 9, "checkpoint": fe.Checkpoint(tmp_path / "c.safetensors", 0)}
    first, again = (fe.solve_dp(fe.systems.battery(), **options) for _ in range(2))
    other = fe.solve_dp(fe.systems.battery(efficiency=0.5), **options | {"checkpoint": None})
    assert "resumed_from" in again.report
    assert torch.equal(first.commands, again.commands)
    assert not torch.equal(first.commands, other.commands)


def test_the_picture_of_a_line_shows_its_values():
    system = fe.systems.inventory()
    policy = fe.solve_dp(system)
    panel = fe.plot_policy(policy, fe.rollout(policy, system, [[0]], 5)).axes[0]
    assert panel.get_ylim()[0] < policy.value([0]) < panel.get_ylim()[1]


def test_with_no_discount_a_free_wait_does_not_go_on_for_ever():
    def step(x, u):
        return x + u[:, None], (x[:, 0] + u == 5).double(), x[:, 0] + u == 5

    system = fe.System(step, [0, 1], fe.Box([0], [4], "wall", integer=[0]), 1)
    assert fe.solve_dp(system).act(numbers(5)).tolist() == [1] * 5


def test_a_periodic_whole_number_axis_keeps_both_its_ends():
    week = fe.Box([1], [7], "periodic", integer=[0])
    system = fe.System(lambda x, u: (x + 1, (x[:, 0] == 7).double(), False), [0], week, 0.5)
    assert fe.solve_dp(system).value([[7], [1], [8]]).tolist() == pytest.approx(
        [128 / 127, 2 / 127, 2 / 127], abs=1e-5
    )


@pytest.mark.parametrize("integer", [[0, 1], [1]])
def test_a_shock_that_matters_at_one_pair_is_not_taken_for_a_chain(integer):
    def step(x, u, w):
        return torch.stack([x[:, 0], w], 1), -u - 9 * w * (x[:, 0] == 0) * (u == 0), False

    box = fe.Box([0, 0], [999, 3], "wall", integer=integer)
    policy = fe.solve_dp(
        fe.System(step, range(20), box, 0.5, shocks=fe.Shocks(range(4))), *[999] * (len(integer) == 1)
    )
    assert policy.value([[0, 1], [1, 1]]).tolist() == pytest.approx([-2, 0], abs=1e-4)
