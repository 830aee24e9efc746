"""What is known of the memory of tensors: a code for each entry that depends on the arguments.

A code holds the number of a node, and a bit for each row of the batch that went into it. So the rows share their
nodes, yet each has symbols of its own. Codes shadow storages, so views and writes in place need no rules.
"""

from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet, ref

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.tracing.refusals import Untraceable

Codes = Any  # a NumPy array of int64

TAG_BITS = 4
ROW_BITS = 0b0111
IS_NODE = 0b1000
PLAIN = 0  # the entry is a constant, which the tensor itself holds
STALE = -1 << TAG_BITS  # an earlier call wrote it
UNKNOWN = -2 << TAG_BITS  # it is a by-product that its rule does not compute


class _Shadow(NamedTuple):
    codes: Codes  # flat
    dtype: torch.dtype
    storage: ref  # whose end removes the shadow


class TracedMemory:
    """The shadows of the storages that are still alive."""

    def __init__(self) -> None:
        self._shadows: dict[int, _Shadow] = {}  # by the identity of the storage
        self._lent: WeakSet[Any] = WeakSet()

    def __bool__(self) -> bool:
        return bool(self._shadows)

    def is_shadowed(self, tensor: Tensor) -> bool:
        return id(tensor.untyped_storage()) in self._shadows

    def is_stale(self, tensor: Tensor) -> bool:
        shadow = self._shadows.get(id(tensor.untyped_storage()))
        return shadow is not None and shadow.dtype == tensor.dtype and STALE in _view(shadow, tensor)

    def read(self, tensor: Tensor) -> Codes | None:
        """A view of its codes, or None if its storage has no shadow."""
        shadow = self._shadows.get(id(tensor.untyped_storage()))
        return None if shadow is None else _view(shadow, tensor)

    def write(self, tensor: Tensor, codes: Codes) -> None:
        """Codes in the tensor's shape, or one code for all its entries."""
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        shadow = self._shadows.get(id(storage))
        if codes.size == size and tensor.is_contiguous():
            self._attach(storage, codes.flatten(), tensor.dtype)
            return
        if shadow is None or len(shadow.codes) < size:
            grown = np.zeros(size, np.int64)
            if shadow is not None:
                grown[: len(shadow.codes)] = shadow.codes
            shadow = self._attach(storage, grown, tensor.dtype)
        _view(shadow, tensor)[...] = codes

    def _attach(self, storage: Any, codes: Codes, dtype: torch.dtype) -> _Shadow:
        key = id(storage)
        shadow = self._shadows[key] = _Shadow(codes, dtype, ref(storage, partial(self._shadows.pop, key)))
        return shadow

    def lend(self, tensor: Tensor) -> None:
        """Note that something reads its storage unseen, from now on."""
        self._lent.add(tensor.untyped_storage())

    def require_writable(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() in self._lent:
            raise Untraceable("writes to a tensor after using it as a table or a NumPy array")

    def age(self) -> None:
        """End a call. Whatever it wrote becomes stale."""
        for shadow in list(self._shadows.values()):
            shadow.codes[shadow.codes != PLAIN] = STALE


def overlap_in_part(first: Tensor, second: Tensor) -> bool:
    """Whether they share memory, other than entry for entry."""
    storage = first.untyped_storage()
    if (
        storage is not second.untyped_storage()
        or first.is_set_to(second)
        or not first.numel() * second.numel()
    ):
        return False
    places = np.empty(storage.nbytes(), np.int8)
    return np.shares_memory(*[_laid_over(places, each, each.element_size()) for each in (first, second)])


def _laid_over(buffer: Any, tensor: Tensor, entry_bytes: int) -> Any:
    strides = [entry_bytes * stride for stride in tensor.stride()]
    return np.ndarray(tensor.shape, buffer.dtype, buffer, entry_bytes * int(tensor.storage_offset()), strides)


def _view(shadow: _Shadow, tensor: Tensor) -> Codes:
    if tensor.dtype is not shadow.dtype:
        raise Untraceable("views a tensor as another type")
    size = tensor.numel()
    if size == len(shadow.codes) and tensor.is_contiguous():
        return shadow.codes.reshape(tensor.shape)
    if not size:
        return np.zeros(tensor.shape, np.int64)
    return _laid_over(shadow.codes, tensor, shadow.codes.itemsize)
