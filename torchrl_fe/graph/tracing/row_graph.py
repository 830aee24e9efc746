"""The graph that a trace builds. It knows the range of each integer, and what a row must meet for it to hold."""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchrl_fe.graph.nodes import Block, Graph, Node
from torchrl_fe.graph.operations import FLAG, INTEGER, REAL, Kind, kind_of
from torchrl_fe.graph.tracing.refusals import MOST_OPERATIONS, TOO_LARGE, Untraceable

NARROW = {torch.float32, torch.int32, torch.int16, torch.int8, torch.uint8}
DTYPES = NARROW | {kind.value for kind in Kind}

_LARGEST_LITERAL = 2  # a larger whole number may be the size of a mesh
_EXACT = {"where", "neg", "abs", "floor", "ceil", "trunc", "round", "fmod"}  # float32 stays float32


class Span(NamedTuple):
    """The least and the most that an integer can be in any row, even an excluded one."""

    low: int
    high: int

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Span":
        limits = torch.iinfo(dtype)
        return cls(limits.min, limits.max)

    def holds(self, other: "Span") -> bool:
        return self.low <= other.low and other.high <= self.high


_ANY = Span.of(torch.int64)
_MONOTONE: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
}


def known(node: Node) -> Any:
    """Its value, or None if that is not known before the kernel runs."""
    return node.detail if node.op in ("constant", "setting") else None


def narrowed(node: Node, dtype: torch.dtype) -> Node:
    """A real rounded to float32, or an integer wrapped to a narrow type."""
    if dtype == torch.float32:
        return node.single()
    if dtype == torch.uint8:
        return node & 255
    spare_bits = 64 - 8 * dtype.itemsize
    return (node << spare_bits) >> spare_bits


def _to_single(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(value))


class RowGraph(Graph):
    """The one graph that all rows of all trials share.

    Attributes:
        nodes: by number.
        requirements: the flags that are set in each row for which the graph holds, as an ordered set.
    """

    most_operations: float = MOST_OPERATIONS
    divides_in_reals = True  # since vectors divide nothing else

    def __init__(self, expansions: Mapping[str, Callable[..., Node]] | None = None) -> None:
        self.nodes: list[Node] = []
        self.requirements: dict[Node, None] = {}
        self._spans: dict[Node, Span] = {}
        self._singles: set[Node] = set()
        super().__init__(expansions)

    def leaf(self, op: str, kind: Kind, detail: Any, block: Block, is_uniform: bool = False) -> Node:
        node = super().leaf(op, kind, detail, block, is_uniform)
        self.nodes.append(node)
        return node

    def node(self, op: str, kind: Kind, operands: tuple[Node, ...], detail: Any = None) -> Node:
        size = self.size
        node = super().node(op, kind, operands, detail)
        if self.size == size:
            return node
        if len(self.top.statements) > self.most_operations:
            raise Untraceable(TOO_LARGE)
        if kind is INTEGER:
            span = self._derived_span(node)
            self._spans[node] = span if _ANY.holds(span) else _ANY
        elif op == "single" or (op in _EXACT and all(map(self._is_single, operands))):
            self._singles.add(node)
        return node

    def require(self, flag: Node) -> None:
        """Exclude the rows in which it is not set."""
        if not flag.equals(True):
            self.requirements[flag] = None

    def whole(self, value: int) -> Node:
        """A whole number, whose value is in the kernel's code only if it is very small."""
        return self.constant(value) if abs(value) <= _LARGEST_LITERAL else self.setting(value)

    def number(self, value: Any, dtype: torch.dtype) -> Node:
        """A Python number, as torch would hold it in that type."""
        if dtype == torch.float64:
            return self.constant(float(value))
        if dtype == torch.float32:
            return self.constant(_to_single(value))
        if dtype == torch.bool:
            return self.constant(bool(value))
        low, high = Span.of(dtype)
        return self.whole((int(value) - low) % (high - low + 1) + low)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        """`Tensor.to`. A real that does not fit an integer type excludes its row."""
        kind = kind_of(dtype)
        if node.kind is kind and dtype not in NARROW:
            return node
        if node.kind is REAL and kind is INTEGER:
            low, high = Span.of(dtype)
            self.require(node.abs() < high + 1.0 if low else (node > -1.0) & (node < high + 1.0))
        elif known(node) is not None:
            return self.number(node.detail, dtype)
        node = self.operand(node, kind)
        if dtype not in NARROW:
            return node
        fits = self._is_single(node) if kind is REAL else Span.of(dtype).holds(self.span(node))
        return node if fits else self.stored_as(narrowed(node, dtype), dtype)

    def stored_as(self, node: Node, dtype: torch.dtype) -> Node:
        """The node, noted as holding only values of that type."""
        if dtype == torch.float32:
            self._singles.add(node)
        elif dtype in NARROW:
            self.bounded(node, *Span.of(dtype))
        return node

    def bounded(self, node: Node, low: int, high: int) -> Node:
        """The node, noted as lying within those ends."""
        span = self.span(node)
        self._spans[node] = Span(max(low, span.low), min(high, span.high))
        return node

    def span(self, node: Node) -> Span:
        if known(node) is not None:
            return Span(node.detail, node.detail)
        return self._spans.get(node, _ANY)

    def _is_single(self, node: Node) -> bool:
        if node.op == "constant":
            return _to_single(node.detail) == node.detail
        return node.kind is FLAG or node in self._singles

    def _derived_span(self, node: Node) -> Span:
        spans = [self.span(operand) for operand in node.operands if operand.kind is INTEGER]
        if node.op in _MONOTONE:
            ends = list(itertools.starmap(_MONOTONE[node.op], itertools.product(*spans)))
            return Span(min(ends), max(ends))
        if node.op == "where":
            return _span_of_choice(node, *spans)
        if node.op == "and":
            return min((Span(0, span.high) for span in spans if span.low >= 0), default=_ANY)
        return _ANY


def _span_of_choice(node: Node, first: Span, second: Span) -> Span:
    condition, chosen, other = node.operands
    lows = (first.low, second.low)
    highs = (first.high, second.high)
    if condition.op not in ("lt", "le") or set(condition.operands) != {chosen, other}:
        return Span(min(lows), max(highs))
    extreme = min if chosen is condition.operands[0] else max
    return Span(extreme(lows), extreme(highs))


def row_graph_of(node: Node) -> RowGraph:
    """The graph of a node that a rule was given."""
    assert isinstance(node.graph, RowGraph)
    return node.graph
