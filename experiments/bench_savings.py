"""A savings problem with 15 incomes, against QuantEcon's DiscreteDP and a hand-written numba loop."""

import math
from functools import partial

import harness
import numba
import numpy as np
import scipy.sparse
from quantecon.markov import DiscreteDP

import torchrl_fe as fe
from torchrl_fe.systems.stocks import income_chain

MODES, INTEREST, GAMMA, MOST = 15, 0.02, 0.96, 30.0
INCOMES, MATRIX = (field.numpy() for field in income_chain(MODES))
TOLERANCE = 1e-4
GOLDEN = (math.sqrt(5) - 1) / 2


def with_quantecon(points, method):
    """In its sparse form, with the next point of the grid as the action."""
    assets = np.linspace(0, MOST, points)
    spent = ((1 + INTEREST) * assets[:, None] + INCOMES).reshape(-1, 1) - assets
    states, actions = np.nonzero(spent > 0)
    columns = (actions[:, None] * MODES + np.arange(MODES)).ravel()
    entries = MATRIX[states % MODES].ravel(), columns, np.arange(len(states) + 1) * MODES
    chances = scipy.sparse.csr_matrix(entries, shape=(len(states), points * MODES))
    problem = DiscreteDP(-1 / spent[states, actions], chances, GAMMA, states, actions)
    return problem.solve(method, epsilon=TOLERANCE, max_iter=2000).v.reshape(points, MODES)


@numba.njit(inline="always")
def worth(saved, cash, expected, width):
    place = min(saved / width, len(expected) - 1.000000001)
    low = int(place)
    return GAMMA * (expected[low] + (place - low) * (expected[low + 1] - expected[low])) - 1 / (cash - saved)


@numba.njit(inline="always")
def golden_section(cash, expected, width):
    low, high = 0.0, min(0.99 * cash, MOST)
    left, right = high - GOLDEN * high, GOLDEN * high
    at_left, at_right = worth(left, cash, expected, width), worth(right, cash, expected, width)
    while high - low > 1e-4:
        if at_left > at_right:
            high, right, at_right = right, left, at_left
            left = high - GOLDEN * (high - low)
            at_left = worth(left, cash, expected, width)
        else:
            low, left, at_left = left, right, at_right
            right = low + GOLDEN * (high - low)
            at_right = worth(right, cash, expected, width)
    return left if low else 0.0


@numba.njit(parallel=True)
def by_hand(points):
    """The expectation first, golden section, 20 sweeps of Howard's, and the bounds of MacQueen and Porteus."""
    width = MOST / (points - 1)
    values, saved = np.zeros((MODES, points)), np.zeros((MODES, points))
    for sweep in range(100_000):
        expected, before = MATRIX @ values, values.copy()
        for mode in numba.prange(MODES):
            for point in range(points):
                cash = (1 + INTEREST) * point * width + INCOMES[mode]
                if sweep % 21 == 0:
                    saved[mode, point] = golden_section(cash, expected[mode], width)
                values[mode, point] = worth(saved[mode, point], cash, expected[mode], width)
        change = (values - before) * GAMMA / (1 - GAMMA)
        if sweep % 21 == 0 and change.max() - change.min() < TOLERANCE:
            break
    return (values + (change.max() + change.min()) / 2).T


def with_ours(points, device, read_points=None):
    system = fe.systems.savings(MODES, INTEREST, GAMMA, MOST)
    policy = fe.solve_dp(system, points - 1, tol=TOLERANCE, device=device)
    states = np.stack(
        np.meshgrid(np.linspace(0, MOST, read_points or points), range(MODES), indexing="ij"), -1
    )
    return policy.value(states).cpu().numpy()


def main(device, points):
    exact = by_hand(40 * (points - 1) + 1)[::40]
    solvers = {
        "ours": partial(with_ours, device=device),
        "numba by hand": by_hand,
        **{f"QuantEcon, {name}": partial(with_quantecon, method=name) for name in ("mpi", "pi", "vi")},
    }
    results = {}
    for name, solve in solvers.items():
        solve(100)  # compiles
        seconds, values = harness.timed(partial(solve, points), 1 if name.endswith("vi") else 5)
        results[name] = {"seconds": seconds, "error": np.abs(values - exact).mean()}
    # Its actions keep to the grid, so we reach its error on a coarser one.
    for coarser in range(points // 4, points, points // 40):
        seconds, values = harness.timed(partial(with_ours, coarser, device, points), 5)
        error = np.abs(values - exact).mean()
        results["ours, coarser"] = {"points": coarser, "seconds": seconds, "error": error}
        if error <= results["QuantEcon, mpi"]["error"]:
            break
    harness.record("savings", device, results, peers=["quantecon"])


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument("--points", type=int, default=400, help="of assets")
    main(**vars(options.parse_args()))
