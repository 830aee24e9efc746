"""Action elimination (MacQueen 1967): a choice that leads by more than the values have since spread is still best."""

import math

import torch
from torch import Tensor


class Leads:
    """By how much, at least, the choice of each of this rank's nodes beats all its others."""

    def __init__(self, count: int, values: Tensor) -> None:
        self._leads = values.new_zeros(count)
        self._values = values.clone()

    def in_doubt(self, values: Tensor) -> Tensor:
        """`[node]`: where another choice may be as good under these values."""
        least, most = (values - self._values).aminmax()
        self._values.copy_(values)
        self._leads -= most.clamp(min=0) - least.clamp(max=0)  # a row that ends feels no change
        return ~(self._leads > 0)

    def note(self, nodes: slice, q: Tensor, choices: Tensor, own_q: Tensor) -> None:
        """From Q `[node, choice]` of some nodes, of which those in doubt were scored."""
        others = q.scatter(1, choices.long()[:, None], -math.inf).amax(1)
        self._leads[nodes] = torch.where(self._leads[nodes] > 0, self._leads[nodes], own_q - others)
