"""What rules work with: the codes of tensors, and ways to apply a function of nodes to them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.tracing.memory import IS_NODE, PLAIN, ROW_BITS, STALE, TAG_BITS, Codes, Memory
from torchrl_fe.graph.tracing.refusals import MOST_OPERATIONS, TOO_LARGE, KeepsState, Untraceable
from torchrl_fe.graph.tracing.row_graph import RowGraph
from torchrl_fe.graph.tracing.tables import Table, Tables

MOST_ENTRIES = 8 * MOST_OPERATIONS  # of a tensor that is walked; it has up to three rows


def code_of(node: Node) -> int:
    """That of a node into which no row went."""
    return node.number << TAG_BITS | IS_NODE


def require_few(entries: int) -> None:
    """Give up before walking more entries than a graph could use."""
    if entries > MOST_ENTRIES:
        raise Untraceable(TOO_LARGE)


class Symbols:
    """The graph, the memory and the tables of one trace."""

    def __init__(self) -> None:
        self.graph = RowGraph()
        self.memory = Memory()
        self.tables = Tables()

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self.memory.read(value) is not None

    def table(self, tensor: Tensor) -> Table:
        self.memory.lend(tensor)
        return self.tables.of(tensor)

    def codes(self, value: Any, dtype: torch.dtype | None = None) -> Codes:
        """Of a tensor or a Python number, in its own type or in another. None of them is plain."""
        if not isinstance(value, Tensor):
            assert dtype is not None
            return np.array(code_of(self.graph.number(value, dtype)))
        codes = self.memory.read(value)
        if codes is None:
            return self._constants(value, dtype or value.dtype)
        if dtype not in (None, value.dtype):
            codes = self.cast(codes, dtype)
        if np.count_nonzero(codes) == codes.size:
            return codes
        is_plain = codes == PLAIN
        codes = codes.copy()
        codes[is_plain] = self._constants(value.cpu()[torch.from_numpy(is_plain)], dtype or value.dtype)
        return codes

    def sparse_codes(self, value: Any, dtype: torch.dtype) -> Codes:
        """The same, but with the constants left plain, for a rule that only moves them."""
        if not isinstance(value, Tensor):
            return np.array(PLAIN)
        codes = self.memory.read(value)
        if codes is None:
            return np.zeros(value.shape, np.int64)
        return codes if dtype == value.dtype else self.cast(codes, dtype)

    def _constants(self, tensor: Tensor, dtype: torch.dtype) -> Codes:
        require_few(tensor.numel())
        number = self.graph.number
        values = tensor.to(dtype).reshape(-1).tolist()
        return np.array([code_of(number(value, dtype)) for value in values], np.int64).reshape(tensor.shape)

    def wholes(self, numbers: Any) -> Codes:
        """The codes of a NumPy array of whole numbers."""
        require_few(np.size(numbers))
        codes = [code_of(self.graph.whole(number)) for number in np.ravel(numbers).tolist()]
        return np.array(codes, np.int64).reshape(np.shape(numbers))

    def cast(self, codes: Codes, dtype: torch.dtype) -> Codes:
        codes = np.array(codes)
        is_node = codes > PLAIN
        codes[is_node] = self.each(lambda node: self.graph.cast(node, dtype), codes[is_node])
        return codes

    def nodes(self, numbers: Sequence[int]) -> list[Node]:
        """Those with these numbers."""
        if numbers and min(numbers) < 0:
            if STALE >> TAG_BITS in numbers:
                raise KeepsState
            raise Untraceable("uses a by-product of an operation, which has no rule")
        return [self.graph.nodes[number] for number in numbers]

    def each(self, function: Callable[..., Node], *operands: Codes) -> Codes:
        """A function of one entry of each operand. They are broadcast."""
        tags = operands[0]
        for operand in operands[1:]:
            tags = tags | operand
        require_few(tags.size)
        keys = list(zip(*[_numbers(operand, tags) for operand in operands], strict=True))
        found = {key: code_of(function(*self.nodes(key))) for key in dict.fromkeys(keys)}
        return np.asarray(
            np.array([found[key] for key in keys], np.int64).reshape(tags.shape) | tags & ROW_BITS
        )

    def along(self, function: Callable[..., Iterable[Any]], *operands: Codes) -> Codes:
        """`[..., n]`: a function from a list of nodes for the last axis of each operand, to n nodes."""
        shape = np.broadcast_shapes(*[operand.shape[:-1] for operand in operands])
        tags = np.zeros(shape, np.int64)
        lines = []
        for operand in operands:
            require_few(math.prod(shape) * operand.shape[-1] // 4)
            tags |= np.bitwise_or.reduce(operand, -1)
            numbers = np.empty((*shape, operand.shape[-1]), np.int64)
            np.right_shift(operand, TAG_BITS, numbers)
            lines.append(map(tuple, numbers.reshape(tags.size, -1).tolist()))
        keys = list(zip(*lines, strict=True))
        found = {
            key: [code_of(self.graph.operand(node)) for node in function(*map(self.nodes, key))]
            for key in dict.fromkeys(keys)
        }
        return (
            np.array([found[key] for key in keys], np.int64).reshape(*shape, -1)
            | (tags & ROW_BITS)[..., None]
        )


def _numbers(operand: Codes, like: Codes) -> list[int]:
    if not operand.ndim:
        return [int(operand) >> TAG_BITS] * like.size
    return np.right_shift(operand, TAG_BITS, np.empty(like.shape, np.int64)).ravel().tolist()
