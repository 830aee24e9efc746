"""Exported C: the time of one decision, and how often it agrees with `act`."""

import subprocess
import tempfile
from pathlib import Path

import harness
import numpy as np
import torch

import torchrl_fe as fe

DRIVER = """
#include <stdio.h>
#include <time.h>
#include "ctl.h"
static float states[COUNT][CTL_STATE_SIZE], actions[COUNT];
int main(void) {
    double least = 1e9;
    if (!fread(states, sizeof states, 1, stdin)) return 1;
    for (int repeat = 0; repeat < 5; repeat++) {
        clock_t started = clock();
        for (int i = 0; i < COUNT; i++) ctl_act(states[i], &actions[i]);
        double seconds = (double)(clock() - started) / CLOCKS_PER_SEC;
        least = seconds < least ? seconds : least;
    }
    printf("%g\\n", 1e6 * least / COUNT);
    for (int i = 0; i < COUNT; i++) printf("%.9g\\n", actions[i]);
    return 0;
}
"""
COUNT = 20_000


def measure(policy, states, **options):
    """States come in random order, so the cache helps as little as it can."""
    states = states[torch.randperm(len(states), generator=torch.Generator().manual_seed(0))[:COUNT]].float()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        report = policy.export(folder / "ctl.c", **options)
        (folder / "main.c").write_text(DRIVER)
        subprocess.run(["cc", "-O2", f"-DCOUNT={COUNT}", "main.c", "ctl.c", "-lm"], cwd=folder, check=True)
        printed = subprocess.run(
            [folder / "a.out"], input=states.numpy().tobytes(), capture_output=True, check=True
        )
    microseconds, *actions = map(float, printed.stdout.split())
    agreement = np.isclose(actions, policy.act(states).flatten(), atol=1e-4).mean()
    return {"microseconds": microseconds, "agrees_with_act": agreement} | report | {"files": None}


def earned(policy):
    return fe.check(policy, fe.systems.pendulum().replace(starts=None)).earned.mean()


def main(device):
    problem = fe.systems.pendulum()
    swing = fe.solve_hjb(problem, 128)
    states = problem.domain.sample(COUNT, torch.Generator().manual_seed(1))
    results = {"mesh": measure(swing, states)}
    for size in (32_000, 4000):
        results[f"mesh in {size}"] = measure(swing, states, max_bytes=size, score=earned)
    for env in ("CartPole-v1", "MountainCar-v0", "Acrobot-v1"):
        policy = fe.fit_vrl(
            fe.collect(env, 100_000, keep_action=0.9 * (env == "MountainCar-v0")), neighbours=16
        )
        states = fe.collect(env, COUNT, seed=1, policy=policy, epsilon=0.5).states
        results[env] = measure(policy, states)
    harness.record("c", device, results)


if __name__ == "__main__":
    main(**vars(harness.parser(__doc__).parse_args()))
