"""What torch does with tensors on a GPU: where results live, what may be mixed, and which copies wait."""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pretend_cuda.ledger import LEDGER, claimed, is_on_the_gpu, tensors_in

GPU = torch.device("cuda", 0)
_PLACE = {"device": GPU, "is_cuda": True, "is_cpu": False}
_ONLY_LOOKING = {"device", "_parse_to", "untyped_storage", "dim", "size", "numel", "__len__", "is_contiguous"}
_TO_PYTHON = {"tolist", "__repr__", "__reduce_ex__"}
_FROM_PYTHON = {"tensor", "as_tensor", "new_tensor"}


def _means_the_gpu(device):
    return torch.device(device).type == "cuda"


def _refuse(name):
    raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")


def _run(on_the_gpu, function, *args, **kwargs):
    if not on_the_gpu:
        return function(*args, **kwargs)
    with LEDGER:
        return claimed(function(*args, **kwargs))


def _moved(tensor, to_the_gpu, dtype=None, **options):
    if is_on_the_gpu(tensor) == to_the_gpu:
        return _run(to_the_gpu, tensor.to, dtype or tensor.dtype, **options)
    if tensor.numel():
        LEDGER.note("waits")
    copy = tensor.to(dtype or tensor.dtype, **options | {"copy": True})
    return claimed(copy) if to_the_gpu else copy


def _to(tensor, *targets, device=None, dtype=None, **options):
    to_the_gpu = is_on_the_gpu(tensor)
    for target in (*targets, device):
        if isinstance(target, torch.Tensor):
            to_the_gpu, dtype = is_on_the_gpu(target), target.dtype
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, str | torch.device):
            to_the_gpu = _means_the_gpu(target)
    return _moved(tensor, to_the_gpu, dtype, **options)


def _check_indexing(name, tensor, key, value=None):
    keys = key if isinstance(key, tuple) else (key,)
    lists = [
        each
        for each in keys
        if isinstance(each, list | np.ndarray | torch.Tensor) and getattr(each, "ndim", 1)
    ]
    for each in lists:
        is_there = isinstance(each, torch.Tensor) and is_on_the_gpu(each)
        if is_there and not is_on_the_gpu(tensor):
            _refuse(name)
        if is_on_the_gpu(tensor) and not is_there:
            LEDGER.note("waits")
    if isinstance(value, torch.Tensor) and value.ndim and is_on_the_gpu(value) != is_on_the_gpu(tensor):
        if lists:
            _refuse(name)
        LEDGER.note("waits")


class Rules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        is_of_the_gpu = bool(args) and isinstance(args[0], torch.Tensor) and is_on_the_gpu(args[0])
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            return _PLACE[attribute] if is_of_the_gpu and attribute in _PLACE else function(*args)
        if name in _ONLY_LOOKING:
            return function(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return _moved(args[0], name == "cuda")
        if name == "to":
            return _to(*args, **kwargs)
        if is_of_the_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in _TO_PYTHON or (name == "copy_" and is_of_the_gpu != is_on_the_gpu(args[1])):
            if is_of_the_gpu or name == "copy_":
                LEDGER.note("waits")
            return function(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            _check_indexing(name, *args)
            return _run(is_of_the_gpu, function, *args)
        device = kwargs.pop("device", None)
        if name in _FROM_PYTHON:
            to_the_gpu = is_of_the_gpu if device is None else _means_the_gpu(device)
            if name == "as_tensor" and isinstance(args[0], torch.Tensor):
                return _moved(args[0], to_the_gpu, kwargs.get("dtype"))
            return _moved(function(*args, **kwargs), to_the_gpu)
        return self._operate(name, function, args, kwargs, device)

    def _operate(self, name, function, args, kwargs, device):
        tensors = tensors_in([*args, *kwargs.values()])
        on_the_host = [tensor for tensor in tensors if not is_on_the_gpu(tensor)]
        on_the_gpu = len(on_the_host) < len(tensors) if device is None else _means_the_gpu(device)
        if device is not None and not on_the_gpu:
            kwargs["device"] = device
        if on_the_gpu and device is None:  # only a plain number may come from the host
            is_in_place = name.endswith("_") and not name.endswith("__")
            if any(
                each.ndim or name in ("cat", "stack") or (is_in_place and each is args[0])
                for each in on_the_host
            ):
                _refuse(name)
        generator = kwargs.get("generator")
        if generator is not None and _means_the_gpu(generator.device) != on_the_gpu:
            raise RuntimeError(f"{name} got a generator of another device")
        return _run(on_the_gpu, function, *args, **kwargs)
