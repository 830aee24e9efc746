"""The whole of Algorithm 1 (4-D, 2 actions, T = 50) against SciPy's k-d tree with NumPy."""

import os

import harness
import numpy as np
import torch
from scipy.spatial import cKDTree

import torchrl_fe as fe

HORIZON = 50


def make_log(count, scattered=False):
    """Uniform states of a noiseless nonlinear system, in random order. Scattered next states land anywhere."""
    random = np.random.default_rng(0)
    states, actions = random.uniform(-1, 1, (count, 4)), random.integers(2, size=count)
    drift = np.sin(3 * np.roll(states, 1, axis=1)) + (2 * actions[:, None] - 1) * [0, 1, 0, 0.5]
    next_states = random.uniform(-1, 1, (count, 4)) if scattered else np.clip(states + 0.1 * drift, -1, 1)
    return states, actions, -(states**2).sum(1), next_states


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


def against_scipy(count, device, scattered=False, processor=None):
    """In a process of its own, since numba reads the processor when it is imported."""
    if processor is not None:
        os.environ.update(NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES="")
    fit(make_log(1000), device)
    log = make_log(count, scattered)
    repeats = 1 if count > 10**6 else 3
    seconds, policy = harness.timed(lambda: fit(log, device), repeats)
    peak = torch.cuda.max_memory_allocated() / 1e9 if device.type == "cuda" else harness.peak_gigabytes()
    some = np.arange(100_000)
    found = policy.q_values(log[0][some]).cpu().numpy()[some, log[1][some]]
    del policy
    peer, expected = harness.timed(lambda: fit_with_scipy(*log), min(repeats, 2))
    np.testing.assert_array_equal(found, expected[some])
    return {"seconds": seconds, "peak_gigabytes": peak, "scipy_seconds": peer, "times_faster": peer / seconds}


def main(device):
    cases = {
        "100k": (10**5, device),
        "1M": (10**6, device),
        "1M, scattered": (10**6, device, True),
        "1M, AVX2": (10**6, device, False, "haswell"),
        "10M": (10**7, device),
    }
    results = {}
    for name, case in cases.items():
        results[name] = harness.in_new_process(against_scipy, *case)
        print(name, results[name], flush=True)
    harness.record("paper_fit", device, results, peers=["scipy"])


if __name__ == "__main__":
    main(harness.parser(__doc__).parse_args().device)
