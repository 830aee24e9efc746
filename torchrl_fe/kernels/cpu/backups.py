"""Bellman backups on the CPU."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.cpu.runtime import inlined, kernel, run_all, spans
from torchrl_fe.kernels.rows import Rows

_ENTRIES_PER_TASK = 1 << 17


@inlined
def _read(node: int, values: NDArray, fresh: NDArray | None, start: int, stop: int) -> float:
    if fresh is not None and np.uint64(node - start) < np.uint64(stop - start):
        return fresh[np.uint32(node)]
    return values[np.uint32(node)]


@kernel
def _sweep(
    rows: tuple, values: NDArray, out: NDArray, fresh: NDArray | None, start: int, stop: int, backwards: bool
) -> None:
    """Back up `start:stop` into `out`. Passing `out` as `fresh` too makes it Gauss-Seidel inside that span."""
    rewards, nodes, weights = rows
    for step in range(stop - start):
        node = np.uint64(stop - 1 - step if backwards else start + step)
        best = -np.inf
        for action in range(np.uint64(rewards.shape[1])):
            total = rewards[node, action]
            for entry in range(np.uint64(nodes.shape[2])):
                value = _read(nodes[node, action, entry], values, fresh, start, stop)
                total += weights[node, action, entry] * value
            best = max(best, total)
        out[node] = best


def _arrays(rows: Rows) -> tuple:
    return tuple(field.numpy() for field in rows)


def _spans(rows: Rows, per_thread: int) -> list[tuple[int, int]]:
    return spans(len(rows.rewards), _ENTRIES_PER_TASK // rows.nodes[0].numel(), per_thread)


def backup(rows: Rows, values: Tensor, out: Tensor) -> None:
    arrays = _arrays(rows), values.numpy(), out.numpy()
    run_all(lambda span: _sweep(*arrays, None, *span, False), _spans(rows, per_thread=2))


def relax(rows: Rows, values: Tensor, sweeps: range) -> None:
    """Gauss-Seidel inside each thread's span and Jacobi between spans, so that timing changes no bit."""
    arrays, fresh, parts = _arrays(rows), values.numpy(), _spans(rows, per_thread=1)
    settled = fresh if len(parts) == 1 else np.empty_like(fresh)

    def work(span: tuple[int, int]) -> None:
        _sweep(arrays, settled, fresh, None if settled is fresh else fresh, *span, sweep % 2 == 1)

    for sweep in sweeps:  # noqa: B007  (`work` reads it)
        if settled is not fresh:
            settled[:] = fresh
        run_all(work, parts)
