"""All CUDA tests and GPU benchmarks within ten minutes, printed as the table for docs/performance.md."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import bench_mesh_size
import bench_neighbours
import bench_throughput
import harness
import torch

import torchrl_fe as fe

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 590
SECONDS_FOR_TESTS = 270


def neighbours(device, count=10**6):
    seconds = bench_neighbours.on_a_gpu(device, count, with_cupy=bool(importlib.util.find_spec("cupy")))[
        "seconds"
    ]
    ours = seconds.pop("ours")
    ratios = ", ".join(f"{peer / ours:.3g} times {name}" for name, peer in seconds.items())
    return f"{ours:.3g} s: {ratios}" + ("" if "cupy" in seconds else "; CuPy is not installed")


def backup(device, cells=48):
    found = bench_throughput.backup(device, cells)
    return f"{found['seconds']:.3g} s: {found['share_of_copy_bandwidth']:.0%} of the copy bandwidth"


def plans(device, transitions=10**7):
    return f"{bench_throughput.plans(device, transitions, transitions // 10)['seconds']:.3g} s"


def dubins(device, cells=48):
    return _beside_the_cpu(lambda where: fe.solve_hjb(fe.systems.dubins_car(), cells, device=where), device)


def rollouts(device, count=100_000, steps=100):
    problem = fe.systems.pendulum()
    starts = problem.domain.sample(count, torch.Generator().manual_seed(0))
    policies = {where: fe.solve_hjb(problem, 16, device=where) for where in ("cpu", device)}
    return _beside_the_cpu(
        lambda where: fe.rollout(policies[where], problem.simulator(0.05), starts, steps), device
    )


def segments(device, count=10**6):
    problem = fe.systems.pendulum()
    system = fe.System(problem.simulator(0.01), problem.actions, problem.domain, problem.gamma)
    data = system.sample(count, device=device)
    learner = fe.FERL(problem.domain, problem.actions, problem.gamma, 128, device=device)
    return f"{count / harness.timed(lambda: learner.observe(data))[0] / 1e6:.3g}M a second"


def three_pendulums(device):
    found = bench_mesh_size.measure(3, 16, device)
    return f"{found['seconds']:.3g} s, {found['peak_gigabytes']:.3g} GB, mean error {found['mean_error']:.3g}"


def _beside_the_cpu(work, device):
    ours, cpu = (harness.timed(lambda where=where: work(where), 2)[0] for where in (device, "cpu"))
    return f"{ours:.3g} s: {cpu / ours:.3g} times this machine's CPU"


WORK = {
    "Cells for 1M x 1M in 4-D": neighbours,
    "One backup of two pendulums on 48 cells": backup,
    "Fit of 10M transitions, and plans from 1M states": plans,
    "Dubins on 48 cells": dubins,
    "100 steps of 100,000 pendulum rollouts": rollouts,
    "Segments through FERL": segments,
    "Three pendulums on 16 cells": three_pendulums,
}


def last_line(arguments, seconds):
    """What Python last prints for `arguments`, and whether it succeeded. One failure must not cost the other rows."""
    command = [sys.executable, "-u", *arguments]
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, cwd=ROOT, process_group=0
    )
    try:
        printed = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        printed = None
    finally:
        with suppress(ProcessLookupError):  # the whole group, since workers would go on holding the GPU
            os.killpg(process.pid, signal.SIGKILL)
    if printed is None:
        print(process.communicate()[0], file=sys.stderr)
        return "out of time", False
    print(printed, file=sys.stderr)
    line = printed.strip().rpartition("\n")[2].strip("= ")
    return (line, True) if process.returncode == 0 else (f"failed: {line or 'see above'}", False)


def pytest_arguments():
    """Those of Python that run the device tests with the packages that are there."""
    arguments = ["-m", "pytest", "-v", "-rfEs", "-k", "cuda or triton", "-p", "skip_missing"]
    if importlib.util.find_spec("xdist"):
        arguments += ["-p", "xdist.plugin", "-n", "4"]
    return arguments


def device_tests():
    if not importlib.util.find_spec("pytest"):
        return "skipped: needs pytest", True
    # The machine's own plugins may warn, and the tests make every warning an error.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    paths = [ROOT, ROOT / "tests", ROOT / "experiments", os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))  # to find `skip_missing`
    return last_line(pytest_arguments(), SECONDS_FOR_TESTS)


def result_of(work, device):
    try:
        return work(device)
    except ImportError as error:
        package = harness.missing_package(error)
        if package is None:
            raise
        return f"skipped: needs {package}"


def report():
    deadline = time.monotonic() + SECONDS
    rows = {"CUDA tests": device_tests()}
    for done, name in enumerate(WORK):
        share = min(1, 2 / (len(WORK) - done))  # of the time that is left
        rows[name] = last_line(
            [ROOT / "experiments/gpu_report.py", "--only", name], share * (deadline - time.monotonic())
        )
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n\n| Work | Result |\n|---|---|")
    for name, (result, _) in rows.items():
        print(f"| {name} | {result} |")
    return all(succeeded for _, succeeded in rows.values())


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--only", choices=WORK, help="one row of the table")
    only = options.parse_args().only
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU and the CUDA build of torch; torch.cuda.is_available() is False.")
    if only is not None:
        print(result_of(WORK[only], torch.device("cuda")))
    elif not report():
        sys.exit(1)
