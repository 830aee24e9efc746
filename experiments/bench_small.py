"""Smooth problems in one and two axes with no cells, checks included: the first solve of each, and a second."""

import logging
import time

import harness
import torch

import torchrl_fe as fe

DAY = 0.25 / 63


def quadratic(x, u):
    return -x.square().sum(1) - u**2


def heater(device):
    box = fe.Box([-1], [1], "wall")
    problem = fe.ControlProblem(lambda x, u: u[:, None] - x**3, fe.Interval(-1, 1), box, 1, quadratic)
    return fe.solve_hjb(problem, device=device)


def mass(device):
    box = fe.Box([-3, -3], [3, 3], "wall")
    flow = lambda x, u: torch.stack([x[:, 1], u], 1)  # noqa: E731
    return fe.solve_hjb(fe.ControlProblem(flow, fe.Interval(-9, 9), box, 0.9, quadratic), device=device)


def oscillator(device):
    def van_der_pol(x, u):
        return torch.stack([x[:, 1], (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0] + u], 1)

    box = fe.Box([-2, -3], [2, 3], "wall")
    problem = fe.ControlProblem(van_der_pol, fe.Interval(-4, 4), box, 0.9, quadratic, starts=[[1.0, 0]])
    return fe.solve_hjb(problem, device=device)


def growth(device):
    def step(x, u, w):
        return (w.exp() * (x[:, 0] - u) ** 0.36)[:, None], u.log(), False

    consumption = fe.Interval(1e-3, lambda x: x[:, 0] - 1e-3)
    system = fe.System(
        step, consumption, fe.Box([0.05], [1.5], "wall"), 0.95, shocks=fe.Shocks.gaussian(0, 0.1)
    )
    return fe.solve_dp(system, device=device)


def put(device):
    system = fe.System(
        lambda x, u, w: (x * w.exp()[:, None], u * (100 - x[:, 0]), u > 0),
        [0, 1],
        fe.Box([0], [400], "wall"),
        discount_rate=0.05 * DAY,
        shocks=fe.Shocks.gaussian((0.05 - 0.15**2 / 2) * DAY, 0.15 * DAY**0.5),
    )
    return fe.solve_dp(system, horizon=63, final_reward=lambda x: (100 - x[:, 0]).clamp(min=0), device=device)


def shaken_mass(device):
    def step(x, u, w):
        return x + 0.3 * torch.stack([x[:, 1], u + w], 1), quadratic(x, u), False

    box = fe.Box([-3, -3], [3, 3], "wall")
    system = fe.System(step, fe.Interval(-6, 6), box, 0.9, shocks=fe.Shocks.gaussian(0, 1, count=3))
    return fe.solve_dp(system, device=device)


def main(device):
    logging.disable(logging.WARNING)
    fe.solve_hjb(fe.systems.line(), 4, device=device)  # which loads the kernels that all problems share
    results = {}
    for solve in (heater, growth, put, mass, oscillator, shaken_mass):
        times = []
        for _ in range(2):
            started = time.perf_counter()
            report = solve(device).report
            times.append(time.perf_counter() - started)
        errors = {
            name: report[name] for name in ("cells", "controller_error", "promise_error", "accuracy_reached")
        }
        results[solve.__name__] = {"first": times[0], "again": times[1], **errors}
    harness.record("small", device, results)


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
