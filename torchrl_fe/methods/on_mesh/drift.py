"""How slowly a set may still shrink, and yet be taken to last for ever."""

import dataclasses
import math

import torch
from torch import Tensor

from torchrl_fe.bellman.backups import q_values_of
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.kuhn import KuhnMesh

_CROSSINGS = 100  # of the box along its slowest axis
_SPARE = 0.4  # cells, that so many may wear away
_STILL = 1e-12  # cells in a step; less is rounding


def harmless_loss(mesh: KuhnMesh, table: Table) -> float:
    """In cells for each step. A drift loses more however slow it is, since its own axis is then the slow one."""
    places = mesh.in_cells(mesh.states())
    steps = 1.0
    for axis in mesh.domain.continuous:
        largest = _largest_move(table, places[:, axis].contiguous())
        if largest > _STILL * mesh.cells[axis]:
            steps = max(steps, mesh.cells[axis] / largest)
    return _SPARE / (_CROSSINGS * steps)


def _largest_move(table: Table, places: Tensor) -> float:
    def moves(rows: Rows, nodes: slice) -> Tensor:
        going_on = rows.discounts()
        arrivals = (q_values_of(_unpaid(rows), places, table.backend) / going_on).where(
            going_on > 0, math.nan
        )
        return (arrivals - places[nodes, None, None]).nan_to_num(0).abs().max()

    own = torch.stack([moves(rows, nodes) for nodes, rows in table.parts()]).max()
    return float(table.ranks.reduce(own, "MAX"))


def _unpaid(rows: Rows) -> Rows:
    return dataclasses.replace(rows, rewards=torch.zeros_like(rows.rewards))
