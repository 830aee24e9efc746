"""A listing as the body of a function in C. It has the names of the source, and says where each part came from."""

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterator

from torchrl_fe.export.c.expressions import EXPANSIONS, TYPES, Expressions, operands_in_c
from torchrl_fe.export.c.search import Searches
from torchrl_fe.export.c.source import Source, unused_name
from torchrl_fe.graph.looping import Fill, Listing, Variable, WholeCall, listing_of_a_subroutine, nodes_of
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import FLAG, REAL, kind_of
from torchrl_fe.graph.subroutines import Subroutine

_COUNTERS = ("i", "j", "k", "l", "m", "n")
_RESERVED = """
    state t allowed proposed memory action intervened row results real forest search joined smaller larger clamp
    and auto bool break case catch char class const default delete do double else explicit far float for if inline int
    long near new not operator or private public register return short signed static struct switch template this try
    union unsigned using virtual void while xor ceil cos erf exp fabs floor fmod log lrint
    expm1 log1p atan2 pow rint sin sqrt tanh trunc
"""
_LINE_WIDTH = 116
# Of code on a Cortex-M4, and of stack where nothing is optimised. The tests hold both to these.
_BYTES_OF_A_LOOP = 2
_BYTES_OF_A_CALL = 40
_BYTES_OF_A_RUNNING_EXTREME = 38
_BYTES_OF_A_FRAME = 256
_BYTES_OF_A_SCALAR = 8


class FunctionWriter:
    """Of one listing, whose inputs are the function's parameters."""

    def __init__(self, source: Source, searches: Searches, listing: Listing) -> None:
        self._source = source
        self._searches = searches
        self._listing = listing
        self._expressions = Expressions(source, self._entry)
        self._names = {variable: name for name, variable in listing.inputs.items()}
        self._origin = ""
        self._read: set[Variable] = set()
        self._taken = {*_COUNTERS, *_RESERVED.split()}
        calls = [each for each in listing.statements if isinstance(each, WholeCall)]
        self._is_addressed = {each for call in calls for each in (call.argument, *call.results)}
        self._is_addressed |= {each for name, each in listing.inputs.items() if name != "t"}

    def body(self, destinations: dict[str, str | None]) -> list[str]:
        """Its lines. Outputs are copied to their destinations only at the end, since those may be inputs too.

        Args:
            destinations: for each output, a parameter; or None to return it.
        """
        lines = []
        for origin, statements in itertools.groupby(self._listing.statements, lambda each: each.origin):
            self._origin = origin
            lines += ["", f"/* {origin} */"] * bool(origin)
            for statement in statements:
                lines += self._fill(statement) if isinstance(statement, Fill) else self._call(statement)
        lines.append("")
        for name, destination in destinations.items():
            lines += self._delivered(self._listing.outputs[name], destination)
        unread = [f"(void){name};" for name, each in self._listing.inputs.items() if each not in self._read]
        self._source.stack_bytes += _BYTES_OF_A_FRAME
        return [part for line in unread + lines for part in _wrapped(line)]

    def _delivered(self, output: Variable, destination: str | None) -> list[str]:
        if destination is None:
            return [f"return {self._entry(output, '0')};"]
        cast = "" if kind_of(output.dtype) is REAL or destination == "intervened" else "(real)"
        if output.size == 1:
            return [f"{destination}[0] = {cast}{self._entry(output, '0')};"]
        return [self._loop("i", output.size), f"    {destination}[i] = {cast}{self._entry(output, 'i')};"]

    def _entry(self, variable: Variable, place: str) -> str:
        if variable.constant is not None:
            table = self._source.table(f"{variable.name}_table", variable.constant.numpy(), use=self._origin)
            return f"{'REAL' if kind_of(variable.dtype) is REAL else 'WHOLE'}({table}[{place}])"
        self._read.add(variable)
        name = self._names[variable]
        entry = f"{name}[{place}]" if variable.size > 1 or variable in self._is_addressed else name
        is_a_callers_flag = kind_of(variable.dtype) is FLAG and variable in self._listing.inputs.values()
        return f"({entry} != 0)" if is_a_callers_flag else entry

    def _fresh(self, wanted: str) -> str:
        name = unused_name(wanted, self._taken)
        self._taken.add(name)
        return name

    def _declared(self, variable: Variable) -> list[str]:
        if variable in self._names:
            return []
        name = self._names[variable] = self._fresh(variable.name)
        is_an_array = variable.size > 1 or variable in self._is_addressed
        self._source.stack_bytes += max(4, self._source.real.itemsize) * variable.size + _BYTES_OF_A_SCALAR
        return [f"{TYPES[kind_of(variable.dtype)]} {name}{f'[{variable.size}]' * is_an_array};"]

    def _loop(self, counter: str, count: int) -> str:
        self._source.code_bytes += _BYTES_OF_A_LOOP
        self._source.stack_bytes += _BYTES_OF_A_SCALAR
        return f"for (int {counter} = 0; {counter} < {count}; {counter}++)"

    def _call(self, call: WholeCall) -> list[str]:
        declarations = [line for result in call.results for line in self._declared(result)]
        self._read.add(call.argument)
        names = [self._names[each] for each in (call.argument, *call.results)]
        if not isinstance(call.meaning, Subroutine):
            return declarations + self._searches.lines(call.meaning, call.argument.size, *names)
        function = self._written(call.meaning)
        rows = call.argument.size // call.meaning.example.numel()
        self._source.code_bytes += _BYTES_OF_A_CALL
        if rows == 1:
            return [*declarations, f"{function}({', '.join(names)});"]
        sizes = call.argument.size // rows, call.results[0].size // rows
        places = ", ".join(f"{name} + i * {size}" for name, size in zip(names, sizes, strict=True))
        return declarations + _block(self._loop("i", rows), [f"{function}({places});"])

    def _written(self, subroutine: Subroutine) -> str:
        """Its name. It stands before the function that first calls it."""
        names = self._source.subroutines
        if subroutine not in names:
            name = names[subroutine] = unused_name(f"find {subroutine.name}", names.values())
            writer = FunctionWriter(
                self._source, self._searches, listing_of_a_subroutine(subroutine, EXPANSIONS)
            )
            body = textwrap.indent("\n".join(writer.body({"results": "results"})).lstrip("\n"), "    ")
            self._source.function(f"static void {name}(const real *row, real *results)\n{{\n{body}\n}}\n")
        return names[subroutine]

    def _fill(self, fill: Fill) -> list[str]:
        expressions = self._expressions
        expressions.named = dict(zip(fill.counters, _COUNTERS, strict=False))
        declaration = self._declared(fill.target)
        outer = list(fill.counters)
        inner = outer.pop() if fill.reduction else None
        varying = {inner}
        varying.update(node for node in nodes_of([fill.value]) if not varying.isdisjoint(node.operands))
        kept = self._worth_a_name(fill.value)
        taken_outside = set(self._taken)
        lines = list(self._scalars([node for node in kept if node not in varying]))
        target = self._entry(fill.target, expressions.of(fill.place))
        if inner is None:
            lines.append(f"{target} = {expressions.of(fill.value)};")
        else:
            lines += self._reduced(fill, inner, target, [node for node in kept if node in varying])
        self._taken = taken_outside if outer else self._taken
        for counter in reversed(outer):
            lines = _block(self._loop(expressions.named[counter], fill.counters[counter]), lines)
        if declaration and not outer and lines[-1].startswith(f"{target} = ") and "[" not in target:
            return [*lines[:-1], f"const {declaration[0].removesuffix(target + ';')}{lines[-1]}"]
        return declaration + lines

    def _reduced(self, fill: Fill, counter: Node, target: str, kept: list[Node]) -> list[str]:
        """An extreme starts from its first entry. Of equal ones, the first is taken."""
        expressions = self._expressions
        own = expressions.named[counter]
        kind = fill.value.kind
        total = self._fresh("total" if fill.reduction == "sum" else "best")
        steps = list(self._scalars(kept))
        value = expressions.of(fill.value)
        starts = [f"{TYPES[kind]} {total} = 0;"]
        result = total
        if fill.reduction == "sum":
            steps.append(f"{total} += {value};")
        else:
            self._source.code_bytes += _BYTES_OF_A_RUNNING_EXTREME
            entry = self._fresh("entry")
            updates = [f"{total} = {entry};"]
            if fill.reduction == "argmax":
                result = self._fresh("winner")
                starts.append(f"int32_t {result} = 0;")
                updates.append(f"{result} = {own};")
            test = f"if ({own} == 0 || {entry} {'<' if fill.reduction == 'amin' else '>'} {total})"
            steps += [f"const {TYPES[kind]} {entry} = {value};", *_block(test, updates)]
        self._source.stack_bytes += _BYTES_OF_A_SCALAR * (len(starts) + 1)
        return [*starts, *_block(self._loop(own, fill.counters[counter]), steps), f"{target} = {result};"]

    def _worth_a_name(self, value: Node) -> list[Node]:
        """Those that had one in the source, and those that are read twice; each after its operands."""
        reads: Counter[Node] = Counter([value])
        shown = []
        for node in reversed(nodes_of([value])):
            if reads[node] and node.operands:
                shown.append(node)
                reads.update(operands_in_c(node))
        return [
            node
            for node in reversed(shown)
            if node is not value and (node in self._listing.names or reads[node] > 1) and not _is_plain(node)
        ]

    def _scalars(self, nodes: list[Node]) -> Iterator[str]:
        for node in nodes:
            value = self._expressions.of(node)
            name = self._expressions.named[node] = self._fresh(self._listing.names.get(node, "part"))
            self._source.stack_bytes += _BYTES_OF_A_SCALAR
            yield f"const {TYPES[node.kind]} {name} = {value};"


def _is_plain(node: Node) -> bool:
    """Whether it is only a place, or an entry at a fixed or counted one."""
    below = nodes_of(node.operands if node.op == "load" else [node])
    return all(each.op in ("counter", "constant", "add", "sub", "mul") for each in below)


def _block(head: str, lines: list[str]) -> list[str]:
    is_single = all(line.startswith((" ", "}")) for line in lines[1:]) and not lines[0].startswith("if")
    indented = [f"    {line}" for line in lines]
    return [head, *indented] if is_single else [f"{head} {{", *indented, "}"]


def _wrapped(line: str) -> list[str]:
    indent = " " * (len(line) - len(line.lstrip()) + 8)
    return textwrap.wrap(
        line, _LINE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    ) or [""]
