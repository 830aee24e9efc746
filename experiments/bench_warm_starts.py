"""Twenty solves over a rising discount, each from the one before, in units of one solve from nothing."""

import logging
from functools import partial

import harness
import numpy as np

import torchrl_fe as fe

SOLVES = 20
CASES = {  # the solver, the problem for a gamma, the first and last gamma, and the cells
    "savings": (fe.solve_dp, fe.systems.savings, (0.94, 0.96), None),
    "savings, 400 cells": (fe.solve_dp, fe.systems.savings, (0.94, 0.96), 400),
    "savings, 4,000 cells": (fe.solve_dp, fe.systems.savings, (0.94, 0.96), 4000),
    "pendulum": (fe.solve_hjb, fe.systems.pendulum().replace, (0.8, 0.85), None),
    "pendulum, 256 cells": (fe.solve_hjb, fe.systems.pendulum().replace, (0.8, 0.85), 256),
}


def in_turn(solve, problems, policy):
    for problem in problems:
        policy = solve(problem, start=policy)
    return policy


def main(device):
    logging.disable(logging.WARNING)
    results = {}
    for name, (solver, problem, gammas, cells) in CASES.items():
        solve = partial(solver, device=device)
        first, *others = (problem(gamma=gamma) for gamma in np.linspace(*gammas, SOLVES + 1))
        cold, policy = harness.timed(partial(solve, first, cells))
        warm = harness.timed(partial(in_turn, solve, others, policy), 2)[0]
        results[name] = {"cold_seconds": cold, "warm_seconds": warm, "in_cold_solves": warm / cold}
    harness.record("warm_starts", device, results)


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
