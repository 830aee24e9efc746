"""Theorems 3 and 4 of Munos (1996): the error falls with the mesh, and with the segments observed."""

import math

import harness
import numpy as np
import torch

import torchrl_fe as fe

LEARNERS = ("replay", "online", "paper")


def square():
    """Leave the unit square soonest. Every action crosses the mesh's edges, as the published rule needs.

    The flow is constant, so a learner that covers the mesh reaches scheme (3) exactly, whatever its seed.
    """
    actions = [[1, 0.5], [-1, -0.5], [-0.5, 1], [0.5, -1]]
    problem = fe.ControlProblem(
        lambda x, u: u, actions, fe.Box([0, 0], [1, 1], "exit"), 0.3, None, lambda x: 1
    )
    x = problem.domain.sample(20_000, torch.Generator().manual_seed(0))
    return problem, lambda policy: float(
        (policy.value(x).cpu() - 0.3 ** x.minimum(1 - x).amin(1)).abs().mean()
    )


def pendulum(device):
    x = fe.Box([-math.pi, -2.5], [math.pi, 2.5], "wall").sample(20_000, torch.Generator().manual_seed(0))
    exact = fe.solve_hjb(fe.systems.pendulum(), 768, device=device).value(x)
    return fe.systems.pendulum(), lambda policy: float((policy.value(x) - exact).abs().mean())


def against_cells(problem, error, meshes, learned, device, seeds):
    curves = {
        label: (
            meshes,
            [[error(fe.solve_hjb(problem, cells, method=method, device=device)) for cells in meshes]],
        )
        for label, method in (("scheme (3)", "paper"), ("longer step", "default"))
    }
    for method in LEARNERS if learned else ():
        options = {"method": method, "device": device}
        runs = [
            [error(fe.learn_ferl(problem, n, 300 * (n + 1) ** 2, seed=seed, **options)) for n in learned]
            for seed in seeds
        ]
        curves[f"FERL, {method}"] = learned, runs
    return curves


def against_segments(problem, error, device, seeds):
    curves = {}
    for method in LEARNERS:
        totals, runs = [1000 * 2**power for power in range(1, 7 if method == "replay" else 11)], []
        for seed in seeds:
            learner = fe.FERL(
                problem.domain, problem.actions, problem.gamma, 32, method=method, device=device
            )
            more = np.diff([0, *totals])
            size = {"trajectories": 1024, "seed": seed, "learner": learner}
            runs.append([error(fe.learn_ferl(problem, total_steps=count, **size)) for count in more])
        curves[f"FERL, {method}"] = totals, runs
    return curves


def main(device, seeds=range(3)):
    swinging = pendulum(device)
    results = {
        "Leaving a square": against_cells(*square(), [4, 8, 16, 32, 64], [4, 8, 16], device, seeds),
        "Pendulum": against_cells(*swinging, [16, 32, 64, 128, 256], None, device, seeds),
        "Pendulum, 32 cells": against_segments(*swinging, device, seeds),
    }
    labels = ["cells per axis"] * 2 + ["segments observed"]
    panels = zip(results.items(), labels, strict=True)
    harness.draw(
        "theorem_mesh",
        [(title, x, "mean error of V", curves, ("log", "log")) for (title, curves), x in panels],
    )
    harness.record(
        "theorem_mesh", device, {title: harness.summary(curves) for title, curves in results.items()}
    )


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
