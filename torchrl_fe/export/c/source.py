"""A C file in the making, which keeps count of the flash and the stack that it needs."""

from collections.abc import Callable, Iterable
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
from torch import Tensor

LARGEST = 1e30  # well inside float32, so that a few can be added
_MOST_ENTRIES = 2**31 - 1
_PER_LINE = 8


class Source:
    """`real` is float or double. Tables are spelled out only by `text`, so their size is cheap to learn."""

    def __init__(self, precision: str) -> None:
        self.real = np.dtype(precision)
        self.table_bytes = 0
        self.local_bytes = 0
        self.constants: dict[str, Any] = {}
        self._parts: list[str | Callable[[], str]] = []
        self._pieces: set[str] = set()

    def define(self, **constants: Any) -> None:
        """Macros: whole numbers and flags, reals, or code."""
        self.constants |= constants

    def table(self, name: str, values: Any, kind: str = "real") -> None:
        """A flat `const` array. `kind` is "real", or a NumPy type of whole numbers."""
        array = np.asarray(values.cpu() if isinstance(values, Tensor) else values).ravel()
        if len(array) > _MOST_ENTRIES:
            raise ValueError(f"a table of {len(array):,} numbers is too large for C; give max_bytes")
        array = (
            array.astype(float).clip(-LARGEST, LARGEST).astype(self.real)
            if kind == "real"
            else array.astype(kind)
        )
        self.table_bytes += array.nbytes
        self._parts.append(partial(self._spelled, name, array, kind))

    def structs(self, kind: str, name: str, rows: Iterable[Iterable[Any]]) -> None:
        """An array of them, or just one if `name` has no brackets."""
        spelled = [[self.literal(field) for field in row] for row in rows]
        self.table_bytes += 8 * sum(map(len, spelled))
        body = ",\n    ".join("{" + ", ".join(row) + "}" for row in spelled)
        body = f"{{\n    {body}\n}}" if name.endswith("]") else body
        self._parts.append(f"static const struct {kind} {name} = {body};\n")

    def piece(self, name: str, local_numbers: int = 0) -> None:
        """Code, once. `local_numbers` is how many its arrays hold."""
        if name not in self._pieces:
            self._pieces.add(name)
            self.local_bytes += local_numbers * self.real.itemsize
            self._parts.append((files(__package__) / "pieces" / f"{name}.c").read_text(encoding="ascii"))

    def literal(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, float):
            return str(self.real.type(min(max(value, -LARGEST), LARGEST))) + self._suffix
        return str(int(value))

    def text(self) -> str:
        literals = {name: self.literal(value) for name, value in self.constants.items()}
        macros = "".join(
            f"#define {name} {f'({text})' if text[0] == '-' else text}\n" for name, text in literals.items()
        )
        return "\n".join([macros, *(part if isinstance(part, str) else part() for part in self._parts)])

    @property
    def _suffix(self) -> str:
        return "f" * (self.real == np.float32)

    def _spelled(self, name: str, array: np.ndarray, kind: str) -> str:
        suffix = self._suffix * (kind == "real")
        cells = array.astype(str).tolist()
        lines = (
            f"{suffix}, ".join(cells[start : start + _PER_LINE]) for start in range(0, len(cells), _PER_LINE)
        )
        body = f"{suffix},\n    ".join(lines) + suffix
        return f"static const {kind}{'_t' * (kind != 'real')} {name}[{len(cells)}] = {{\n    {body}\n}};\n"


def periods_or_zeros(periods: Iterable[float]) -> np.ndarray:
    """The pieces write 0 for an axis that does not wrap."""
    return np.nan_to_num(np.array(list(periods), float), posinf=0)
