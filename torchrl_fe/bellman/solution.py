"""What the solvers give."""

from typing import NamedTuple

from torch import Tensor


class Solution(NamedTuple):
    """The values of an operator, and what it took to find them."""

    values: Tensor  # [layers, size]: with a horizon, layer s has s steps to go; otherwise there is one
    sweeps: int
    error_bound: float | None  # on the distance to the operator's exact solution, where one is proven
