"""A table that stores no rows, and makes them again each time that they are read."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from torchrl_fe.bellman.operators import Operator
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Change, Scored, Table
from torchrl_fe.support.progress import chunks

_ROWS_PER_PART = {"cpu": 1 << 18}
_ROWS_PER_PART_ON_A_DEVICE = 1 << 23


@dataclass(frozen=True, kw_only=True)
class RemadeTable(Table):
    """Its `rows` are only those of one node, which show their form.

    Attributes:
        make: the rows of some nodes.
        score: gives what their rows would, without making any but those that are chosen.
        amended: the nodes at which `make` has changes that `score` lacks.
        largest_discount: if that is known without a pass over the rows.
    """

    make: Callable[[slice], Rows]
    score: Callable[[slice, Tensor, Tensor | None], Scored] | None = None
    amended: list[int] = field(default_factory=list)
    largest_discount: float | None = None

    is_stored = False

    def _slices(self) -> Iterator[slice]:
        device = self.rows.rewards.device
        size = _ROWS_PER_PART.get(device.type, _ROWS_PER_PART_ON_A_DEVICE) // self.rows.weights.numel() + 1
        first = self.shard.start
        for part in chunks("Making the rows again", self.shard.stop - first, size):
            yield slice(first + part.start, first + part.stop)

    def parts(self) -> Iterator[tuple[slice, Rows]]:
        return ((nodes, self.make(nodes)) for nodes in self._slices())

    def scored(self, values: Tensor, wanted: Tensor | None = None) -> Iterator[Scored]:
        for nodes in self._slices():
            if self.score is None or any(nodes.start <= node < nodes.stop for node in self.amended):
                yield self._scored(nodes, self.make(nodes), values)
            else:
                yield self.score(nodes, values, None if wanted is None else wanted[self.own(nodes)])

    def changed(self, change: Change, only_at: Tensor | None = None) -> Table:
        return dataclasses.replace(
            self,
            rows=change(self.rows, slice(0, 1)),
            make=lambda nodes: change(self.make(nodes), nodes),
            score=None if only_at is None else self.score,
            amended=self.amended if only_at is None else self.amended + only_at.tolist(),
            largest_discount=None if only_at is None else self.largest_discount,
        )

    def _own_operator(self, kind: Callable[[Rows, str, int], Operator]) -> Operator:
        return _OfParts(self, kind)

    def contraction(self) -> float:
        return self.largest_discount or super().contraction()

    def footprint(self) -> dict[str, int]:
        return super().footprint() | {"table_bytes_per_rank": 0}


class _OfParts(Operator):
    def __init__(self, table: RemadeTable, kind: Callable[[Rows, str, int], Operator]) -> None:
        self.size = table.node_count
        self.device = table.rows.rewards.device
        self._table = table
        self._kind = kind

    def _each(self) -> Iterator[tuple[slice, Operator]]:
        table = self._table
        return (
            (table.own(nodes), table.with_rows(rows)._own_operator(self._kind))
            for nodes, rows in table.parts()
        )

    def apply(self, values: Tensor, out: Tensor) -> None:
        for own, operator in self._each():
            operator.apply(values, out[own])

    def contraction(self) -> float:
        return max(operator.contraction() for _, operator in self._each())

    def signature(self) -> Tensor:
        return torch.cat([operator.signature() for _, operator in self._each()])
