"""Operators in which a disturbance answers each action."""

import torch
from torch import Tensor

from torchrl_fe.bellman.best_rows import q_values_of
from torchrl_fe.bellman.operators import Expectation, Operator
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.safety import REACHED
from torchrl_fe.simulation.limits import LEAST_CLEARANCE


class WorstCase(Operator):
    """The best choice by its mean outcome under the worst disturbance."""

    def __init__(self, rows: Rows, backend: str, size: int) -> None:
        self.size = size
        self.device = rows.rewards.device
        self._rows = rows
        self._backend = backend
        self._hopeful = Expectation(rows, backend, size)

    def apply(self, values: Tensor, out: Tensor) -> None:
        q = self._rows.worst(q_values_of(self._rows, values, self._backend))
        torch.amax(q.flatten(1), 1, out=out[: len(q)])

    def contraction(self) -> float:
        return self._hopeful.contraction()

    def signature(self) -> Tensor:
        return self._hopeful.signature()


def safety_q_values(rows: Rows, mesh: KuhnMesh, values: Tensor) -> Tensor:
    """`[node, action]`: min over d of max(reached, min(least clearance on the way, V at the end)).

    The rows' rewards are what V gains beyond an open face.
    """
    assert rows.codes is not None
    q = Curved(mesh, values).at(rows.nodes, rows.codes)[..., 0].add_(rows.rewards)
    if LEAST_CLEARANCE in rows.notes:
        torch.minimum(q, rows.notes[LEAST_CLEARANCE], out=q)
    if REACHED in rows.notes:
        torch.maximum(q, rows.notes[REACHED], out=q)
    return rows.worst(q)[:, 0]


def rows_of_action(rows: Rows, action: int) -> Rows:
    """Those of one action, under each disturbance."""
    own = slice(action * rows.disturbances, (action + 1) * rows.disturbances)
    return rows.map(lambda field: field[:, :, own])
