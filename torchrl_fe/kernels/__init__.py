"""The hot loops, each in three forms: a torch reference, numba for the CPU and Triton for CUDA.

A backend is a module with `Index`, `spatial_order`, `weigh`, `displace`, `locate`, `corners`,
`accumulate` and `backup`. It may add `relax`, which sweeps in place.
"""

import importlib
import importlib.util
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from torchrl_fe.kernels.metric import Metric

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
    return _load(resolve_backend(backend, device))


class Neighbours:
    """Exact k nearest neighbours among `sites` `[n, d]`, separately in each of their groups 0 .. m - 1."""

    def __init__(self, sites: Tensor, groups: Tensor | None, metric: Metric, backend: str = "auto") -> None:
        if groups is None:
            members = [torch.arange(len(sites), device=sites.device)]
        else:
            members = [(groups == group).nonzero()[:, 0] for group in range(int(groups.max()) + 1)]
        self.metric, self.dtype = metric, sites.dtype
        self.index = select(backend, sites.device).Index(metric.wrap(sites).contiguous(), members, metric)

    def search(self, queries: Tensor, k: int, ordered: bool = False) -> tuple[Tensor, Tensor]:
        """Rows (int32) and separations, both `[B, m, k]`, nearest first.

        A group with fewer than k sites is padded with row -1 at infinity. `ordered` promises that the
        queries come in `spatial_order`, which only affects speed.
        """
        queries = self.metric.wrap(queries.to(torch.promote_types(queries.dtype, self.dtype)))
        return self.index.search(queries.contiguous(), k, ordered)
