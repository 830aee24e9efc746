"""A finite decision problem. Methods ask it for whole answers, wherever its rows are held."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import Nodes, assemble, count_of
from torchrl_fe.bellman.backups import WorstCase, q_values_of
from torchrl_fe.bellman.operators import (
    Expectation,
    Followed,
    Mixtures,
    Operator,
    Relative,
    Relatively,
    WithMixtures,
)
from torchrl_fe.bellman.rows import RowAxis, Rows
from torchrl_fe.bellman.sharding import Sharded
from torchrl_fe.geometry.reading import Geometry
from torchrl_fe.models.base import Model
from torchrl_fe.models.chain import Chain
from torchrl_fe.support.pages import on_huge_pages
from torchrl_fe.support.ranks import ALONE, Ranks, current_ranks

Change = Callable[[Rows, slice], Rows]  # gets some rows, and the numbers of their nodes

_AVERSION = 10  # how many times worse a dead end is than any return


class Scored(NamedTuple):
    """Some nodes of a table, with the Q of their choices under the worst disturbance."""

    nodes: slice
    q: Tensor  # [node, time step, action]
    rows_of: Callable[[Tensor, Tensor], Rows]  # as `Rows.chosen`


@dataclass(frozen=True)
class Table:
    """The rows that this rank holds, of `node_count` in all. Code that uses `rows` itself needs them stored."""

    rows: Rows
    node_count: int
    backend: str = "auto"
    mixtures: Mixtures | None = None
    ranks: Ranks = field(default_factory=current_ranks.get)
    chain: Chain | None = None  # the rows read its mean of the values, and so do not hold its outcomes
    proxies: Tensor | None = None  # [node]: the one whose value the rows read in place of each
    relative: Relative | None = None  # for the long run

    is_stored = True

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
        actions: Tensor | None = None,
    ) -> "Table":
        """Assemble a table. Only one that is `whole` is sure to have all its `rows` in this process."""
        ranks = ALONE if whole else current_ranks.get()
        rows = assemble(models, geometry, nodes, ranks.shard(count_of(nodes)), t, actions)
        return Table(rows, count_of(nodes), backend, mixtures, ranks)

    def operator(self, kind: Callable[[Rows, str, int], Operator] = Expectation) -> Operator:
        """The backup of these rows. Under disturbances it is always the worst case."""
        operator = self._own_operator(kind)
        if self.ranks.size > 1:
            operator = Sharded(operator, self.ranks, self.node_count)
        if self.proxies is not None:
            operator = Followed(operator, partial(torch.take, index=self.proxies))
        if self.chain is not None:
            operator = Followed(operator, self.chain.mean)
        if self.relative is not None:
            operator = Relatively(operator, self.relative.of)
        return operator if self.mixtures is None else WithMixtures(operator, self.mixtures)

    def _own_operator(self, kind: Callable[[Rows, str, int], Operator]) -> Operator:
        size = self.node_count + (0 if self.mixtures is None else self.mixtures.number)
        return (kind if self.rows.disturbances == 1 else WorstCase)(self.rows, self.backend, size)

    @property
    def shard(self) -> slice:
        """The nodes whose rows are here."""
        return self.ranks.shard(self.node_count)

    @property
    def choice_count(self) -> int:
        """For each node: its time steps, times its actions."""
        return self.rows.rewards[0].numel() // self.rows.disturbances

    def parts(self) -> Iterator[tuple[slice, Rows]]:
        """This rank's nodes and their rows, in order."""
        yield self.shard, self.rows

    def scored(self, values: Tensor, wanted: Tensor | None = None) -> Iterator[Scored]:
        """Likewise. Q may be left at -inf for those of this rank's nodes that are not `wanted`."""
        return (self._scored(nodes, rows, values) for nodes, rows in self.parts())

    def _scored(self, nodes: slice, rows: Rows, values: Tensor) -> Scored:
        return Scored(nodes, rows.worst(q_values_of(rows, values, self.backend)), rows.chosen)

    def own(self, nodes: slice) -> slice:
        """The places of some nodes among those of this rank."""
        return slice(nodes.start - self.shard.start, nodes.stop - self.shard.start)

    def per_node(self, read: Callable[[Rows], Tensor]) -> Tensor:
        """Something that `read` finds for each node of some rows, for all the nodes."""
        return self._joined((nodes, read(rows)) for nodes, rows in self.parts())

    def whole_rows(self) -> Rows:
        """Those of all the ranks."""
        return self.rows.without_notes().map(self.gathered)

    def following(self, choices: Tensor) -> "Table":
        """A stored table with only that choice at each node."""
        parts = [rows.chosen(None, choices[nodes]) for nodes, rows in self.parts()]
        return self.with_rows(Rows.joined(parts))

    def _joined(self, pieces: Iterator[tuple[slice, Tensor]]) -> Tensor:
        found = None
        for nodes, piece in pieces:
            if nodes == self.shard:
                return self.gathered(piece)
            if found is None:
                found = on_huge_pages(piece.new_empty(self.own(self.shard).stop, *piece.shape[1:]))
            found[self.own(nodes)] = piece
        assert found is not None
        return self.gathered(found)

    def gathered(self, own: Tensor) -> Tensor:
        """For all the nodes, from what each rank has for its own."""
        return self.ranks.gather(own, self.node_count)

    def changed(self, change: Change, only_at: Tensor | None = None) -> "Table":
        """The table of other rows. The change may be promised to alter `only_at` those nodes."""
        return dataclasses.replace(self, rows=change(self.rows, self.shard))

    def with_rows(self, rows: Rows) -> "Table":
        """A stored table of other rows for the same nodes."""
        return Table(
            rows,
            self.node_count,
            self.backend,
            self.mixtures,
            self.ranks,
            self.chain,
            self.proxies,
            self.relative,
        )

    def q_values(self, values: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        """`[node, action]`, each at its best time step."""
        return self._joined((part.nodes, best_time_step(part.q).to(dtype)) for part in self.scored(values))

    def scores(self, values: Tensor) -> Tensor:
        """Q `[node, time step, action]`."""
        return self._joined((part.nodes, part.q) for part in self.scored(values))

    def contraction(self) -> float:
        """The largest discount of any row."""
        return self.operator().contraction()

    def footprint(self) -> dict[str, int]:
        """For a report."""
        return {"ranks": self.ranks.size, "table_bytes_per_rank": self.rows.nbytes}

    def best_rewards(self) -> Tensor:
        """`[node]`: of one step, under the worst disturbance."""
        return self.per_node(lambda rows: rows.worst(rows.rewards).flatten(1).amax(1))

    def dead_ends(self) -> Tensor:
        """`[node]`: where every choice is ruled out."""
        return self.per_node(lambda rows: rows.possible().flatten(1).any(1).logical_not_())

    def ending_at(self, is_an_end: Tensor, reward: float) -> "Table":
        """With every choice at those nodes ending at once, for that reward."""
        return self.changed(lambda rows, nodes: rows.ending_at(is_an_end[nodes], reward))

    def penalty_for_a_dead_end(self, steps: int) -> float:
        """Far below any return. Minus infinity would be exact, but it spreads through every average that touches it."""

        def most_earned(rows: Rows) -> Tensor:
            sizes = rows.rewards.abs().nan_to_num(posinf=0)
            return (sizes if steps else sizes / (1 - rows.discounts())).amax(
                (RowAxis.TIME_STEP, RowAxis.ACTION)
            )

        worst = float(self.per_node(most_earned).max())
        if steps:  # low enough to outweigh all rewards even on the last step
            worst *= steps / max(self.contraction() ** steps, 1e-6)
        return -_AVERSION * (worst or 1.0)


def best_time_step(q: Tensor) -> Tensor:
    """`[node, action]`, from `[node, time step, action]`."""
    first, *others = q.unbind(RowAxis.TIME_STEP)
    for other in others:  # which is far quicker than a reduction over so short an axis
        first = first.maximum(other)
    return first


def bytes_held_here(table_bytes: float) -> float:
    """How much of a table that is about to be built falls to this process."""
    return table_bytes / current_ranks.get().size


def own_nodes(node_count: int) -> slice:
    """Those that fall to this process."""
    return current_ranks.get().shard(node_count)


def gathered(own: Tensor, node_count: int) -> Tensor:
    """For all the nodes, from what each process has for its own."""
    return current_ranks.get().gather(own, node_count)


def on_any_rank(is_so: bool) -> bool:
    """So that all take the same way, though their nodes or their memory differ."""
    return bool(current_ranks.get().reduce(torch.tensor(int(is_so)), "MAX"))
