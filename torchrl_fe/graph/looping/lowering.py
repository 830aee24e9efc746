"""From arrays to loops. An array is stored only if its entries would otherwise be computed more than once."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.looping.arrays import Array, Piece, View
from torchrl_fe.graph.looping.listing import Fill, Listing, Variable, WholeCall, nodes_of
from torchrl_fe.graph.looping.recorder import Recorder
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import INTEGER, kind_of
from torchrl_fe.graph.subroutines import Subroutine
from torchrl_fe.graph.tracing.row_graph import RowGraph, Span

Expansions = Mapping[str, Callable[..., Node]]


class _LoopGraph(RowGraph):
    """It is for one law, so every number is a literal; and its reals may be too short to hold an index."""

    most_operations = math.inf
    divides_in_reals = False

    def whole(self, value: int) -> Node:
        return self.constant(value)

    def apply(self, op: str, *operands: Node) -> Node:
        """The sign of a zero matters to no law, and compilers warn of a number that is compared with itself."""
        if op in ("lt", "le", "eq") and operands[0] is operands[1] and operands[0].kind is INTEGER:
            return self.constant(op != "lt")
        if op in ("add", "sub") and operands[1].op == "constant" and operands[1].detail <= 0:
            size = self.constant(-operands[1].detail)
            return (
                super().apply("sub" if op == "add" else "add", operands[0], size)
                if size.detail
                else operands[0]
            )
        return super().apply(op, *operands)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        """A law's whole numbers fit their types."""
        return super().cast(node, torch.int64 if kind_of(dtype) is INTEGER else dtype)


def listing_of(
    function: Callable[..., Mapping[str, Tensor]], examples: Mapping[str, Tensor], expansions: Expansions
) -> Listing:
    """What a function of batches does to one row.

    Args:
        examples: one row `[1, ...]` of each argument, on the CPU.
        expansions: as a `Graph` takes them.

    Raises:
        Untraceable: with the reason.
    """
    graph = _LoopGraph(expansions)
    recorder = Recorder(graph)
    shapes = {name: tuple(example.shape[1:]) for name, example in examples.items()}

    def noting_the_shapes(**given: Tensor) -> Mapping[str, Tensor]:
        results = function(**given)
        shapes.update({name: tuple(result.shape[1:]) for name, result in results.items()})
        return results

    inputs, outputs = recorder.run(noting_the_shapes, examples)
    stored = _to_be_stored(recorder.arrays, [*inputs.values(), *outputs.values()])
    lowering = _Lowering(graph)
    for array in filter(stored.__contains__, recorder.arrays):
        lowering.store(array)
    taken, given = (
        {name: lowering.variables[each] for name, each in own.items()} for own in (inputs, outputs)
    )
    return Listing(taken, _needed(lowering.statements, set(given.values())), given, shapes, lowering.names)


def _to_be_stored(arrays: list[Array], required: list[Array]) -> set[Array]:
    """A use is a loop, and the views by which that reaches an array. Equal uses share their nodes."""
    stored = set(required)
    uses: dict[Array, dict[Any, int]] = defaultdict(dict)  # with the entries that each computes
    for array in reversed(arrays):
        if uses[array] and not _may_be_inlined(array, sum(uses[array].values())):
            stored.add(array)
        if array in stored and array.call is not None:
            stored.update([array.call.argument, *array.call.results])
        for number, piece in enumerate(array.pieces):
            own = {((array, number),): math.prod(piece.shape)} if array in stored else uses[array]
            if own and piece.source is not None:
                stored.add(piece.source)
            for view in piece.operands if own else ():
                if view.axes() is None:
                    stored.add(view.array)
                path = () if view.is_in_order and piece.reduction is None else (view[1:],)
                repeats = math.prod(view.shape) // math.prod(piece.shape)
                uses[view.array] |= {use + path: count * repeats for use, count in own.items()}
    return stored


def _may_be_inlined(array: Array, entries: int) -> bool:
    """An entry of a table is as quickly read again as kept."""
    if len(array.pieces) != 1 or array.pieces[0].reduction is not None:
        return False
    source = array.pieces[0].source
    return entries <= array.size or (source is not None and source.size > array.size > 1)


class _Lowering:
    def __init__(self, graph: RowGraph) -> None:
        self.variables: dict[Array, Variable] = {}
        self.statements: list[Fill | WholeCall] = []
        self.names: dict[Node, str] = {}
        self._graph = graph
        self._spans: dict[Array, Span] = {}
        self._entries: dict[Any, Node] = {}

    def store(self, array: Array) -> None:
        name = array.name or array.noun
        self.variables[array] = Variable(name, array.size, array.dtype, array.constant)
        spans = [self._fill(array, piece) for piece in array.pieces]
        if spans:
            self._spans[array] = Span(min(span.low for span in spans), max(span.high for span in spans))
        if len(spans) == 1 and (original := _copied_by(self.statements[-1])) is not None:
            self.variables[array] = original
        if array.constant is not None and kind_of(array.dtype) is INTEGER:
            self._spans[array] = Span(int(array.constant.min()), int(array.constant.max()))
        if array.call is not None and array is array.call.results[-1]:
            argument, *results = (self.variables[each] for each in (array.call.argument, *array.call.results))
            self.statements.append(WholeCall(array.call.meaning, argument, results, array.origin))

    def _fill(self, array: Array, piece: Piece) -> Span:
        graph = self._graph
        counts = piece.operands[0].shape
        indices = [
            graph.bounded(graph.leaf("counter", INTEGER, None, graph.top), 0, count - 1)
            if count > 1
            else graph.constant(0)
            for count in counts
        ]
        value = self._value(piece, indices)
        span = graph.span(value)
        reduction = piece.reduction
        if reduction is not None and counts[-1] == 1:
            value, reduction = indices[-1] if reduction == "argmax" else value, None
        counters = {index: count for index, count in zip(indices, counts, strict=True) if count > 1}
        place = self._place(piece.offset, piece.strides, indices)
        self.statements.append(Fill(self.variables[array], counters, place, value, reduction, array.origin))
        if piece.reduction == "argmax":
            return Span(0, counts[-1] - 1)
        return Span(*(counts[-1] * end for end in span)) if reduction == "sum" else span

    def _place(self, offset: int, strides: Sequence[int], indices: Sequence[Node]) -> Node:
        terms = (index * stride for index, stride in zip(indices, strides, strict=False))
        return sum(terms, self._graph.constant(0)) + offset

    def _value(self, piece: Piece, indices: Sequence[Node]) -> Node:
        value = piece.formula(*(self._read(view, indices) for view in piece.operands))
        if piece.source is None:
            return value
        span = self._graph.span(value)
        last = piece.source.size - 1
        return self._load(piece.source, value if Span(0, last).holds(span) else value.clamp(0, last))

    def _read(self, view: View, indices: Sequence[Node]) -> Node:
        array = view.array
        if array.constant is not None and (form := self._closed_form(view, indices)) is not None:
            return form
        if array in self.variables:
            return self._load(array, self._place(view.offset, view.strides, indices))
        own = [
            self._place(first, [step for _, step in moves], [indices[axis] for axis, _ in moves])
            for first, moves in view.axes() or ()
        ]
        key = array, *(index.number for index in own)
        if key not in self._entries:
            node = self._entries[key] = self._value(array.pieces[0], own)
            if array.name is not None:
                self.names.setdefault(node, array.name)
        return self._entries[key]

    def _closed_form(self, view: View, indices: Sequence[Node]) -> Node | None:
        """Of constants that are all alike, or that only count."""
        assert view.array.constant is not None
        entries = view.array.constant.as_strided(view.shape, view.strides, view.offset)
        first = entries[(0,) * entries.ndim]
        if (entries == first).all():
            return self._graph.constant(first.item())
        if kind_of(entries.dtype) is not INTEGER or view.array.name is not None:
            return None
        steps = [entries.diff(dim=axis).unique().tolist() or [0] for axis in range(entries.ndim)]
        is_even = all(len(each) == 1 for each in steps)
        return self._place(int(first), [each[0] for each in steps], indices) if is_even else None

    def _load(self, array: Array, place: Node) -> Node:
        graph = self._graph
        if array.size == 1:
            place = graph.constant(0)
        if array.constant is not None and place.op == "constant":
            return graph.constant(array.constant[place.detail].item())
        node = graph.stored_as(
            graph.node("load", kind_of(array.dtype), (place,), self.variables[array]), array.dtype
        )
        return (
            graph.bounded(node, *self._spans[array])
            if array in self._spans and node.kind is INTEGER
            else node
        )


def _needed(statements: list[Fill | WholeCall], live: set[Variable]) -> list[Fill | WholeCall]:
    """Without those whose results have been folded away."""
    kept: list[Fill | WholeCall] = []
    for statement in reversed(statements):
        if isinstance(statement, Fill) and statement.target in live:
            live |= {node.detail for node in nodes_of([statement.value]) if node.op == "load"}
            kept.append(statement)
        elif isinstance(statement, WholeCall) and not live.isdisjoint(statement.results):
            live.add(statement.argument)
            kept.append(statement)
    return kept[::-1]


def _copied_by(fill: Any) -> Variable | None:
    """The variable of which it only makes a copy, if it does."""
    if fill.reduction is not None or fill.value.op != "load" or fill.value.operands[0] is not fill.place:
        return None
    original = fill.value.detail
    return original if (original.size, original.dtype) == (fill.target.size, fill.target.dtype) else None


def listing_of_a_subroutine(subroutine: Subroutine, expansions: Expansions) -> Listing:
    """From the input "row" to the output "results"."""
    return listing_of(subroutine, {"row": subroutine.example}, expansions)
