"""The Triton source of a segment: one thread for each row, and one warp for each program.

The kernel takes a pointer for each buffer, a row count for each that has no width, the bits of the given values,
and the number of rows. A uniform node is a scalar, which Triton broadcasts where it meets a block.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torchrl_fe.graph.control import Loop, Store
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import FLAG, INTEGER, REAL
from torchrl_fe.graph.program import Fault, Port, Segment, is_literal

KERNEL_NAME = "segment_kernel"

_TYPES = {REAL: "tl.float64", INTEGER: "tl.int64", FLAG: "tl.int1"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"}
_TEMPLATES = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    "neg": "{0} * -1",  # Triton's own is 0 - x, which loses the sign of a zero
    "fma": "tl.fma({0}, {1}, {2})",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "floor": "tl.floor({0})",
    "ceil": "tl.ceil({0})",
    "trunc": "tl.where({0} < 0, tl.ceil({0}), tl.floor({0}))",
    "round": "rounded({0})",
    "single": "{0}.to(tl.float32).to(tl.float64)",
    "shift_in_zeros": "({0}.to(tl.uint64) >> {1}.to(tl.uint64)).to(tl.int64)",
    "real": "{0}.to(tl.float64)",
    "integer": "{0}.to(tl.int64)",
    "bits": "{0}.to(tl.int64, bitcast=True)",
    "from_bits": "{0}.to(tl.float64, bitcast=True)",
    "where": "tl.where({0}, {1}, {2})",
    "row": "row",
}


class SourceWriter:
    """Writes one segment.

    Args:
        passed: the given nodes whose bits are arguments.
        tabled: the others. If there are any, one more pointer after the buffers leads to their bits.
    """

    def __init__(self, segment: Segment, passed: Sequence[Node], tabled: Sequence[Node]) -> None:
        self._segment = segment
        self._passed = passed
        self._places_in_table = {node: place for place, node in enumerate(tabled)}
        self._pointers = {buffer: f"buffer{number}" for number, buffer in enumerate(segment.buffers)}
        self._names: dict[Node, str] = {}
        self._lines: list[str] = []
        self._depth = 1

    def text(self) -> str:
        """The definition of `KERNEL_NAME`, which holds no given value."""
        segment = self._segment
        self._write("lane = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)")
        self._write("is_there = lane < count")
        self._write("row = tl.minimum(lane, count - 1)")  # a lane past the end repeats the last row
        for number, node in enumerate(self._passed):
            # The sum widens it in the interpreter, which ignores annotations.
            self._define(node, _from_word(node, f"(given{number} + tl.full([], 0, tl.int64))"))
        self._statements(segment.prologue)
        for port in segment.inputs:
            self._read_input(port)
        self._statements(segment.statements)
        for port in segment.outputs:
            self._write_output(port)
        return "\n".join([f"def {KERNEL_NAME}({', '.join(self._parameters())}):", *self._lines, ""])

    def _parameters(self) -> list[str]:
        pointers = list(self._pointers.values())
        if self._places_in_table:
            pointers.append("constants")
        integers = [f"{name}_rows" for buffer, name in self._pointers.items() if buffer.width is None]
        integers += [f"given{number}" for number in range(len(self._passed))]
        return [*pointers, *(f"{name}: tl.int64" for name in (*integers, "count")), "BLOCK: tl.constexpr"]

    def _write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextmanager
    def _inside(self, header: str) -> Iterator[None]:
        self._write(header)
        self._depth += 1
        yield
        self._depth -= 1

    def _value(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._write(f"{name} = {expression}")
        return name

    def _define(self, node: Node, expression: str) -> None:
        self._names[node] = self._value(expression)

    def _name(self, node: Node) -> str:
        if is_literal(node):
            return f"tl.full([], {int(node.detail)}, {_TYPES[node.kind]})"
        if node in self._places_in_table:  # read where it is used, or it would hold a register
            return self._value(_from_word(node, f"tl.load(constants + {self._places_in_table[node]})"))
        return self._names[node]

    def _statements(self, statements: list[Any]) -> None:
        for statement in statements:
            if isinstance(statement, Node):
                self._node(statement)
            elif isinstance(statement, Loop):
                self._loop(statement)
            elif isinstance(statement, Store):
                self._store(statement)
            else:
                self._fault(statement)

    def _node(self, node: Node) -> None:
        operands = [self._name(operand) for operand in node.operands]
        if node.op == "load":
            widening = ".to(tl.float64)" if node.detail.dtype == torch.float32 else ""
            self._define(node, f"tl.load({self._pointers[node.detail]} + {operands[0]}){widening}")
            return
        expression = _TEMPLATES[node.op].format(*operands)
        if node.is_uniform and node.kind is FLAG:  # the interpreter cannot broadcast a comparison of scalars
            expression = f"tl.where({expression}, tl.full([], 1, tl.int1), tl.full([], 0, tl.int1))"
        self._define(node, expression)

    def _as_new_block(self, node: Node) -> str:
        """Triton takes a variable for a constant if a round seems to assign it the value that it began with."""
        name = self._name(node)
        return self._value(f"tl.where(is_there, {name}, {name})")

    def _loop(self, loop: Loop) -> None:
        for each in loop.carried:
            self._names[each.current] = self._names[each.final] = self._as_new_block(each.initial)
        conditions = [] if loop.going is None else [_any(self._name(loop.going.current))]
        if loop.is_branch:  # out of a `while`, the optimiser would hoist the work that is to be skipped
            with self._inside(f"if {conditions[0]}:"):
                self._round(loop)
            return
        self._define(loop.counter, "tl.full([], 0, tl.int64)")
        counter = self._name(loop.counter)
        conditions.append(f"({counter} < {self._name(loop.count)})")
        with self._inside(f"while {' & '.join(conditions)}:"):
            self._round(loop)
            self._write(f"{counter} += 1")

    def _round(self, loop: Loop) -> None:
        self._statements(loop.body)
        changing = [each for each in loop.carried if each.following is not each.current]
        following = [self._as_new_block(each.following) for each in changing]
        for each, name in zip(changing, following, strict=True):
            self._write(f"{self._name(each.current)} = {name}")

    def _store(self, store: Store) -> None:
        pointer = self._pointers[store.buffer]
        mask = self._value(f"is_there & (lane < {pointer}_rows) & {self._name(store.mask)}")
        first = self._value(f"{pointer} + {self._name(store.place)} * {len(store.values)} * {pointer}_rows")
        for offset, node in enumerate(store.values):
            self._write(f"tl.store({first} + {offset} * {pointer}_rows + lane, {self._name(node)}, {mask})")

    def _fault(self, fault: Fault) -> None:
        pointer = self._pointers[fault.buffer]
        failed = self._value(f"is_there & {self._name(fault.mask)}")
        with self._inside(f"if {_any(failed)}:"):
            is_first = self._value(f"{failed} & (tl.load({pointer} + row) == 0)")
            for slot, node in enumerate(fault.values):
                self._write(
                    f"tl.store({pointer} + {slot} * {pointer}_rows + row, {self._name(node)}, {is_first})"
                )

    def _address(self, port: Port) -> str:
        pointer = self._pointers[port.buffer]
        if port.buffer.width is None:
            return f"{pointer} + {port.column} * {pointer}_rows + row"
        return f"{pointer} + row * {port.buffer.width} + {port.column}"

    def _read_input(self, port: Port) -> None:
        found = f"tl.load({self._address(port)})"
        if port.buffer.width is None or port.node.kind is FLAG:
            self._define(port.node, _from_word(port.node, found))
        else:
            self._define(port.node, f"{found}.to({_TYPES[port.node.kind]})")

    def _write_output(self, port: Port) -> None:
        value = self._name(port.node)
        if port.buffer.width is None:
            value = _TEMPLATES["bits" if port.node.kind is REAL else "integer"].format(value)
        self._write(f"tl.store({self._address(port)}, {value}, is_there)")


def _from_word(node: Node, word: str) -> str:
    if node.kind is FLAG:
        return f"{word} != 0"
    return _TEMPLATES["from_bits"].format(word) if node.kind is REAL else word


def _any(flags: str) -> str:
    return f"(tl.max({flags}.to(tl.int32)) != 0)"
