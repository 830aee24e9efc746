"""The operators that work along axes: reductions, scans and sorting."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node, Operand
from torchrl_fe.graph.tracing.memory import Codes
from torchrl_fe.graph.tracing.refusals import no_rule
from torchrl_fe.graph.tracing.rules.formulas import add_product, choose, isinf
from torchrl_fe.graph.tracing.rules.step import Rule, Step

Line = list[Node]  # the entries along an axis


class Ranked(NamedTuple):
    """An entry, and where it was on its line."""

    value: Node
    place: Node


def total(line: Sequence[Operand]) -> Operand:
    """The sum, from the first entry on."""
    return reduce(operator.add, line) if line else 0


def dot(first: Line, second: Line) -> Operand:
    """The sum of products."""
    if not first:
        return 0
    result = first[0] * second[0]
    for a, b in zip(first[1:], second[1:], strict=True):
        result = add_product(result, a, b)
    return result


def _mean(line: Line) -> Node:
    return total(line) / len(line)


def _variance(line: Line, correction: float | None = None) -> Node:
    mean = _mean(line)
    offsets = [entry - mean for entry in line]
    return dot(offsets, offsets) / max(len(line) - (1 if correction is None else correction), 0)


def _ranked(line: Line) -> list[Ranked]:
    return [Ranked(entry, entry.graph.constant(place)) for place, entry in enumerate(line)]


def _either(condition: Node, chosen: Ranked, otherwise: Ranked) -> Ranked:
    return Ranked(*(choose(condition, *pair) for pair in zip(chosen, otherwise, strict=True)))


def _extreme(line: Line, is_no_worse: Callable[[Node, Node], Node]) -> Ranked:
    """The first NaN, or else the first of the best."""

    def better(best: Ranked, other: Ranked) -> Ranked:
        return _either(is_no_worse(best.value, other.value) | best.value.isnan(), best, other)

    return reduce(better, _ranked(line))


_greatest = partial(_extreme, is_no_worse=operator.ge)
_least = partial(_extreme, is_no_worse=operator.le)


def norm(line: Line, order: float) -> Node:
    """`torch.linalg.vector_norm`."""
    if order == 2:
        return dot(line, line).sqrt()
    if order == 0:
        return total([(entry != 0).double() for entry in line])
    sizes = [entry.abs() for entry in line]
    if math.isinf(order):
        return (_greatest if order > 0 else _least)(sizes).value
    return total(sizes) if order == 1 else total([size.pow(order) for size in sizes]).pow(1 / order)


def _logsumexp(line: Line) -> Node:
    top = _greatest(line).value
    top = choose(isinf(top), 0.0, top)
    return total([(entry - top).exp() for entry in line]).log() + top


def _below_the_top(line: Line) -> Line:
    top = _greatest(line).value
    return [entry - top for entry in line]


def _softmax(line: Line) -> Line:
    weights = [entry.exp() for entry in _below_the_top(line)]
    scale = 1 / total(weights)
    return [weight * scale for weight in weights]


def _log_softmax(line: Line) -> Line:
    shifted = _below_the_top(line)
    level = total([entry.exp() for entry in shifted]).log()
    return [entry - level for entry in shifted]


def _sorted(line: Line, descending: bool, count: int | None = None) -> list[Ranked]:
    """The first `count`, with NaN as the greatest. Only neighbours are swapped, so ties keep their order."""
    entries = _ranked(line)
    for settled in range(len(line) if count is None else count):
        for place in range(len(line) - 1, settled, -1):
            first, second = entries[place - 1 : place + 1]
            low, high = (second, first) if descending else (first, second)
            stays = (low.value <= high.value) | high.value.isnan()
            entries[place - 1 : place + 1] = _either(stays, first, second), _either(stays, second, first)
    return entries[:count]


def _median(line: Line) -> Ranked:
    """The lower of two middles, or the first NaN."""
    top = _greatest(line)
    return _either(top.value.isnan(), top, _sorted(line, False, (len(line) + 1) // 2)[-1])


def _lines(codes: Codes, dim: int | Sequence[int] | None) -> Codes:
    """With those axes made into one, which comes last. None at all stands for every axis."""
    codes = np.atleast_1d(codes)
    axes = [dim] if isinstance(dim, int) else dim or range(codes.ndim)
    reduced = sorted(axis % codes.ndim for axis in axes)
    kept = [axis for axis in range(codes.ndim) if axis not in reduced]
    length = math.prod(codes.shape[axis] for axis in reduced)
    return codes.transpose(kept + reduced).reshape(*[codes.shape[axis] for axis in kept], length)


def _reduced(step: Step, formula: Callable[..., Any], x: Tensor, dim: Any, dtype: torch.dtype) -> list[Codes]:
    """A formula gives a node for a line, or a tuple with one for each result."""
    graph = step.symbols.graph

    def on_line(line: Line, **options: Any) -> list[Node]:
        found = formula(line, **options)
        first, *others = found if isinstance(found, tuple) else (found,)
        return [graph.cast(graph.operand(first), step.dtype), *others]

    codes = step.symbols.along(on_line, _lines(step.symbols.codes(x, dtype), dim))
    return [codes[..., result] for result in range(codes.shape[-1])]


def _reducing(formula: Callable[..., Any], reads: Callable[[Step, Tensor], torch.dtype]) -> Rule:
    def rule(step: Step, x: Tensor, dim: Any = None, keep: bool = False, **options: Any) -> list[Codes]:
        chosen = {name: value for name, value in options.items() if name not in ("keepdim", "dtype")}
        return _reduced(step, partial(formula, **chosen), x, options.get("dim", dim), reads(step, x))

    return rule


def _scanned(step: Step, formula: Callable[[Line], Any], x: Tensor, dim: int) -> Codes:
    codes = step.symbols.along(formula, _lines(step.symbols.codes(x, step.dtype), dim))
    return np.moveaxis(codes, -1, dim)


def _scanning(formula: Callable[[Line], Any]) -> Rule:
    return lambda step, x, dim, *_, dtype=None: _scanned(step, formula, x, dim)


def _sort(step: Step, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> list[Codes]:
    def on_line(line: Line) -> Line:
        values, places = zip(*_sorted(line, descending), strict=True)
        return [*values, *places]

    return np.split(_scanned(step, on_line, x, dim), 2, dim)


def _topk(step: Step, x: Tensor, k: int, dim: int = -1, largest: bool = True, ordered: bool = True) -> Any:
    """The values alone, since torch takes ties in no stated order."""
    if not ordered:
        raise no_rule("aten.topk with sorted=False")
    return _scanned(step, lambda line: [each.value for each in _sorted(line, largest, k)], x, dim)


def _vector_norm(step: Step, x: Tensor, order: float = 2, dim: Any = None, *_: Any, dtype: Any = None) -> Any:
    return _reduced(step, partial(norm, order=order), x, dim, step.dtype)


def _layer_norm(step: Step, x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Codes:
    def on_line(line: Line) -> Line:
        mean = _mean(line)
        scale = 1 / (_variance(line, 0) + eps).sqrt()
        return [(entry - mean) * scale for entry in line]

    symbols = step.symbols
    codes = symbols.along(on_line, _lines(symbols.codes(x), range(-len(shape), 0))).reshape(x.shape)
    for field, combine in ((weight, operator.mul), (bias, operator.add)):
        if field is not None:
            codes = symbols.each(combine, codes, symbols.codes(field))
    return codes


_IN_THE_RESULTS_TYPE: dict[str, Callable[..., Any]] = {
    "sum": total,
    "nansum": lambda line: total([choose(entry.isnan(), 0, entry) for entry in line]),
    "prod": math.prod,
    "mean": _mean,
    "var": _variance,
    "std": lambda line, correction=None: _variance(line, correction).sqrt(),
    "logsumexp": _logsumexp,
}
_IN_THEIR_OWN_TYPE: dict[str, Callable[..., Any]] = {
    "amax": lambda line: _greatest(line).value,
    "amin": lambda line: _least(line).value,
    "aminmax": lambda line: (_least(line).value, _greatest(line).value),
    "max": _greatest,
    "min": _least,
    "argmax": lambda line: _greatest(line).place,
    "argmin": lambda line: _least(line).place,
    "median": _median,
}
_AS_FLAGS: dict[str, Callable[..., Any]] = {
    "any": lambda line: reduce(operator.or_, line, False),
    "all": lambda line: reduce(operator.and_, line, True),
    "count_nonzero": total,
}
_SCANS: dict[str, Callable[[Line], Any]] = {
    "cumsum": itertools.accumulate,
    "cumprod": lambda line: itertools.accumulate(line, operator.mul),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
}

RULES: dict[str, Rule] = {
    **{name: _reducing(each, lambda step, x: step.dtype) for name, each in _IN_THE_RESULTS_TYPE.items()},
    **{name: _reducing(each, lambda step, x: x.dtype) for name, each in _IN_THEIR_OWN_TYPE.items()},
    **{name: _reducing(each, lambda step, x: torch.bool) for name, each in _AS_FLAGS.items()},
    **{name: _scanning(each) for name, each in _SCANS.items()},
    "sort": _sort,
    "topk": _topk,
    "linalg_vector_norm": _vector_norm,
    "native_layer_norm": _layer_norm,
}
