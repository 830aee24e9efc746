"""Bellman backups on the CPU."""

from collections.abc import Sized
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.cpu.runtime import inlined, kernel
from torchrl_fe.kernels.rows import MOVE_BITS, FlatRows, code_unit
from torchrl_fe.support.threads import run_all, spans

_READS_PER_TASK = 1 << 19  # below this, passing values between cores costs more than it saves
# Unrolling a longer loop gains little, and costs a compilation for each length.
_MOST_UNROLLED_ACTIONS = 9
_MOST_UNROLLED_ENTRIES = 32


@inlined
def _read(node: int, values: NDArray, fresh: NDArray | None, start: int, stop: int) -> float:
    if fresh is not None:
        values = fresh if np.uint32(node - start) < np.uint32(stop - start) else values
    return values[np.uint32(node)]


@kernel
def _sweep(
    rows: tuple,
    simplices: tuple | None,
    values: NDArray,
    out: NDArray,
    fresh: NDArray | None,
    start: int,
    stop: int,
    backwards: bool,
) -> None:
    """Back up `start:stop` into `out`. Passing `out` as `fresh` too makes it Gauss-Seidel in that span."""
    rewards, nodes, weights, actions, entries = rows
    for step in range(stop - start):
        node = stop - 1 - step if backwards else start + step
        best = -np.inf
        for action in range(len(actions)):
            row = node * len(actions) + action
            total = rewards[np.uint64(row)]
            for number in range(len(entries)):
                entry = row * len(entries) + number
                corner = nodes[np.uint64(entry)]
                value = _read(corner, values, fresh, start, stop)
                if simplices is not None:
                    codes, moves, per_unit, axes = simplices
                    before = value
                    change = 0.0
                    for axis in range(len(axes)):
                        code = codes[np.uint64(entry * len(axes) + axis)]
                        corner += moves[np.uint64(code & (1 << MOVE_BITS) - 1)]
                        after = _read(corner, values, fresh, start, stop)
                        change = change + (code >> MOVE_BITS) * (after - before)
                        before = after
                    value += change * per_unit
                total += weights[np.uint64(entry)] * value
            best = total if total > best else best
        out[np.uint64(node)] = best


def _loop_of(length: int, most_unrolled: int) -> Sized:
    """An object of that length. The compiler knows a tuple's length, and compiles once for all arrays."""
    if length <= most_unrolled:
        return (0,) * length
    return np.empty(length, np.uint8)


def _arrays(rows: FlatRows) -> tuple[tuple, tuple | None]:
    """The arguments `rows` and `simplices` of `_sweep`: flat arrays, and the lengths of its loops."""
    flat = (field.numpy().reshape(-1) for field in rows[:3])
    _, m, k = rows.nodes.shape
    entries = *flat, _loop_of(m, _MOST_UNROLLED_ACTIONS), _loop_of(k, _MOST_UNROLLED_ENTRIES)
    if rows.codes is None or rows.moves is None:
        return entries, None
    per_unit = 1 / code_unit(rows.codes.dtype)
    return entries, (rows.codes.numpy().reshape(-1), rows.moves.numpy(), per_unit, (0,) * rows.codes.shape[3])


def _spans(rows: FlatRows, per_thread: int) -> list[tuple[int, int]]:
    reads = rows.nodes.numel() + (0 if rows.codes is None else rows.codes.numel())
    return spans(len(rows.rewards), _READS_PER_TASK * len(rows.rewards) // reads, per_thread)


def backup(rows: FlatRows, values: Tensor, out: Tensor) -> None:
    """As `reference.backup`."""
    arrays = *_arrays(rows), values.numpy(), out.numpy()
    run_all(lambda span: _sweep(*arrays, None, *span, False), _spans(rows, per_thread=2))


def relax(rows: FlatRows, values: Tensor, spare: Tensor, pairs: int) -> None:
    """Pairs of Gauss-Seidel sweeps, forwards and then backwards.

    A thread sees other threads' spans as they were before the sweep, so timing changes no bit.
    """
    arrays = _arrays(rows)
    buffers = (values.numpy(), spare.numpy())
    parts = _spans(rows, per_thread=1)
    if len(parts) == 1:
        for sweep in range(2 * pairs):
            _sweep(*arrays, buffers[0], buffers[0], None, *parts[0], sweep % 2 == 1)
        return

    def work(backwards: bool, span: tuple[int, int]) -> None:
        before = buffers[backwards]
        after = buffers[not backwards]
        after[slice(*span)] = before[slice(*span)]
        _sweep(*arrays, before, after, after, *span, backwards)

    buffers[1][len(rows.rewards) :] = buffers[0][len(rows.rewards) :]
    for sweep in range(2 * pairs):
        run_all(partial(work, sweep % 2 == 1), parts)
