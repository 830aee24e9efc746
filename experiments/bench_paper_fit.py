"""The whole of Algorithm 1 (4-D, 2 actions, T = 50) against SciPy's k-d tree with NumPy."""

import os
import tempfile

import harness
import numpy as np
import torch
from scipy.spatial import cKDTree

import torchrl_fe as fe

HORIZON = 50


def make_log(count):
    """Uniform states of a noiseless nonlinear system, in random order."""
    random = np.random.default_rng(0)
    states, actions = random.uniform(-1, 1, (count, 4)), random.integers(2, size=count)
    drift = np.sin(3 * np.roll(states, 1, axis=1)) + (2 * actions[:, None] - 1) * [0, 1, 0, 0.5]
    return states, actions, -(states**2).sum(1), np.clip(states + 0.1 * drift, -1, 1)


def fit(log, device):
    return fe.fit_vrl(fe.Transitions(*log, device=device), horizon=HORIZON, method="paper")


def fit_with_scipy(states, actions, rewards, next_states):
    """Q with T steps to go in each cell, with all the earlier ones kept, as acting needs them."""
    cells = []
    for action in range(2):
        rows = np.flatnonzero(actions == action)
        cells.append(rows[cKDTree(states[rows]).query(next_states, workers=torch.get_num_threads())[1]])
    layers = [rewards]
    for _ in range(HORIZON - 1):
        layers.append(rewards + np.maximum(layers[-1].take(cells[0]), layers[-1].take(cells[1])))
    return layers[-1]


def first_fit(device, cache):
    os.environ["NUMBA_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = cache
    return harness.timed(lambda: fit(make_log(1000), device), repeats=1)[0]


def memory(count, device):
    """Above an interpreter that has only imported the package: the log, numba and the fit."""
    before = harness.resident_gigabytes()
    fit(make_log(count), device)
    return (
        torch.cuda.max_memory_allocated() / 1e9
        if device.type == "cuda"
        else harness.peak_gigabytes() - before
    )


def main(device, count=10**6):
    with tempfile.TemporaryDirectory() as cache:
        compiling, cached = (harness.in_new_process(first_fit, device, cache) for _ in range(2))
    fit(make_log(1000), device)
    sizes = (count // 10, count, count * 10)
    seconds = [harness.timed(lambda log=make_log(size): fit(log, device), 3)[0] for size in sizes]  # noqa: B008
    log = make_log(count)
    peer, expected = harness.timed(lambda: fit_with_scipy(*log))
    found = fit(log, device).q_values(log[0]).cpu().numpy()[np.arange(count), log[1]]
    np.testing.assert_array_equal(found, expected)
    results = {
        "transitions": sizes,
        "seconds": seconds,
        "growth_for_ten_times_the_data": [seconds[1] / seconds[0], seconds[2] / seconds[1]],
        "gigabytes": [harness.in_new_process(memory, size, device) for size in sizes],
        "scipy_seconds": peer,
        "times_faster": peer / seconds[1],
        "first_fit_seconds": {"compiling": compiling, "from_the_cache": cached},
    }
    harness.record("paper_fit", device, results, peers=["scipy"])


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
