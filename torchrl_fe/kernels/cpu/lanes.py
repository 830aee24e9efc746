"""A SIMD vector type for numba, which has none. LLVM maps it to whatever registers the processor has.

Arithmetic is plain IEEE, lane by lane, so it rounds exactly as the torch reference does. Operators accept
a scalar on either side. Numba's cache does not notice edits here: delete `__pycache__` after making one.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16

_INDEX = ir.IntType(32)


class Lanes(types.Type):
    """WIDTH numbers or flags in one vector."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes[{dtype}]")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), WIDTH))


_MASK = Lanes(types.boolean)


def _shared(*operands: Any) -> Lanes:
    """The type that operands are computed in: the widest float, else that of the vector."""
    dtypes = [operand.dtype if isinstance(operand, Lanes) else operand for operand in operands]
    floats = [dtype for dtype in dtypes if isinstance(dtype, types.Float)]
    if floats:
        return Lanes(max(floats, key=lambda dtype: dtype.bitwidth))
    return next(operand for operand in operands if isinstance(operand, Lanes))


def _convert(context: Any, builder: Any, value: Any, source: Any, target: Lanes) -> Any:
    vector = context.get_value_type(target)
    if isinstance(source, Lanes):
        return value if source == target else builder.fpext(value, vector)
    first = builder.insert_element(
        vector(None), context.cast(builder, value, source, target.dtype), _INDEX(0)
    )
    return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, WIDTH)(None))


def _define(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    @type_callable(function)
    def typing(context: Any) -> Any:
        def typer(left: Any, right: Any) -> Lanes | None:
            if isinstance(left, Lanes) or isinstance(right, Lanes):
                return _MASK if compares else _shared(left, right)
            return None

        return typer

    def lower(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        shared = _shared(*signature.args)
        pairs = zip(operands, signature.args, strict=True)
        return emit(builder, *(_convert(context, builder, *pair, shared) for pair in pairs))

    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *operands)(lower)


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, left: Any, right: Any) -> Any:
        whole = isinstance(left.type.element, ir.IntType)
        return (builder.icmp_signed if whole else builder.fcmp_ordered)(symbol, left, right)

    return emit


def _extreme(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.select(_comparison(symbol)(builder, left, right), left, right)


def minimum(left: Any, right: Any) -> Any:
    """Lane by lane, in compiled code only."""


def maximum(left: Any, right: Any) -> Any:
    """Lane by lane, in compiled code only."""


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.and_, ir.IRBuilder.and_)
_define(operator.or_, ir.IRBuilder.or_)
_define(operator.lt, _comparison("<"), compares=True)
_define(operator.eq, _comparison("=="), compares=True)
_define(minimum, _extreme("<"))
_define(maximum, _extreme(">"))


def _address(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
    array = signature.args[0]
    start = context.make_array(array)(context, builder, operands[0]).data
    element = builder.gep(start, [builder.mul(operands[1], operands[1].type(WIDTH))])
    return builder.bitcast(element, context.get_value_type(Lanes(array.dtype)).as_pointer())


@intrinsic
def load(typing: Any, array: Any, number: Any) -> Any:
    """The `number`-th run of WIDTH elements in a contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_address(context, builder, signature, operands), align=4, typ=vector)

    return Lanes(array.dtype)(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, number: Any, lanes: Any) -> Any:
    """Write the `number`-th run of WIDTH elements."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        vector = _convert(context, builder, operands[2], lanes, Lanes(array.dtype))
        builder.store(vector, _address(context, builder, signature, operands), align=4)

    return types.void(array, types.intp, lanes), emit


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    """Lane by lane, as in NumPy."""
    shared = _shared(chosen, otherwise)

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        pairs = zip(operands[1:], signature.args[1:], strict=True)
        return builder.select(operands[0], *(_convert(context, builder, *pair, shared) for pair in pairs))

    return shared(mask, chosen, otherwise), emit


@intrinsic
def lane(typing: Any, lanes: Any, number: Any) -> Any:
    """One element."""
    return lanes.dtype(lanes, types.intp), lambda _, builder, __, operands: builder.extract_element(*operands)


@intrinsic
def shifted(typing: Any, before: Any, lanes: Any) -> Any:
    """`lanes` moved up by one, with the last lane of `before` entering at the bottom."""
    picks = ir.VectorType(_INDEX, WIDTH)(list(range(WIDTH - 1, 2 * WIDTH - 1)))
    return lanes(before, lanes), lambda _, builder, __, operands: builder.shuffle_vector(*operands, picks)


@intrinsic
def lowest(typing: Any, lanes: Any) -> Any:
    """The least of lanes that are not negative. Such floats order as their bits do, which is quicker."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        whole = ir.IntType(lanes.dtype.bitwidth)
        vector = ir.VectorType(whole, WIDTH)
        name = f"llvm.vector.reduce.smin.v{WIDTH}i{whole.width}"
        reduce = cgutils.get_or_insert_function(builder.module, ir.FunctionType(whole, [vector]), name)
        least = builder.call(reduce, [builder.bitcast(operands[0], vector)])
        return builder.bitcast(least, context.get_value_type(lanes.dtype))

    return lanes.dtype(lanes), emit


@intrinsic
def to_bits(typing: Any, mask: Any) -> Any:
    """A mask as an integer, with lane 0 in the lowest bit."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.zext(builder.bitcast(operands[0], ir.IntType(WIDTH)), ir.IntType(64))

    return types.int64(mask), emit


@intrinsic
def from_bits(typing: Any, bits: Any) -> Any:
    """The inverse of `to_bits`."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return builder.bitcast(builder.trunc(operands[0], ir.IntType(WIDTH)), context.get_value_type(_MASK))

    return _MASK(types.int64), emit


@intrinsic
def first_bit(typing: Any, bits: Any) -> Any:
    """The position of the lowest set bit; there must be one."""
    return types.int64(types.int64), lambda _, builder, __, operands: builder.cttz(
        *operands, cgutils.true_bit
    )
