"""The operators that read or write at indices.

A look-up in a plain tensor is a load from a table, and one among traced values is a chain of choices.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import kind_of
from torchrl_fe.graph.tracing.memory import Codes
from torchrl_fe.graph.tracing.refusals import SHAPED_BY_DATA, Untraceable, no_rule
from torchrl_fe.graph.tracing.row_graph import known, row_graph_of
from torchrl_fe.graph.tracing.rules.formulas import choose
from torchrl_fe.graph.tracing.rules.reductions import dot, total
from torchrl_fe.graph.tracing.rules.step import Rule, Step
from torchrl_fe.graph.tracing.symbols import Symbols, require_few

_MOST_NESTED_CHOICES = 64
_MASKS = (torch.bool, torch.uint8)
_COMBINATIONS: dict[str | None, Callable[[Node, Node], Node] | None] = {
    None: None,
    **dict.fromkeys(("add", "sum"), operator.add),
    **dict.fromkeys(("multiply", "prod"), operator.mul),
    "amax": Node.maximum,
    "amin": Node.minimum,
}


class Coordinate(NamedTuple):
    """Places along one axis of a tensor, all in bounds. The coordinates of a tensor broadcast together."""

    places: Any  # whole numbers, or their codes
    is_traced: bool = False

    def reshaped(self, shape: Sequence[int]) -> "Coordinate":
        return Coordinate(self.places.reshape(shape), self.is_traced)


def _in_bounds(index: Node, size: int, wraps: bool) -> Node:
    """An index that is out of range becomes 0, and excludes its row."""
    graph = row_graph_of(index)
    if wraps and graph.span(index).low < 0:
        index = choose(index < 0, index + graph.whole(size), index)
    low, high = graph.span(index)
    if low >= 0 and high < size:
        return index
    is_inside = (index < graph.whole(size)) & (low >= 0 or index >= 0)
    graph.require(is_inside)
    return graph.bounded(index.where(is_inside, 0), 0, size - 1)


def _coordinate(symbols: Symbols, index: Tensor, size: int, wraps: bool = False) -> Coordinate:
    if not symbols.is_traced(index):
        return Coordinate(np.asarray(index.cpu().numpy().astype(np.int64) % max(size, 1)))
    return Coordinate(symbols.each(partial(_in_bounds, size=size, wraps=wraps), symbols.codes(index)), True)


def _counting(shape: Sequence[int]) -> list[Coordinate]:
    return [Coordinate(places) for places in np.indices(tuple(shape), sparse=True)]


def _along_one_axis(symbols: Symbols, x: Tensor, dim: int, index: Tensor) -> list[Coordinate]:
    """Those of `gather` and `scatter`."""
    coordinates = _counting(index.shape)
    coordinates[dim] = _coordinate(symbols, index, x.shape[dim])
    return coordinates


def _indexing(symbols: Symbols, x: Tensor, indices: Sequence[Any], wraps: bool = True) -> list[Coordinate]:
    """Those of `x[indices]`, in which None is a whole axis."""
    by_axis: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            by_axis.append(index)
        elif symbols.is_traced(index):
            raise Untraceable(SHAPED_BY_DATA)
        else:
            by_axis += index.nonzero().unbind(1)
    given = {axis: index for axis, index in enumerate(by_axis) if index is not None}
    whole_axes = [axis for axis in range(x.ndim) if axis not in given]
    depth = max(index.ndim for index in given.values())
    start = min(given) if max(given) - min(given) < len(given) else 0  # indices that are apart go first
    after = len(whole_axes) - start
    coordinates = {
        axis: _coordinate(symbols, index, x.shape[axis], wraps).reshaped([*index.shape, *[1] * after])
        for axis, index in given.items()
    }
    for number, axis in enumerate(whole_axes):
        later = len(whole_axes) - 1 - number + (depth if number < start else 0)
        coordinates[axis] = Coordinate(np.arange(x.shape[axis]).reshape(-1, *[1] * later))
    return [coordinates[axis] for axis in range(x.ndim)]


def _selecting(symbols: Symbols, x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> list[Coordinate]:
    """Those of `index_select`."""
    return _indexing(symbols, x, [*[None] * (dim % x.ndim), index.reshape(-1)], wraps)


def _offsets(symbols: Symbols, coordinates: list[Coordinate], strides: Sequence[int]) -> Codes:
    """The sum of the coordinates times their strides."""
    pairs = list(zip(coordinates, strides, strict=True))
    steps = [symbols.graph.whole(stride) for each, stride in pairs if each.is_traced]
    fixed = sum(each.places * stride for each, stride in pairs if not each.is_traced)

    def offset(start: Node, *places: Node) -> Node:
        return total([place * step for place, step in zip(places, steps, strict=True)]) + start

    return symbols.each(
        offset, symbols.wholes(fixed), *[each.places for each in coordinates if each.is_traced]
    )


class _Candidates(NamedTuple):
    """The entries that each place may turn out to be, since some of its coordinates are traced."""

    places: tuple[Any, ...]  # for NumPy's indexing, `[..., candidates]`
    choices: Codes  # `[...]`: which of them it is


def _candidates(symbols: Symbols, shape: Sequence[int], coordinates: list[Coordinate]) -> _Candidates:
    traced = [axis for axis, each in enumerate(coordinates) if each.is_traced]
    sizes = [shape[axis] for axis in traced]
    require_few(math.prod(sizes) * np.broadcast(*[each.places for each in coordinates]).size // 4)
    every = dict(zip(traced, np.indices(sizes).reshape(len(sizes), math.prod(sizes)), strict=True))
    places = tuple(every.get(axis, each.places[..., None]) for axis, each in enumerate(coordinates))
    strides = [math.prod(sizes[number + 1 :]) for number in range(len(sizes))]
    return _Candidates(places, _offsets(symbols, [coordinates[axis] for axis in traced], strides))


def _pushed_through(choice: Node, candidates: list[Node], found: dict[Node, Node | None]) -> Node | None:
    """If it is a nest of choices among constants, as from `argmax` or `sort`: the same nest of candidates."""
    if choice not in found:
        found[choice] = None
        if known(choice) in range(len(candidates)):
            found[choice] = candidates[choice.detail]
        elif choice.op == "where" and len(found) < _MOST_NESTED_CHOICES:
            condition, *branches = choice.operands
            first, second = (_pushed_through(branch, candidates, found) for branch in branches)
            if first is not None and second is not None:
                found[choice] = first.where(condition, second)
    return found[choice]


def _chosen(choice: list[Node], candidates: list[Node]) -> list[Node]:
    found = _pushed_through(choice[0], candidates, {})
    if found is None:
        found = candidates[0]
        for place, candidate in enumerate(candidates[1:], 1):
            found = candidate.where(choice[0] == place, found)
    return [found]


def _read(symbols: Symbols, x: Tensor, coordinates: list[Coordinate]) -> Codes:
    if not any(each.is_traced for each in coordinates):
        return symbols.sparse_codes(x, x.dtype)[tuple(each.places for each in coordinates)]
    if symbols.is_traced(x):
        places, choices = _candidates(symbols, x.shape, coordinates)
        return symbols.along(_chosen, choices[..., None], symbols.codes(x)[places])[..., 0]
    load = partial(symbols.table(x).load, symbols.graph)
    return symbols.each(load, _offsets(symbols, coordinates, x.stride()))


def _written(step: Step, x: Tensor, coordinates: list[Coordinate], values: Any, how: str | None) -> Codes:
    """`x` after the values are put at those places one by one, or combined with what is there."""
    symbols = step.symbols
    if how not in _COMBINATIONS:
        raise no_rule(f"aten.{step.operator.name} with {how!r}")
    combine = _COMBINATIONS[how]
    if combine is None and not any(each.is_traced for each in coordinates):
        codes = np.array(symbols.sparse_codes(x, x.dtype))
        codes[tuple(each.places for each in coordinates)] = symbols.sparse_codes(values, x.dtype)
        return codes

    def update(old: Node, new: Node, choice: Node, place: Node) -> Node:
        combined = new if combine is None else symbols.graph.cast(combine(old, new), x.dtype)
        return combined.where(choice == place, old)

    codes = np.array(symbols.codes(x))
    places, choices = _candidates(symbols, x.shape, coordinates)
    *places, choices, news = np.broadcast_arrays(  # type: ignore[assignment]
        *places, choices[..., None], symbols.codes(values, x.dtype)[..., None]
    )
    numbers = symbols.wholes(np.arange(choices.shape[-1]))
    for entry in np.ndindex(choices.shape[:-1]):
        line = tuple(each[entry] for each in places)
        codes[line] = symbols.each(update, codes[line], news[entry], choices[entry], numbers)
    return codes


def _index_put(
    step: Step, x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False, *_: Any
) -> Any:
    symbols = step.symbols
    *before, mask = indices
    if mask is None or mask.dtype not in _MASKS or not symbols.is_traced(mask):
        return _written(step, x, _indexing(symbols, x, indices), values, "add" if accumulate else None)
    after = x.ndim - len(before) - mask.ndim
    is_the_same_for_all = math.prod(values.shape[: max(values.ndim - after, 0)]) == 1
    if accumulate or not is_the_same_for_all or any(index is not None for index in before):
        raise Untraceable(SHAPED_BY_DATA)
    flags = symbols.codes(mask, torch.bool).reshape(*mask.shape, *[1] * after)
    return symbols.each(choose, flags, symbols.codes(values, x.dtype), symbols.codes(x))


def _scatter(
    step: Step, x: Tensor, dim: int, index: Tensor, values: Any, reduce: Any = None, **options: Any
) -> Any:
    if not options.get("include_self", True):
        raise no_rule("aten.scatter_reduce with include_self=False")
    if isinstance(values, Tensor) and values.ndim:
        values = values[tuple(map(slice, index.shape))]
    return _written(step, x, _along_one_axis(step.symbols, x, dim, index), values, reduce)


def _index_add(step: Step, x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Codes:
    if alpha != 1:
        raise no_rule("aten.index_add with alpha")
    return _written(step, x, _selecting(step.symbols, x, dim, index), values, "add")


def _index_copy(step: Step, x: Tensor, dim: int, index: Tensor, values: Any) -> Codes:
    wraps = step.operator.name == "index_fill"
    return _written(step, x, _selecting(step.symbols, x, dim, index, wraps), values, None)


def _take(step: Step, x: Tensor, index: Tensor) -> Codes:
    symbols = step.symbols
    flat = x.reshape(-1)
    if symbols.is_traced(x) and not x.is_contiguous():
        symbols.memory.write(flat, symbols.sparse_codes(x, x.dtype).reshape(-1))
    return _read(symbols, flat, [_coordinate(symbols, index, len(flat), wraps=True)])


def _embedding(step: Step, table: Tensor, index: Tensor, *_: Any) -> Codes:
    return _read(step.symbols, table, _indexing(step.symbols, table, [index], wraps=False))


def _embedding_bag(
    step: Step,
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    scales_gradient: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> Codes:
    """Sums and means, over bags of one size."""
    symbols = step.symbols
    bags = step.shape[0]
    size = len(index) // bags
    is_even = not symbols.is_traced(offsets) and offsets.tolist() == [size * n for n in range(len(offsets))]
    if mode > 1 or padding >= 0 or not is_even or size * bags != len(index) or symbols.is_traced(table):
        raise no_rule("aten.embedding_bag with these options")
    found = _embedding(step, table, index) if symbols.is_traced(index) else symbols.codes(table[index])
    shares = (
        symbols.codes(1 / size if mode else 1.0, step.dtype) if weights is None else symbols.codes(weights)
    )
    shares = np.broadcast_to(shares, index.shape).reshape(bags, 1, size)
    return symbols.along(lambda a, b: [dot(a, b)], found.reshape(bags, size, -1).swapaxes(1, 2), shares)


def _searchsorted(step: Step, ticks: Tensor, values: Any, **options: Any) -> Codes:
    symbols = step.symbols
    graph = symbols.graph
    if options.get("sorter") is not None:
        raise no_rule("aten.searchsorted with a sorter")
    is_past = operator.gt if options.get("right") or options.get("side") == "right" else operator.ge
    dtype = torch.result_type(ticks, values)
    sought = symbols.codes(values, dtype)
    size = ticks.shape[-1]
    if symbols.is_traced(ticks) or ticks.ndim > 1 or not size:
        lines = symbols.codes(ticks, dtype)[..., None, :]
        return symbols.along(
            lambda line, value: [total([(~is_past(tick, value[0])).long() for tick in line])],
            lines,
            sought[..., None],
        )
    table = symbols.table(ticks.contiguous())

    def is_beyond(place: Node, value: Node) -> Node:
        tick = table.load(graph, place)
        return is_past(tick if tick.kind is kind_of(dtype) else graph.cast(tick, dtype), value)

    def bisect(value: Node) -> Node:
        """The first probe leaves a run whose length is a power of two (Shar's uniform binary search)."""
        run = 1 << size.bit_length() - 1
        count = choose(is_beyond(graph.constant(run - 1), value), 0, graph.setting(size - run + 1))
        while run := run // 2:
            count = count.where(is_beyond(count + (run - 1), value), count + run)
        return count

    return symbols.each(bisect, sought)


def _reading(coordinates: Callable[..., list[Coordinate]]) -> Rule:
    return lambda step, x, *arguments, sparse_grad=False: _read(
        step.symbols, x, coordinates(step.symbols, x, *arguments)
    )


RULES: dict[str, Rule] = {
    "index": _reading(_indexing),
    "gather": _reading(_along_one_axis),
    "index_select": _reading(_selecting),
    "take": _take,
    "embedding": _embedding,
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _embedding_bag),
    "searchsorted": _searchsorted,
    "bucketize": lambda step, values, ticks, **options: _searchsorted(step, ticks, values, **options),
    **dict.fromkeys(("index_put", "_index_put_impl"), _index_put),
    **dict.fromkeys(("scatter", "scatter_reduce"), _scatter),
    "scatter_add": partial(_scatter, reduce="add"),
    "index_add": _index_add,
    **dict.fromkeys(("index_copy", "index_fill"), _index_copy),
}
