"""A function of one row as a list of loops, each of which fills some entries of a variable."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node


@dataclass(eq=False)
class Variable:
    """A flat array. It is the detail of a "load" node, whose place always lies inside it."""

    name: str
    size: int
    dtype: torch.dtype
    constant: Tensor | None = None

    @property
    def numpy_type(self) -> Any:
        return torch.empty(0, dtype=self.dtype, device="cpu").numpy().dtype


class Fill(NamedTuple):
    """`target[place] = value`, for every value of the counters.

    Attributes:
        counters: each with its count. A `reduction` runs over the last of them.
    """

    target: Variable
    counters: dict[Node, int]
    place: Node
    value: Node
    reduction: str | None
    origin: str


class WholeCall(NamedTuple):
    """Work for which each emitter has code of its own."""

    meaning: Any
    argument: Variable
    results: list[Variable]
    origin: str


class Listing(NamedTuple):
    """Its variables are filled in order. `names` are those that some nodes had in the source."""

    inputs: dict[str, Variable]
    statements: list[Fill | WholeCall]
    outputs: dict[str, Variable]
    shapes: dict[str, tuple[int, ...]]  # of one row of each input and output
    names: dict[Node, str]


def nodes_of(roots: Iterable[Node]) -> list[Node]:
    """With all that they are computed from, each after its operands."""
    found: dict[int, Node] = {}
    waiting = list(roots)
    while waiting:
        node = waiting.pop()
        if node.number not in found:
            found[node.number] = node
            waiting += node.operands
    return [found[number] for number in sorted(found)]


def extreme_of(node: Node) -> tuple[str, Node, Node] | None:
    """The word "minimum" or "maximum" and its operands, if that is what a node was made by."""
    if node.op != "where":
        return None
    condition, other, own = node.operands
    if condition.op == "or" and [each is other for each in condition.operands[1].operands] == [True, True]:
        condition = condition.operands[0]  # the rest only passes a NaN on
    first, second = condition.operands if condition.op == "lt" else (None, None)
    if first is other and second is own:
        return "minimum", own, other
    return ("maximum", own, other) if first is own and second is other else None
