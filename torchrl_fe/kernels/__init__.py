"""The hot loops, each in three forms: a torch reference, numba for the CPU and Triton for CUDA.

A backend is a module with `Index`, `spatial_order`, `weigh`, `displace`, `locate`, `corners`, `curved`,
`accumulate` and `backup`. It may add `relax`, which sweeps in place.
"""

import importlib
import importlib.util
from functools import cache
from types import ModuleType

import torch

_MODULES = {"torch": "reference", "numba": "cpu", "triton": "cuda"}


def resolve_backend(backend: str, device: torch.device) -> str:
    """The name of the backend that serves `device`; "auto" is the fastest."""
    if backend == "auto":
        if device.type == "cuda" and importlib.util.find_spec("triton"):
            return "triton"
        return "numba" if device.type == "cpu" else "torch"
    if backend not in list(_MODULES):
        raise ValueError(f"backend must be one of 'auto', 'torch', 'numba', 'triton'; got {backend!r}")
    if backend == "triton" and not importlib.util.find_spec("triton"):
        raise ValueError("backend 'triton' needs the triton package; install it or use backend='auto'")
    if backend != "torch" and device.type not in _load(backend).DEVICES:
        raise ValueError(f"backend {backend!r} does not run on {device}; use backend='auto'")
    return backend


@cache
def _load(backend: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_MODULES[backend]}")


def select(backend: str, device: torch.device) -> ModuleType:
    """The module that holds the kernels of a backend."""
    return _load(resolve_backend(backend, device))
