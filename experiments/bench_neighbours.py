"""Exact nearest neighbours, build included: against SciPy and pykdtree, or on a GPU against cdist and CuPy."""

import itertools

import harness
import numpy as np
import torch

from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.kernels.metric import Metric


def gaussian(count, dimension):
    return np.random.default_rng(0).normal(size=(2, count, dimension))


def trajectories(count, dimension, length=200):
    """States and next states of a damped nonlinear chain under random pushes, in the order of a log."""
    random = np.random.default_rng(0)
    path = [random.normal(size=(count // length, dimension))]
    for _ in range(length):
        x = path[-1]
        drift = np.sin(2 * np.roll(x, -1, 1)) - np.roll(x, 1, 1) - 0.3 * x
        drift[:, -1] += random.choice([-2, 2], len(x))
        path.append(x + 0.1 * drift)
    path = np.stack(path, 1)
    # Queries are moved a little, as they are among the sites of another action.
    return path[:, :-1].reshape(-1, dimension), path[:, 1:].reshape(-1, dimension) + 0.01 * random.normal(
        size=(count, dimension)
    )


def ours(sites, queries, k):
    return Neighbours(sites, None, Metric.euclidean(sites.shape[1])).search(queries, k)[0][:, 0]


def on_the_cpu(count=200_000):
    from pykdtree.kdtree import KDTree
    from scipy.spatial import cKDTree

    results = {}
    for make, dimension, k in itertools.product((gaussian, trajectories), (2, 4, 6, 8), (1, 10)):
        sites, queries = make(count if dimension < 8 else count // 2, dimension)
        work = {
            "ours": lambda x=sites, y=queries, k=k: ours(torch.from_numpy(x), torch.from_numpy(y), k).numpy(),
            "scipy": lambda x=sites, y=queries, k=k: cKDTree(x).query(y, k, workers=torch.get_num_threads())[
                1
            ],
            "pykdtree": lambda x=sites, y=queries, k=k: KDTree(x).query(y, k)[1],
        }
        work["ours"]()  # compiles
        runs = {name: harness.timed(run, repeats=3 if dimension < 6 else 1) for name, run in work.items()}
        for _, found in runs.values():
            np.testing.assert_array_equal(found.reshape(-1, k), runs["ours"][1])
        seconds = {name: run[0] for name, run in runs.items()}
        ratio = min(seconds["scipy"], seconds["pykdtree"]) / seconds["ours"]
        results[f"{make.__name__}, {dimension}-D, k = {k}"] = seconds | {"times_faster": ratio}
    return results


def on_a_gpu(device, count=10**6, share=50, with_cupy=True):
    """`cdist` is timed on a share of the queries and scaled up."""
    sites, queries = torch.tensor(gaussian(count, 4), dtype=torch.float32, device=device)
    work = {
        "ours": lambda: ours(sites, queries, 1)[:, 0],
        "cdist": lambda: torch.cat(
            [torch.cdist(part, sites).argmin(1) for part in queries[: count // share].split(1024)]
        ),
    }
    if with_cupy:
        import cupy
        from cupyx.scipy.spatial import KDTree

        work["cupy"] = lambda: torch.as_tensor(
            KDTree(cupy.asarray(sites)).query(cupy.asarray(queries))[1], device=device
        )
    runs = {name: harness.timed(run) for name, run in work.items()}
    agreement = {
        name: float((found == runs["ours"][1][: len(found)]).double().mean())
        for name, (_, found) in runs.items()
    }
    assert min(agreement.values()) > 0.99, agreement  # the peers round near-ties differently
    return {
        "seconds": {name: run[0] * (share if name == "cdist" else 1) for name, run in runs.items()},
        "agreement": agreement,
    }


if __name__ == "__main__":
    device = harness.parser(__doc__).parse_args().device
    if device.type == "cpu":
        harness.record("neighbours", device, on_the_cpu(), peers=["scipy", "pykdtree"])
    else:
        harness.record("neighbours", device, on_a_gpu(device))
