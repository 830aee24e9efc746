"""How numba compiles the kernels."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, and cache the code on disk if any folder may be written."""
    # Kernels never allocate, so they can do without reference counts, whose atomics stall the hot loops.
    compiled = numba.njit(nogil=True, error_model="numpy", _nrt=False)(function)
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


inlined = numba.njit(
    error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
)
