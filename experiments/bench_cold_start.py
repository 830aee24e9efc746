"""From starting Python to the first action: when the kernels must be compiled, and when they are cached."""

import os
import subprocess
import sys
import tempfile

import harness

PROGRAMS = {
    "importing torch alone": "import torch",
    "--help": "import sys; from torchrl_fe.cli import main; sys.argv[1:] = ['--help']; main()",
    "fit_vrl": "import torchrl_fe as fe; fe.fit_vrl(fe.systems.car_on_the_hill().sample(5000, 0, '{}')).act([0, 0])",
    "solve_hjb": "import torchrl_fe as fe; fe.solve_hjb(fe.systems.pendulum(), 128, device='{}').act([0, 0])",
}


def seconds(program, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
    return harness.timed(
        lambda: subprocess.run(
            [sys.executable, "-c", program], env=environment, check=True, stdout=subprocess.DEVNULL
        ),
        1,
    )[0]


if __name__ == "__main__":
    device, results = harness.parser(__doc__).parse_args().device, {}
    for name, program in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as cache:
            results[name] = {
                state: seconds(program.format(device), cache) for state in ("compiling", "cached")
            }
    harness.record("cold_start", device, results)
