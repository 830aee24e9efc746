"""What the benchmarks and experiments share: options, timing, memory and the record of a run."""

import argparse
import json
import platform
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch

RESULTS = Path("runs/experiments")


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", default="cpu", type=torch.device)
    return options


def timed(work, repeats=3):
    """The least time of several runs, and the last result."""
    least = float("inf")
    for _ in range(repeats):
        result = None  # so that two results are never held at once
        _wait()
        started = time.perf_counter()
        result = work()
        _wait()
        least = min(least, time.perf_counter() - started)
    return least, result


def _wait():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_gigabytes():
    return psutil.Process().memory_info().rss / 1e9


def peak_gigabytes():
    status = Path("/proc/self/status")
    if status.exists():  # Linux's getrusage starts from the parent's peak
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {torch.get_num_threads()} threads"


def record(name, device, results, peers=()):
    """Print the results, and save them with the hardware and versions."""
    packages = ("torchrl-fe", "torch", "numpy", "numba", *peers)
    entry = {
        "command": " ".join(["python", *sys.argv]),
        "hardware": hardware(device),
        "versions": {package: version(package) for package in packages},
        "results": results,
    }
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(entry, indent=2) + "\n")
    print(
        json.dumps(
            json.loads(json.dumps(entry), parse_float=lambda text: float(f"{float(text):.4g}")), indent=2
        )
    )
