"""The curved interpolant on the CPU."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchrl_fe.kernels.cpu.runtime import kernel
from torchrl_fe.kernels.rows import KEPT_FALL, MOVE_BITS, SLIGHT_WEIGHT, code_unit
from torchrl_fe.support.threads import run_all, spans

_MOVE_MASK = (1 << MOVE_BITS) - 1


@kernel
def _curved(
    first: NDArray, codes: NDArray, moves: NDArray, per_unit: float, axes: tuple, field: NDArray, out: NDArray
) -> None:
    d = len(axes)
    for point in range(len(first)):
        vertex = np.int64(first[point])
        above = 1.0
        total = 0.0
        slight_weight = 0.0
        slight_total = 0.0
        least = np.inf
        most = -np.inf
        for corner in range(d + 1):
            row = np.uint64(vertex * (d + 1))
            value = field[row]
            least = value if value < least else least
            most = value if value > most else most
            rise = 0.0
            for place in range(d):
                code = codes[np.uint64(point * d + place)]
                move = code & _MOVE_MASK
                slope = field[row + np.uint64(1 + (move - d if move >= d else move))]
                rise += slope * ((code >> MOVE_BITS) * per_unit - (place < corner))
            code = codes[np.uint64(point * d + corner)] if corner < d else 0
            fraction = (code >> MOVE_BITS) * per_unit
            total += (above - fraction) * (value + 0.5 * rise)
            slight = above - fraction if above - fraction < SLIGHT_WEIGHT else 0.0
            slight_weight += slight
            slight_total += slight * value
            above = fraction
            vertex = vertex + moves[np.uint64(code & _MOVE_MASK)]
        most += KEPT_FALL * (slight_total - slight_weight * most)
        total = most if total > most else total
        out[point] = least if total < least else total


def curved(first: Tensor, codes: Tensor, moves: Tensor, field: Tensor) -> Tensor:
    """As `reference.curved`."""
    out = np.empty(len(first))
    fixed = moves.numpy(), 1 / code_unit(codes.dtype), (0,) * codes.shape[1], field.numpy().reshape(-1)

    def work(span: tuple[int, int]) -> None:
        part = slice(*span)
        _curved(first.numpy()[part], codes.numpy()[part].reshape(-1), *fixed, out[part])

    run_all(work, spans(len(first), least=1 << 13, per_thread=1))
    return torch.from_numpy(out)
