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
    unit, axes, features = shape
    for point in range(np.uint64(len(first))):
        vertex, above, column = np.int64(first[point]), unit, np.uint64(columns[point])
        for corner in range(len(axes) + 1):
            code = codes[point, corner] if corner < len(axes) else 0
            weight = (above - (code >> MOVE_BITS)) * (1 / unit)
            if weight > LEAST_WEIGHT:
                for feature in range(len(features)):
                    sums[np.uint64(vertex), column, feature] += weight * amounts[feature, point]
            vertex, above = vertex + moves[np.uint64(code & (1 << MOVE_BITS) - 1)], code >> MOVE_BITS


def accumulate(
    first: Tensor, codes: Tensor, moves: Tensor, columns: Tensor, amounts: Tensor, sums: Tensor
) -> None:
    shape = code_unit(codes.dtype), (0,) * codes.shape[1], (0,) * len(amounts)
    _accumulate(
        *(field.contiguous().numpy() for field in (first, codes, moves, columns, amounts)),
        sums.numpy(),
        shape,
    )
