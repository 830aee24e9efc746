"""From a graph to a program: drop what is not needed, and cut the rest wherever Python must be called.

A graph with no call becomes one segment. Otherwise the host runs the loops that hold calls, and what one segment
leaves for another waits in the slab, which is `[slots, B]` of 64 bits each.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchrl_fe.graph.control import Call, Carried, Loop, Requirement, Store
from torchrl_fe.graph.nodes import Buffer, Graph, Node
from torchrl_fe.graph.operations import INTEGER, REAL
from torchrl_fe.graph.trees import leaves, map_parts, shape_of


class Port(NamedTuple):
    """Where a node comes from or goes: a column of a buffer that has a width, or a slot of the slab."""

    node: Node
    buffer: Buffer
    column: int


@dataclass(frozen=True)
class Batch:
    """A buffer `[B, *shape]`."""

    buffer: Buffer
    shape: tuple[int, ...]


@dataclass(eq=False)
class Fault:
    """A check as emitters see it: where `mask` is set and `buffer[0, row]` is 0, `buffer[:, row] = values`."""

    buffer: Buffer
    values: list[Node]
    mask: Node


@dataclass(eq=False)
class Segment:
    """One launch. It reads all its inputs before it writes any output.

    Attributes:
        statements: nodes, loops, stores and faults, in order.
        prologue: the uniform nodes that they need and that are in none of their loops, in order.
        given: the uniform leaves whose values come with each launch. Any other constant is a literal.
        buffers: those that it touches, in the order in which a launch gets them.
        arguments: those that it fills for the calls after it.
    """

    inputs: list[Port] = field(default_factory=list)
    statements: list[Any] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    prologue: list[Node] = field(default_factory=list)
    given: list[Node] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    arguments: list[Batch] = field(default_factory=list)


class HostCall(NamedTuple):
    """A call, whose arguments the segment before it writes, and whose results the next one reads."""

    call: Call
    arguments: list[Batch | None]
    results: list[Batch]
    is_last: bool  # of the calls between those segments


class HostLoop(NamedTuple):
    """A loop that the host runs. Its variables are slots of the slab."""

    loop: Loop
    steps: list[Any]
    going: int | None
    carried: list[int]
    read: list[int]  # all the slots that it reads and does not first write
    needs_every_row: bool
    has_checks: bool
    contest: list[int]  # the slots of a `Contest`, if it is one


def is_literal(node: Node) -> bool:
    """Whether its value is written into a kernel's code."""
    return node.op == "constant" and (node.kind is not REAL or node.detail.hex() == "0x0.0p+0")


def within(statements: Iterable[Any]) -> Iterator[Any]:
    """Those statements, and all inside their loops."""
    for statement in statements:
        yield statement
        if isinstance(statement, Loop):
            yield from within(statement.body)


def operands_of(statement: Any) -> Iterable[Node]:
    """The nodes that a statement itself reads."""
    match statement:
        case Node():
            return statement.operands
        case Loop():
            return [
                statement.count,
                *(n for each in statement.carried for n in (each.initial, each.following)),
            ]
        case Store():
            return [statement.place, statement.mask, *statement.values]
        case Fault():
            return [statement.mask, *statement.values]
        case Requirement():
            return [statement.failed, *leaves(statement.witness)]
    return leaves(statement.arguments)


class Program:
    """What a kernel runs.

    Args:
        inputs: where the graph's input nodes are read.
        results: a nest of nodes.
        has_loops: whether the emitter can write them. If not, the host runs them all.

    Attributes:
        steps: segments, host calls and host loops.
        results: the same nest, of batches.
        checks: a row of `faults` starts with 0, or with one more than the place here of the check that it failed.
    """

    def __init__(self, graph: Graph, inputs: list[Port], results: Any, has_loops: bool) -> None:
        self._graph = graph
        self._has_loops = has_loops
        self.slab = Buffer(graph, torch.int64)
        self.faults = Buffer(graph, torch.float64)
        self.checks: list[Requirement] = []
        self.segments: list[Segment] = []
        self._slots: dict[Node, int] = {}
        self._homes: dict[Node, Segment] = {}
        self.slot_count = 0
        outputs: list[Port] = []
        self.results = map_parts(lambda part: self._batch(part, outputs), results)
        self._live = _needed(graph.top.statements, [port.node for port in outputs])
        self.steps = self._cut(self._pruned(graph.top.statements), inputs, outputs)
        for segment in self.segments:
            segment.buffers = _buffers_of(segment)
        self.witness_size = 1 + max((len(leaves(check.witness)) for check in self.checks), default=-1)

    def _batch(self, part: Any, ports: list[Port]) -> Batch:
        """A buffer for an array of nodes, whose ports are added to the list."""
        nodes = [self._graph.operand(leaf) for leaf in leaves(part)]
        nodes = self._graph.alike(nodes[0].kind if nodes else INTEGER, *nodes)
        buffer = Buffer(self._graph, (nodes[0].kind if nodes else REAL).value, math.prod(shape_of(part)))
        ports += [Port(node, buffer, column) for column, node in enumerate(nodes)]
        return Batch(buffer, shape_of(part))

    def _pruned(self, statements: list[Any]) -> list[Any]:
        kept: list[Any] = []
        for statement in (each for each in statements if each in self._live):
            if isinstance(statement, Loop):
                carried = [each for each in statement.carried if each in self._live]
                statement = dataclasses.replace(statement, carried=carried, body=self._pruned(statement.body))
            elif isinstance(statement, Requirement):
                self.checks.append(statement)
                label = self._graph.constant(float(len(self.checks)))
                statement = Fault(self.faults, [label, *leaves(statement.witness)], statement.failed)
            kept.append(statement)
        return kept

    def _cut(self, statements: list[Any], inputs: list[Port], outputs: list[Port]) -> list[Any]:
        steps: list[Any] = []
        segment = Segment(inputs)
        for statement in _with_calls_grouped(statements):
            if isinstance(statement, list):
                following = Segment()
                calls = [
                    self._host_call(call, segment, following, call is statement[-1]) for call in statement
                ]
                steps += [*self._closed(segment), *calls]
                segment = following
            elif isinstance(statement, Loop) and self._is_for_the_host(statement):
                for each in statement.carried:
                    self._slots[each.final] = self._slot(each.current)
                segment.outputs += [self._to_variable(each.initial, each) for each in statement.carried]
                steps += self._closed(segment)
                steps.append(self._host_loop(statement))
                segment = Segment()
            elif not (isinstance(statement, Node) and statement.is_uniform):
                segment.statements.append(statement)
        segment.outputs += outputs
        return steps + self._closed(segment)

    def _host_call(self, call: Call, before: Segment, after: Segment, is_last: bool) -> HostCall:
        arguments = [None if each is None else self._batch(each, before.outputs) for each in call.arguments]
        before.arguments += [batch for batch in arguments if batch is not None]
        return HostCall(call, arguments, [self._batch(part, after.inputs) for part in call.results], is_last)

    def _is_for_the_host(self, loop: Loop) -> bool:
        return (
            not self._has_loops
            or loop.is_in_step
            or any(isinstance(each, Call) for each in within(loop.body))
        )

    def _to_variable(self, node: Node, variable: Carried) -> Port:
        return Port(node, self.slab, self._slots[variable.current])

    def _host_loop(self, loop: Loop) -> HostLoop:
        first_segment = len(self.segments)
        changing = [each for each in loop.carried if each.following is not each.current]
        steps = self._cut(loop.body, [], [self._to_variable(each.following, each) for each in changing])
        carried = [self._slots[each.current] for each in loop.carried]
        read = {
            port.column
            for segment in self.segments[first_segment:]
            for port in segment.inputs
            if port.buffer is self.slab and port.node.block.depth < loop.counter.block.depth
        }
        needs_every_row = any(
            isinstance(each, Store) or (isinstance(each, Call) and not each.is_pure)
            for each in within(loop.body)
        )
        going = None if loop.going is None else self._slots[loop.going.current]
        has_checks = any(isinstance(each, Fault) for each in within(loop.body))
        contest = [self._slot(each.current) for each in loop.contest or ()]
        return HostLoop(
            loop, steps, going, carried, sorted(read.union(carried)), needs_every_row, has_checks, contest
        )

    def _slot(self, node: Node) -> int:
        """Its place in the slab, to which the segment that computes it then writes it."""
        if node not in self._slots:
            self._slots[node] = self.slot_count
            self.slot_count += 1
            if node in self._homes:
                self._homes[node].outputs.append(Port(node, self.slab, self._slots[node]))
        return self._slots[node]

    def _closed(self, segment: Segment) -> list[Segment]:
        """The segment, with what it needs from earlier ones. None if it has nothing to do."""
        segment.inputs = [port for port in segment.inputs if port.node in self._live]
        if not (segment.inputs or segment.statements or segment.outputs):
            return []
        own = {port.node for port in segment.inputs}
        used = [port.node for port in segment.outputs]
        for statement in within(segment.statements):
            used += operands_of(statement)
            if isinstance(statement, Node):
                own.add(statement)
            elif isinstance(statement, Loop):
                own.add(statement.counter)
                own.update(node for each in statement.carried for node in (each.current, each.final))
        self._homes.update(dict.fromkeys(own, segment))
        for node in used:  # which grows
            if node in own:
                continue
            own.add(node)
            used += node.operands if node.is_uniform else ()
            if not node.is_uniform:
                segment.inputs.append(Port(node, self.slab, self._slot(node)))
            elif node.operands:
                segment.prologue.append(node)
            elif not is_literal(node):
                segment.given.append(node)
        segment.prologue.sort(key=lambda node: node.number)
        self.segments.append(segment)
        return [segment]


def _with_calls_grouped(statements: list[Any]) -> list[Any]:
    """With lists in place of calls. A pure one joins the list before it if it can, which saves a launch."""
    grouped: list[Any] = []
    group: list[Call] = []
    for statement in statements:
        if not isinstance(statement, Call):
            grouped.append(statement)
        elif group and statement.is_pure and _is_ready_before(statement, group[0]):
            group.append(statement)
        else:
            group = [statement]
            grouped.append(group)
    return grouped


def _is_ready_before(call: Call, other: Call) -> bool:
    first_since = min((node.number for node in leaves(other.results)), default=0)
    return all(node.is_uniform or node.number < first_since for node in leaves(call.arguments))


def _buffers_of(segment: Segment) -> list[Buffer]:
    found = [port.buffer for port in (*segment.inputs, *segment.outputs)]
    for statement in within([*segment.prologue, *segment.statements]):
        if isinstance(statement, Store | Fault):
            found.append(statement.buffer)
        elif isinstance(statement, Node) and statement.op == "load":
            found.append(statement.detail)
    return list(dict.fromkeys(found))


def _needed(statements: list[Any], results: list[Node]) -> set[Any]:
    """The statements, nodes and variables that the results, the stores, the checks and the impure calls need."""
    needs: dict[Any, list[Any]] = {}
    waiting: list[Any] = list(results)

    def visit(block: list[Any], around: list[Loop]) -> None:
        for statement in block:
            if isinstance(statement, Node):
                continue
            if isinstance(statement, Loop):
                needs[statement] = [statement.count, *around, *filter(None, [statement.going])]
                for each in statement.carried:
                    needs[each] = [each.initial, each.following, statement]
                    needs[each.current] = needs[each.final] = [each]
                visit(statement.body, [statement])
                continue
            needs[statement] = [*operands_of(statement), *around]
            if isinstance(statement, Call):
                needs.update((node, [statement]) for node in leaves(statement.results))
            if not (isinstance(statement, Call) and statement.is_pure):
                waiting.append(statement)

    visit(statements, [])
    live = set()
    while waiting:
        item = waiting.pop()
        if item not in live:
            live.add(item)
            waiting += item.operands if isinstance(item, Node) and item not in needs else needs[item]
    return live
