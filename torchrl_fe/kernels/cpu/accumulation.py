"""Credits amounts to the corners of simplices on the CPU, in row order so that sums repeat to the bit."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.cpu.runtime import kernel
from torchrl_fe.kernels.rows import LEAST_WEIGHT, MOVE_BITS, code_unit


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
    count, per_unit = len(first), 1 / unit
    for point in range(count):
        vertex, above = np.int64(first[np.uint64(point)]), unit
        column = columns[np.uint64(point)]
        for corner in range(len(axes) + 1):
            code = codes[np.uint64(point * len(axes) + corner)] if corner < len(axes) else 0
            weight = (above - (code >> MOVE_BITS)) * per_unit
            weight = weight if weight > LEAST_WEIGHT else 0.0
            place = (vertex * column_count + column) * len(features)
            for feature in range(len(features)):
                sums[np.uint64(place + feature)] += weight * amounts[np.uint64(feature * count + point)]
            vertex, above = vertex + moves[np.uint64(code & (1 << MOVE_BITS) - 1)], code >> MOVE_BITS


def accumulate(
    first: Tensor, codes: Tensor, moves: Tensor, columns: Tensor, amounts: Tensor, sums: Tensor
) -> None:
    shape = code_unit(codes.dtype), (0,) * codes.shape[1], (0,) * len(amounts), sums.shape[1]
    flat = (field.reshape(-1).numpy() for field in (first, codes, moves, columns, amounts))
    _accumulate(*flat, sums.view(-1).numpy(), shape)
