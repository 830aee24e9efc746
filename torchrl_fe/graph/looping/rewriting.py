"""Torch's other operators, in terms of those that work entry by entry, reductions over one axis, `take` and `cat`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.looping.arrays import strides_of


def _numbers(shape: Sequence[int], axis: int) -> Tensor:
    """0, 1, ... along one axis of a tensor with that shape."""
    return torch.arange(shape[axis]).view(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def _gather(source: Tensor, axis: int, index: Tensor) -> Tensor:
    strides = strides_of(source.shape)
    others = [other for other in range(source.ndim) if other != axis % source.ndim]
    start = sum(_numbers(index.shape, other) * strides[other] for other in others)
    return source.take(index * strides[axis] + start)


def _index(source: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if axes != list(range(axes[0], axes[-1] + 1)):
        raise NotImplementedError("indices that are not side by side")
    strides = strides_of(source.shape)
    first, *others = (indices[axis].long() * strides[axis] for axis in axes)  # type: ignore[union-attr]
    places = sum(others, first)
    before, after = source.shape[: axes[0]], source.shape[axes[-1] + 1 :]
    starts = torch.arange(math.prod(before)) * math.prod(source.shape[axes[0] :])
    within = torch.arange(math.prod(after)).view(after)
    fixed = starts.view(*before, *[1] * (places.ndim + len(after))) + within
    return source.take(places.view(places.shape + (1,) * len(after)) + fixed)


def _scatter(target: Tensor, axis: int, index: Tensor, value: Any) -> Tensor:
    if index.shape[axis] != 1:
        raise NotImplementedError("scatter to several places")
    return torch.where(_numbers(target.shape, axis) == index, value, target)


def _cumsum(x: Tensor, axis: int, dtype: Any = None) -> Tensor:
    line = x.movedim(axis, -1)
    numbers = torch.arange(line.shape[-1])
    is_up_to = numbers <= numbers[:, None]
    return line[..., None, :].where(is_up_to, 0).sum(-1).movedim(-1, axis)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Tensor, Tensor]:
    """By counting, which suits the few entries of a row. Equal ones keep their order."""
    line = x.movedim(dim, -1)
    numbers = torch.arange(line.shape[-1])
    own, other = line[..., None], line[..., None, :]
    is_earlier = numbers < numbers[:, None]
    ranks = ((other > own if descending else other < own) | ((other == own) & is_earlier)).sum(-1)
    order = ((ranks[..., None, :] == numbers[:, None]) * numbers).sum(-1)
    return line.gather(-1, order).movedim(-1, dim), order.movedim(-1, dim)


def _searchsorted(
    ticks: Tensor, values: Tensor, right: bool = False, side: str | None = None, **_: Any
) -> Tensor:
    """By bisection."""
    if ticks.ndim != 1:
        raise NotImplementedError("a search of several lines")
    is_below = torch.le if right or side == "right" else torch.lt
    run = 1 << len(ticks).bit_length() - 1
    count = is_below(ticks[run - 1], values) * (len(ticks) - run + 1)
    while run := run // 2:
        count = count + is_below(ticks.take(count + (run - 1)), values) * run
    return count


def _first_few(x: Tensor, count: int, axis: int = -1, largest: bool = True, *_: Any) -> tuple[Tensor, Tensor]:
    """`topk`, by taking out one extreme after another."""
    rest = x if largest else -x
    places = []
    for _round in range(count):
        places.append(rest.argmax(axis, keepdim=True))
        rest = rest.scatter(axis, places[-1], -math.inf)
    order = torch.cat(places, axis)
    return x.gather(axis, order), order


def _extreme(x: Tensor, sign: int, axis: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return (x.amax if sign > 0 else x.amin)(axis, keepdim), (x if sign > 0 else -x).argmax(axis, keepdim)


def _norm(x: Tensor, order: float = 2, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if order != 2:
        raise NotImplementedError(f"the norm {order}")
    return (x * x).sum(axes, keepdim).sqrt()


def _mean(x: Tensor, axes: Any, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(axes, keepdim)
    return total / (x.numel() // total.numel())


def _padded(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    for axis, ends in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        line = x.movedim(-1 - axis, -1)
        before, after = (line.new_full((*line.shape[:-1], width), value) for width in ends)
        x = torch.cat([before, line, after], -1).movedim(-1, -1 - axis)
    return x


def _product(first: Tensor, second: Tensor) -> Tensor:
    return (first[..., None] * second[..., None, :, :]).sum(-2)


def _weighted_rows(table: Tensor, index: Tensor, _: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """`embedding_bag` as a weighted sum, for the one bag of a row."""
    total = (table[index] * options[3][:, None]).sum(0, keepdim=True)
    return total, index[:0], index[:0], index[:0]


REWRITINGS: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "index": _index,
    "index_select": lambda source, axis, index: _index(source, [None] * (axis % source.ndim) + [index]),
    "scatter": _scatter,
    "cumsum": _cumsum,
    "sort": _sort,
    "searchsorted": _searchsorted,
    "topk": _first_few,
    "max": lambda x, *others: _extreme(x, 1, *others),
    "min": lambda x, *others: _extreme(x, -1, *others),
    "argmin": lambda x, *others: (-x).argmax(*others),
    "aminmax": lambda x, dim, keepdim=False: (x.amin(dim, keepdim), x.amax(dim, keepdim)),
    "any": lambda x, *others: x.bool().amax(*others),
    "all": lambda x, *others: x.bool().amin(*others),
    "mean": _mean,
    "linalg_vector_norm": _norm,
    "mm": _product,
    "bmm": _product,
    "mv": lambda matrix, vector: (matrix * vector).sum(-1),
    "addmm": lambda bias, first, second: bias + _product(first, second),
    "_embedding_bag_forward_only": _weighted_rows,
    "stack": lambda parts, axis=0: torch.cat([part.unsqueeze(axis) for part in parts], axis),
    "constant_pad_nd": _padded,
}
