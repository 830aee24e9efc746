"""Compiles segments for this processor with LLVM, and launches them on torch's threads.

A segment is first compiled in haste, and tuned once its work would repay that. Both forms give the same bits.
"""

import ctypes
import math
import struct
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch
from torch import Tensor

from torchrl_fe.graph.control import Loop
from torchrl_fe.graph.emitters.llvm_ir import FunctionWriter
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import REAL
from torchrl_fe.graph.program import Segment, within
from torchrl_fe.graph.running import Launch, value_on_the_host
from torchrl_fe.support.progress import stage
from torchrl_fe.support.threads import run_all

_Function = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
_FOOTER = (
    'attributes #0 = { nounwind "min-legal-vector-width"="512" }\n!0 = !{!"branch_weights", i32 1, i32 2000}'
)
_compiling = threading.Lock()

# Several vectors at a time hide each other's latency, but the time to compile grows with them.
_MOST_VECTORS = 4
_VECTOR_OPERATIONS_TO_COMPILE = 5000
_SECONDS_TO_TUNE = (0.005, 4e-5)  # and more for each operation on a vector
_SECONDS_LOST_IN_HASTE = 1e-10  # for each unit of work
# Work is counted in operations of one row, which take about 0.05 ns each.
_LEAST_WORK_OF_A_SPAN = 1e6  # below this, waking a thread costs more than it saves
_MOST_WORK_OF_A_SPAN = 2e9  # between spans, progress is shown and an interrupt is heard
_SPANS_PER_THREAD = 4
_WORK_OF_A_PORT = 10


def emit(segments: Sequence[Segment]) -> list[Launch]:
    """A launch for each segment."""
    size = sum(1 for segment in segments for _ in within(segment.statements))
    return [_Launch(segment, _lanes_for(segment, size)) for segment in segments]


def _text_of(segment: Segment, lanes: int) -> str:
    declarations: dict[str, None] = {}
    function = FunctionWriter(segment, lanes, declarations).text("segment")
    return "\n".join([function, *declarations, _FOOTER])


def _has_a_loop(segment: Segment) -> bool:
    return any(isinstance(statement, Loop) for statement in segment.statements)


def _lanes_for(segment: Segment, size: int) -> int:
    """Without a loop, the processor already overlaps one group of lanes with the next."""
    vectors = _MOST_VECTORS if _has_a_loop(segment) else _MOST_VECTORS // 2
    while vectors > 1 and vectors * size > _VECTOR_OPERATIONS_TO_COMPILE:
        vectors //= 2
    return vectors * _lanes_per_vector()


def _lanes_per_vector() -> int:
    return 8 if _features().get("avx512f") else 4


@cache
def _features() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    if features.get("avx2"):  # one instruction compiles far sooner than a load for each lane
        features["fast-gather"] = True
    return features


class _Machine(NamedTuple):
    """Machine code."""

    engine: Any  # which owns it
    function: Any
    lanes: int


def _compiled(text: str, lanes: int, is_tuned: bool) -> _Machine:
    """No optimiser runs: the graph has shared and hoisted its nodes already, and nothing may be fused or reordered."""
    features = _features().flatten()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features, opt=int(is_tuned), jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    engine.finalize_object()
    return _Machine(engine, _Function(engine.get_function_address("segment")), lanes)


@dataclass
class _Code:
    """What is shared by the segments that have the same text."""

    hasty: _Machine | None = None
    tuned: _Machine | None = None
    seconds_in_haste: float = 0.0


@lru_cache(maxsize=512)
def _code_of(text: str, tuned_lanes: int) -> _Code:
    return _Code()


def _work_of(statements: list[Any]) -> Callable[[dict[Node, Any]], int]:
    """The most operations that a row can take, given the parameters."""
    loops = [(each, _work_of(each.body)) for each in statements if isinstance(each, Loop)]

    def work(values: dict[Node, Any]) -> int:
        total = len(statements)
        for loop, work_of_a_round in loops:
            count = max(value_on_the_host(loop.count, values), 0)
            total += count * work_of_a_round(values | {loop.counter: count})
        return total

    return work


def _leaves_of(node: Node) -> set[Node]:
    return set().union(*map(_leaves_of, node.operands)) if node.operands else {node}


class _Launch:
    def __init__(self, segment: Segment, tuned_lanes: int) -> None:
        self._segment = segment
        self._tuned_lanes = tuned_lanes
        self._lanes = _lanes_per_vector()
        self._text = _text_of(segment, self._lanes)
        self._code = _code_of(self._text, tuned_lanes)
        operations = sum(1 for _ in within(segment.statements)) * tuned_lanes // self._lanes
        self._seconds_to_tune = _SECONDS_TO_TUNE[0] + _SECONDS_TO_TUNE[1] * operations
        self._constants = [node.detail for node in segment.given]
        self._parameters = [(place, node) for place, node in enumerate(segment.given) if node.detail is None]
        codes = ["d" if node.kind is REAL else "q" for node in segment.given]
        self._layout = struct.Struct("".join(codes) + "qq" * len(segment.buffers))
        counts = [each.count for each in within(segment.statements) if isinstance(each, Loop)]
        self._in_counts = list(set().union(*map(_leaves_of, counts)) & {node for _, node in self._parameters})
        work = _work_of(segment.statements)
        self._work = lru_cache(1)(lambda *numbers: work(dict(zip(self._in_counts, numbers, strict=True))))
        self._work_of_ports = _WORK_OF_A_PORT * (len(segment.inputs) + len(segment.outputs))
        self._spans_per_thread = _SPANS_PER_THREAD if _has_a_loop(segment) else 1  # only loops are uneven

    def bound(self, rows: int, tensors: Sequence[Tensor], values: dict[Node, Any]) -> Callable[[], None]:
        """The launch on this thread, for as long as the tensors live."""
        launch = partial(self._machine_for(math.inf).function, self._words(tensors, values), 0, rows)
        vars(launch)["code"] = self._code  # which owns what it calls
        return launch

    def _machine_for(self, work: float) -> _Machine:
        """Neither form is ever replaced, since a launch that is bound to it may outlive this call."""
        code = self._code
        if code.tuned is not None:
            return code.tuned
        with _compiling:
            if code.seconds_in_haste + _SECONDS_LOST_IN_HASTE * work > self._seconds_to_tune:
                lanes = self._tuned_lanes
                code.tuned = code.tuned or _compiled(_text_of(self._segment, lanes), lanes, True)
                return code.tuned
            code.hasty = code.hasty or _compiled(self._text, self._lanes, False)
            return code.hasty

    def _words(self, tensors: Sequence[Tensor], values: dict[Node, Any]) -> bytes:
        numbers = self._constants.copy()
        for place, node in self._parameters:
            numbers[place] = values[node]
        for tensor in tensors:
            numbers += tensor.data_ptr(), tensor.shape[-1]
        return self._layout.pack(*numbers)

    def __call__(self, rows: int, tensors: Sequence[Tensor], values: dict[Node, Any]) -> None:
        words = self._words(tensors, values)
        work = rows * (self._work(*map(values.get, self._in_counts)) + self._work_of_ports)
        machine = self._machine_for(work)
        started = time.perf_counter()
        self._run(machine, words, rows, work)
        self._code.seconds_in_haste += time.perf_counter() - started

    def _run(self, machine: _Machine, words: bytes, rows: int, work: int) -> None:
        if rows <= machine.lanes or work < 2 * _LEAST_WORK_OF_A_SPAN:
            machine.function(words, 0, rows)
            return
        count = min(work / _LEAST_WORK_OF_A_SPAN, self._spans_per_thread * torch.get_num_threads())
        size = machine.lanes * math.ceil(rows / machine.lanes / max(count, work / _MOST_WORK_OF_A_SPAN))
        with stage("Simulating") as reached:

            def do_span(start: int) -> None:
                machine.function(words, start, min(start + size, rows))
                reached(start / rows)

            run_all(do_span, range(0, rows, size))
