"""Finite horizons: backward induction (Fonteneau and Ernst 2010, equations 20 and 21)."""

import torch
from torch import Tensor

from torchrl_fe.bellman.table import Solution, Table
from torchrl_fe.progress import stage

_KIND = "checkpoint of backward induction"


def solve_backwards(table: Table, layers: int, final: Tensor | None = None) -> Solution:
    """The values with 0, 1, ... `layers - 1` steps to go. Those at the end are `final`, or zero."""
    values = torch.empty(layers, table.size, dtype=torch.float64, device=table.device)
    values[0, : table.node_count] = 0 if final is None else final
    table.mix(values[0])
    done = _resume(table, values)
    with stage("Backward induction") as reached:
        for layer in range(done, layers):
            table.backup(values[layer - 1], values[layer])
            table.team.keep(_KIND, lambda layer=layer: ({"values": values[: layer + 1]}, {}))  # type: ignore[misc]
            reached(layer / layers)
    return Solution(values, layers - done, 0.0, table.footprint())


def _resume(table: Table, values: Tensor) -> int:
    """How many layers are known. Saved ones count if this table gives their first and last steps too."""
    found = table.team.recall(_KIND)
    saved = values[:0] if found is None else found[0]["values"][: len(values)].to(table.device)
    if len(saved) < 2 or saved.shape[1] != table.size:
        return 1
    for before, after in ((values[0], saved[1]), (saved[-2], saved[-1])):
        table.backup(before, values[1])
        if not torch.allclose(values[1], after, rtol=1e-12, atol=0):
            return 1
    values[1 : len(saved)] = saved[1:]
    return len(saved)
