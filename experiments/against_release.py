"""Solves and rollouts beside an earlier version of this package, in turns on the same cores.

git worktree add ../released a9239a0
python experiments/against_release.py --other ../released
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import harness

PROGRAM = """
import json, time, torch, torchrl_fe as fe

def rollouts(problem, cells, count, steps):
    policy, step = fe.solve_hjb(problem, cells), problem.simulator(0.05)
    starts = problem.domain.sample(count, torch.Generator().manual_seed(0))
    return lambda: fe.rollout(policy, step, starts, steps).returns.mean()

def solves(problem, cells):
    return lambda: fe.solve_hjb(problem, cells).values.amax(2).mean()

systems = fe.systems
work = {
    "Dubins on 48 cells": solves(systems.dubins_car(), 48),
    "two pendulums on 24 cells": solves(systems.pendulum(2), 24),
    "100 pendulum rollouts": rollouts(systems.pendulum(), 64, 100, 200),
    "20,000 pendulum rollouts": rollouts(systems.pendulum(), 64, 20_000, 40),
    "100 double integrator rollouts": rollouts(systems.double_integrator(), 64, 100, 40),
    "10,000 Dubins rollouts": rollouts(systems.dubins_car(), 16, 10_000, 20),
}
found = {}
for name, run in work.items():
    started = time.perf_counter()
    found[name] = float(run()), time.perf_counter() - started
print(json.dumps(found))
"""


def run_in(folder):
    environment = os.environ | {"PYTHONPATH": str(folder.resolve())}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=folder, env=environment, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def main(device, other, repeats):
    folders = {"ours": Path(__file__).parent.parent, "other": other}
    runs = [{name: run_in(folder) for name, folder in folders.items()} for _ in range(repeats)]
    results = {}
    for work in runs[0]["ours"]:
        seconds = {name: min(run[name][work][1] for run in runs) for name in folders}
        answers = [runs[0][name][work][0] for name in folders]
        results[work] = seconds | {"times_faster": seconds["other"] / seconds["ours"], "answers": answers}
    harness.record("against_release", device, results)


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument("--other", type=Path, required=True, help="a checkout of the other version")
    options.add_argument("--repeats", type=int, default=3)
    main(**vars(options.parse_args()))
