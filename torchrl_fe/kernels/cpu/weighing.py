"""The `weigh` kernel on the CPU, where its two dozen torch operations would be most of the time of `act`."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.averaging import FARTHEST, SOFTENING, Averaging
from torchrl_fe.kernels.cpu.runtime import kernel, run_all, spans
from torchrl_fe.kernels.metric import Metric


@kernel
def _weigh(found: NDArray, separations: NDArray, settings: tuple, weights: NDArray, costs: NDArray) -> None:
    squared, uniform, penalty, support, spacing = settings
    distances = weights  # until each is replaced by its weight
    for query in range(len(found)):
        logged, most, standard = True, 0, np.inf
        for action in range(found.shape[1]):
            total, count = 0.0, 0
            while count < found.shape[2] and found[query, action, count] >= 0:
                separation = np.float64(separations[query, action, count])
                distances[query, action, count] = min(
                    np.sqrt(separation) if squared else separation, FARTHEST
                )
                total, count = total + distances[query, action, count], count + 1
            logged &= distances[query, action, 0] == 0
            costs[query, action] = total / count
            if count > most or (count == most and total / count < standard):
                most, standard = count, total / count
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
                    total, reach = total + weight, reach + weight * distance
                weights[query, action, rank] = weight
                found[query, action, rank] = max(found[query, action, rank], 0)
            for rank in range(found.shape[2]):
                weights[query, action, rank] /= total
            costs[query, action] = np.inf if ruled_out else reach / total * (penalty / spacing)


def weigh(found: Tensor, separations: Tensor, metric: Metric, averaging: Averaging) -> tuple[Tensor, Tensor]:
    rows, gaps, settings = found.numpy(), separations.numpy(), (metric.norm == 2, *averaging[1:])
    weights, costs = np.empty(rows.shape), np.empty(rows.shape[:2])

    def work(span: tuple[int, int]) -> None:
        part = slice(*span)
        _weigh(rows[part], gaps[part], settings, weights[part], costs[part])

    run_all(work, spans(len(rows), least=1 << 10))
    return torch.from_numpy(weights), torch.from_numpy(costs)
