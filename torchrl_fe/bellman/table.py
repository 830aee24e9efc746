"""A finite decision problem, and its backup on the kernels that suit its device."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.team import ALONE, current_team

_NODES_PER_CHUNK = 1 << 16


class Mixtures(NamedTuple):
    """Averages of any number of nodes, which rows can point to as if they were nodes N, N + 1, ...

    They keep rows at a fixed width when a state-action pair was logged with thousands of outcomes.
    """

    offsets: Tensor  # [mixtures + 1]: where each one's entries start
    nodes: Tensor
    weights: Tensor  # those of one mixture add up to 1


class Solution(NamedTuple):
    values: Tensor  # [layers, size]: with a horizon, layer s has s steps to go; otherwise there is one
    sweeps: int
    error_bound: float  # on the distance to the table's exact solution
    footprint: dict[str, int]  # of the table, for the report


class Table:
    """Given `node_count`, the rows are this rank's share of that many nodes; otherwise they are all there is.

    Values are always whole, on every rank. Q-values are like the rows.
    """

    def __init__(
        self,
        rows: Rows,
        mixtures: Mixtures | None = None,
        backend: str = "auto",
        node_count: int | None = None,
    ) -> None:
        self.rows, self.mixtures, self.device = rows, mixtures, rows.rewards.device
        self.team = ALONE if node_count is None else current_team()
        self.node_count = node_count or len(rows.rewards)
        self.size = self.node_count + (0 if mixtures is None else len(mixtures.offsets) - 1)
        self._kernels = kernels.select(backend, self.device)

    def whole(self, part: Tensor) -> Tensor:
        """Something that this rank has for each of its rows, for all nodes."""
        return self.team.gather(part, self.node_count)

    def footprint(self) -> dict[str, int]:
        held = sum(field.nbytes for field in self.rows if field is not None)
        return {"ranks": self.team.size, "table_bytes_per_rank": held}

    def contraction(self) -> float:
        """The largest discount of any row."""
        starts = range(0, len(self.rows.rewards), _NODES_PER_CHUNK)
        parts = (self.rows.part(slice(start, start + _NODES_PER_CHUNK)) for start in starts)
        return float(self.team.reduce(torch.stack([part.discounts().max() for part in parts]).max(), "MAX"))

    def backup(self, values: Tensor, out: Tensor) -> None:
        """out = T values."""
        own = out[self.team.share(self.node_count)]
        self._kernels.backup(self.rows, values, own)
        if self.team.size > 1:
            out[: self.node_count] = self.whole(own)
        self.mix(out)

    def q_values(self, values: Tensor, out: Tensor) -> None:
        """out `[N, m]` = Q. It may be the rows' own rewards, once the table is no longer needed."""
        self._kernels.backup(self.rows.one_action_each(), values, out.view(-1))

    def mix(self, values: Tensor) -> None:
        """Bring the mixtures up to date with the nodes."""
        if self.mixtures is not None:
            offsets, nodes, weights = self.mixtures
            mixed = torch.segment_reduce(weights * values[nodes], "sum", offsets=offsets, unsafe=True)
            values[self.node_count :] = mixed

    def relax(self, values: Tensor, spare: Tensor, pairs: int) -> None:
        """Move `values` towards the fixed point by `2 * pairs` sweeps of whatever kind is fastest."""
        if self.team.size > 1 or not hasattr(self._kernels, "relax"):
            for _ in range(pairs):
                self.backup(values, spare)
                self.backup(spare, values)
        elif self.mixtures is None:
            self._kernels.relax(self.rows, values, spare, pairs)
        else:
            for _ in range(pairs):
                self._kernels.relax(self.rows, values, spare, 1)
                self.mix(values)
