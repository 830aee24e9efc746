"""The tracer's rules for operators that work entry by entry, as formulas for any one entry."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.tracing.hooks import Operator
from torchrl_fe.graph.tracing.refusals import no_rule
from torchrl_fe.graph.tracing.row_graph import RowGraph
from torchrl_fe.graph.tracing.rules import pointwise
from torchrl_fe.graph.tracing.rules.step import Step

Formula = Callable[..., Node]  # of an entry of each tensor


class _Formulas:
    """Stands in for the `Symbols` of a rule, with a formula in place of the codes of a tensor."""

    def __init__(self, graph: RowGraph, tensors: Sequence[Tensor]) -> None:
        self.graph = graph
        self.memos: dict[Any, dict] = defaultdict(dict)
        self._places = {id(tensor): place for place, tensor in enumerate(tensors)}

    def codes(self, value: Any, dtype: torch.dtype | None = None) -> Formula:
        if not isinstance(value, Tensor):
            number = self.graph.number(value, dtype)  # type: ignore[arg-type]
            return lambda *entries: number
        place = self._places[id(value)]
        return lambda *entries: self.graph.cast(entries[place], dtype or value.dtype)

    def each(self, function: Formula, *operands: Formula, memo: Any = None) -> Formula:
        return lambda *entries: function(*(operand(*entries) for operand in operands))


def formula_of(
    graph: RowGraph, operator: Operator, result: Tensor, tensors: Sequence[Tensor], call: tuple[tuple, dict]
) -> Formula:
    """For an operator that has made `result` from a call's arguments and options, in which those tensors stand."""
    if operator.name not in pointwise.RULES:
        raise no_rule(f"aten.{operator.name}")
    symbols: Any = _Formulas(graph, tensors)
    arguments, options = call
    return pointwise.RULES[operator.name](Step(symbols, operator, result.dtype, ()), *arguments, **options)
