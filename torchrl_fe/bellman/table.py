"""A finite decision problem. Methods ask it for whole answers, wherever its rows are held."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import Nodes, assemble, count_of
from torchrl_fe.bellman.best_rows import q_values_of
from torchrl_fe.bellman.operators import Expectation, Followed, Mixtures, Operator, WithMixtures
from torchrl_fe.bellman.rows import Axis, Rows
from torchrl_fe.bellman.sharding import Sharded
from torchrl_fe.bellman.worst_case import WorstCase
from torchrl_fe.geometry.reading import Geometry
from torchrl_fe.models.base import Model
from torchrl_fe.support.ranks import ALONE, Ranks, current_ranks

_AVERSION = 10  # how many times worse a dead end is than any return


@dataclass(frozen=True)
class Table:
    """The rows that this rank holds, of `node_count` in all."""

    rows: Rows
    node_count: int
    backend: str = "auto"
    mixtures: Mixtures | None = None
    ranks: Ranks = ALONE
    afterwards: Callable[[Tensor], Tensor] | None = None  # an average of the values, which the rows then read

    @classmethod
    def build(
        cls,
        models: Sequence[Model],
        geometry: Geometry,
        nodes: Nodes,
        backend: str = "auto",
        mixtures: Mixtures | None = None,
        whole: bool = False,
        t: float = 0.0,
    ) -> "Table":
        """Assemble a table. Only one that is `whole` is sure to have all its `rows` in this process."""
        ranks = ALONE if whole else current_ranks.get()
        rows = assemble(models, geometry, nodes, ranks.shard(count_of(nodes)), t)
        return cls(rows, count_of(nodes), backend, mixtures, ranks)

    def operator(self, kind: Callable[[Rows, str, int], Operator] = Expectation) -> Operator:
        """The backup of these rows. Under disturbances it is always the worst case."""
        size = self.node_count + (0 if self.mixtures is None else self.mixtures.number)
        kind = kind if self.rows.disturbances == 1 else WorstCase
        operator = kind(self.rows, self.backend, size)
        if self.ranks.size > 1:
            operator = Sharded(operator, self.ranks, self.node_count)
        if self.afterwards is not None:
            operator = Followed(operator, self.afterwards)
        return operator if self.mixtures is None else WithMixtures(operator, self.mixtures)

    @property
    def shard(self) -> slice:
        """The nodes whose rows are here."""
        return self.ranks.shard(self.node_count)

    def per_node(self, read: Callable[[Rows], Tensor]) -> Tensor:
        """Something that `read` finds for each node of some rows, for all the nodes."""
        return self.gathered(read(self.rows))

    def gathered(self, own: Tensor) -> Tensor:
        """For all the nodes, from what each rank has for its own."""
        return self.ranks.gather(own, self.node_count)

    def changed(self, change: Callable[[Rows, slice], Rows]) -> "Table":
        """The table of other rows, which `change` makes from some rows and the numbers of their nodes."""
        return dataclasses.replace(self, rows=change(self.rows, self.shard))

    def q_values(self, values: Tensor, last_use: bool = False) -> Tensor:
        """`[node, action]`, each at its best time step. The `last_use` of a table may overwrite its rewards."""
        q = q_values_of(self.rows, values, self.backend, self.rows.rewards if last_use else None)
        q = self.rows.worst(q)
        best = q.squeeze(Axis.TIME_STEP) if q.shape[Axis.TIME_STEP] == 1 else q.amax(Axis.TIME_STEP)
        return self.ranks.gather(best, self.node_count)

    def footprint(self) -> dict[str, int]:
        """For a report."""
        return {"ranks": self.ranks.size, "table_bytes_per_rank": self.rows.nbytes}

    def close_dead_ends(self, steps: int) -> Tensor:
        """End at the nodes where every choice is ruled out, far below any return, and say which those are.

        Minus infinity would be exact, but it spreads through every average that touches it.
        """
        rows = self.rows
        dead = rows.rewards.amax((Axis.TIME_STEP, Axis.ACTION)) == -math.inf
        sizes = rows.rewards.abs().nan_to_num(posinf=0)
        if steps:  # low enough to outweigh all rewards even on the last step
            least_discount = max(self.operator().contraction() ** steps, 1e-6)
            worst = sizes.max() * steps / least_discount
        else:
            worst = (sizes / (1 - rows.discounts())).max()
        rows.rewards[dead] = -_AVERSION * (float(self.ranks.reduce(worst, "MAX")) or 1.0)
        rows.weights[dead] = 0
        return self.ranks.gather(dead, self.node_count)


def bytes_held_here(table_bytes: float) -> float:
    """How much of a table that is about to be built falls to this process."""
    return table_bytes / current_ranks.get().size


def on_any_rank(is_so: bool) -> bool:
    """So that all take the same way, though their memory differs."""
    return bool(current_ranks.get().reduce(torch.tensor(int(is_so)), "MAX"))
