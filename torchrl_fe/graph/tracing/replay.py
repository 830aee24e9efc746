"""A finished trace, which can be replayed into any graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import kind_of
from torchrl_fe.graph.tracing.row_graph import NARROW, narrowed
from torchrl_fe.graph.trees import Vector, graph_of, leaves, vector


class Part(NamedTuple):
    """One row of an argument or of a result."""

    numbers: tuple[int, ...]  # of its nodes
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Instruction(NamedTuple):
    number: int
    op: str
    operands: tuple[int, ...]
    detail: Any


class Trace:
    """What a function does to one row.

    Attributes:
        size: the number of its operations.
        tables: the tensors that it loads from.
        has_float32: whether anything in it is rounded to that.
    """

    def __init__(self, nodes: list[Node], arguments: list[Part], results: list[Part], excluded: Node) -> None:
        self.arguments = arguments
        self.results = results
        self._excluded = excluded.number
        needed = {excluded.number, *(number for part in results for number in part.numbers)}
        self._instructions: list[_Instruction] = []
        for node in reversed(nodes):
            if node.number in needed and node.op != "input":
                operands = tuple(operand.number for operand in node.operands)
                detail = node.detail.tensor if node.op == "load" else node.detail
                self._instructions.append(_Instruction(node.number, node.op, operands, detail))
                needed.update(operands)
        self._instructions.reverse()
        self._needed = needed
        self.size = sum(1 for each in self._instructions if each.operands)
        self.tables: list[Tensor] = list(
            {each.detail: None for each in self._instructions if each.op == "load"}
        )
        self.has_float32 = any(each.op == "single" for each in self._instructions)

    def applied(
        self, arguments: Sequence[Any], disturb: Callable[[str, Node], Node] | None = None
    ) -> tuple[list[Node | Vector], Node]:
        """The results in the graph of the arguments, and a flag for the rows in which they do not hold.

        Args:
            arguments: a node or an array of nodes for each example, of any kind.
            disturb: gives what to use in place of the result of an operation.
        """
        graph = graph_of(arguments)
        nodes: dict[int, Node] = {}
        for part, argument in zip(self.arguments, arguments, strict=True):
            for number, given in zip(part.numbers, leaves(argument), strict=True):
                if number in self._needed:
                    node = graph.operand(given, kind_of(part.dtype))
                    nodes[number] = narrowed(node, part.dtype) if part.dtype in NARROW else node
        for number, op, operands, detail in self._instructions:
            if op == "constant":
                node = graph.constant(detail)
            elif op == "setting":
                node = graph.setting(detail)
            elif op == "load":
                node = graph.table(detail)[nodes[operands[0]]]
            else:
                node = graph.apply(op, *[nodes[operand] for operand in operands])
            nodes[number] = node if disturb is None else disturb(op, node)
        results = [vector([nodes[number] for number in part.numbers], part.shape) for part in self.results]
        return results, nodes[self._excluded]
