"""A battery with an `Interval` over a year of hourly prices, against HiGHS on the same linear program."""

import harness
import numpy as np
import scipy.optimize
import scipy.sparse
import torch

import torchrl_fe as fe

HOURS = 8760
CAPACITY, POWER, EFFICIENCY = 13.5, 5.0, 0.95
CELLS = 27


def year_of_prices():
    hours = np.arange(HOURS)
    daily = 50 - 14 * np.cos(2 * np.pi * hours / 24 - 0.8) - 17 * np.cos(4 * np.pi * hours / 24 - 0.9)
    return daily * np.exp(0.25 * np.random.default_rng(0).normal(size=HOURS))


def with_highs(prices):
    """The variables are what is charged, what is discharged, and the charge after each hour."""
    each = scipy.sparse.identity(HOURS)
    balance = scipy.sparse.hstack([-each, each, each - scipy.sparse.eye(HOURS, k=-1)])
    costs = np.concatenate([prices / EFFICIENCY, -prices * EFFICIENCY, np.zeros(HOURS)])
    bounds = np.stack([np.zeros(3 * HOURS), np.repeat([POWER, POWER, CAPACITY], HOURS)], 1)
    return -scipy.optimize.linprog(costs, A_eq=balance, b_eq=np.zeros(HOURS), bounds=bounds).fun


def with_ours(prices, actions, faces, device):
    schedule = torch.tensor(prices, device=device)

    def step(x, u, t):
        bought = torch.where(u > 0, u / EFFICIENCY, u * EFFICIENCY)
        return x + u[:, None], -schedule[t.long()] * bought, False

    battery = fe.System(step, actions, fe.Box([0], [CAPACITY], faces), 1)
    return float(fe.solve_dp(battery, CELLS, horizon=HOURS, device=device).value([0.0]))


def main(device):
    prices = year_of_prices()
    within_the_charge = fe.Interval(
        lambda x: (-x[:, 0]).clamp(min=-POWER), lambda x: (CAPACITY - x[:, 0]).clamp(max=POWER)
    )
    solvers = {
        "HiGHS": lambda: with_highs(prices),
        "ours, between limits": lambda: with_ours(prices, fe.Interval(-POWER, POWER), "limit", device),
        "ours, with bounds": lambda: with_ours(prices, within_the_charge, "wall", device),
    }
    results = {
        name: dict(zip(("seconds", "value"), harness.timed(solve, 2), strict=True))
        for name, solve in solvers.items()
    }
    harness.record("battery", device, results, peers=["scipy"])


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
