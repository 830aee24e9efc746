"""The hot loops, each in three forms: a torch reference, numba for the CPU and Triton for CUDA.

A backend is a module with `Index`, `spatial_order`, `weigh`, `displace`, `locate`, `corners`, `curved`,
`accumulate` and `backup`. It may add `relax`, which sweeps in place.
"""

import importlib
import importlib.util
import logging
import os
import shutil
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

import torch

from torchrl_fe.support.tracing import current_tracer

_MODULES = {"torch": "reference", "numba": "cpu", "triton": "cuda"}
_LEAST_CAPABILITY = 8


def resolve_backend(backend: str, device: torch.device) -> str:
    """The name of the backend that serves `device`; "auto" is the fastest."""
    if backend == "auto":
        if device.type != "cuda":
            return "numba" if device.type == "cpu" else "torch"
        lack = _lack_for_triton(device)
        return "triton" if lack is None else _falling_back(lack)
    if backend not in list(_MODULES):
        raise ValueError(f"backend must be one of 'auto', 'torch', 'numba', 'triton'; got {backend!r}")
    if backend == "triton" and (lack := _lack_for_triton(device)):
        raise ValueError(f"backend 'triton' needs {lack}; get that, or use backend='auto'")
    if backend != "torch" and device.type not in _load(backend).DEVICES:
        raise ValueError(f"backend {backend!r} does not run on {device}; use backend='auto'")
    return backend


def _lack_for_triton(device: torch.device) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "the triton package"
    if device.type != "cuda":
        return None
    if not _has_a_compiler(os.environ.get("CC"), os.environ.get("PATH")):
        return "a C compiler"
    if not _has_python_headers(os.environ.get("CPATH"), os.environ.get("C_INCLUDE_PATH")):
        return "Python's C headers (Python.h, as in the package python3-dev)"
    with suppress(AssertionError):  # which is how torch says that it cannot tell
        if torch.cuda.get_device_capability(device)[0] < _LEAST_CAPABILITY:
            return f"a GPU of compute capability {_LEAST_CAPABILITY}"
    return None


@cache
def _has_a_compiler(named: str | None, path: str | None) -> bool:
    """Triton builds its launchers with one."""
    return any(shutil.which(name, path=path) for name in ([named] if named else ["gcc", "clang"]))


@cache
def _has_python_headers(*search_paths: str | None) -> bool:
    """Whether Python.h is in the folder that Triton names to the compiler, or on the compiler's own paths."""
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's, which has no headers under /usr/local
        scheme = "posix_prefix"
    folders = [sysconfig.get_path("include", scheme)]
    for path in filter(None, search_paths):
        folders += path.split(os.pathsep)
    return any(Path(folder, "Python.h").is_file() for folder in folders)


@cache
def _falling_back(lack: str) -> str:
    logging.getLogger("torchrl_fe").warning(
        "The fast CUDA kernels need %s. Plain torch is used, whose neighbour search compares all pairs; "
        "the CPU may be faster",
        lack,
    )
    return "torch"


@cache
def _load(backend: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_MODULES[backend]}")


def select(backend: str, device: torch.device, outlives_a_trace: bool = False) -> ModuleType:
    """The module that holds the kernels of a backend. A tracer can follow only the reference."""
    return _load(
        "torch" if current_tracer.get() and not outlives_a_trace else resolve_backend(backend, device)
    )
