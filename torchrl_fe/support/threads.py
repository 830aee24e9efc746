"""How compiled kernels are spread over threads.

Kernels release the GIL and run on torch's own OpenMP threads. Those spin for milliseconds after every torch
operation, so a second pool would compete with them for the cores. Numba's threading layers have that fault
too, and one of them aborts when two Python threads call at once.
"""

import ctypes
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import torch

Task = TypeVar("Task")

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_torch_library = ctypes.CDLL(torch._C.__file__)
_openmp = getattr(_torch_library, "GOMP_parallel", None)  # absent on Windows
_is_yielding = ContextVar("yielding", default=False)

# A forked child inherits OpenMP's record of its threads but not the threads, and would wait for them for ever.
# So they are let go before a fork; OpenMP starts new ones when it next needs them.
if _openmp is not None and hasattr(_torch_library, "omp_pause_resource_all"):
    _SOFT_PAUSE = 1
    os.register_at_fork(before=partial(_torch_library.omp_pause_resource_all, _SOFT_PAUSE))


def _on_threads(function: Callable[[object], None], count: int) -> None:
    if _openmp is not None:
        _openmp(_Callback(function), None, count, 0)
    else:
        with ThreadPoolExecutor(count) as pool:
            pool.map(function, range(count))


def run_all(work: Callable[[Task], object], tasks: Sequence[Task]) -> None:
    """Do `work` for every task, on as many threads as torch uses."""
    if len(tasks) == 1:
        work(tasks[0])
        return
    waiting = iter(tasks)
    failures: list[BaseException] = []

    def drain(_: object) -> None:
        try:
            for task in waiting:
                work(task)
                if failures:
                    break
        except BaseException as failure:  # it cannot pass through the C frames above
            failures.append(failure)

    if len(tasks) > 1 and torch.get_num_threads() > 1:
        _on_threads(drain, torch.get_num_threads())
    if failures:
        raise failures[0]
    for task in waiting:
        work(task)


def spans(total: int, least: int, per_thread: int = 4) -> list[tuple[int, int]]:
    """Cut `range(total)` into a few spans per thread, each worth the cost of handing it over."""
    if total < 2 * least:
        return [(0, total)]
    count = max(1, min(total // max(least, 1), per_thread * torch.get_num_threads()))
    return [(total * part // count, total * (part + 1) // count) for part in range(count)]


@contextmanager
def yielding_the_cores() -> Iterator[None]:
    """While it lasts, OpenMP's idle threads sleep and do not spin, so that other jobs can share the cores.

    GNU OpenMP reads its policy only as torch loads it. But it stops spinning whenever it manages more threads than
    there are cores, so a second team, which does nothing, is kept for as long. No result changes.
    """
    own = torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    if _openmp is None or own == 1 or 2 * own < cores or _is_yielding.get():
        yield
        return
    is_over = threading.Event()

    def keep_a_team() -> None:
        _openmp(_torch_library.omp_get_thread_num, None, max(int(cores) - own, 0) + 2, 0)
        is_over.wait()

    keeper = threading.Thread(target=keep_a_team, daemon=True)
    keeper.start()
    token = _is_yielding.set(True)
    try:
        yield
    finally:
        _is_yielding.reset(token)
        is_over.set()
        keeper.join()


def scipy_on_one_thread() -> AbstractContextManager[object]:
    """For small problems between torch operations. OpenBLAS's own pool would spin on the cores that those need."""
    return _blas_libraries().limit(limits=1)


@cache
def _blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401  # which loads its library
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(internal_api="openblas")
