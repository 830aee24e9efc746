"""From the PTX of one kernel to C for `machine.h`. Each register is a 64-bit word.

It knows the instructions that our kernels compile to, and refuses any other, and any that is only approximate.
"""

import re
from typing import NamedTuple

_SPECIAL = {"%tid.x": "tid", "%ctaid.x": "program", "%laneid": "(tid % LANES)", "global_smem": "0"}
_REFUSED = {"approx", "full", "ftz", "sat", "rz", "rm", "rp", "cc", "NaN", "trans"}
_BINARY = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_ROUNDINGS = {"rmi": "floor", "rpi": "ceil", "rzi": "trunc", "rni": "rint"}
_ON_FLOATS = {
    "abs": "fabs({0})",
    "copysign": "copysign({1}, {0})",
    "div": "{0} / {1}",
    "max": "fmax({0}, {1})",
    "min": "fmin({0}, {1})",
    "neg": "-{0}",
    "rcp": "1 / {0}",
    "sqrt": "sqrt({0})",
}
_ON_INTEGERS = {
    "abs": "{0} < 0 ? -(Word){0} : {0}",
    "div": "{1} ? {0} / {1} : -1",
    "max": "{0} > {1} ? {0} : {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "neg": "-(Word){0}",
    "not": "~{0}",
    "popc": "__builtin_popcountll({0})",
    "prmt": "permuted({0}, {1}, {2})",
    "rem": "{1} ? {0} % {1} : -1",
}


class Instruction(NamedTuple):
    """`name.modifiers operands`. The last modifier is its type."""

    name: str
    modifiers: list[str]
    operands: list[str]

    @property
    def type(self):
        return self.modifiers[-1]

    @property
    def bits(self):
        return int(self.type[1:])

    @property
    def is_on_floats(self):
        return self.type.startswith("f")


def translate(ptx):
    """The C source of a library with the function `launch`."""
    body = ptx[ptx.index(".reqntid") :].split(".section")[0]
    body = re.sub(r"//.*|\.(loc|file|reqntid|pragma|minnctapersm|maxnreg)\b.*", "", body)
    body = re.sub(r"(\$\w+):", r"\1:;", body)
    translator = _Translator()
    statements = [each.lstrip("{} \t\n").rstrip() for each in body.split(";")]
    lines = [translator.line(each) for each in statements if each and not each.startswith(".reg")]
    cases = [f"case {place}: goto place{place};" for place in range(1, translator.places + 1)]
    return "\n".join(
        [
            f"#define REGISTERS {len(translator.registers)}",
            '#include "machine.h"',
            "static int resume(Thread *thread, int tid) {",
            "Word *r = thread->r;",
            f"switch (thread->place) {{ {' '.join(cases)} }}",
            *lines,
            "}",
        ]
    )


def _members(operand):
    """Those of a vector `{a, b}`, or the one operand."""
    return [member.strip() for member in operand.strip("{}").split(",")]


def _c_type(type):
    if type.startswith("f"):
        return {"f32": "float", "f64": "double"}[type]
    return f"int{type[1:]}_t" if type.startswith("s") else f"uint{type[1:]}_t"


class _Translator:
    """A method `_on_name` translates the instruction of that name. Plain arithmetic comes from the tables."""

    def __init__(self):
        self.registers = {}
        self.places = 0

    def line(self, statement):
        if statement.startswith("$"):
            return f"{statement[1:]};"
        parts = re.fullmatch(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", statement, re.DOTALL)
        negation, guard, opcode, rest = parts.groups()
        name, *modifiers = opcode.split(".")
        if _REFUSED.intersection(modifiers):
            raise NotImplementedError(statement)
        operands = [each.strip() for each in re.findall(r"\s*(\{[^}]*\}|\[[^\]]*\]|[^,]+)", rest)]
        code = getattr(self, f"_on_{name}", self._arithmetic)(Instruction(name, modifiers, operands))
        return f"if ({negation}{self._read(guard, 'pred')}) {{ {code} }}" if guard else f"{{ {code} }}"

    def _word(self, operand):
        if operand in _SPECIAL:
            return f"(Word){_SPECIAL[operand]}"
        if operand.startswith(("0d", "0f")):
            return f"0x{operand[2:]}ULL"
        if re.match(r"-?\d", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ULL"
        if re.match(r"%\w+\.", operand):
            raise NotImplementedError(operand)
        return f"r[{self.registers.setdefault(operand, len(self.registers))}]"

    def _read(self, operand, type):
        word = self._word(operand)
        if type == "pred":
            return f"({word} & 1)"
        if type.startswith("f"):
            return f"as_{type}({word})"
        return f"({'int64_t' if type.startswith('s') else 'Word'})({_c_type(type)}){word}"

    def _sources(self, instruction):
        return [self._read(operand, instruction.type) for operand in instruction.operands[1:]]

    def _assign(self, instruction, expression, type=None):
        type = type or instruction.type
        value = f"of_{type}({expression})" if type.startswith("f") else expression
        return f"{self._word(instruction.operands[0])} = {value};"

    def _arithmetic(self, instruction):
        sources = self._sources(instruction)
        if instruction.name in _BINARY:
            wrapping = "" if instruction.is_on_floats else "(Word)"
            return self._assign(
                instruction, f"{wrapping}{sources[0]} {_BINARY[instruction.name]} {sources[1]}"
            )
        table = _ON_FLOATS if instruction.is_on_floats else _ON_INTEGERS
        if instruction.name not in table:
            raise NotImplementedError(instruction)
        return self._assign(instruction, table[instruction.name].format(*sources))

    def _product(self, instruction):
        first, second = self._sources(instruction)[:2]
        if "hi" not in instruction.modifiers:
            return f"(Word){first} * {second}"
        wide = "__int128" if instruction.type.startswith("s") else "unsigned __int128"
        return f"(Word)(({wide}){first} * {second} >> {instruction.bits})"

    def _on_mul(self, instruction):
        if instruction.is_on_floats:
            return self._arithmetic(instruction)
        return self._assign(instruction, self._product(instruction))

    def _on_mad(self, instruction):
        return self._assign(
            instruction, f"{self._product(instruction)} + {self._word(instruction.operands[3])}"
        )

    def _on_fma(self, instruction):
        function = {"f32": "fmaf", "f64": "fma"}[instruction.type]
        return self._assign(instruction, f"{function}({', '.join(self._sources(instruction))})")

    def _on_shl(self, instruction):
        places = self._read(instruction.operands[2], "u32")
        return self._assign(instruction, f"{places} > 63 ? 0 : {self._sources(instruction)[0]} << {places}")

    def _on_shr(self, instruction):
        value = self._sources(instruction)[0]
        places = self._read(instruction.operands[2], "u32")
        return self._assign(instruction, f"{places} > 63 ? {value} >> 63 >> 1 : {value} >> {places}")

    def _on_bfe(self, instruction):
        start, length = map(int, instruction.operands[2:])
        at_the_top = f"((Word)({self._sources(instruction)[0]} >> {start}) << {64 - length})"
        signedness = "(int64_t)" if instruction.type.startswith("s") else ""
        return self._assign(instruction, f"{signedness}{at_the_top} >> {64 - length}")

    def _on_selp(self, instruction):
        target, chosen, otherwise, condition = map(self._word, instruction.operands)
        return f"{target} = {condition} & 1 ? {chosen} : {otherwise};"

    def _on_setp(self, instruction):
        first, second = self._sources(instruction)
        test = instruction.modifiers[0]
        unordered = f"isunordered({first}, {second})"
        if test in ("nan", "num"):
            return self._assign(instruction, unordered if test == "nan" else f"!{unordered}", "pred")
        holds = f"{first} {_COMPARISONS[test[:2]]} {second}"
        if instruction.is_on_floats:
            holds += f" || {unordered}" if test.endswith("u") else f" && !{unordered}"
        return self._assign(instruction, holds, "pred")

    def _on_cvt(self, instruction):
        target_type = instruction.modifiers[-2]
        (value,) = self._sources(instruction)
        if instruction.modifiers[0] in _ROUNDINGS:
            value = f"{_ROUNDINGS[instruction.modifiers[0]]}({value})"
        if instruction.is_on_floats and not target_type.startswith("f"):
            value = f"saturated({value}, {target_type[1:]})"
        return self._assign(instruction, f"({_c_type(target_type)}){value}", target_type)

    def _on_mov(self, instruction):
        targets, sources = map(_members, instruction.operands)
        if len(targets) == len(sources):
            return f"{self._word(targets[0])} = {self._word(sources[0])};"
        bits = instruction.bits // max(len(targets), len(sources))
        if len(sources) > 1:
            parts = [f"{self._read(each, f'u{bits}')} << {n * bits}" for n, each in enumerate(sources)]
            return f"{self._word(targets[0])} = {' | '.join(parts)};"
        whole = self._word(sources[0])
        return " ".join(f"{self._word(each)} = {whole} >> {n * bits};" for n, each in enumerate(targets))

    def _pointer(self, instruction, address, count=1):
        """Declares `entries`, which points at so many of the instruction's type."""
        total = " + ".join(self._word(term.strip()) for term in address.strip("[]").split("+"))
        if "global" in instruction.modifiers:
            place = f"global({total}, {count * instruction.bits // 8})"
        else:
            place = f"shared + (uint32_t)({total})"
        return f"{_c_type(instruction.type.replace('f', 'b'))} *entries = (void *)({place}); "

    def _on_ld(self, instruction):
        targets = [self._word(each) for each in _members(instruction.operands[0])]
        address = instruction.operands[1]
        if any(modifier.startswith("param") for modifier in instruction.modifiers):
            number, offset = re.fullmatch(r"\[\w+_(\d+)(?:\+(\d+))?\]", address).groups("0")
            place = f"(char *)(parameters + {number}) + {offset}"
            pointer = f"{_c_type(instruction.type.replace('f', 'b'))} *entries = (void *)({place}); "
        else:
            pointer = self._pointer(instruction, address, len(targets))
        return pointer + " ".join(f"{target} = entries[{n}];" for n, target in enumerate(targets))

    def _on_st(self, instruction):
        sources = [self._word(each) for each in _members(instruction.operands[1])]
        pointer = self._pointer(instruction, instruction.operands[0], len(sources))
        return pointer + " ".join(f"entries[{n}] = {source};" for n, source in enumerate(sources))

    def _on_bra(self, instruction):
        return f"goto {instruction.operands[0][1:]};"

    def _on_ret(self, instruction):
        return "thread->place = -1; return RETURNED;"

    def _yield(self, reason, offer="0"):
        self.places += 1
        return (
            f"thread->offer = {offer}; thread->place = {self.places}; return {reason}; place{self.places}:; "
        )

    def _on_bar(self, instruction):
        return self._yield("AT_WARP_MEETING" if "warp" in instruction.modifiers else "AT_BARRIER")

    def _on_shfl(self, instruction):
        offer, lane = self._sources(instruction)[:2]
        source = {"bfly": f"tid ^ {lane}", "idx": lane}[instruction.modifiers[1]]
        return self._yield("AT_WARP_MEETING", offer) + self._assign(
            instruction, f"offers[({source}) % LANES]"
        )

    def _on_redux(self, instruction):
        name = instruction.modifiers[1]
        type = _c_type(instruction.type)
        step = (
            f"total {_BINARY[name]} next" if name in _BINARY else _ON_INTEGERS[name].format("total", "next")
        )
        return (
            self._yield("AT_WARP_MEETING", self._sources(instruction)[0])
            + f"{type} total = offers[0]; "
            + f"for (int lane = 1; lane < LANES; lane++) {{ {type} next = offers[lane]; total = {step}; }} "
            + self._assign(instruction, "total")
        )
