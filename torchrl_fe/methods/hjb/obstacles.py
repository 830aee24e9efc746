"""Ranks actions so that paths leave a margin round obstacles.

The best path clears an obstacle by a hair, which a state between vertices then fails to. So the short rows are
solved again, each with the chance of a crash that it has from the states around its vertex. Changing the ranking
only next to obstacles would not do: the rest would lead back there, and stall.
"""

import dataclasses
import itertools

import torch
from torch import Tensor

from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.models.base import every_pair
from torchrl_fe.models.ode import EquationModel
from torchrl_fe.simulation.integrator import Integrator
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.support.progress import chunks

_CRASH = 0.05  # an end that pays this near the lowest value, as a share of their range, is an obstacle
_REACH = 0.75  # cells
_TRIALS_PER_CHUNK = 1 << 17
_AT_RISK = "at risk"


def cautious_table(model: EquationModel, mesh: Mesh, table: Table, values: Tensor) -> Table | None:
    """The table's short rows with their risks of a crash, or None if there are no obstacles."""
    lowest = values.min()
    crash = lowest + _CRASH * (values.max() - lowest)

    def with_risks(rows: Rows, vertices: slice) -> Rows:
        short = rows.map(lambda tensor: tensor[:, -1:].clone(memory_format=torch.contiguous_format))
        going_on = short.discounts() > 0
        near = ((~going_on).flatten(1).any(1) & going_on.flatten(1).any(1)).nonzero()[:, 0]
        risks = (
            short.for_each_row(_crash_risks(model, mesh, near + vertices.start, crash)[:, None])
            * going_on[near]
        )
        short.rewards[near] = torch.lerp(short.rewards[near], lowest, risks)
        short.weights[near] *= 1 - risks[..., None]
        at_risk = torch.zeros_like(going_on).index_put_((near,), risks > 0)
        return dataclasses.replace(short, notes={_AT_RISK: at_risk})

    cautious = table.changed(with_risks)
    return cautious if cautious.per_node(lambda rows: rows.notes[_AT_RISK]).any() else None


def _crash_risks(model: EquationModel, mesh: Mesh, vertices: Tensor, crash: Tensor) -> Tensor:
    """`[B, m]`: the share of states around each vertex that run into a terminal state paying below `crash`."""
    equation = model.problem
    m = len(equation.actions)
    axes = torch.eye(mesh.dimension, dtype=torch.float64)
    diagonals = (
        list(itertools.product((-1.0, 1.0), repeat=mesh.dimension)) if mesh.dimension in (2, 3) else []
    )
    offsets = torch.cat([axes, -axes, axes.new_tensor(diagonals).view(-1, mesh.dimension)]).to(mesh.device)
    offsets[:, mesh.domain.integer] = 0
    risks = offsets.new_empty(len(vertices), m)
    for part in chunks(
        "Looking around obstacles", len(vertices), _TRIALS_PER_CHUNK // (len(offsets) * m) + 1
    ):
        states = mesh.states(vertices[part])
        around = equation.domain.confined(states + _REACH * offsets[:, None] * mesh.widths_at(states))
        at = Inputs(*every_pair(around.flatten(0, 1), equation.actions))
        arrival, _ = Integrator(equation, bits=2).advance(at, model.time_step)
        crashed = equation.is_terminal(arrival.states) & (arrival.terminal_rewards < crash)
        risks[part] = (crashed & (arrival.durations > 0)).view(len(offsets), -1, m).double().mean(0)
    return risks
