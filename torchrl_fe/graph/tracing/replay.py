"""A finished trace, which can be replayed into any graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Buffer, Node
from torchrl_fe.graph.operations import kind_of
from torchrl_fe.graph.tracing.row_graph import NARROW, narrowed
from torchrl_fe.graph.trees import Vector, graph_of, leaves, vector

Disturb = Callable[[str, Node], Node]  # gives what to use in place of the result of an operation


class Part(NamedTuple):
    """One row of an argument or of a result."""

    numbers: tuple[int, ...]  # of its nodes
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Instruction(NamedTuple):
    number: int
    op: str
    operands: tuple[int, ...]
    detail: Any  # a constant's value, or the place of a table


@dataclass(frozen=True)
class Recipe:
    """A trace without its tables. Equal ones give the same graph."""

    arguments: tuple[Part, ...]
    results: tuple[Part, ...]
    excluded: int
    instructions: tuple[_Instruction, ...]
    spelling: tuple[str, ...]  # of the constants, since 0 equals -0.0
    inputs: frozenset[int]  # those that are read

    def applied(
        self, arguments: Sequence[Any], tables: Sequence[Buffer], disturb: Disturb | None = None
    ) -> tuple[list[Node | Vector], Node]:
        graph = graph_of(arguments)
        nodes: dict[int, Node] = {}
        for part, argument in zip(self.arguments, arguments, strict=True):
            for number, given in zip(part.numbers, leaves(argument), strict=True):
                if number in self.inputs:
                    node = graph.operand(given, kind_of(part.dtype))
                    nodes[number] = narrowed(node, part.dtype) if part.dtype in NARROW else node
        for number, op, operands, detail in self.instructions:
            if op == "constant":
                node = graph.constant(detail)
            elif op == "setting":
                node = graph.setting(detail)
            elif op == "load":
                node = tables[detail][nodes[operands[0]]]
            else:
                node = graph.apply(op, *[nodes[operand] for operand in operands])
            nodes[number] = node if disturb is None else disturb(op, node)
        results = [vector([nodes[number] for number in part.numbers], part.shape) for part in self.results]
        return results, nodes[self.excluded]


class Trace:
    """What a function does to one row.

    Attributes:
        excludes_rows: whether there may be rows for which it does not hold.
        size: the number of its operations.
        tables: the tensors that it loads from.
    """

    def __init__(self, nodes: list[Node], arguments: list[Part], results: list[Part], excluded: Node) -> None:
        needed = {excluded.number, *(number for part in results for number in part.numbers)}
        instructions = []
        places: dict[Buffer, int] = {}
        for node in reversed(nodes):
            if node.number in needed and node.op != "input":
                operands = tuple([operand.number for operand in node.operands])
                detail = places.setdefault(node.detail, len(places)) if node.op == "load" else node.detail
                instructions.append(_Instruction(node.number, node.op, operands, detail))
                needed.update(operands)
        self.excludes_rows = not excluded.equals(False)
        self.size = sum(1 for each in instructions if each.operands)
        self.tables: list[Tensor] = [buffer.tensor for buffer in places if buffer.tensor is not None]
        self.recipe = Recipe(
            tuple(arguments),
            tuple(results),
            excluded.number,
            tuple(reversed(instructions)),
            spelling=tuple(repr(each.detail) for each in instructions if each.op == "constant"),
            inputs=frozenset(number for part in arguments for number in part.numbers if number in needed),
        )

    def applied(self, arguments: Sequence[Any]) -> tuple[list[Node | Vector], Node]:
        """The results in the graph of the arguments, and a flag for the rows in which they do not hold.

        Args:
            arguments: a node or an array of nodes for each example, of any kind.
        """
        graph = graph_of(arguments)
        return self.recipe.applied(arguments, [graph.table(table) for table in self.tables])
