"""NumPy's functions in terms of torch's. Each takes a `Call`, and then NumPy's own arguments."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.tracing.refusals import Untraceable, no_rule


class Call(NamedTuple):
    """A function that NumPy has just run on real rows."""

    function: Callable[..., Any]
    real_arguments: Sequence[Any]
    dtype: np.dtype  # of its result
    tensor_of: Callable[..., Tensor]  # an argument, in its own type or in a given one
    lend: Callable[..., None]  # forbids writes to some tensors

    def promoted(self, value: Any) -> Tensor:
        """An argument in the type of the result."""
        return self.tensor_of(value, self.dtype)


Translation = Callable[..., Tensor]


@cache
def torch_type(dtype: Any) -> torch.dtype:
    """Torch's name for a type of NumPy's."""
    found = getattr(torch, np.dtype(dtype).name, None)
    if not isinstance(found, torch.dtype):
        raise Untraceable(f"computes in {np.dtype(dtype)}")
    return found


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """Even a zero has the sign of `b`."""
    return a.remainder(b).copysign(b) if a.is_floating_point() else a.remainder(b)


_SAME_NAMES = (
    *(
        "add",
        "subtract",
        "multiply",
        "divide",
        "floor_divide",
        "fmod",
        "negative",
        "reciprocal",
        "square",
        "sqrt",
    ),
    *("absolute", "copysign", "floor", "ceil", "trunc", "minimum", "maximum", "fmin", "fmax", "hypot"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "deg2rad", "rad2deg"),
    *("exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "logaddexp"),
    *("sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not", "matmul", "outer"),
    *("logical_and", "logical_or", "logical_xor", "logical_not"),
)
_PROMOTING: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAMES},
    **dict.fromkeys(("positive", "conjugate", "copy"), torch.clone),
    "fabs": torch.abs,
    "rint": torch.round,
    "radians": torch.deg2rad,
    "degrees": torch.rad2deg,
    "remainder": _remainder,
    "sign": lambda x: x.where(x.isnan(), x.sign()),
    "cross": lambda a, b: torch.linalg.cross(*torch.broadcast_tensors(a, b)),
}
_TESTS = (
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "not_equal",
    "isnan",
    "isinf",
    "isfinite",
    "signbit",
)


def _promoting(function: Callable[..., Tensor]) -> Translation:
    return lambda call, *operands: function(*map(call.promoted, operands))


def _testing(function: Callable[..., Tensor]) -> Translation:
    def translation(call: Call, *operands: Any) -> Tensor:
        reals = [np.array(each) if isinstance(each, list | tuple) else each for each in call.real_arguments]
        return function(*[call.tensor_of(each, np.result_type(*reals)) for each in operands])

    return translation


def _power(call: Call, base: Any, exponent: Any) -> Tensor:
    is_number = type(exponent) in (int, float)  # a square is then a product
    return call.promoted(base) ** (exponent if is_number else call.promoted(exponent))


def _where(call: Call, condition: Any, chosen: Any, otherwise: Any) -> Tensor:
    return torch.where(call.tensor_of(condition, bool), call.promoted(chosen), call.promoted(otherwise))


def _clip(
    call: Call, a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Tensor:
    low = min if a_min is None else a_min
    high = max if a_max is None else a_max
    return call.promoted(a).clamp(*[None if end is None else call.promoted(end) for end in (low, high)])


def _round(call: Call, a: Any, decimals: int = 0) -> Tensor:
    tensor = call.promoted(a)
    return tensor.round(decimals=decimals) if decimals else tensor.round()


def _dot(call: Call, a: Any, b: Any) -> Tensor:
    first, second = call.promoted(a), call.promoted(b)
    if second.ndim > 2:
        raise no_rule("numpy.dot with more than two axes")
    return first @ second if first.ndim and second.ndim else first * second


def _solve(call: Call, a: Any, b: Any) -> Tensor:
    matrices, sides = call.promoted(a), call.promoted(b)
    if sides.ndim == matrices.ndim - 1 > 1:  # versions of NumPy differ on whether these are vectors
        raise no_rule("numpy.linalg.solve with one axis fewer on the right")
    return torch.linalg.solve(matrices, sides)


def _norm(call: Call, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    return torch.linalg.norm(call.promoted(x), ord, axis, keepdims)


def _reducing(
    function: Callable[..., Tensor], reads: Callable[[Call, Any], Tensor] = Call.promoted
) -> Translation:
    def translation(
        call: Call, a: Any, axis: Any = None, *, keepdims: bool = False, **options: Any
    ) -> Tensor:
        options.pop("dtype", None)  # which is that of the result
        return function(reads(call, a), axis, keepdim=keepdims, **options)

    return translation


def _in_its_own_type(call: Call, a: Any) -> Tensor:
    tensor = call.tensor_of(a)
    return tensor.long() if tensor.dtype == torch.bool else tensor


def _interp(call: Call, x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    ticks = np.asarray(xp, np.float64)
    levels = np.asarray(fp, np.float64)
    with np.errstate(all="ignore"):
        widths = np.diff(ticks)
        slopes = np.append(np.diff(levels) / widths, 0.0)
    is_regular = (widths >= 0).all() and np.isfinite([ticks, levels]).all()
    if not is_regular or len(ticks) < 2:
        raise no_rule("numpy.interp without two or more finite points in order")
    points = call.promoted(x)
    inside = points.clamp(float(ticks[0]), float(ticks[-1]))
    place = torch.searchsorted(call.promoted(ticks[1:]), inside, right=True)
    slope, tick, level = (call.promoted(table).take(place) for table in (slopes, ticks, levels))
    found = level.where(inside == tick, slope * (inside - tick) + level)
    found = torch.where(points < float(ticks[0]), call.promoted(levels[0] if left is None else left), found)
    return found if right is None else torch.where(points > float(ticks[-1]), call.promoted(right), found)


def _searchsorted(call: Call, a: Any, v: Any, side: str = "left") -> Tensor:
    common = np.result_type(*map(np.asarray, call.real_arguments[:2]))
    return torch.searchsorted(call.tensor_of(a, common), call.tensor_of(v, common).contiguous(), side=side)


def _filled(call: Call, like: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Tensor:
    size = call.tensor_of(like).shape if shape is None else np.broadcast_shapes(shape)
    return call.promoted(fill_value).expand(size).clone(memory_format=torch.contiguous_format)


def _filling(value: float) -> Translation:
    return lambda call, like, *arguments, **options: _filled(call, like, value, *arguments, **options)


def _rearranged(call: Call, arrays: Sequence[Any], move: Callable[[list[np.ndarray]], Any]) -> Tensor:
    """NumPy itself moves the entries' places. Where it would take a view, neither side may be written to."""
    tensors = [call.promoted(array) for array in arrays]
    ends = itertools.accumulate(math.prod(tensor.shape) for tensor in tensors)
    places = [
        np.arange(end - math.prod(tensor.shape), end).reshape(tensor.shape)
        for tensor, end in zip(tensors, ends, strict=True)
    ]
    chosen = move(places)
    result = torch.cat([tensor.reshape(-1) for tensor in tensors]).take(call.tensor_of(chosen))
    if np.may_share_memory(chosen, places[0]):
        call.lend(result, tensors[0])
    return result


def _moving(call: Call, array: Any, *arguments: Any, **options: Any) -> Tensor:
    return _rearranged(call, [array], lambda places: call.function(places[0], *arguments, **options))


def _joining(call: Call, arrays: Any, *arguments: Any, **options: Any) -> Tensor:
    return _rearranged(call, list(arrays), lambda places: call.function(places, *arguments, **options))


_MOVING = (
    *(
        np.reshape,
        np.ravel,
        np.transpose,
        np.swapaxes,
        np.moveaxis,
        np.squeeze,
        np.expand_dims,
        np.broadcast_to,
    ),
    *(np.atleast_1d, np.atleast_2d, np.flip, np.roll, np.tile, np.repeat, operator.getitem),
)

TRANSLATIONS: dict[Any, Translation] = {
    **{getattr(np, name): _promoting(function) for name, function in _PROMOTING.items()},
    **{getattr(np, name): _testing(getattr(torch, name)) for name in _TESTS},
    np.equal: _testing(torch.eq),
    np.power: _power,
    np.where: _where,
    np.clip: _clip,
    **dict.fromkeys((np.round, np.around), _round),
    np.interp: _interp,
    np.searchsorted: _searchsorted,
    # Along axes
    **{getattr(np, name): _reducing(getattr(torch, name)) for name in ("sum", "prod", "mean", "any", "all")},
    **dict.fromkeys((np.max, np.amax), _reducing(torch.amax)),
    **dict.fromkeys((np.min, np.amin), _reducing(torch.amin)),
    np.argmax: _reducing(torch.argmax, _in_its_own_type),
    np.argmin: _reducing(torch.argmin, _in_its_own_type),
    np.var: _reducing(lambda x, axis, keepdim, ddof=0: x.var(axis, correction=ddof, keepdim=keepdim)),
    np.std: _reducing(lambda x, axis, keepdim, ddof=0: x.std(axis, correction=ddof, keepdim=keepdim)),
    np.cumsum: lambda call, a, axis: call.promoted(a).cumsum(axis),
    np.cumprod: lambda call, a, axis: call.promoted(a).cumprod(axis),
    np.diff: lambda call, a, n=1, axis=-1: call.promoted(a).diff(n, axis),
    np.sort: lambda call, a, axis=-1: call.promoted(a).sort(axis).values,
    # Linear algebra
    np.dot: _dot,
    np.einsum: lambda call, subscripts, *operands: torch.einsum(subscripts, *map(call.promoted, operands)),
    np.linalg.norm: _norm,
    np.linalg.solve: _solve,
    np.linalg.det: _promoting(torch.linalg.det),
    np.linalg.inv: _promoting(torch.linalg.inv),
    # New arrays
    **dict.fromkeys((np.zeros_like, np.empty_like), _filling(0)),
    np.ones_like: _filling(1),
    np.full_like: _filled,
    **dict.fromkeys(_MOVING, _moving),
    **dict.fromkeys((np.stack, np.concatenate, np.column_stack, np.hstack, np.vstack), _joining),
}
