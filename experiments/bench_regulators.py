"""`solve_hjb` with no cells against saturated LQR, near rest and far from it; and the Qube from its exported C."""

import tempfile
from pathlib import Path

import harness
import regulators

import torchrl_fe as fe

PLANTS = (
    regulators.weak_cart,
    regulators.levitator,
    regulators.cart_pole,
    regulators.quadrotor,
    regulators.qube,
)
SHARES = {"near": 0.1, "far": 1.0}


def against_lqr(plant, device):
    policy = fe.solve_hjb(plant.problem, device=device).cpu()
    results = {"seconds": policy.report["seconds"], "cells": policy.report["cells"]}
    for name, share in SHARES.items():
        ours, theirs = (plant.costs(each, plant.starts(share, 400)) for each in (policy, plant.lqr))
        results[name] = float(ours.mean() / theirs.mean())
        results[f"{name}, share over 1% dearer"] = float((ours > 1.01 * theirs).double().mean())
    return policy, results


def from_c(plant, policy, max_bytes):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "qube.c"
        policy.export(path, max_bytes=max_bytes)
        law = regulators.exported_law(path)
        runs = [
            regulators.simulated_by_scipy(plant, law, start, 6) for start in plant.problem.starts[:2].tolist()
        ]
    return {"from hanging": runs[0][0], "near upright": runs[1][0], "last speed": max(abs(runs[0][1][2:]))}


def main(device):
    results = {}
    for faces in ("limit", "wall"):
        for make in PLANTS:
            plant = make(faces)
            policy, results[f"{make.__name__}, {faces}"] = against_lqr(plant, device)
    results["qube in C"] = from_c(plant, policy, None)
    results["qube in 128 KB"] = from_c(plant, policy, 128_000)
    results["qube by LQR"] = {"near upright": float(plant.costs(plant.lqr, plant.problem.starts[1:2]))}
    harness.record("regulators", device, results, peers=["scipy"])


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
