"""A traced function as plain data, which a file can hold. Running it runs none of the code that it came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.graph.operations import OPERATIONS
from torchrl_fe.graph.tracing import Trace

_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclass(frozen=True)
class StoredFunction:
    """From some real columns to others. Its values are numbered: first the inputs, and then the instructions.

    Attributes:
        instructions: each is `[operation, [the numbers of its operands], detail]`. The detail is the value of a
            "constant", or the place in `tables` that a "load" reads.
        results: the number of each.
    """

    input_count: int
    instructions: list[Any]
    results: list[int]
    tables: Sequence[Tensor]

    @classmethod
    def of(cls, trace: Trace, device: torch.device) -> Self:
        recipe = trace.recipe
        inputs = [number for part in recipe.arguments for number in part.numbers]
        places = {number: place for place, number in enumerate(inputs)}
        instructions = []
        of_bits = {}
        needed = {number for part in recipe.results for number in part.numbers}
        for number, _, operands, _ in reversed(recipe.instructions):
            needed.update(operands if number in needed else ())
        for number, op, operands, detail in (each for each in recipe.instructions if each.number in needed):
            if op == "bits":
                of_bits[number] = operands[0]
            elif op == "lt":  # a test of the sign, which needs no bits but for -0
                operands = tuple(of_bits.get(each, each) for each in operands)
            instructions.append(
                ["constant" if op == "setting" else op, [places[each] for each in operands], detail]
            )
            places[number] = len(places)
        results = [places[number] for part in recipe.results for number in part.numbers]
        return cls(
            len(inputs), instructions, results, [table.to(device, copy=True) for table in trace.tables]
        )

    @classmethod
    def from_settings(cls, settings: Any, tables: Sequence[Tensor], device: torch.device) -> Self:
        """Checked, since a file may hold anything."""
        try:
            stored = cls(settings["inputs"], settings["instructions"], settings["results"], tables)
            for number, (_, operands, _) in enumerate(stored.instructions, stored.input_count):
                if not all(0 <= operand < number for operand in operands):
                    raise ValueError(f"instruction {number} reads a later one")
            stored(torch.zeros(1, stored.input_count, dtype=torch.float64, device=device))
        except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"the policy holds a function that is damaged ({error!r:.100})") from None
        return stored

    def settings(self) -> dict[str, Any]:
        """All of it but the tables, as JSON can hold it."""
        return {"inputs": self.input_count, "instructions": self.instructions, "results": self.results}

    def __call__(self, inputs: Tensor) -> Tensor:
        """`[B, results]`, from `[B, inputs]`."""
        values = list(inputs.unbind(1))
        for op, numbers, detail in self.instructions:
            operands = [values[number] for number in numbers]
            if op == "constant":
                values.append(inputs.new_full((), detail, dtype=_TYPES[type(detail)]))
            elif op == "load":
                table = self.tables[detail]
                entries = table.take(operands[0].clamp(0, len(table) - 1))
                values.append(entries.double() if table.is_floating_point() else entries)
            else:
                values.append(OPERATIONS[op].eager(*operands))
        return torch.stack([values[number].double().expand(inputs.shape[0]) for number in self.results], 1)
