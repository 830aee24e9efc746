"""The tensors that a function makes for one row, each as a formula for its entries."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a contiguous tensor."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(eq=False)
class Array:
    """The contents of a contiguous tensor. With no pieces, constant or call, it is an argument of the function.

    Attributes:
        pieces: of which a later one may write over an earlier one.
        constant: its entries, if they depend on no argument.
        call: the work that makes it, if that was kept whole.
        name: that of the first variable to hold it.
        noun: says what it is, where no variable held it.
        origin: the function that made it.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list["Piece"] = field(default_factory=list)
    constant: Tensor | None = None
    call: "Call | None" = None
    name: str | None = None
    noun: str = "part"
    origin: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> "View":
        return View(self, self.shape, strides_of(self.shape), 0)


class View(NamedTuple):
    """Some entries of an array, as torch addresses them."""

    array: Array
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def is_in_order(self) -> bool:
        """Whether it is all of the array, in any shape."""
        pairs = zip(self.shape, self.strides, strides_of(self.shape), strict=True)
        is_contiguous = all(size == 1 or stride == plain for size, stride, plain in pairs)
        return is_contiguous and math.prod(self.shape) == self.array.size

    def axes(self) -> list[tuple[int, list[tuple[int, int]]]] | None:
        """For each axis of the array, its first index and the `(own axis, step)` that move along it.

        None if an axis of the view runs over several of the array's.
        """
        found = []
        for size, unit in zip(self.array.shape, strides_of(self.array.shape), strict=True):
            moving = [
                axis
                for axis, stride in enumerate(self.strides)
                if self.shape[axis] > 1 and unit <= stride < unit * size
            ]
            first = self.offset // unit % size
            last = first + sum(self.strides[axis] // unit * (self.shape[axis] - 1) for axis in moving)
            if last >= size or any(self.strides[axis] % unit for axis in moving):
                return None
            found.append((first, [(axis, self.strides[axis] // unit) for axis in moving]))
        return found


class Piece(NamedTuple):
    """Some entries of an array, each from the same entry of its operands.

    Attributes:
        shape, strides, offset: where they go.
        reduction: "sum", "amax", "amin" or "argmax". The operands then have one more axis, over which it runs.
        source: with one, the formula gives a place in it, and the entry is what stands there.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    operands: tuple[View, ...]
    formula: Callable[..., Node]
    reduction: str | None = None
    source: Array | None = None


class Call(NamedTuple):
    """Work for which each emitter has code of its own."""

    meaning: Any
    argument: Array
    results: list[Array]
