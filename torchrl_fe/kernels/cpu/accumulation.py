"""Credits amounts to the corners of simplices on the CPU, in row order so that sums repeat to the bit."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.cpu.runtime import kernel
from torchrl_fe.kernels.rows import LEAST_WEIGHT, MOVE_BITS, code_unit


@intrinsic
def _add_scaled(
    typing: Any, sums: Any, place: Any, weight: Any, amounts: Any, start: Any, stride: Any, features: Any
) -> Any:
    """sums[place + f] += weight * amounts[start + f * stride], as one vector. The compiler cannot tell that
    the two arrays are distinct, and would go one number at a time."""

    def emit(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), len(features))
        number = ir.IntType(64)
        target, source = (
            context.make_array(signature.args[i])(context, builder, operands[i]).data for i in (0, 3)
        )
        scaled = vector(None)
        for feature in map(number, range(len(features))):
            amount = builder.load(
                builder.gep(source, [builder.add(operands[4], builder.mul(operands[5], feature))])
            )
            scaled = builder.insert_element(scaled, builder.fmul(operands[2], amount), feature)
        address = builder.bitcast(builder.gep(target, [operands[1]]), vector.as_pointer())
        builder.store(builder.fadd(builder.load(address, align=8, typ=vector), scaled), address, align=8)

    return types.void(sums, types.int64, types.float64, amounts, types.int64, types.int64, features), emit


@kernel
def _accumulate(
    first: NDArray,
    codes: NDArray,
    moves: NDArray,
    columns: NDArray,
    amounts: NDArray,
    sums: NDArray,
    shape: tuple,
) -> None:
    unit, axes, features, column_count = shape
    count = len(first)
    per_unit = 1 / unit
    for point in range(count):
        vertex = np.int64(first[np.uint64(point)])
        above = unit
        column = columns[np.uint64(point)]
        for corner in range(len(axes) + 1):
            code = codes[np.uint64(point * len(axes) + corner)] if corner < len(axes) else 0
            weight = (above - (code >> MOVE_BITS)) * per_unit
            weight = weight if weight > LEAST_WEIGHT else 0.0
            place = (vertex * column_count + column) * len(features)
            _add_scaled(sums, place, weight, amounts, point, count, features)
            vertex = vertex + moves[np.uint64(code & (1 << MOVE_BITS) - 1)]
            above = code >> MOVE_BITS


def accumulate(
    first: Tensor, codes: Tensor, moves: Tensor, columns: Tensor, amounts: Tensor, sums: Tensor
) -> None:
    """As `reference.accumulate`."""
    shape = code_unit(codes.dtype), (0,) * codes.shape[1], (0,) * len(amounts), sums.shape[1]
    flat = (field.reshape(-1).numpy() for field in (first, codes, moves, columns, amounts))
    _accumulate(*flat, sums.view(-1).numpy(), shape)
