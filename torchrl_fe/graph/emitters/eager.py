"""The reference: one torch operation for each node, on any device. The host runs the loops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.control import Store
from torchrl_fe.graph.nodes import Buffer, Node
from torchrl_fe.graph.operations import FLAG, OPERATIONS, REAL
from torchrl_fe.graph.program import Fault, Segment
from torchrl_fe.graph.running import Launch


def emit(segments: Sequence[Segment]) -> list[Launch]:
    """A launch for each segment."""
    constants: dict[Node, Tensor] = {}
    return [partial(_launch, segment, constants) for segment in segments]


class _Columns(dict[Node, Tensor]):
    """`[B]` for each node, or `[]` for a uniform one."""

    def __init__(self, constants: dict[Node, Tensor], values: dict[Node, Any], device: torch.device) -> None:
        self._constants = constants
        self._values = values
        self._device = device

    def __missing__(self, node: Node) -> Tensor:
        if node in self._values:
            self[node] = self._filled(node, self._values[node])
            return self[node]
        if node not in self._constants:
            self._constants[node] = self._filled(node, node.detail)
        return self._constants[node]

    def _filled(self, node: Node, value: Any) -> Tensor:
        """A copy to a GPU would wait for all work before it."""
        return torch.full((), value, dtype=node.kind.value, device=self._device)


@torch.no_grad()
def _launch(
    segment: Segment,
    constants: dict[Node, Tensor],
    rows: int,
    tensors: Sequence[Tensor],
    values: dict[Node, Any],
) -> None:
    memory: dict[Buffer, Tensor] = dict(zip(segment.buffers, tensors, strict=True))
    device = tensors[0].device
    columns = _Columns(constants, values, device)

    def column_of(node: Node, buffer: Buffer, column: int) -> Tensor:
        if buffer.width is not None:
            return memory[buffer].view(rows, buffer.width)[:, column]
        return memory[buffer][column].view(torch.float64 if node.kind is REAL else torch.int64)

    for port in segment.inputs:
        found = column_of(*port)
        columns[port.node] = (
            found != 0 if port.node.kind is FLAG else found.to(port.node.kind.value, copy=True)
        )
    for statement in (*segment.prologue, *segment.statements):
        if isinstance(statement, Store | Fault):
            _store(statement, memory[statement.buffer], columns, rows)
        elif statement.op == "row":
            columns[statement] = torch.arange(rows, device=device)
        elif statement.op == "load":
            entries = memory[statement.detail].take(columns[statement.operands[0]])
            columns[statement] = entries.to(statement.kind.value)
        else:
            columns[statement] = OPERATIONS[statement.op].eager(
                *[columns[each] for each in statement.operands]
            )
    for port in segment.outputs:
        column_of(*port).copy_(columns[port.node])


def _store(statement: Store | Fault, tensor: Tensor, columns: _Columns, rows: int) -> None:
    kept = min(rows, tensor.shape[-1])
    if not kept:
        return
    mask = columns[statement.mask].expand(rows)[:kept]
    values = torch.stack([columns[node].expand(rows)[:kept] for node in statement.values])
    if isinstance(statement, Fault):
        target = tensor[: len(values), :kept]
        target.copy_(values.where(mask & (target[0] == 0), target))
        return
    target = tensor.view(-1, len(values), tensor.shape[-1])[..., :kept]
    place = columns[statement.place].view(1)
    target.index_copy_(0, place, values.where(mask, target.index_select(0, place)))
