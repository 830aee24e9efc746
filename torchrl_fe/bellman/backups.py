"""The two backups of a row: the expected return, and reach-avoid. Each is then the max over u of the min over d."""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.bellman.operators import Expectation, Operator
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.models.safety import REACHED
from torchrl_fe.simulation.limits import FAR, LEAST_CLEARANCE, OVERSHOOT

Column = Any  # a tensor, or a node of a graph

RULED_OUT = -FAR - 1  # the clearance of an action whose reward is -inf


def q_values_of(rows: Rows, values: Tensor, backend: str) -> Tensor:
    """The expected return of each row, by the tuned kernels."""
    q = torch.empty_like(rows.rewards, memory_format=torch.contiguous_format)
    kernels.select(backend, q.device).backup(rows.flat().one_choice_each(), values, q.view(-1))
    return q


class WorstCase(Operator):
    """The best choice by its expected return under the worst disturbance."""

    def __init__(self, rows: Rows, backend: str, size: int) -> None:
        self.size = size
        self.device = rows.rewards.device
        self._rows = rows
        self._backend = backend
        self._best_case = Expectation(rows, backend, size)

    def apply(self, values: Tensor, out: Tensor) -> None:
        q = self._rows.worst(q_values_of(self._rows, values, self._backend))
        torch.amax(q.flatten(1), 1, out=out[: len(q)])

    def contraction(self) -> float:
        return self._best_case.contraction()

    def signature(self) -> Tensor:
        return self._best_case.signature()


def reach_avoid(after: Column, notes: Any) -> Column:
    """max(the best reach on the way, min(the least clearance on the way, the value `after` the step))."""
    value = after + notes[OVERSHOOT] if OVERSHOOT in notes else after
    value = value.minimum(notes[LEAST_CLEARANCE]) if LEAST_CLEARANCE in notes else value
    return value.maximum(notes[REACHED]) if REACHED in notes else value


def reach_avoid_q_values(rows: Rows, following: Curved) -> Tensor:
    """`[node, action]`, for rows with one outcome that never ends."""
    assert rows.codes is not None
    return rows.worst(reach_avoid(following.at(rows.nodes, rows.codes)[..., 0], rows.notes))[:, 0]


def clearance_kept(after: Column, rewards: Column, notes: Any) -> Column:
    """Reach-avoid for a hard constraint, in cells. An action that is ruled out is worse than any other."""
    return reach_avoid(after, notes).clamp(min=-FAR).where(rewards > -math.inf, RULED_OUT)


def clearances_of(rows: Rows, following: Curved) -> Tensor:
    """`[node, action]`: the least on the way, or after the worst outcome that goes on."""
    assert rows.codes is not None
    after = following.at(rows.nodes, rows.codes).masked_fill_(rows.weights == 0, FAR).amin(-1)
    return rows.worst(clearance_kept(after, rows.rewards, rows.notes))[:, 0]
