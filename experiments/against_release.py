"""Rollouts, checks and solves beside an earlier version of this package, in turns on the same cores.

git worktree add ../released e5b5e1d
python experiments/against_release.py --other ../released
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import harness

HERE = Path(__file__).resolve().parent


def run_in(folder, only):
    environment = os.environ | {"PYTHONPATH": str(folder.resolve())}
    command = [sys.executable, HERE / "release_jobs.py", *only]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main(device, other, repeats, only):
    folders = {"ours": HERE.parent, "other": other}
    runs = [{name: run_in(folder, only) for name, folder in folders.items()} for _ in range(repeats)]
    results = {}
    for job in runs[0]["ours"]:
        seconds = {name: min(run[name][job]["seconds"] for run in runs) for name in folders}
        results[job] = seconds | {
            "times_faster": seconds["other"] / seconds["ours"],
            "first_call_waits": min(run["ours"][job]["first"] for run in runs) - seconds["ours"],
            "answers": [runs[0][name][job]["answer"] for name in folders],
        }
    harness.record("against_release", device, results)


if __name__ == "__main__":
    options = harness.parser(__doc__)
    options.add_argument("--other", type=Path, required=True, help="a checkout of the other version")
    options.add_argument("--repeats", type=int, default=2)
    options.add_argument("--only", nargs="*", default=[], help="words in the names of the jobs to run")
    main(**vars(options.parse_args()))
