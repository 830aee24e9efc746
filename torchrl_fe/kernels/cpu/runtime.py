"""How kernels are compiled and spread over threads.

Kernels release the GIL and run on a plain thread pool. Numba's own threading layers are avoided: one of
them aborts when two Python threads call at once.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numba
import torch

Task = TypeVar("Task")

# Kernels never allocate, so they can do without reference counts, whose atomics stall the hot loops.
kernel = numba.njit(nogil=True, cache=True, error_model="numpy", _nrt=False)
inlined = numba.njit(
    error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchrl_fe")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # a child inherits the pool but not its threads


def run_all(work: Callable[[Task], object], tasks: Sequence[Task]) -> None:
    """Do `work` for every task, on the calling thread and as many more as torch would use."""
    waiting = iter(tasks)

    def drain() -> None:
        for task in waiting:
            work(task)

    helpers = [_pool().submit(drain) for _ in range(min(torch.get_num_threads(), len(tasks)) - 1)]
    try:
        drain()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def spans(total: int, least: int, per_thread: int = 4) -> list[tuple[int, int]]:
    """Cut `range(total)` into a few spans per thread, each worth the cost of handing it over."""
    count = max(1, min(total // max(least, 1), per_thread * torch.get_num_threads()))
    return [(total * part // count, total * (part + 1) // count) for part in range(count)]
