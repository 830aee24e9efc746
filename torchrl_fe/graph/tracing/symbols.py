"""What rules work with: the codes of tensors, and ways to apply a function of nodes to them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.tracing.memory import IS_NODE, PLAIN, ROW_BITS, STALE, TAG_BITS, Codes, TracedMemory
from torchrl_fe.graph.tracing.refusals import MOST_OPERATIONS, TOO_LARGE, KeepsState, Untraceable
from torchrl_fe.graph.tracing.row_graph import RowGraph
from torchrl_fe.graph.tracing.tables import LookupTable, Tables

Memo = dict[tuple[int, ...], int]  # the code that a function gave for the nodes with these numbers

MOST_ENTRIES = 8 * MOST_OPERATIONS  # of a tensor that is walked; it has up to three rows


def code_of(node: Node) -> int:
    """That of a node into which no row went."""
    return node.number << TAG_BITS | IS_NODE


def require_few(entries: int) -> None:
    """Give up before walking more entries than a graph could use."""
    if entries > MOST_ENTRIES:
        raise Untraceable(TOO_LARGE)


class Symbols:
    """The graph, the memory and the tables of one trace.

    Attributes:
        memos: by whatever fully describes a function. They spare later trials the work of the first.
    """

    def __init__(self) -> None:
        self.graph = RowGraph()
        self.memory = TracedMemory()
        self.tables = Tables()
        self.memos: defaultdict[Any, Memo] = defaultdict(dict)

    def is_traced(self, value: Any) -> bool:
        codes = self.memory.read(value) if isinstance(value, Tensor) else None
        return codes is not None and bool(np.count_nonzero(codes))

    def table(self, tensor: Tensor) -> LookupTable:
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
        if dtype is not None and dtype is not value.dtype:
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
        values = tensor.tolist() if tensor.ndim == 1 else tensor.reshape(-1).tolist()
        number = self.graph.number
        return np.array([code_of(number(value, dtype)) for value in values], np.int64).reshape(tensor.shape)

    def wholes(self, numbers: Any) -> Codes:
        """The codes of a NumPy array of whole numbers."""
        require_few(np.size(numbers))
        codes = [code_of(self.graph.whole(number)) for number in np.ravel(numbers).tolist()]
        return np.array(codes, np.int64).reshape(np.shape(numbers))

    def cast(self, codes: Codes, dtype: torch.dtype) -> Codes:
        """Those that are not of nodes stay as they are."""
        converted = partial(self.graph.cast, dtype=dtype)
        if codes.size and codes.min() > PLAIN:
            return self.each(converted, codes, memo=self.memos[dtype])
        codes = np.array(codes)
        is_node = codes > PLAIN
        codes[is_node] = self.each(converted, codes[is_node])
        return codes

    def nodes(self, numbers: Sequence[int]) -> list[Node]:
        """Those with these numbers."""
        if numbers and min(numbers) < 0:
            if STALE >> TAG_BITS in numbers:
                raise KeepsState
            raise Untraceable("uses a by-product of an operation, which has no rule")
        return [self.graph.nodes[number] for number in numbers]

    def each(self, function: Callable[..., Node], *operands: Codes, memo: Memo | None = None) -> Codes:
        """A function of one entry of each operand. They are broadcast."""
        memo = {} if memo is None else memo
        shapes = {operand.shape for operand in operands}
        shape = shapes.pop() if len(shapes) == 1 else np.broadcast(*operands).shape
        require_few(math.prod(shape))
        found = []
        for codes in zip(*[_flat(operand, shape) for operand in operands], strict=True):
            rows = 0
            numbers: tuple[int, ...] = ()
            for code in codes:
                rows |= code
                numbers += (code >> TAG_BITS,)
            if numbers not in memo:
                memo[numbers] = code_of(function(*self.nodes(numbers)))
            found.append(memo[numbers] | rows & ROW_BITS)
        return np.array(found, np.int64).reshape(shape)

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


def _flat(codes: Codes, shape: tuple[int, ...]) -> list[int]:
    if codes.shape == shape:
        return codes.ravel().tolist()
    spread = np.empty(shape, np.int64)  # which is quicker than np.broadcast_to
    spread[...] = codes
    return spread.ravel().tolist()
