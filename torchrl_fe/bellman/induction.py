"""Finite horizons: backward induction (Fonteneau and Ernst 2010, equations 20 and 21)."""

import torch
from torch import Tensor

from torchrl_fe.bellman.table import Solution, Table
from torchrl_fe.progress import stage


def solve_backwards(table: Table, layers: int, final: Tensor | None = None) -> Solution:
    """The values with 0, 1, ... `layers - 1` steps to go. Those at the end are `final`, or zero."""
    values = torch.empty(layers, table.size, dtype=torch.float64, device=table.device)
    values[0, : table.node_count] = 0 if final is None else final
    table.mix(values[0])
    with stage("Backward induction") as reached:
        for layer in range(1, layers):
            table.backup(values[layer - 1], values[layer])
            reached(layer / layers)
    return Solution(values, layers - 1, 0.0)
