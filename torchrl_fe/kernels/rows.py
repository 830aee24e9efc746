"""How the rows of a Bellman table are stored. Each is a reward plus a discounted average of values."""

from typing import NamedTuple

from torch import Tensor


class ExplicitRows(NamedTuple):
    """Q[i, a] = rewards[i, a] + sum over j of weights[i, a, j] * V[nodes[i, a, j]]."""

    rewards: Tensor  # float64 [N, m]; -inf rules the action out
    nodes: Tensor  # int32 [N, m, k]
    weights: Tensor  # float64 [N, m, k], discount included

    def discounts(self) -> Tensor:
        return self.weights.sum(-1)

    def part(self, nodes: slice | Tensor) -> "ExplicitRows":
        return ExplicitRows(*(field[nodes] for field in self))


Rows = ExplicitRows
