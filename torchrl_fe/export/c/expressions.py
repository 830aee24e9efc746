"""Nodes as expressions in C."""

from collections.abc import Callable
from typing import NamedTuple

from torchrl_fe.export.c.source import Source, whole_type_of
from torchrl_fe.graph.looping import Variable
from torchrl_fe.graph.looping.listing import extreme_of
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import FLAG, INTEGER, REAL

TYPES = {REAL: "real", INTEGER: "int32_t", FLAG: "unsigned char"}
EXPANSIONS: dict[str, Callable[..., Node]] = {"fma": lambda a, b, c: c + a * b}

# How tightly each binds. All that is looser than a sum gets brackets wherever it is an operand.
_ATOM, _PRODUCT, _SUM, _LOOSE = range(4)
_ARITHMETIC = {"add": ("+", _SUM), "sub": ("-", _SUM), "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT)}
_ARITHMETIC["quotient"] = _ARITHMETIC["div"]
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_OF_FLAGS = {"and": "&&", "or": "||", "xor": "!="}
_OF_BITS = {"and": "&", "or": "|", "xor": "^"}
_LIBRARY = {
    name: name for name in ("sqrt", "floor", "ceil", "trunc", "sin", "cos", "exp", "log", "tanh", "erf")
}
_LIBRARY |= {"abs": "fabs"} | {name: name for name in ("pow", "atan2", "fmod", "expm1", "log1p")}
_EXTREMES = {"minimum": "smaller", "maximum": "larger"}

# Of code on a Cortex-M4, fitted from above to every kind of policy. Loads and calls are shared out among them.
_BYTES_OF_AN_EXTREME = 38
_BYTES_OF_A_CHOICE = 26
_BYTES_OF_ARITHMETIC = 19
_BYTES_OF_A_PLACE = 8
_BYTES_OF_A_LOAD = 2


class _Text(NamedTuple):
    code: str
    looseness: int = _ATOM

    def within(self, looseness: int) -> str:
        return self.code if self.looseness <= looseness else f"({self.code})"


def operands_in_c(node: Node) -> tuple[Node, ...]:
    """Those that its expression shows."""
    extreme = extreme_of(node)
    return node.operands if extreme is None else extreme[1:]


class Expressions:
    """Writes nodes.

    Attributes:
        named: the nodes that a C variable holds at present.
    """

    def __init__(self, source: Source, entry: Callable[[Variable, str], str]) -> None:
        self.named: dict[Node, str] = {}
        self._source = source
        self._entry = entry

    def of(self, node: Node) -> str:
        return self._text(node).code

    def _text(self, node: Node) -> _Text:
        if node in self.named:
            return _Text(self.named[node])
        if node.op == "constant":
            return self._constant(node)
        extreme = extreme_of(node)
        self._source.code_bytes += _bytes_of(node) if extreme is None else _BYTES_OF_AN_EXTREME
        if extreme is not None:
            return self._extreme(*extreme)
        operands = [self._text(operand) for operand in node.operands]
        if node.op == "load":
            return _Text(self._entry(node.detail, operands[0].code))
        if node.op == "where":
            return _Text("{} ? {} : {}".format(*(each.within(_SUM) for each in operands)), _LOOSE)
        if node.op in _LIBRARY:
            return _Text(f"MATH({_LIBRARY[node.op]}, {', '.join(each.code for each in operands)})")
        return self._binary(node, *operands) if len(operands) == 2 else self._unary(node.op, *operands)

    def _constant(self, node: Node) -> _Text:
        if node.kind is REAL:
            return _Text(self._source.literal(node.detail))
        whole_type_of(node.detail, node.detail)
        return _Text(str(int(node.detail)))

    def _extreme(self, which: str, own: Node, other: Node) -> _Text:
        suffix = "" if own.kind is REAL else "_whole"
        inner = None if own in self.named else extreme_of(own)
        if which == "minimum" and inner is not None and inner[0] == "maximum":
            return _Text(f"clamp{suffix}({', '.join(map(self.of, (*inner[1:], other)))})")
        return _Text(f"{_EXTREMES[which]}{suffix}({self.of(own)}, {self.of(other)})")

    def _unary(self, op: str, operand: _Text) -> _Text:
        forms = {
            "neg": f"(-{operand.code})" if operand.code.isidentifier() else f"(-({operand.code}))",
            "round": f"NEAREST({operand.code})",
            "integer": f"to_whole({operand.code})",
            "real": f"(real){operand.within(_ATOM)}",
        }
        if op == "single":
            is_single = self._source.real.itemsize == 4
            return operand if is_single else _Text(f"(real)(float){operand.within(_ATOM)}")
        if op not in forms:
            raise _lacking(op)
        return _Text(forms[op])

    def _binary(self, node: Node, first: _Text, second: _Text) -> _Text:
        if node.op in _ARITHMETIC:
            symbol, looseness = _ARITHMETIC[node.op]
            return _Text(f"{first.within(looseness)} {symbol} {second.within(looseness - 1)}", looseness)
        if node.op in _COMPARISONS:
            return _Text(f"{first.within(_SUM)} {_COMPARISONS[node.op]} {second.within(_SUM)}", _LOOSE)
        if node.op == "xor" and node.kind is FLAG and node.operands[1].equals(True):
            return _Text(f"!{first.within(_ATOM)}", _LOOSE)
        if node.op not in _OF_BITS:
            raise _lacking(node.op)
        symbol = (_OF_FLAGS if node.kind is FLAG else _OF_BITS)[node.op]
        return _Text(f"{first.within(_ATOM)} {symbol} {second.within(_ATOM)}", _LOOSE)


def _lacking(op: str) -> ValueError:
    return ValueError(f"this policy cannot be exported to C, because it works on the bits of a number ({op})")


def _bytes_of(node: Node) -> int:
    if node.op in ("load", "round", "integer") or node.op in _LIBRARY.keys() - {"abs"}:
        return _BYTES_OF_A_LOAD
    if node.op == "where":
        return _BYTES_OF_A_CHOICE
    return _BYTES_OF_A_PLACE if node.kind is INTEGER and node.op in _ARITHMETIC else _BYTES_OF_ARITHMETIC
