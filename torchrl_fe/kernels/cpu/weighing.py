"""`weigh` and `displace` on the CPU, where their dozens of torch operations would be most of the time of `act`."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.averaging import FARTHEST, SOFTENING, Averaging, Trend
from torchrl_fe.kernels.cpu.runtime import kernel
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.threads import run_all, spans


@kernel
def _weigh(found: NDArray, separations: NDArray, settings: tuple, weights: NDArray, costs: NDArray) -> None:
    squared, uniform, penalty, support, spacing = settings
    distances = weights  # until each is replaced by its weight
    for query in range(len(found)):
        logged = True
        most = 0
        standard = np.inf
        for action in range(found.shape[1]):
            total = 0.0
            count = 0
            while count < found.shape[2] and found[query, action, count] >= 0:
                separation = np.float64(separations[query, action, count])
                distances[query, action, count] = min(
                    np.sqrt(separation) if squared else separation, FARTHEST
                )
                total = total + distances[query, action, count]
                count = count + 1
            logged &= distances[query, action, 0] == 0
            costs[query, action] = total / count
            if count > most or (count == most and total / count < standard):
                most = count
                standard = total / count
        for action in range(found.shape[1]):
            ruled_out = costs[query, action] > support * standard and distances[query, action, 0] > 0
            total = reach = 0.0
            for rank in range(found.shape[2]):
                weight = 0.0
                if found[query, action, rank] >= 0:
                    distance = distances[query, action, rank]
                    weight = (
                        1.0
                        if uniform
                        else 1.0 * (distance == 0)
                        if logged
                        else 1 / (distance + SOFTENING * spacing)
                    )
                    total = total + weight
                    reach = reach + weight * distance
                weights[query, action, rank] = weight
                found[query, action, rank] = max(found[query, action, rank], 0)
            for rank in range(found.shape[2]):
                weights[query, action, rank] /= total
            costs[query, action] = np.inf if ruled_out else reach / total * (penalty / spacing)


def weigh(found: Tensor, separations: Tensor, metric: Metric, averaging: Averaging) -> tuple[Tensor, ...]:
    """As `reference.weigh`."""
    return tuple(map(torch.from_numpy, weigh_arrays(found.numpy(), separations.numpy(), metric, averaging)))


def weigh_arrays(
    rows: NDArray, gaps: NDArray, metric: Metric, averaging: Averaging
) -> tuple[NDArray, NDArray]:
    """`weigh`, on arrays."""
    settings = (metric.norm == 2, *averaging[1:])
    weights = np.empty(rows.shape)
    costs = np.empty(rows.shape[:2])

    def work(span: tuple[int, int]) -> None:
        part = slice(*span)
        _weigh(rows[part], gaps[part], settings, weights[part], costs[part])

    run_all(work, spans(len(rows), least=1 << 10))
    return weights, costs


@kernel
def _displace(queries: tuple, model: tuple, scratch: NDArray, results: tuple) -> None:
    (states, features, found, weights) = queries
    (frame, coefficients, outcomes) = model
    rewards, discounts, arrivals = results
    m = found.shape[1]
    dimension = states.shape[1]
    size = features.shape[1]
    for query in range(len(states)):
        moves = arrivals[query]
        for action in range(m):
            for field in range(dimension + 2):
                scratch[field] = 0
            for rank in range(found.shape[2]):
                for field in range(dimension + 2):
                    scratch[field] += (
                        weights[query, action, rank] * outcomes[found[query, action, rank], field]
                    )
            rewards[query, action] = scratch[0]
            discounts[query, action] = scratch[1]
            for axis in range(dimension):
                moves[action * dimension + axis] = states[query, axis] + scratch[2 + axis] / max(
                    scratch[1], 1e-300
                )
        for one in range(size):
            scratch[one] = (
                min(max(features[query, one], frame[0, one]), frame[1, one]) * frame[2, one] + frame[3, one]
            )
        for one in range(size):
            for other in range(size):
                for target in range(m * dimension):
                    moves[target] += scratch[one] * scratch[other] * coefficients[one * size + other, target]


def displace(
    states: Tensor, features: Tensor, trend: Trend, found: Tensor, weights: Tensor, outcomes: Tensor
) -> tuple[Tensor, ...]:
    """As `reference.displace`."""
    queries = tuple(field.contiguous().numpy() for field in (states, features, found, weights))
    return tuple(
        map(torch.from_numpy, displace_arrays(queries, tuple(field.numpy() for field in (*trend, outcomes))))
    )


def displace_arrays(queries: tuple, model: tuple) -> tuple[NDArray, NDArray, NDArray]:
    """`displace`, on arrays."""
    (count, m, _) = queries[2].shape
    dimension = queries[0].shape[1]
    results = np.empty((count, m)), np.empty((count, m)), np.empty((count, m * dimension))

    def work(span: tuple[int, int]) -> None:
        given, wanted = (
            tuple([field[span[0] : span[1]] for field in fields]) for fields in (queries, results)
        )
        _displace(given, model, np.empty(2 * dimension + 2), wanted)

    run_all(work, spans(count, least=1 << 10))
    return results[0], results[1], results[2].reshape(-1, dimension)
