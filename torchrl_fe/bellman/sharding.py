"""Sharing one operator among the ranks of a process group."""

import torch
from torch import Tensor

from torchrl_fe.bellman.operators import Operator
from torchrl_fe.support.ranks import Ranks


class Sharded(Operator):
    """Each rank backs up its own shard of the nodes, and then all ranks exchange the results.

    Args:
        local: reads all the values, and writes only those of this rank's shard.
    """

    def __init__(self, local: Operator, ranks: Ranks, node_count: int) -> None:
        self.size = local.size
        self.device = local.device
        self._local = local
        self._ranks = ranks
        self._node_count = node_count

    def apply(self, values: Tensor, out: Tensor) -> None:
        own = out[self._ranks.shard(self._node_count)]
        self._local.apply(values, own)
        out[: self._node_count] = self._ranks.gather(own, self._node_count)

    def contraction(self) -> float:
        return float(self._ranks.reduce(torch.tensor(self._local.contraction(), dtype=torch.float64), "MAX"))

    def signature(self) -> Tensor:
        if type(self._local).signature is Operator.signature:  # it must see whole backups
            return super().signature()
        return self._ranks.gather(self._local.signature(), self._node_count)
