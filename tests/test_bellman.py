import dataclasses
import gc
import weakref

import numpy as np
import pytest
import torch
from oracles import policy_iteration

import torchrl_fe as fe
from torchrl_fe.bellman.anderson import Anderson
from torchrl_fe.bellman.fixed_point import solve_fixed_point
from torchrl_fe.bellman.induction import solve_backwards
from torchrl_fe.bellman.operators import Expectation, Operator
from torchrl_fe.bellman.rows import Rows


def random_rows(count, k, discount, seed=0, device="cpu"):
    random = np.random.default_rng(seed)
    rewards = random.normal(size=(count, 3))
    rewards[::4, 1] = -np.inf
    nodes = (np.arange(count)[:, None, None] + random.integers(-9, 10, (count, 3, k))) % count
    weights = discount * random.dirichlet(np.ones(k), (count, 3))
    fields = rewards, nodes.astype(np.int32), weights
    return Rows(*(torch.tensor(field, device=device)[:, None] for field in fields))


def exact_values(rows):
    rewards, nodes, weights = (field.cpu().numpy() for field in rows.flat()[:3])
    dense = np.zeros((len(nodes), 3, len(nodes)))
    np.add.at(dense, (np.arange(len(nodes))[:, None, None], np.arange(3)[:, None], nodes), weights)
    return torch.tensor(policy_iteration(rewards, dense))


@pytest.mark.parametrize("k", [1, 10])
def test_tuned_backups_equal_the_reference(tuned, k):
    rows = random_rows(1031, k, 0.9, device=tuned["device"])
    found, expected = (
        solve_backwards(Expectation(rows, name), 4).values for name in (tuned["backend"], "torch")
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-13)


def test_the_layers_are_freed_with_their_solution():
    gc.disable()
    try:
        layers = weakref.ref(solve_backwards(Expectation(random_rows(20, 1, 0.9)), 4).values)
        assert layers() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(("k", "discount", "tol"), [(1, 0.99, 1e-3), (10, 0.5, 1e-11), (10, 0.9999, 1e-2)])
def test_tol_bounds_the_distance_to_the_fixed_point(device, backend, k, discount, tol):
    for seed in range(3):
        rows = random_rows(120, k, discount, seed, device)
        solution = solve_fixed_point(Expectation(rows, backend), tol)
        assert (solution.values[0].cpu() - exact_values(rows)).abs().max() <= solution.error_bound + 1e-14
        assert solution.error_bound <= tol


def test_the_default_tolerance_follows_the_size_of_the_values():
    rows = random_rows(120, 10, 0.99)
    for size in (1e-12, 1e10):
        expected = size * exact_values(rows)
        found = solve_fixed_point(Expectation(dataclasses.replace(rows, rewards=size * rows.rewards))).values[
            0
        ]
        assert (found - expected).abs().max() <= 1e-6 * expected.abs().max()


def test_several_threads_give_the_same_bits_each_time_and_the_values_of_one(threads):
    table = Expectation(random_rows(30_000, 10, 0.9))
    alone = solve_fixed_point(table, 1e-8).values
    threads(3)
    first, second = (solve_fixed_point(table, 1e-8).values for _ in range(2))
    assert torch.equal(first, second)
    assert (first - alone).abs().max() <= 2e-8


@pytest.mark.parametrize(
    ("limits", "cause"), [({"max_sweeps": 4}, "after 4 sweeps"), ({"tol": 1e-18}, "float64")]
)
def test_a_solver_that_falls_short_raises(limits, cause):
    with pytest.raises(fe.NotConverged, match=cause):
        solve_fixed_point(Expectation(random_rows(120, 10, 0.99)), **limits)


class WorstChoice(Operator):
    """Another backup, with nothing but the two methods that a solver needs."""

    def __init__(self, rows):
        self.rows, self.size, self.device = rows, len(rows), rows.rewards.device

    def apply(self, values, out):
        out[:] = self.rows.q_values(values).flatten(1).amin(1)

    def contraction(self):
        return float(self.rows.discounts().max())


def test_the_solvers_take_any_operator():
    rows = random_rows(120, 10, 0.9)
    rows = dataclasses.replace(rows, rewards=rows.rewards.nan_to_num(neginf=0))
    expected = -exact_values(dataclasses.replace(rows, rewards=-rows.rewards))
    torch.testing.assert_close(
        solve_fixed_point(WorstChoice(rows), 1e-9).values[0], expected, rtol=0, atol=1e-9
    )
    torch.testing.assert_close(
        solve_backwards(WorstChoice(rows), 300).values[-1], expected, rtol=0, atol=1e-9
    )


def test_the_solver_recovers_when_extrapolation_only_does_harm(monkeypatch):
    """Only going back to the best values, with longer rounds, can then reach the fixed point."""
    monkeypatch.setattr(Anderson, "extrapolate", lambda self, start, result: result + 1e3)
    rows = random_rows(120, 10, 0.99)
    solution = solve_fixed_point(Expectation(rows), 1e-6, max_sweeps=100_000)
    assert (solution.values[0] - exact_values(rows)).abs().max() <= 1e-6


def test_extrapolation_solves_a_linear_iteration_and_forgets_on_request():
    rates, anderson = torch.tensor([0.5, 0.9, 0.999], dtype=torch.float64), Anderson(torch.zeros(3).double())
    values = torch.zeros_like(rates)
    for _ in range(6):
        values = anderson.extrapolate(values, 1 + rates * values)
    torch.testing.assert_close(values, 1 / (1 - rates), rtol=1e-4, atol=0)
    anderson.forget()
    assert torch.equal(anderson.extrapolate(rates, 2 * rates), 2 * rates)
