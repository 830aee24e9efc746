"""Traces a function on a few rows, in trials that must all give the same graph."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.graph.operations import kind_of
from torchrl_fe.graph.tracing import hooks
from torchrl_fe.graph.tracing.comparison import require_agreement
from torchrl_fe.graph.tracing.memory import IS_NODE, TAG_BITS
from torchrl_fe.graph.tracing.recorder import Recorder, one_row
from torchrl_fe.graph.tracing.refusals import CHANGES_A_VARIABLE, RANDOM, VARIES, KeepsState, Untraceable
from torchrl_fe.graph.tracing.replay import Part, Trace
from torchrl_fe.graph.tracing.row_graph import DTYPES
from torchrl_fe.graph.tracing.symbols import Symbols, require_few
from torchrl_fe.graph.tracing.variables import snapshot
from torchrl_fe.support.tracing import current_tracer

Function = Callable[..., Sequence[Any]]

_FIRST_ROWS = slice(0, 2)
_OTHER_ROWS = slice(2, 5)


def trace(function: Function, examples: Sequence[Tensor]) -> Trace:
    """What a function of batches does to one row.

    Args:
        function: gets copies that it may write to, and returns a tuple of tensors `[B, ...]`.
        examples: real rows `[B, ...]` of each argument. The trace is compared with the function on all of them.

    Raises:
        Untraceable: with the reason, also if the function itself raises.
    """
    rows = [_enough_rows(example.detach()) for example in examples]
    found = record(function, rows)
    require_agreement(found, function, rows)
    return found


def record(function: Function, rows: list[Tensor]) -> Trace:
    """The trace that the first five rows give, not yet compared with the function."""
    if current_tracer.get() is not None:
        raise Untraceable("is called by a function that is being traced")
    symbols = Symbols()
    graph = symbols.graph
    arguments = [_argument(symbols, example) for example in rows]

    def trial(chosen: slice) -> tuple[list[Part], int]:
        results = _trial(symbols, function, arguments, [example[chosen] for example in rows])
        return results, len(graph.requirements)

    outcomes = [trial(_FIRST_ROWS)]
    before = snapshot(function)  # after the call that fills any cache
    outcomes.append(trial(_OTHER_ROWS))
    after = snapshot(function)
    if after.generators != before.generators:
        raise Untraceable(RANDOM)
    if symbols.memory or after != before:  # it kept something, perhaps only for batches of this size
        outcomes.append(trial(_OTHER_ROWS))
        if snapshot(function) != after:
            raise KeepsState(CHANGES_A_VARIABLE)
    if any(outcome != outcomes[0] for outcome in outcomes):
        raise Untraceable(VARIES)
    excluded = ~reduce(operator.and_, graph.requirements, graph.constant(True))
    return Trace(graph.nodes, arguments, outcomes[0][0], excluded)


def _enough_rows(example: Tensor) -> Tensor:
    copies = math.ceil(_OTHER_ROWS.stop / len(example))
    return example if copies == 1 else torch.cat([example] * copies)


def _argument(symbols: Symbols, example: Tensor) -> Part:
    graph = symbols.graph
    dtype = example.dtype
    shape = tuple(example.shape[1:])
    if dtype not in DTYPES:
        raise Untraceable(f"computes in {dtype}")
    require_few(math.prod(shape))
    nodes = [graph.leaf("input", kind_of(dtype), None, graph.top) for _ in range(math.prod(shape))]
    return Part(tuple(graph.stored_as(node, dtype).number for node in nodes), shape, dtype)


def _trial(symbols: Symbols, function: Function, arguments: list[Part], rows: list[Tensor]) -> list[Part]:
    count = len(rows[0])
    symbols.memory.age()
    symbols.tables.begin_call()
    copies = [each.clone(memory_format=torch.contiguous_format) for each in rows]
    tags = (IS_NODE | 1 << np.arange(count))[:, None]
    for part, copy in zip(arguments, copies, strict=True):
        symbols.memory.write(copy, (np.array(part.numbers, np.int64) << TAG_BITS | tags).reshape(copy.shape))
    return [_result(symbols, result, count) for result in Recorder(symbols).run(function, copies)]


def _result(symbols: Symbols, result: Any, count: int) -> Part:
    if isinstance(result, np.ndarray) and result.dtype != object:
        result = torch.from_numpy(result.copy())
    if not isinstance(result, Tensor) or result.shape[:1] != (count,):
        raise Untraceable("does not return a row for each row of the batch")
    if result.dtype not in DTYPES:
        raise Untraceable(f"computes in {result.dtype}")
    with hooks.unobserved():
        numbers = np.ravel(one_row(symbols.codes(result))).tolist()
    return Part(tuple(node.number for node in symbols.nodes(numbers)), tuple(result.shape[1:]), result.dtype)
