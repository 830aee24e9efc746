"""The variables and the generators of a function, whose changes no hook sees.

A counter may make no difference to a few trials, and yet turn on a gust in the hundredth call.
"""

import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from io import IOBase
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchrl_fe.graph.tracing.hooks import untraced_array
from torchrl_fe.support.tracing import Inert

_MOST_VALUES = 2000  # that are looked at, nearest first, and entries of one array
_MOST_MEMBERS = 64  # of one collection, so that a long one leaves room for the rest
_NUMBERS = (int, float, str, np.generic)
_COLLECTIONS = (list, tuple, set, deque)
_LIBRARIES = {"torch", "numpy", __name__.partition(".")[0], *sys.stdlib_module_names}


class Snapshot(NamedTuple):
    """What a function can reach through its closure, its globals and their attributes."""

    variables: list[Any]
    generators: list[Any]


def snapshot(function: Any) -> Snapshot:
    """One that equals an earlier one, unless something has changed in between."""
    found = Snapshot([], [random.getstate()])
    waiting = [function]
    if "numpy.random" in sys.modules:
        found.generators.append(_spelled(np.random.get_state(legacy=False)))
    seen = set()
    for value in waiting:
        if issubclass(type(value), _NUMBERS):
            found.variables.append(value)
        elif id(value) not in seen:
            seen.add(id(value))
            parts = _parts(value, found)
            waiting += [part for part, _ in zip(parts, range(len(waiting), _MOST_VALUES), strict=False)]
    return found


def _parts(value: Any, found: Snapshot) -> Iterable[Any]:
    """What it leads to. What it holds itself goes into the snapshot."""
    kind = type(value)
    if issubclass(kind, (dict, *_COLLECTIONS)):
        found.variables.append(len(value))
        return islice(value.values() if issubclass(kind, dict) else value, _MOST_MEMBERS)
    if issubclass(kind, Tensor | np.ndarray):
        found.variables.append(_entries(value))
    elif issubclass(kind, random.Random):
        found.generators.append(object() if issubclass(kind, random.SystemRandom) else value.getstate())
    elif str(kind.__module__).startswith("numpy.random"):
        found.generators.append(_state_of(value))
    elif issubclass(kind, Iterator) and not issubclass(kind, IOBase):
        found.variables.append(object())  # its place cannot be read, so it counts as moving
    else:
        return _references(value)
    return ()


def _references(value: Any) -> list[Any]:
    kind = type(value)
    if kind is FunctionType:
        names = () if _is_of_a_library(value) else value.__code__.co_names
        named = [value.__globals__[name] for name in names if name in value.__globals__]
        return [*(value.__closure__ or ()), *named, *(value.__defaults__ or ()), *vars(value).values()]
    if kind is CellType:
        with suppress(ValueError):  # it is empty
            return [value.cell_contents]
    if kind is MethodType:
        return [value.__self__, value.__func__]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if issubclass(kind, type):
        return [] if _is_of_a_library(value) else [*vars(value).values(), *value.__bases__]
    is_standard = (
        str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    )  # such as a logger or a lock
    if issubclass(kind, ModuleType | Inert) or (is_standard and kind is not SimpleNamespace):
        return []
    slots = [getattr(value, name, None) for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *slots, kind]


def _is_of_a_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES


def _entries(array: Any) -> Any:
    """Those of a small one on the host."""
    if isinstance(array, np.ndarray):
        return array.tobytes() if array.size <= _MOST_VALUES and not array.dtype.hasobject else None
    if array.is_cpu and array.numel() <= _MOST_VALUES:
        with suppress(TypeError, RuntimeError):  # NumPy lacks its type or its layout
            return untraced_array(array).tobytes()
    return None


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        return _spelled(generator.get_state(legacy=False))
    return _spelled(getattr(getattr(generator, "bit_generator", generator), "state", None))


def _spelled(state: Any) -> Any:
    if isinstance(state, dict):
        return [_spelled(part) for part in state.values()]
    return state.tobytes() if isinstance(state, np.ndarray) else state
