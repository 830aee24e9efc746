"""What a graph has beside arithmetic: one kind of loop, stores, checks, and calls of Python functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchrl_fe.graph.nodes import Block, Buffer, Graph, Node, Operand
from torchrl_fe.graph.operations import FLAG, INTEGER, REAL, Kind
from torchrl_fe.graph.trees import Tree, graph_of, leaves, map_parts, shape_of, vector, where, with_leaves


@dataclass(eq=False)
class Carried:
    """A variable of a loop: its first value, its value in a round, that for the next, and its last."""

    initial: Node
    current: Node
    following: Node
    final: Node


@dataclass(eq=False)
class Loop:
    """Runs its body up to `count` times, while `going` is set in any row."""

    count: Node
    counter: Node
    going: Carried | None  # one of `carried`
    carried: list[Carried]
    body: list[Any]
    is_branch: bool
    contest: "Contest | None" = None
    is_in_step: bool = False  # whether every row finishes a round before any begins the next


class Contest(NamedTuple):
    """The variables of a loop whose rounds only offer a score each, and so may as well run side by side."""

    number: Carried
    score: Carried
    winner: Carried


@dataclass(eq=False)
class Store:
    """Where `mask` is set, `buffer[place, :, row] = values`. A buffer may have room for only the first rows."""

    buffer: Buffer
    place: Node  # uniform
    values: list[Node]
    mask: Node


@dataclass(eq=False)
class Requirement:
    """A row in which `failed` is set leaves its `witness`, unless it has failed a check before."""

    failed: Node
    witness: Any
    explain: Callable[..., None]  # raises, given the witness as tensors of one row


@dataclass(eq=False)
class Call:
    """A Python function of batches, which returns a tensor for each of `results`."""

    function: Callable[..., Sequence[Tensor]]
    arguments: Sequence[Any]
    results: list[Any]
    is_pure: bool  # if not, it gets every row, each time, and on the CPU never after a failed check


def repeat(
    count: Operand,
    body: Callable[[Node, Tree], Tree],
    state: Tree,
    going: Callable[[Tree], Node] | None = None,
) -> Tree:
    """`state = body(number, state)`, `count` times. A row keeps its state once that is no longer `going`.

    A function that is not traced may be called on a row that has stopped. On a GPU, or in a loop that stores or has
    effects, it may be called on one that never began.
    A field of a record that is None at first, but that the body sets, is 0 until then.
    """
    if isinstance(count, Node) and not _is_known_to_the_host(count):
        raise ValueError(
            "a loop's count may depend only on numbers, parameters and the counters of other loops"
        )
    return _loop(graph_of([count, state]), count, body, state, going, is_branch=False)


def _is_known_to_the_host(node: Node) -> bool:
    return node.is_uniform and node.op != "load" and all(map(_is_known_to_the_host, node.operands))


def repeat_in_step(count: Operand, body: Callable[[Node, Tree], Tree], state: Tree) -> Tree:
    """`repeat`, with a launch for each round, so that it may load what any row has stored in an earlier one."""
    final = repeat(count, body, state)
    graph_of([count, state]).blocks[-1].statements[-1].is_in_step = True
    return final


def repeat_or_unroll(count: int, body: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
    """`repeat`, which compiles sooner; but unrolled if functions are called, so that less waits in memory."""
    graph = graph_of(state)
    if not graph.has_calls:
        looped = repeat(count, body, state)
        if not graph.has_calls:
            return looped
        graph.blocks[-1].statements.pop()
    return unroll(count, body, state)


def unroll(count: int, body: Callable[[Any, Tree], Tree], state: Tree) -> Tree:
    """As `repeat`, with a copy of the body for each number."""
    for number in range(count):
        state = body(number, state)
    return state


def when(flag: Any, body: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`body(state)` in the rows where the flag is set. Rows side by side skip it if none of them needs it."""
    if flag.equals(False):
        return state
    return _loop(flag.graph, 1, lambda _, state: body(state), state, lambda _: flag, is_branch=True)


def highest(graph: Graph, count: Operand, score: Callable[[Node], Node]) -> tuple[Node, Node]:
    """The highest `score(number)` for a number below `count`, and the first number that has it."""
    if isinstance(count, int) and count == 1:
        return score(graph.constant(0.0)), graph.constant(0.0)

    def compared(_: Node, state: Any) -> Any:
        number, best, winner = state
        offered = score(number)
        return number + 1, *where(offered > best, (offered, number), (best, winner))

    _, best, winner = _loop(graph, count, compared, (0.0, -math.inf, 0.0), None, is_branch=False)
    loop = graph.blocks[-1].statements[-1]
    loop.contest = Contest(*loop.carried[1:])
    return best, winner


def _loop(graph: Graph, count: Operand, body: Any, state: Any, going: Any, is_branch: bool) -> Any:
    state = with_leaves(state, map(graph.operand, leaves(state)))
    outer_mask = graph.mask
    outer_pinned = graph.pinned
    is_masked = going is not None or not outer_mask.equals(True)
    initial = [outer_mask & (True if going is None else going(state)), *leaves(state)]
    block = Block(len(graph.blocks))
    counter = graph.leaf("counter", INTEGER, None, block, is_uniform=True)
    current = [graph.leaf("carried", node.kind, None, block) for node in initial]

    graph.blocks.append(block)
    graph.mask = current[0] if is_masked else outer_mask
    graph.pinned = block if is_branch else outer_pinned
    before = with_leaves(state, current[1:])
    after = body(counter, before)
    if hasattr(state, "_fields"):
        state = state._make(_zeros_if_absent(graph, *pair) for pair in zip(state, after, strict=True))
        initial[1:] = leaves(state)
        before = state._make(
            with_leaves(first, [graph.leaf("carried", node.kind, None, block) for node in leaves(first)])
            if own is None
            else own
            for first, own in zip(state, before, strict=True)
        )
        current[1:] = leaves(before)
    goes_on = graph.mask
    if going is not None:
        goes_on = graph.constant(False) if is_branch else goes_on & going(after)
        after = where(graph.mask, after, before)
    pairs = zip([goes_on, *leaves(after)], current, strict=True)
    following = [graph.operand(value, node.kind) for value, node in pairs]
    graph.blocks.pop()
    block.is_open = False
    graph.mask = outer_mask
    graph.pinned = outer_pinned

    final = [graph.leaf("final", node.kind, None, graph.blocks[-1]) for node in initial]
    carried = [Carried(*nodes) for nodes in zip(initial, current, following, final, strict=True)]
    count = count if isinstance(count, Node) else graph.setting(count)
    loop = Loop(count, counter, carried[0] if is_masked else None, carried, block.statements, is_branch)
    graph.blocks[-1].statements.append(loop)
    is_kept = [each.following is each.current for each in carried]
    return with_leaves(state, [(initial if is_kept[n] else final)[n] for n in range(1, len(carried))])


def _zeros_if_absent(graph: Graph, first: Any, later: Any) -> Any:
    if first is not None:
        return first
    return with_leaves(later, [graph.operand(0, graph.operand(leaf).kind) for leaf in leaves(later)])


def store(buffer: Buffer, place: Operand, values: Any, mask: Operand = True) -> None:
    """Write a row's numbers, as float64, to one place of a record `[places, ..., B]`."""
    graph = buffer.graph
    nodes = [graph.operand(value, REAL) for value in leaves(values)]
    if nodes:
        statement = Store(buffer, graph.operand(place, INTEGER), nodes, graph.mask & mask)
        graph.blocks[-1].statements.append(statement)


def require(holds: Node, witness: Any, explain: Callable[..., None]) -> None:
    """After the run, `explain(*witness)` is called for the first row in which it did not hold."""
    graph = holds.graph
    failed = graph.mask & ~graph.operand(holds, FLAG)
    if not failed.equals(False):
        witness = with_leaves(witness, [graph.operand(leaf, REAL) for leaf in leaves(witness)])
        graph.blocks[-1].statements.append(Requirement(failed, witness, explain))


def call(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Any],
    results: Sequence[tuple[Kind, tuple[int, ...]]],
    is_pure: bool = True,
) -> list[Any]:
    """The results of a function that is run as it is, each with that kind and shape in a row."""
    graph = graph_of(arguments)
    graph.has_calls = True
    block = graph.blocks[-1]
    returned = [
        vector([graph.leaf("returned", kind, None, block) for _ in np.ndindex(shape)], shape)
        for kind, shape in results
    ]
    given = with_leaves(arguments, map(graph.operand, leaves(arguments)))
    block.statements.append(Call(function, given, returned, is_pure))
    return returned


def as_one_row(witness: Any, numbers: Tensor) -> Any:
    """A check's witness with tensors `[1, ...]` in place of its nodes."""
    places = with_leaves(witness, range(len(numbers)))
    return map_parts(lambda part: numbers[leaves(part)].view(1, *shape_of(part)), places)
