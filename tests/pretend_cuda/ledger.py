"""Which memory counts as the GPU's, and the tally of launches and waits."""

import sys
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These only allocate, or only read a number.
_NO_KERNEL = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "_unsafe_view",
    "lift_fresh",
    "resize_",
    "set_",
}
# The host needs their result, or its size, before it can go on.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "_linalg_check_errors"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive", "unique_dim"),
}
_INDEXING = {"index", "index_put", "index_put_"}
_NOT_DETERMINISTIC = {"median.dim", "nanmedian.dim", "kthvalue.default", "histc.default"}
_SCANS = {"cumsum", "cumsum_", "cumprod", "cumprod_", "logcumsumexp"}
_LONGEST_ORDERED_SCAN = 128  # numbers; one block of threads takes at least so many


def is_on_the_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "is_pretended")


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [
            tensor
            for each in value
            if isinstance(each, torch.Tensor | list | tuple)
            for tensor in tensors_in(each)
        ]
    return []


def claimed(value):
    for tensor in tensors_in(value):
        tensor.untyped_storage().is_pretended = True
    return value


def _is_a_racing_scan(name, args, result):
    """CUDA spreads a scan of a whole tensor over blocks, whose sums it joins in the order that they finish."""
    if name not in _SCANS or not result.is_floating_point():
        return False
    return result.numel() > _LONGEST_ORDERED_SCAN and result.numel() == result.shape[args[1]]


class Tally:
    """By the line of the product that caused each."""

    def __init__(self):
        self.launches = Counter()
        self.waits = Counter()


class Ledger(TorchDispatchMode):
    """Active while an operation runs on the GPU."""

    def __init__(self):
        super().__init__()
        self.tallies = []

    def note(self, kind):
        if self.tallies:
            frame = sys._getframe()
            while frame.f_back and "torchrl_fe" not in frame.f_globals.get("__name__", ""):
                frame = frame.f_back
            for tally in self.tallies:
                getattr(tally, kind)[f"{frame.f_globals['__name__']}:{frame.f_lineno}"] += 1

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if operation.__name__ in _NOT_DETERMINISTIC:
            raise RuntimeError(f"{name} has no deterministic form on CUDA")
        result = operation(*args, **kwargs or {})
        if _is_a_racing_scan(name, args, result):
            raise RuntimeError(f"{name} of one long row of floats gives other bits in each run on CUDA")
        if name == "lift_fresh" or (name == "_local_scalar_dense" and not is_on_the_gpu(args[0])):
            return result
        by_a_mask = name in _INDEXING and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        counts_a_mask = by_a_mask and (name == "index" or is_on_the_gpu(args[2]))
        if name in _WAITING or counts_a_mask or operation.__name__ == "repeat_interleave.Tensor":
            self.note("waits")
        if (
            name not in _NO_KERNEL
            and not operation.is_view
            and any(each.numel() for each in tensors_in(result))
        ):
            self.note("launches")
        return claimed(result)


LEDGER = Ledger()


@contextmanager
def counting():
    tally = Tally()
    LEDGER.tallies.append(tally)
    try:
        yield tally
    finally:
        LEDGER.tallies.remove(tally)
