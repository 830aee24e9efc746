"""A whole-number axis that moves by itself, and that is all that the shocks move."""

import math
from typing import NamedTuple

from torch import Tensor


class Chain(NamedTuple):
    """The expectation over such shocks can be taken once for all actions, on the values themselves."""

    axis: int
    matrix: Tensor  # [modes, modes]
    shape: list[int]  # of the mesh

    @property
    def other_counts(self) -> tuple[int, int]:
        """The vertices of the axes before it, and of those after it."""
        return math.prod(self.shape[: self.axis]), math.prod(self.shape[self.axis + 1 :])

    def mean(self, values: Tensor) -> Tensor:
        """For each vertex, over the modes that may follow its own."""
        if self.axis == len(self.shape) - 1:  # one large product is far faster than many small ones
            return (values.view(-1, len(self.matrix)) @ self.matrix.T).flatten()
        return (self.matrix @ self._by_mode(values)).flatten()

    def least(self, values: Tensor) -> Tensor:
        options = self._by_mode(values)[:, None].where(self.matrix[..., None] > 0, math.inf)
        return options.amin(2).flatten()

    def _by_mode(self, values: Tensor) -> Tensor:
        return values.view(self.other_counts[0], len(self.matrix), -1)
