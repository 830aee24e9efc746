"""How the rows of a Bellman table are stored. Each is a reward plus a discounted average of values."""

from typing import NamedTuple

import torch
from torch import Tensor

MOVE_BITS = 5  # of a code; the bits above them hold a fraction
LEAST_WEIGHT = 1e-9  # a smaller barycentric coordinate is rounding, and earns its vertex no credit
# A curved reading stays below its highest corner by a share of what the corners of slight weight take from a linear
# one. At the very top, a path could shuttle beside a bend for ever and never feel a slow drift.
KEPT_FALL = 1 / 16
SLIGHT_WEIGHT = 1 / 128  # a faster drift shows in a set's trial
MOST_AXES = 1 << (MOVE_BITS - 1)


class FlatRows(NamedTuple):
    """Rows as the kernels read them: each node has a list of choices, and each choice k entries.

    Q[i, c] = rewards[i, c] + sum over j of weights[i, c, j] * (the value of entry j).

    Explicit entries are nodes. Compact ones are points of a Kuhn mesh: `nodes` is then the first corner of
    the point's simplex, and each of d `codes` gives the move to the next corner and the fraction of that
    move's change in value that counts.
    """

    rewards: Tensor  # float64 [N, choices]; -inf rules the choice out
    nodes: Tensor  # int32 [N, choices, k]
    weights: Tensor  # float64 [N, choices, k], discount included
    codes: Tensor | None = None  # int32 or int64 [N, choices, k, d]
    # int64 [2 d]: the change in vertex number along each axis, then over its seam
    moves: Tensor | None = None

    def part(self, nodes: slice | Tensor) -> "FlatRows":
        codes = None if self.codes is None else self.codes[nodes]
        return FlatRows(self.rewards[nodes], self.nodes[nodes], self.weights[nodes], codes, self.moves)

    def one_choice_each(self) -> "FlatRows":
        """The same rows with a node for each choice, whose backup is therefore Q."""
        per_row = (None if field is None else field.flatten(0, 1)[:, None] for field in self[:4])
        return FlatRows(*per_row, self.moves)  # type: ignore[arg-type, call-arg]


def code_unit(dtype: torch.dtype) -> int:
    """What stands for a fraction of 1. Whole numbers, unlike floats, make weights that add up exactly."""
    return 1 << (8 * dtype.itemsize - 2 - MOVE_BITS)


class Grid(NamedTuple):
    """What locating a point needs to know of a Kuhn mesh, on the points' device."""

    ends: Tensor  # float64 [2, d]: the low corner, and cells per unit of length
    counts: Tensor  # int64 [3, d]: cells, vertices (as many on a periodic axis) and the stride between them
