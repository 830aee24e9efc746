import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracles import nearest
from properties import given, st

from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.kernels import select
from torchrl_fe.kernels.averaging import Averaging, Trend
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.models.trend import fit_trend, raw_features
from torchrl_fe.support.threads import run_all

INF = math.inf
F32, F64 = torch.float32, torch.float64


def lattice(count, dimension, dtype, seed, step=0.1):
    """Points full of ties and near-ties."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(-4, 5, (count, dimension), generator=generator).double() * step).to(dtype)


@given(
    seed=st.integers(0, 1000),
    k=st.sampled_from([1, 3]),
    norm=st.sampled_from([1, 2, INF]),
    dtype=st.sampled_from([F32, F64]),
    period=st.sampled_from([INF, 0.9]),
    step=st.sampled_from([0.1, 1e-25, 1e19]),
    offset=st.sampled_from([0, 1e4]),
)
def test_the_reference_follows_the_rule(seed, k, norm, dtype, period, step, offset):
    metric = Metric((1.0, 0.3, 7.0), (INF, period, INF), norm)
    sites, queries = (metric.wrap(lattice(n, 3, dtype, seed + n, step) + offset) for n in (60, 7))
    found = Neighbours(sites, None, metric, "torch").search(queries, k)[0][:, 0]
    with np.errstate(over="ignore"):
        expected = [
            nearest(sites.numpy(), x, k, norm, metric.weights, metric.periods) for x in queries.numpy()
        ]
    assert found.tolist() == expected


@pytest.mark.parametrize(
    ("count", "k", "metric", "site_type", "query_type"),
    [
        (1, 1, Metric.euclidean(1), F64, F64),
        (1100, 1, Metric.euclidean(2), F32, F32),
        (1100, 10, Metric((0.7, 3.0), (INF, INF)), F64, F64),
        (700, 19, Metric((1.0, 0.0), (INF, INF)), F32, F64),
        (901, 1, Metric((1.0, 0.3, 1.1), (INF,) * 3, 1), F32, F32),
        (901, 3, Metric((1.0, 0.3, 1.1), (INF,) * 3, INF), F32, F32),
        (777, 4, Metric((1.0, 1.3), (0.7, INF)), F32, F32),
        (777, 1, Metric((1.0, 1.3), (0.7, 0.6), 1), F64, F64),
        (150, 1, Metric.euclidean(11), F32, F32),
        (150, 5, Metric.euclidean(11), F64, F64),
    ],
)
def test_tuned_kernels_equal_the_reference(tuned, count, k, metric, site_type, query_type):
    dimension = len(metric.weights)
    sites, queries = lattice(count, dimension, site_type, 0), lattice(37, dimension, query_type, 1, 0.15)
    sites[::3] += torch.rand(sites[::3].shape, generator=torch.Generator().manual_seed(2)) * 0.1
    groups = (torch.arange(count) % 400 == 1).long()  # the second group has fewer than k sites
    expected = Neighbours(sites, groups, metric, "torch").search(queries, k)
    device = tuned["device"]
    found = Neighbours(sites.to(device), groups.to(device), metric, tuned["backend"]).search(
        queries.to(device), k
    )
    assert torch.equal(found[0].cpu(), expected[0])
    assert torch.equal(found[1].cpu(), expected[1])


def test_spatial_order_is_a_permutation(tuned):
    points = lattice(1500, 2, F64, 0).to(tuned["device"])
    order = select(**tuned).spatial_order(points, Metric.euclidean(2))
    assert order.sort().values.tolist() == list(range(1500))


@pytest.mark.parametrize("count", [1, 3])
def test_a_deep_tree_agrees_with_scipy_on_any_number_of_threads(device, threads, count):
    from scipy.spatial import cKDTree

    threads(count)
    sites, queries = np.random.default_rng(0).normal(size=(2, 70_001, 3))
    index = Neighbours(torch.tensor(sites, device=device), None, Metric.euclidean(3))
    found = index.search(torch.tensor(queries, device=device), 3)[0][:, 0]
    np.testing.assert_array_equal(found.cpu(), cKDTree(sites).query(queries, 3)[1])


def test_searches_may_come_from_several_threads(threads):
    threads(2)
    sites = torch.from_numpy(np.random.default_rng(0).normal(size=(9000, 2)))
    index = Neighbours(sites, None, Metric.euclidean(2))
    with ThreadPoolExecutor(4) as pool:
        for found, _ in pool.map(lambda _: index.search(sites, 1), range(8)):
            assert found.flatten().tolist() == list(range(9000))


def test_a_failure_on_any_thread_reaches_the_caller(threads):
    threads(2)
    with pytest.raises(ZeroDivisionError):
        run_all(lambda task: 1 / task, [1, 2, 0, 3])


@pytest.mark.parametrize("uniform", [False, True])
def test_tuned_weights_and_displacements_equal_the_reference(uniform, tuned):
    metric, groups = Metric.euclidean(3), (torch.arange(90) % 2).index_fill(0, torch.tensor([0, 1]), 2)
    sites = lattice(90, 3, F32, 0) + 0.5 * (groups == 1)[:, None] * (torch.arange(90) > 30)[:, None]
    sites[:4] = 0
    states = torch.cat([sites, 2 * sites])
    search = Neighbours(sites, groups, metric).search(states, 5)
    trend = fit_trend(sites, groups, torch.arange(3), sites.roll(1, 1).square(), metric)
    outcomes = lattice(90, 5, F64, 1) + 0.5

    def predicted(backend, device):
        kernels = select(backend, device)
        found, separations, x, steps, *terms = (
            each.to(device, copy=True) for each in (*search, states, outcomes, *trend)
        )
        weights, costs = kernels.weigh(found, separations, metric, Averaging(5, uniform, 0.3, 2.0, 0.1))
        moves = kernels.displace(x, raw_features(x, metric), Trend(*terms), found, weights, steps)
        return [each.cpu() for each in (costs, weights, found, *moves)]

    expected = predicted("torch", sites.device)
    torch.testing.assert_close(predicted(**tuned), expected, rtol=1e-12, atol=1e-14)
    assert expected[0].isinf().any()


def test_many_queries_are_sorted_and_put_back(tuned, monkeypatch):
    from scipy.spatial import cKDTree

    monkeypatch.setattr(f"{select(**tuned).Index.__module__}._SORT_ABOVE", 8)
    sites, queries = np.random.default_rng(0).normal(size=(2, 300, 2))
    index = Neighbours(
        torch.tensor(sites, device=tuned["device"]), None, Metric.euclidean(2), tuned["backend"]
    )
    found = index.search(torch.tensor(queries[:40], device=tuned["device"]), 2)[0][:, 0]
    np.testing.assert_array_equal(found.cpu(), cKDTree(sites).query(queries[:40], 2)[1])
