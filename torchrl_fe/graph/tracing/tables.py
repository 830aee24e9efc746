"""The plain tensors that a function looks things up in."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import INTEGER
from torchrl_fe.graph.tracing.row_graph import RowGraph, Span

_MOST_SCANNED = 32  # entries of a table of integers, whose range then spares some checks


@dataclass(eq=False)
class LookupTable:
    """The run of memory that a tensor lies in. The tensor's own strides lead to its entries."""

    source: Tensor  # which keeps its address from being used again
    entries: Tensor  # flat, of floats or int64
    span: Span | None

    def load(self, graph: RowGraph, place: Node) -> Node:
        """The entry at a place that is known to be in bounds."""
        node = graph.table(self.entries)[place]
        if self.span is not None:
            graph.bounded(node, *self.span)
        return node != 0 if self.source.dtype == torch.bool else graph.stored_as(node, self.source.dtype)

    def has_the_entries_of(self, other: "LookupTable") -> bool:
        if (self.source.dtype, self.source.device) != (other.source.dtype, other.source.device):
            return False
        return torch.equal(self.entries.view(torch.uint8), other.entries.view(torch.uint8))


class Tables:
    """Converts each table once. One that is made anew in each call counts as the same if its entries are."""

    def __init__(self) -> None:
        self._by_address: dict[tuple, tuple[Tensor, LookupTable]] = {}
        self._unused: list[LookupTable] = []  # by this call, of those that earlier ones used

    def begin_call(self) -> None:
        self._unused = list(dict.fromkeys(table for _, table in self._by_address.values()))

    def of(self, tensor: Tensor) -> LookupTable:
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        extent = 1 + sum((size - 1) * stride for size, stride in steps)
        address = (tensor.data_ptr(), extent, tensor.dtype)
        if address not in self._by_address:
            made = _converted(tensor.detach().as_strided((extent,), (1,)))
            same = next(filter(made.has_the_entries_of, self._unused), made)
            self._by_address[address] = (tensor, same)
        _, table = self._by_address[address]
        if table in self._unused:
            self._unused.remove(table)
        return table


def _converted(source: Tensor) -> LookupTable:
    if source.is_floating_point():
        return LookupTable(source, source, None)
    if len(source) > _MOST_SCANNED:
        return LookupTable(source, source.to(INTEGER.value), None)
    entries = source.to(INTEGER.value, copy=True)  # so that the range stays true
    numbers = entries.tolist()
    return LookupTable(source, entries, Span(min(numbers), max(numbers)))
