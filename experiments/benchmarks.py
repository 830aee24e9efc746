"""Runs every benchmark, one after another and each in its own process. Results go to runs/experiments."""

import subprocess
import sys
from pathlib import Path

import harness

if __name__ == "__main__":
    device = harness.parser(__doc__).parse_args().device
    runs = [
        subprocess.run([sys.executable, path, "--device", str(device)])
        for path in sorted(Path(__file__).parent.glob("bench_*.py"))
    ]
    sys.exit(any(run.returncode for run in runs))
