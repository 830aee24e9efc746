"""What the benchmarks and experiments share: options, timing, memory and the record of a run."""

import argparse
import importlib.util
import json
import platform
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from torchrl_fe.version import __version__

RESULTS = Path("runs/experiments")


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--device", default="cpu", type=torch.device)
    return options


def missing_package(error):
    """The package whose absence raised `error` or its cause, or None."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            package = error.name.partition(".")[0]
            if importlib.util.find_spec(package) is None:
                return package
        error = error.__cause__
    return None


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
    import psutil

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


def draw(name, panels):
    """One panel for each (title, x label, y label, curves, scales). A curve is (x, y for each seed): the
    line is the mean, and the band runs from the lowest to the highest."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2 * len(panels), 4), dpi=110, layout="constrained")
    for axes, (title, x_label, y_label, curves, scales) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        for label, (x, runs) in curves.items():
            (line,) = axes.plot(
                x, np.mean(runs, 0), "o-" if len(runs) > 1 else "o--", label=label, markersize=3
            )
            axes.fill_between(
                x, np.min(runs, 0), np.max(runs, 0), color=line.get_color(), alpha=0.2, linewidth=0
            )
        axes.set(title=title, xlabel=x_label, ylabel=y_label, xscale=scales[0], yscale=scales[1])
        axes.tick_params("x", which="minor", labelbottom=False)
        if scales[0] == "log" and max(x) < 1000:
            ticks = sorted({point for points, _ in curves.values() for point in points})
            axes.set_xticks(ticks, map(str, ticks))
        axes.legend(fontsize="small")
    RESULTS.mkdir(parents=True, exist_ok=True)
    figure.savefig(RESULTS / f"{name}.png")


def summary(curves):
    return {
        label: {"at": list(x), "mean": np.mean(runs, 0).tolist(), "range": np.ptp(runs, axis=0).tolist()}
        for label, (x, runs) in curves.items()
    }


def record(name, device, results, peers=()):
    """Print the results, and save them with the hardware and versions."""
    packages = ("torch", "numpy", "numba", *peers)
    entry = {
        "command": " ".join(["python", *sys.argv]),
        "hardware": hardware(device),
        "versions": {"torchrl-fe": __version__} | {package: version(package) for package in packages},
        "results": results,
    }
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(entry, indent=2) + "\n")
    print(
        json.dumps(
            json.loads(json.dumps(entry), parse_float=lambda text: float(f"{float(text):.4g}")), indent=2
        )
    )
