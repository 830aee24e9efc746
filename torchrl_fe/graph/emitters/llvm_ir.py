"""The LLVM text of a segment: a loop over rows, several lanes at a time, with explicit vectors.

The function takes one array of 64-bit words, and the span of rows to do. The words are the values of
`segment.given`, and then an address and a row count for each buffer.
"""

from typing import Any

import torch

from torchrl_fe.graph.control import Loop, Store
from torchrl_fe.graph.nodes import Buffer, Node
from torchrl_fe.graph.operations import FLAG, INTEGER, REAL, Kind
from torchrl_fe.graph.program import Fault, Port, Segment, is_literal

_SCALARS = {REAL: "double", INTEGER: "i64", FLAG: "i1"}
_STORED = {
    torch.float64: "double",
    torch.float32: "float",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.int16: "i16",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.bool: "i8",
}
_ON_REALS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_ON_REALS |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_ON_INTEGERS = {name: name for name in ("add", "sub", "mul", "and", "or", "xor")}
_ON_INTEGERS |= {"lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq", "ne": "icmp ne"}
_ON_INTEGERS |= {"shift_left": "shl", "shift_right": "ashr", "shift_in_zeros": "lshr", "quotient": "sdiv"}
_INTRINSICS = {name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc")} | {
    "abs": "fabs",
    "round": "rint",
}
_CASTS = {"real": "sitofp", "integer": "fptosi", "bits": "bitcast", "from_bits": "bitcast"}


class FunctionWriter:
    """Writes one segment. `declarations` collects the intrinsics that it calls."""

    def __init__(self, segment: Segment, lanes: int, declarations: dict[str, None]) -> None:
        self._segment = segment
        self._lanes = lanes
        self._declarations = declarations
        self._lines: list[str] = []
        self._label = "entry"
        self._names: dict[Node, str] = {}
        self._places = {node: place for place, node in enumerate(segment.given)}
        self._spread: dict[Node, str] = {}  # uniform nodes as vectors, in this basic block
        self._types = {kind: f"<{lanes} x {scalar}>" for kind, scalar in _SCALARS.items()}
        self._steps = f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>"

    def text(self, name: str) -> str:
        segment = self._segment
        self._addresses: dict[Buffer, str] = {}
        self._strides: dict[Buffer, str] = {}
        for number, buffer in enumerate(segment.buffers):
            self._addresses[buffer] = self._word("ptr", len(segment.given) + 2 * number)
            self._strides[buffer] = self._word("i64", len(segment.given) + 2 * number + 1)
        words = self._lanes * max(len(segment.inputs), len(segment.outputs), 1)
        self._scratch = self._value(f"alloca [{words} x i64], align 64")
        for node in segment.prologue:
            self._node(node)
        self._jump("rows")
        self._lines.append("%first = phi i64 [%start, %entry], [%next, %rows.end]")
        self._lines.append("%left = sub i64 %stop, %first")
        self._rows = self._value(f"add {self._types[INTEGER]} {self._splat('i64', '%first')}, {self._steps}")
        self._read_inputs()
        self._statements(segment.statements)
        self._write_outputs()
        self._jump("rows.end")
        self._lines.append(f"%next = add i64 %first, {self._lanes}")
        self._lines.append(f"br i1 {self._value('icmp slt i64 %next, %stop')}, label %rows, label %done")
        head = f"define void @{name}(ptr %words, i64 %start, i64 %stop) #0 {{\nentry:"
        return "\n".join([head, *self._lines, "done:\nret void\n}"])

    def _value(self, instruction: str) -> str:
        name = f"%v{len(self._lines)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def _begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self._label = label
        self._spread = {}

    def _jump(self, label: str) -> None:
        self._lines.append(f"br label %{label}")
        self._begin(label)

    def _intrinsic(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        self._declarations[f"declare {result} @llvm.{name}({', '.join(each[0] for each in arguments)})"] = (
            None
        )
        return f"call {result} @llvm.{name}({', '.join(map(' '.join, arguments))})"

    def _word(self, scalar: str, place: int) -> str:
        return self._value(f"load {scalar}, ptr {self._value(f'getelementptr i64, ptr %words, i64 {place}')}")

    def _splat(self, scalar: str, name: str) -> str:
        vector = f"<{self._lanes} x {scalar}>"
        first = self._value(f"insertelement {vector} undef, {scalar} {name}, i32 0")
        return self._value(
            f"shufflevector {vector} {first}, {vector} undef, <{self._lanes} x i32> zeroinitializer"
        )

    def _scalar(self, node: Node) -> str:
        if node in self._places:
            return self._word(_SCALARS[node.kind], self._places[node])
        return str(node.detail).lower() if is_literal(node) else self._names[node]

    def _vector(self, node: Node) -> str:
        if not node.is_uniform:
            return self._names[node]
        if node not in self._spread:
            self._spread[node] = self._splat(_SCALARS[node.kind], self._scalar(node))
        return self._spread[node]

    def _statements(self, statements: list[Any]) -> None:
        for statement in statements:
            if isinstance(statement, Node):
                self._node(statement)
            elif isinstance(statement, Loop):
                self._loop(statement)
            else:
                self._store(statement)

    def _node(self, node: Node) -> None:
        types = _SCALARS if node.is_uniform else self._types
        names = [*map(self._scalar if node.is_uniform else self._vector, node.operands)]
        typed = [(types[operand.kind], name) for operand, name in zip(node.operands, names, strict=True)]
        own = types[node.kind]
        op = node.op
        if op == "row":  # lanes past the end repeat the last row
            last = self._splat("i64", self._value("sub i64 %stop, 1"))
            instruction = (
                f"select {self._types[FLAG]} {self._below('%stop')}, {own} {self._rows}, {own} {last}"
            )
        elif op == "load":
            instruction = self._load(node, *typed[0])
        elif op == "where":
            instruction = f"select {', '.join(map(' '.join, typed))}"
        elif op in _INTRINSICS:
            suffix = "f64" if node.is_uniform else f"v{self._lanes}f64"
            instruction = self._intrinsic(own, f"{_INTRINSICS[op]}.{suffix}", *typed)
        elif op in _CASTS:
            instruction = f"{_CASTS[op]} {' '.join(typed[0])} to {own}"
            if op == "integer":  # or a real that does not fit would poison even the checks on it
                instruction = f"freeze {own} {self._value(instruction)}"
        elif op == "single":
            narrow = own.replace("double", "float")
            instruction = f"fpext {narrow} {self._value(f'fptrunc {own} {names[0]} to {narrow}')} to {own}"
        elif op == "neg":
            instruction = (
                f"fneg {own} {names[0]}" if node.kind is REAL else f"sub {own} zeroinitializer, {names[0]}"
            )
        else:
            table = _ON_REALS if node.operands[0].kind is REAL else _ON_INTEGERS
            instruction = f"{table[op]} {' '.join(typed[0])}, {names[1]}"
        self._names[node] = self._value(instruction)

    def _load(self, node: Node, index_type: str, index: str) -> str:
        stored = _STORED[node.detail.dtype]
        addresses = self._value(
            f"getelementptr {stored}, ptr {self._addresses[node.detail]}, {index_type} {index}"
        )
        found = stored if node.is_uniform else f"<{self._lanes} x {stored}>"
        instruction = f"load {stored}, ptr {addresses}"
        if not node.is_uniform:
            suffix = f"v{self._lanes}f32" if stored == "float" else self._suffix(node.kind)
            instruction = self._intrinsic(
                found,
                f"masked.gather.{suffix}.v{self._lanes}p0",
                (f"<{self._lanes} x ptr>", addresses),
                ("i32", str(node.detail.dtype.itemsize)),
                (self._types[FLAG], self._splat("i1", "true")),
                (found, "undef"),
            )
        if stored != "float":
            return instruction
        return f"fpext {found} {self._value(instruction)} to {found.replace('float', 'double')}"

    def _suffix(self, kind: Kind) -> str:
        return f"v{self._lanes}{'f64' if kind is REAL else 'i64'}"

    def _below(self, limit: str) -> str:
        """The lanes whose row is."""
        return self._value(f"icmp slt {self._types[INTEGER]} {self._rows}, {self._splat('i64', limit)}")

    def _any(self, flags: str) -> str:
        packed = self._value(f"bitcast {self._types[FLAG]} {flags} to i{self._lanes}")
        return self._value(f"icmp ne i{self._lanes} {packed}, 0")

    def _as_words(self, node: Node) -> tuple[Kind, str]:
        """Flags cross between blocks as wide as the numbers that they choose among, which saves packing them."""
        if node.kind is not FLAG:
            return node.kind, self._vector(node)
        return INTEGER, self._value(
            f"sext {self._types[FLAG]} {self._vector(node)} to {self._types[INTEGER]}"
        )

    def _from_words(self, node: Node, name: str) -> None:
        if node.kind is FLAG:
            name = self._value(f"icmp slt {self._types[INTEGER]} {name}, zeroinitializer")
        self._names[node] = name

    def _loop(self, loop: Loop) -> None:
        label = f"loop{len(self._lines)}"
        initial = [self._as_words(each.initial) for each in loop.carried]
        count = self._scalar(loop.count)
        before = self._label
        self._jump(label)
        # The phis are completed once the body is written.
        first_phi = len(self._lines)
        counter = self._names[loop.counter] = self._value(f"phi i64 [0, %{before}]")
        current = [self._value(f"phi {self._types[kind]} [{name}, %{before}]") for kind, name in initial]
        goes_on = self._value(f"icmp slt i64 {counter}, {count}")
        if loop.going is not None:
            self._from_words(loop.going.current, current[loop.carried.index(loop.going)])
            goes_on = self._value(f"and i1 {goes_on}, {self._any(self._names[loop.going.current])}")
        self._lines.append(f"br i1 {goes_on}, label %{label}.body, label %{label}.done")
        self._begin(f"{label}.body")
        for each, name in zip(loop.carried, current, strict=True):
            self._from_words(each.current, name)
        self._statements(loop.body)
        following = [
            self._value(f"add i64 {counter}, 1"),
            *(self._as_words(each.following)[1] for each in loop.carried),
        ]
        for line, name in enumerate(following, first_phi):
            self._lines[line] += f", [{name}, %{self._label}]"
        self._lines.append(f"br label %{label}")
        self._begin(f"{label}.done")
        for each, name in zip(loop.carried, current, strict=True):
            self._from_words(each.final, name)

    def _run_of(self, buffer: Buffer, slot: str | int) -> str:
        """The address of these lanes in one slot of `[slots, B]`."""
        start = self._value(f"add i64 {self._value(f'mul i64 {self._strides[buffer]}, {slot}')}, %first")
        return self._value(f"getelementptr i64, ptr {self._addresses[buffer]}, i64 {start}")

    def _read_run(self, kind: Kind, address: str, mask: str, otherwise: str = "zeroinitializer") -> str:
        own = self._types[kind]
        arguments = ("ptr", address), ("i32", "8"), (self._types[FLAG], mask), (own, otherwise)
        return self._value(self._intrinsic(own, f"masked.load.{self._suffix(kind)}.p0", *arguments))

    def _write_runs(self, runs: list[tuple[Kind, str, str]], mask: str, is_usual: bool) -> None:
        """Each is a kind, a vector and an address. A masked store is slow, so a usual one is tried without."""
        label = f"store{len(self._lines)}"
        if is_usual:
            is_partial = self._any(
                self._value(f"xor {self._types[FLAG]} {mask}, {self._splat('i1', 'true')}")
            )
            self._lines.append(f"br i1 {is_partial}, label %{label}.some, label %{label}.all")
            self._begin(f"{label}.all")
            self._lines += [f"store {self._types[kind]} {name}, ptr {to}, align 8" for kind, name, to in runs]
            self._lines.append(f"br label %{label}")
            self._begin(f"{label}.some")
        for kind, name, address in runs:
            arguments = (self._types[kind], name), ("ptr", address), ("i32", "8"), (self._types[FLAG], mask)
            self._lines.append(self._intrinsic("void", f"masked.store.{self._suffix(kind)}.p0", *arguments))
        self._jump(label)

    def _store(self, statement: Store | Fault) -> None:
        label = f"skip{len(self._lines)}"
        flags = self._types[FLAG]
        buffer = statement.buffer
        mask = self._vector(statement.mask)
        if isinstance(statement, Fault):
            self._lines.append(f"br i1 {self._any(mask)}, label %{label}.not, label %{label}, !prof !0")
            self._begin(f"{label}.not")
        for limit in ("%stop", self._strides[buffer]):
            mask = self._value(f"and {flags} {mask}, {self._below(limit)}")
        if isinstance(statement, Fault):
            first = "0"
            labels = self._read_run(REAL, self._run_of(buffer, 0), mask)
            is_first = self._value(f"fcmp oeq {self._types[REAL]} {labels}, zeroinitializer")
            mask = self._value(f"and {flags} {mask}, {is_first}")
        else:
            first = self._value(f"mul i64 {self._scalar(statement.place)}, {len(statement.values)}")
        runs = [
            (REAL, self._vector(node), self._run_of(buffer, self._value(f"add i64 {first}, {offset}")))
            for offset, node in enumerate(statement.values)
        ]
        self._write_runs(runs, mask, is_usual=isinstance(statement, Store))
        self._jump(label)

    def _read_inputs(self) -> None:
        of_rows = [port for port in self._segment.inputs if port.buffer.width is not None]
        self._lane_by_lane(of_rows, is_reading=True)
        for number, (node, _, _) in enumerate(of_rows):
            stored = self._types[REAL if node.kind is REAL else INTEGER]
            self._from_words(
                node, self._value(f"load {stored}, ptr {self._in_scratch(number, '0')}, align 8")
            )
        self._read_slots([port for port in self._segment.inputs if port.buffer.width is None])

    def _read_slots(self, ports: list[Port]) -> None:
        """Lanes past the end get the last row. With zeros, an index or a divisor could be out of its range."""
        is_there = self._below("%stop")
        count = self._value(self._intrinsic("i64", "smin.i64", ("i64", "%left"), ("i64", str(self._lanes))))
        last_lane = self._value(f"sub i64 {count}, 1")
        for node, buffer, slot in ports:
            kind = REAL if node.kind is REAL else INTEGER
            run = self._run_of(buffer, slot)
            entry = self._value(f"getelementptr i64, ptr {run}, i64 {last_lane}")
            last = self._splat(_SCALARS[kind], self._value(f"load {_SCALARS[kind]}, ptr {entry}"))
            self._from_words(node, self._read_run(kind, run, is_there, last))

    def _write_outputs(self) -> None:
        of_rows = [port for port in self._segment.outputs if port.buffer.width is not None]
        for number, port in enumerate(of_rows):
            kind, name = self._as_words(port.node)
            self._lines.append(
                f"store {self._types[kind]} {name}, ptr {self._in_scratch(number, '0')}, align 8"
            )
        self._lane_by_lane(of_rows, is_reading=False)
        of_slots = [port for port in self._segment.outputs if port.buffer.width is None]
        if of_slots:
            runs = [(*self._as_words(node), self._run_of(buffer, slot)) for node, buffer, slot in of_slots]
            self._write_runs(runs, self._below("%stop"), is_usual=True)

    def _in_scratch(self, number: int, lane: str) -> str:
        return self._value(
            f"getelementptr [{self._lanes} x i64], ptr {self._scratch}, i64 {number}, i64 {lane}"
        )

    def _lane_by_lane(self, ports: list[Port], is_reading: bool) -> None:
        """Copy between rows `[B, width]` and the scratch. Lanes past the end read the last row, and write nothing."""
        if not ports:
            return
        label = f"copy{len(self._lines)}"
        count = self._value(self._intrinsic("i64", "smin.i64", ("i64", "%left"), ("i64", str(self._lanes))))
        before = self._label
        self._jump(label)
        lane = self._value(f"phi i64 [0, %{before}], [%{label}.next, %{label}]")
        last = self._value(f"sub i64 {count}, 1")
        offset = (
            self._value(self._intrinsic("i64", "smin.i64", ("i64", lane), ("i64", last)))
            if is_reading
            else lane
        )
        row = self._value(f"add i64 %first, {offset}")
        for number, (node, buffer, column) in enumerate(ports):
            stored = _STORED[buffer.dtype]
            wide = "double" if node.kind is REAL else "i64"
            entry = self._value(
                f"getelementptr [{buffer.width} x {stored}], ptr {self._addresses[buffer]}, i64 {row}, i64 {column}"
            )
            scratch = self._in_scratch(number, lane)
            if is_reading:
                found = self._widened(self._value(f"load {stored}, ptr {entry}"), buffer.dtype)
                self._lines.append(f"store {wide} {found}, ptr {scratch}")
                continue
            found = self._value(f"load {wide}, ptr {scratch}")
            if node.kind is FLAG:
                found = self._value(f"and i8 {self._value(f'trunc i64 {found} to i8')}, 1")
            self._lines.append(f"store {stored} {found}, ptr {entry}")
        self._lines.append(f"%{label}.next = add i64 {lane}, 1")
        goes_on = self._value(f"icmp slt i64 %{label}.next, {self._lanes if is_reading else count}")
        self._lines.append(f"br i1 {goes_on}, label %{label}, label %{label}.done")
        self._begin(f"{label}.done")

    def _widened(self, name: str, dtype: torch.dtype) -> str:
        stored = _STORED[dtype]
        if dtype.itemsize == 8:
            return name
        if dtype == torch.float32:
            return self._value(f"fpext float {name} to double")
        if dtype == torch.bool:
            return self._value(f"sext i1 {self._value(f'icmp ne i8 {name}, 0')} to i64")
        return self._value(f"{'sext' if dtype.is_signed else 'zext'} {stored} {name} to i64")
