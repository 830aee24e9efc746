"""A C file in the making, which keeps count of the flash and the stack that it needs."""

import itertools
import re
from collections.abc import Callable, Collection
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np

_MOST_ENTRIES = 2**31 - 1
_PER_LINE = 8
_LONGER_IN_DOUBLES = 1.6  # on a Cortex-M4, which calls a function for each operation on them
_WHOLE_TYPES = ("uint8", "uint16", "int32")
_OF_PRECISION: dict[str, dict[str, Any]] = {
    "float32": {
        "MATH(name, ...)": "((real)name##f(__VA_ARGS__))",
        "BITS_TYPE": "uint32_t",
        "EXPONENT_BITS": "UINT32_C(0x7f800000)",
        "ENDLESS": "1e36f /* stands for infinity, which -ffast-math would lose */",
    },
    "float64": {
        "MATH(name, ...)": "name(__VA_ARGS__)",
        "BITS_TYPE": "uint64_t",
        "EXPONENT_BITS": "UINT64_C(0x7ff0000000000000)",
        "ENDLESS": "1e305 /* stands for infinity, which -ffast-math would lose */",
    },
}


class Source:
    """`real` is float or double. Tables are spelled out only by `text`, so their size is cheap to learn.

    Attributes:
        code_bytes: an estimate from above, for floats on a Cortex-M4.
    """

    def __init__(self, precision: str) -> None:
        self.real = np.dtype(precision)
        self.table_bytes = 0
        self.code_bytes = 0
        self.stack_bytes = 0
        self.subroutines: dict[Any, str] = {}  # the names of those that have been written
        self._macros = dict(_OF_PRECISION[precision])
        self._endless = float(self._macros["ENDLESS"].split()[0].rstrip("f"))
        self._tables: dict[Any, str] = {}
        self._spellings: list[Callable[[], str]] = []
        self._pieces = ["basics"]
        self._functions: list[str] = []

    @property
    def most_code_bytes(self) -> int:
        """In its own precision."""
        return int(self.code_bytes * (1 if self.real == np.float32 else _LONGER_IN_DOUBLES))

    def define(self, **macros: Any) -> None:
        """Whole numbers and flags, or code."""
        self._macros |= {
            name: value if isinstance(value, str) else int(value) for name, value in macros.items()
        }

    def table(self, name: str, values: np.ndarray, whole_type: str | None = None, use: str = "") -> str:
        """The name of a flat `const` array of those values. Whole numbers take the least room that they can."""
        if values.size > _MOST_ENTRIES:
            raise ValueError(f"a table of {values.size:,} numbers is too large for C; give max_bytes")
        if values.dtype.kind == "f":
            array = values.astype(float).clip(-self._endless, self._endless).astype(self.real).ravel()
        else:
            array = values.astype(whole_type or whole_type_of(int(values.min()), int(values.max()))).ravel()
        key = array.dtype, array.tobytes()
        if key not in self._tables:
            self._tables[key] = unused_name(name, self._tables.values())
            self.table_bytes += -(-array.nbytes // 4) * 4
            self._spellings.append(partial(self._spelled, self._tables[key], array, use or "the search"))
        return self._tables[key]

    def piece(self, name: str, code_bytes: int, stack_bytes: int) -> None:
        """Code that is written by hand, once."""
        if name not in self._pieces:
            self._pieces.append(name)
            self.code_bytes += code_bytes
            self.stack_bytes += stack_bytes

    def function(self, text: str) -> None:
        self._functions.append(text)

    def literal(self, value: float) -> str:
        """Of a real. What is not 0 stays so."""
        if abs(value) >= self._endless:
            return "-ENDLESS" if value < 0 else "ENDLESS"
        if np.isnan(value):
            return "(real)NAN"
        size = max(abs(value), float(np.finfo(self.real).tiny)) if value else 0.0
        return str(self.real.type(np.copysign(size, value))) + self._suffix

    def text(self) -> str:
        macros = "".join(f"#define {name} {value}\n" for name, value in self._macros.items())
        folder = files(__package__) / "pieces"
        basics, *others = ((folder / f"{name}.c").read_text(encoding="ascii") for name in self._pieces)
        reaches = "".join(f" && IS_IN_REACH({name})" for name in self._tables.values())
        tables = [*(spell() for spell in self._spellings), f"#define TABLES_ARE_IN_REACH (1{reaches})\n"]
        return "\n".join([macros, basics, *tables, *others, *self._functions])

    @property
    def _suffix(self) -> str:
        return "f" * (self.real == np.float32)

    def _spelled(self, name: str, array: np.ndarray, use: str) -> str:
        is_real = array.dtype.kind == "f"
        suffix = self._suffix * is_real
        cells = array.astype(str).tolist()
        lines = (
            f"{suffix}, ".join(cells[start : start + _PER_LINE]) for start in range(0, len(cells), _PER_LINE)
        )
        body = f"{suffix},\n    ".join(lines) + suffix
        kind = "real" if is_real else f"{array.dtype.name}_t"
        return f"/* For {use} */\nstatic const {kind} {name}[{len(cells)}] FLASH = {{\n    {body}\n}};\n"


def whole_type_of(least: int, most: int) -> str:
    """The narrowest that holds them."""
    for name in _WHOLE_TYPES:
        if np.iinfo(name).min <= least and most <= np.iinfo(name).max:
            return name
    raise ValueError(
        f"this policy holds a whole number of {max(-least, most):,}, and C is given only 32 bits"
    )


def unused_name(wanted: str, taken: Collection[str]) -> str:
    """That name, in ASCII and with a number if it needs one."""
    stem = re.sub(r"\W", "_", wanted, flags=re.ASCII).strip("_").lower() or "part"
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)
