"""Nodes, and the graph that shares equal ones and puts each in the outermost loop that it can be in."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.operations import FLAG, INTEGER, OPERATIONS, REAL, Kind, kind_of

Operand = Any  # a node, or a Python number

# The operand that leaves the other one as it is. Adding a real 0 does not: it changes -0.
_NEUTRAL: dict[Kind, dict[str, float]] = {
    REAL: {"mul": 1, "div": 1},
    INTEGER: {"add": 0, "sub": 0, "mul": 1, "quotient": 1, "or": 0, "shift_left": 0, "shift_right": 0},
    FLAG: {"and": True, "or": False, "xor": False},
}
_ABSORBING: dict[Kind, dict[str, float]] = {
    REAL: {},
    INTEGER: {"mul": 0, "and": 0},
    FLAG: {"and": False, "or": True},
}
_COMMUTATIVE = {"add", "mul", "and", "or", "xor", "eq", "ne"}


@dataclass(eq=False)
class Block:
    """The top level of a graph, or the body of a loop."""

    depth: int
    statements: list[Any] = field(default_factory=list)
    is_open: bool = True


@dataclass(eq=False)
class Buffer:
    """Memory that a kernel reads or writes.

    Attributes:
        width: with one, it is `[B, width]`. Without, it is a flat table or `[..., B]`.
        tensor: None if it is given, or made, in each run.
    """

    graph: "Graph"
    dtype: torch.dtype
    width: int | None = None
    tensor: Tensor | None = None

    def __getitem__(self, index: Operand) -> "Node":
        """An entry of a flat table of floats or int64. Nothing checks the index."""
        return self.graph.node("load", kind_of(self.dtype), (self.graph.operand(index, INTEGER),), self)


def _unary(op: str) -> Callable[["Node"], "Node"]:
    return lambda self: self.graph.apply(op, self.double())


def _binary(op: str, least: Kind = FLAG, swapped: bool = False) -> Callable[["Node", Operand], "Node"]:
    def method(self: "Node", other: Operand) -> "Node":
        if isinstance(other, np.ndarray):
            return NotImplemented  # NumPy then applies it to each entry
        operands = self.graph.alike(least, *((other, self) if swapped else (self, other)))
        return self.graph.apply(op, *operands)

    return method


class Node:
    """One number of one row. Its methods are those of a tensor, so that code for a column serves both.

    Attributes:
        detail: a constant's value, the buffer of a load, or whatever else its `op` needs.
        is_uniform: whether it is the same in every row.
    """

    __slots__ = ("block", "detail", "graph", "is_uniform", "kind", "number", "op", "operands")
    graph: "Graph"
    op: str
    kind: Kind
    operands: tuple["Node", ...]
    detail: Any
    block: Block
    number: int
    is_uniform: bool

    __add__ = __radd__ = _binary("add", INTEGER)
    __mul__ = __rmul__ = _binary("mul", INTEGER)
    __sub__ = _binary("sub", INTEGER)
    __rsub__ = _binary("sub", INTEGER, swapped=True)
    __truediv__ = _binary("div", REAL)
    __rtruediv__ = _binary("div", REAL, swapped=True)
    __lt__ = _binary("lt", INTEGER)
    __le__ = _binary("le", INTEGER)
    __gt__ = _binary("lt", INTEGER, swapped=True)
    __ge__ = _binary("le", INTEGER, swapped=True)
    __eq__ = _binary("eq", INTEGER)  # type: ignore[assignment]
    __ne__ = _binary("ne", INTEGER)  # type: ignore[assignment]
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = __rxor__ = _binary("xor")
    __lshift__ = _binary("shift_left", INTEGER)
    __rshift__ = _binary("shift_right", INTEGER)
    __hash__ = object.__hash__
    shift_in_zeros = _binary("shift_in_zeros", INTEGER)
    quotient = _binary("quotient", INTEGER)
    pow = _binary("pow", REAL)
    atan2 = _binary("atan2", REAL)
    fmod = _binary("fmod", REAL)
    sqrt = _unary("sqrt")
    floor = _unary("floor")
    ceil = _unary("ceil")
    trunc = _unary("trunc")
    round = _unary("round")
    single = _unary("single")
    bits = _unary("bits")
    sin = _unary("sin")
    cos = _unary("cos")
    exp = _unary("exp")
    expm1 = _unary("expm1")
    log = _unary("log")
    log1p = _unary("log1p")
    tanh = _unary("tanh")
    erf = _unary("erf")

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth until its kernel runs; use where")

    def __neg__(self) -> "Node":
        return self.graph.apply("neg", self)

    def __invert__(self) -> "Node":
        return self ^ (True if self.kind is FLAG else -1)

    def abs(self) -> "Node":
        return self.graph.apply("abs", self) if self.kind is REAL else self.where(self >= 0, -self)

    def fma(self, factor: Operand, term: Operand) -> "Node":
        """`self * factor + term`, rounded once."""
        return self.graph.apply("fma", *self.graph.alike(REAL, self, factor, term))

    def from_bits(self) -> "Node":
        return self.graph.apply("from_bits", self)

    def double(self) -> "Node":
        return self.graph.operand(self, REAL)

    def long(self) -> "Node":
        return self.graph.operand(self, INTEGER)

    def where(self, condition: "Node", other: Operand) -> "Node":
        return self.graph.apply("where", condition, *self.graph.alike(FLAG, self, other))

    def isnan(self) -> "Node":
        return self != self

    def isfinite(self) -> "Node":
        return self.abs() < math.inf

    def minimum(self, other: Operand) -> "Node":
        """NaN if either is."""
        other = self.graph.operand(other)
        return other.where((other < self) | other.isnan(), self)

    def maximum(self, other: Operand) -> "Node":
        other = self.graph.operand(other)
        return other.where((other > self) | other.isnan(), self)

    def clamp(self, min: Operand = None, max: Operand = None) -> "Node":
        raised = self if min is None else self.maximum(min)
        return raised if max is None else raised.minimum(max)

    def equals(self, value: float) -> bool:
        """Whether it is that constant."""
        return self.op == "constant" and self.detail == value


class Graph:
    """What one row goes through.

    Args:
        expansions: functions that stand in for some operations, in terms of the others.
        may_trace: whether torch functions are traced into it, and not called.
        has_few_rows: whether it will run on so few that a call costs much the same for many times as many.

    Attributes:
        blocks: those that are being built, outermost first.
        pinned: the innermost of them that is seldom entered, and that work must therefore stay in.
        mask: whether this row takes part in the innermost.
        has_calls: whether any function has been called in it so far.
        has_effects: whether a run changes something outside it, and so cannot be begun again.
    """

    def __init__(
        self,
        expansions: Mapping[str, Callable[..., Node]] | None = None,
        may_trace: bool = True,
        has_few_rows: bool = False,
    ) -> None:
        self.may_trace = may_trace
        self.has_few_rows = has_few_rows
        self.has_calls = False
        self.has_effects = False
        self.top = self.pinned = Block(0)
        self.blocks = [self.top]
        self.size = 0
        self._expansions = expansions or {}
        self._shared: dict[tuple, Node] = {}
        self._tables: dict[tuple, Buffer] = {}
        self.mask = self.constant(True)

    def constant(self, value: float) -> Node:
        """A kernel gets real constants when it is launched, so that another value needs no other kernel."""
        if isinstance(value, bool | np.bool_):
            return self._known("constant", FLAG, bool(value))
        if isinstance(value, int | np.integer):
            return self._known("constant", INTEGER, (int(value) + 2**63) % 2**64 - 2**63)
        return self._known("constant", REAL, float(value))

    def setting(self, value: int) -> Node:
        """A whole number that a kernel likewise gets when it is launched, such as the size of a table."""
        return self._known("setting", INTEGER, int(value))

    def _known(self, op: str, kind: Kind, value: Any) -> Node:
        key = (op, kind is FLAG, value.hex() if kind is REAL else value)
        node = self._shared.get(key)
        if node is None:
            node = self._shared[key] = self.leaf(op, kind, value, self.top, is_uniform=True)
        return node

    def leaf(self, op: str, kind: Kind, detail: Any, block: Block, is_uniform: bool = False) -> Node:
        """A node that is not computed from others, such as an input."""
        node = Node()
        node.graph = self
        node.op = op
        node.kind = kind
        node.operands = ()
        node.detail = detail
        node.block = block
        node.is_uniform = is_uniform
        node.number = self.size
        self.size += 1
        return node

    def row(self) -> Node:
        """This row's place in the batch."""
        if ("row",) not in self._shared:
            self._shared["row",] = self.leaf("row", INTEGER, None, self.top)
            self.top.statements.append(self._shared["row",])
        return self._shared["row",]

    def table(self, tensor: Tensor) -> Buffer:
        """A contiguous tensor of floats or int64, which kernels read by its address."""
        key = (tensor.data_ptr(), tensor.numel(), tensor.dtype)
        return self._tables.setdefault(key, Buffer(self, tensor.dtype, tensor=tensor))

    def operand(self, value: Operand, kind: Kind | None = None) -> Node:
        """A node of that kind."""
        if type(value) is not Node:
            value = self.constant(float(value) if kind is REAL else value)
        if kind is None or value.kind is kind:
            return value
        if kind is FLAG:
            return value != 0
        if value.kind is FLAG:
            return self.apply("where", value, self.operand(1, kind), self.operand(0, kind))
        return self.apply("real" if kind is REAL else "integer", value)

    def alike(self, kind: Kind, *values: Operand) -> list[Node]:
        """Nodes of the widest kind among them, and at least of `kind`."""
        nodes = [value if type(value) is Node else self.constant(value) for value in values]
        for node in nodes:
            if node.kind is REAL or kind is FLAG:
                kind = node.kind
        return [node if node.kind is kind else self.operand(node, kind) for node in nodes]

    def apply(self, op: str, *operands: Node) -> Node:
        """An entry of `OPERATIONS`, on operands of the kinds that it takes."""
        if op in self._expansions:
            return self._expansions[op](*operands)
        _, result, fold = OPERATIONS[op]
        first = operands[0]
        last = operands[-1]
        if op == "where":
            if first.op == "constant" or operands[1] is last:
                return last if first.equals(False) else operands[1]
        elif first.op == last.op == "constant" and fold is not None:
            return self.constant(fold(*(operand.detail for operand in operands)))
        elif len(operands) == 2:
            if op in _COMMUTATIVE and first.op == "constant":
                operands = first, last = last, first
            if last.op == "constant" and last.detail == _NEUTRAL[last.kind].get(op):
                return first
            if last.op == "constant" and last.detail == _ABSORBING[last.kind].get(op):
                return last
            if first is last and op == "ne" and last.kind is INTEGER:
                return self.constant(False)
        return self.node(op, result or last.kind, operands)

    def node(self, op: str, kind: Kind, operands: tuple[Node, ...], detail: Any = None) -> Node:
        """The one node that does this."""
        key = (op, detail, *[operand.number for operand in operands])
        node = self._shared.get(key)
        if node is not None and node.block.is_open:
            return node
        block = self.top
        is_uniform = True
        for operand in operands:
            is_uniform &= operand.is_uniform
            if operand.block.depth > block.depth:
                block = operand.block
        assert block.is_open, "a node was used outside its loop"
        if not is_uniform and block.depth < self.pinned.depth:
            block = self.pinned
        node = self._shared[key] = self.leaf(op, kind, detail, block, is_uniform)
        node.operands = operands
        block.statements.append(node)
        return node
