"""A listing in ONNX. Each counter of a loop becomes an axis, after that of the batch, and all reals are float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from torchrl_fe.export.onnx.graph import Graph, Value
from torchrl_fe.export.onnx.search import searched
from torchrl_fe.graph.looping import Fill, Listing, Variable, listing_of_a_subroutine, nodes_of
from torchrl_fe.graph.looping.listing import extreme_of
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import FLAG, INTEGER, OPERATIONS, REAL, kind_of
from torchrl_fe.graph.subroutines import Subroutine

_TYPES = {REAL: np.float64, INTEGER: np.int64, FLAG: np.bool_}
_OPERATORS = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "quotient": "Div", "neg": "Neg"}
_OPERATORS |= {"lt": "Less", "le": "LessOrEqual", "eq": "Equal", "minimum": "Min", "maximum": "Max"}
_OPERATORS |= {name: name.title() for name in ("abs", "sqrt", "round", "sin", "exp", "log", "pow")}
_SMALL = 1e-5  # below which two terms of a series have more digits than 1 + x
_OF_FLAGS = {"and": "And", "or": "Or", "xor": "Xor"}
_ONLY_IN_FLOAT32 = {"erf": "Erf", "atan": "Atan"}


def _floor(x: Node) -> Node:
    nearest = x.round()
    return nearest - (x < nearest)


def _atan2(y: Node, x: Node) -> Node:
    """A step of Newton's method regains the digits."""
    rough = y.graph.node("atan", REAL, ((y / x).where(y != 0, 0.0),))
    rough = rough.where(x >= 0, (rough + math.pi).where(y >= 0, rough - math.pi))
    along = x * rough.cos() + y * rough.sin()
    return rough + ((y * rough.cos() - x * rough.sin()) / along).where(along > 0, 0.0)


# Runtimes have few functions for float64.
EXPANSIONS: dict[str, Callable[..., Node]] = {
    "fma": lambda a, b, c: c + a * b,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": lambda x: _floor(x).where(x >= 0, -_floor(-x)),
    "fmod": lambda a, b: a - b * (a / b).trunc(),
    "cos": lambda x: (x + math.pi / 2).sin(),
    "tanh": lambda x: 1 - 2 / ((2 * x).exp() + 1),
    "expm1": lambda x: (x + x * x / 2).where(x.abs() < _SMALL, x.exp() - 1),
    "log1p": lambda x: (x - x * x / 2).where(x.abs() < _SMALL, (1 + x).log()),
    "atan2": _atan2,
}


class _Entries(NamedTuple):
    """Of a node, over the counters. Its shape has a 1 for each that it does not depend on."""

    value: Value | np.ndarray  # the first has an axis for the batch
    shape: tuple[int, ...]


def emit(graph: Graph, listing: Listing, inputs: dict[str, Value]) -> dict[str, Value]:
    """The outputs, each `[B, size]`, from inputs of that form."""
    writer = _Writer(graph, next(iter(inputs.values())))
    for name, variable in listing.inputs.items():
        writer.stored[variable] = inputs[name].to(_TYPES[kind_of(variable.dtype)])
    for statement in listing.statements:
        if isinstance(statement, Fill):
            writer.fill(statement)
        elif isinstance(statement.meaning, Subroutine):
            rows = writer.rows_of(statement.argument).reshape(-1, statement.meaning.example.numel())
            found = emit(graph, listing_of_a_subroutine(statement.meaning, EXPANSIONS), {"row": rows})
            (result,) = statement.results
            writer.stored[result] = found["results"].reshape(-1, result.size)
        else:
            results = searched(statement.meaning, writer.rows_of(statement.argument), statement.argument)
            writer.stored |= zip(statement.results, results, strict=True)
    return {name: writer.rows_of(variable) for name, variable in listing.outputs.items()}


class _Writer:
    def __init__(self, graph: Graph, any_rows: Value) -> None:
        self.stored: dict[Variable, Value] = {}
        self._graph = graph
        self._pieces: dict[Variable, list[tuple[np.ndarray, Value]]] = {}
        self._batch = graph.op("Shape", any_rows, end=1, result=np.int64)

    def rows_of(self, variable: Variable) -> Value:
        """`[B, size]`; where pieces overlap, the last counts."""
        if variable.constant is not None:
            return self._filled_out(_Entries(_widened(variable), (variable.size,)), (variable.size,))
        if variable not in self.stored:
            places, pieces = zip(*self._pieces[variable], strict=True)
            joined = pieces[0] if len(pieces) == 1 else self._graph.op("Concat", *pieces, axis=1)
            sources = np.empty(variable.size, np.int64)
            for first, own in zip(np.cumsum([0, *map(len, places)]), places, strict=False):
                sources[own] = first + np.arange(len(own))
            is_in_order = sum(map(len, places)) == variable.size and (np.diff(sources) > 0).all()
            self.stored[variable] = joined if is_in_order else joined.take(sources, 1)
        return self.stored[variable]

    def fill(self, fill: Fill) -> None:
        shape = tuple(fill.counters.values()) or (1,)
        found = {
            counter: _Entries(numbers, numbers.shape)
            for counter, numbers in zip(fill.counters, np.indices(shape, sparse=True), strict=False)
        }
        for node in self._shown([fill.value, fill.place]):
            if node not in found:
                found[node] = self._entries(node, found, len(shape))
        value = self._filled_out(found[fill.value], shape)
        places = np.broadcast_to(found[fill.place].value, shape)  # type: ignore[arg-type]
        if fill.reduction is not None:
            value = _reduced(value, fill.reduction)
            places = places[..., 0]
        flat = value if places.ndim == 1 else value.reshape(-1, places.size)
        self._pieces.setdefault(fill.target, []).append((places.ravel(), flat))

    def _shown(self, roots: list[Node]) -> list[Node]:
        needed = set(roots)
        for node in reversed(nodes_of(roots)):
            if node in needed:
                needed.update(_operation_of(node)[1])
        return [node for node in nodes_of(roots) if node in needed]

    def _filled_out(self, entries: _Entries, shape: tuple[int, ...]) -> Value:
        if isinstance(entries.value, Value) and entries.shape == shape:
            return entries.value
        graph = self._graph
        value = entries.value if isinstance(entries.value, Value) else graph.constant(entries.value)
        sizes = graph.op("Concat", self._batch, shape, axis=0)
        return graph.op("Expand", value, sizes)

    def _entries(self, node: Node, found: dict[Node, _Entries], rank: int) -> _Entries:
        if node.op == "constant":
            return _Entries(np.full((1,) * rank, node.detail, _TYPES[node.kind]), (1,) * rank)
        op, nodes = _operation_of(node)
        operands = [found[each].value for each in nodes]
        shape = np.broadcast_shapes(*(found[each].shape for each in nodes))
        if op == "load":
            return _Entries(self._loaded(node.detail, operands[0], shape), shape)
        if not any(isinstance(each, Value) for each in operands):
            eager = OPERATIONS[op].eager if op in OPERATIONS else getattr(torch, op)
            return _Entries(eager(*map(torch.tensor, operands)).numpy(), shape)
        values = [each if isinstance(each, Value) else self._graph.constant(each) for each in operands]
        return _Entries(_applied(op, *values), shape)

    def _loaded(
        self, variable: Variable, places: Value | np.ndarray, shape: tuple[int, ...]
    ) -> Value | np.ndarray:
        graph = self._graph
        if variable.constant is not None and not isinstance(places, Value):
            return _widened(variable)[places]
        if variable.constant is not None:
            return graph.table(variable.constant).take(places).to(_TYPES[kind_of(variable.dtype)])
        rows = self.rows_of(variable)
        if isinstance(places, Value):
            flat = places.reshape(-1, math.prod(shape))
            return graph.op("GatherElements", rows, flat, axis=1).reshape(-1, *shape)
        return rows if np.array_equal(places, np.arange(variable.size)) else rows.take(places, 1)


def _widened(variable: Variable) -> np.ndarray:
    assert variable.constant is not None
    return variable.constant.numpy().astype(_TYPES[kind_of(variable.dtype)])


def _operation_of(node: Node) -> tuple[str, tuple[Node, ...]]:
    extreme = extreme_of(node)
    return (node.op, node.operands) if extreme is None else (extreme[0], extreme[1:])


def _applied(op: str, first: Value, *others: Value) -> Value:
    graph = first.graph
    if op == "where":
        chosen, other = others
        return (first & chosen) | (~first & other) if chosen.dtype == np.bool_ else chosen.where(first, other)
    if op == "ne":
        return ~first.equals(others[0])
    if op in ("real", "integer", "single"):
        return (
            first.long()
            if op == "integer"
            else first.to(np.float32 if op == "single" else np.float64).double()
        )
    if op in _ONLY_IN_FLOAT32:
        return graph.op(_ONLY_IN_FLOAT32[op], first.to(np.float32)).double()
    operator = (_OF_FLAGS if first.dtype == np.bool_ else _OPERATORS).get(op)
    if operator is None:
        raise ValueError(
            f"this policy cannot be exported to ONNX, because it works on the bits of a number ({op})"
        )
    return graph.op(operator, first, *others)


def _reduced(value: Value, reduction: str) -> Value:
    """Over the last axis. Whole numbers and flags go by way of reals, which every runtime can reduce."""
    if reduction == "argmax":
        return value.graph.op("ArgMax", value.double(), axis=-1, keepdims=0, result=np.int64)
    if reduction == "sum":  # ReduceSum may add equal rows in different orders, and so break their tie
        return value.graph.op("CumSum", value.double(), value.graph.constant(-1)).take(-1, -1).to(value.dtype)
    return getattr(value.double(), reduction)(-1).to(value.dtype)
