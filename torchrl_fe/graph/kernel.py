"""A function of nodes, as a function of batches."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.graph.elementary import POLYNOMIALS
from torchrl_fe.graph.nodes import Buffer, Graph, Node
from torchrl_fe.graph.operations import INTEGER, REAL, kind_of
from torchrl_fe.graph.program import Port, Program, Segment
from torchrl_fe.graph.running import Launch, Run, laid_out_for
from torchrl_fe.graph.trees import vector
from torchrl_fe.support.tracing import Inert

_EMITTERS = {"torch": "eager", "numba": "llvm", "triton": "triton"}  # for each backend
# Emitters read these as they are. Torch widens any other type first.
_READ_IN_PLACE = {torch.float32, torch.int32, torch.int16, torch.int8, torch.uint8}
_FEW_ROWS = 256


@dataclass(frozen=True)
class Whole:
    """An argument that comes as a buffer: a contiguous table to read, or a record `[places, ..., B]` to fill."""

    tensor: Tensor


class Retraced(ValueError):
    """A traced function met a row that only the function itself can answer, and is called as it is from now on."""


class Built(NamedTuple):
    """All of a kernel that does not change from one run to the next."""

    program: Program
    launches: dict[Segment, Launch]
    tables: dict[Buffer, Tensor]
    receivers: list[Buffer | Node | None]  # of each argument


class Kernel(Inert):
    """Builds the graph of `function` once for each form of its arguments, and runs it on every row.

    A tensor `[B, ...]` comes as a node or an array of nodes, a number as a uniform node, and None as it is. The
    first argument is a tensor. The function returns a nest of nodes, which becomes one of tensors.
    """

    def __init__(self, function: Callable[..., Any], backend: str = "auto", may_trace: bool = True) -> None:
        self._may_trace = may_trace
        self._function = function
        self._backend = backend
        self._built: dict[tuple, Built] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": {}}

    def __call__(self, *arguments: Any) -> Any:
        device = arguments[0].device
        rows = arguments[0].shape[0]
        form = (device, *map(_form, arguments))
        built = self._built.get(form) or self._built.get((form, rows <= _FEW_ROWS))
        if built is None:
            built = build(self._function, arguments, self._backend, self._may_trace)
            # Only a graph with calls is made differently for few rows.
            self._built[(form, rows <= _FEW_ROWS) if built.program.slab.graph.has_calls else form] = built
        memory = built.tables.copy()
        values = {}
        for receiver, argument in zip(built.receivers, arguments, strict=True):
            if isinstance(receiver, Node):
                values[receiver] = argument
            elif receiver is not None and receiver.width is None:
                memory[receiver] = argument.tensor
            elif receiver is not None:
                memory[receiver] = laid_out_for(receiver, argument, rows)
        run = Run(built.program, built.launches, memory, values, device)
        try:
            return run.results(rows)
        except Retraced:
            self._built.clear()
            if run.had_effects:
                raise
        return self(*arguments)


def build(
    function: Callable[..., Any], arguments: tuple[Any, ...], backend: str, may_trace: bool = True
) -> Built:
    """The launches of a function of nodes, for arguments of this form."""
    device = arguments[0].device
    backend = kernels.resolve_backend(backend, device)
    is_compiled = backend != "torch"
    graph = Graph(
        POLYNOMIALS if is_compiled else None,
        may_trace=may_trace and is_compiled,
        has_few_rows=len(arguments[0]) <= _FEW_ROWS,
    )
    inputs: list[Port] = []
    receivers, given = zip(*(_received(graph, argument, inputs) for argument in arguments), strict=True)
    program = Program(graph, inputs, function(*given), has_loops=is_compiled)
    emitter = importlib.import_module(f"torchrl_fe.graph.emitters.{_EMITTERS[backend]}")
    launches = dict(zip(program.segments, emitter.emit(program.segments), strict=True))
    buffers = {buffer for segment in program.segments for buffer in segment.buffers}
    tables = {each: each.tensor.to(device).view(-1) for each in buffers if each.tensor is not None}
    return Built(program, launches, tables, list(receivers))


def _form(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:]
    return argument.tensor.dtype if isinstance(argument, Whole) else type(argument)


def _received(graph: Graph, argument: Any, inputs: list[Port]) -> tuple[Buffer | Node | None, Any]:
    """What takes an argument's value in each run, and what the function gets for it."""
    if argument is None:
        return None, None
    if isinstance(argument, Whole):
        buffer = Buffer(graph, argument.tensor.dtype)
        return buffer, buffer
    if not isinstance(argument, Tensor):
        kind = INTEGER if isinstance(argument, int | np.integer) else REAL
        parameter = graph.leaf("parameter", kind, None, graph.top, is_uniform=True)
        return parameter, parameter
    width = math.prod(argument.shape[1:])
    kind = kind_of(argument.dtype)
    buffer = Buffer(graph, argument.dtype if argument.dtype in _READ_IN_PLACE else kind.value, width)
    nodes = [graph.leaf("input", kind, None, graph.top) for _ in range(width)]
    inputs += [Port(node, buffer, column) for column, node in enumerate(nodes)]
    return buffer, vector(nodes, tuple(argument.shape[1:]))
