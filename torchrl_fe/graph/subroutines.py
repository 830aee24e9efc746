"""A part of a law that an export writes once, and calls for each row, to keep code and stack small."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchrl_fe.support.tracing import current_tracer

Function = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Subroutine:
    """From the numbers of all its arguments, side by side in a row, to those of all its results."""

    name: str
    function: Function
    shapes: tuple[tuple[int, ...], ...]  # of a row of each argument
    example: Tensor = field(compare=False)  # [1, numbers]

    def __call__(self, row: Tensor) -> dict[str, Tensor]:
        return {"results": _joined(self.function(*_parted(row, self.shapes)))}


def as_a_subroutine(name: str, function: Function, *arguments: Tensor) -> Sequence[Tensor]:
    """`function(*arguments)`. Each of them and of its results is float64, and each row is on its own."""
    tracer = current_tracer.get()
    if tracer is None or not tracer.keeps_loops:
        return function(*arguments)
    rows = _joined(arguments)
    shapes = tuple(tuple(each.shape[1:]) for each in arguments)
    subroutine = Subroutine(name, function, shapes, torch.zeros(1, rows.shape[1], dtype=rows.dtype))
    result_shapes: list[tuple[int, ...]] = []

    def work(rows: Tensor) -> list[Tensor]:
        results = function(*_parted(rows, shapes))
        result_shapes.extend(tuple(each.shape[1:]) for each in results)
        subroutine.example.copy_(rows[:1])
        return [_joined(results)]

    (joined,) = tracer.kept_whole(subroutine, work, rows)
    return _parted(joined, result_shapes)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.reshape(len(each), -1) for each in parts], 1)


def _parted(rows: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    parts = rows.split([math.prod(shape) for shape in shapes], 1)
    return [part.reshape(len(rows), *shape) for part, shape in zip(parts, shapes, strict=True)]
