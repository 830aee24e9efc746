"""Runs every benchmark, one after another and each in its own process. Results go to runs/experiments."""

import subprocess
import sys
from pathlib import Path

import harness

ON_A_GPU_ALSO = [
    ["bench_pendulum.py", "--count", "2", "--meshes", "32"],
    ["bench_mesh_size.py", "--count", "3", "--meshes", "16"],
]

if __name__ == "__main__":
    device, folder = harness.parser(__doc__).parse_args().device, Path(__file__).parent
    commands = [[path.name] for path in sorted(folder.glob("bench_*.py"))] + ON_A_GPU_ALSO * (
        device.type == "cuda"
    )
    runs = [
        subprocess.run([sys.executable, folder / name, *options, "--device", str(device)])
        for name, *options in commands
    ]
    sys.exit(any(run.returncode for run in runs))
