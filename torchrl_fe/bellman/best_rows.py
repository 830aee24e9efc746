"""Howard's method: where there are many actions, most sweeps read only each node's best row."""

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.bellman.operators import Expectation, Operator
from torchrl_fe.bellman.rows import Axis, Rows

MANY_CHOICES = 16  # with fewer, plain sweeps are as fast
_NODES_PER_CHUNK = 1 << 14


def q_values_of(rows: Rows, values: Tensor, backend: str, out: Tensor | None = None) -> Tensor:
    """`[node, time step, action]`, by the tuned kernels."""
    q = torch.empty_like(rows.rewards) if out is None else out
    kernels.select(backend, q.device).backup(rows.flat().one_choice_each(), values, q.view(-1))
    return q


def one_row_each(rows: Rows, choices: Tensor) -> Rows:
    """Of each node, the row with that number among all its time steps and actions."""
    each = torch.arange(len(rows), device=choices.device)
    plain = Rows(rows.rewards, rows.nodes, rows.weights, rows.codes, rows.moves)
    return plain.map(lambda field: field.flatten(Axis.TIME_STEP, Axis.ACTION)[each, choices][:, None, None])


class BestRows(Operator):
    """`apply` is the whole backup, and notes the best rows. `between_backups` then follows only those."""

    def __init__(self, rows: Rows, backend: str, size: int) -> None:
        self.size = size
        self.device = rows.rewards.device
        self._rows = rows
        self._backend = backend
        self._whole = Expectation(rows, backend, size)
        self._choices = torch.zeros(len(rows), dtype=torch.long, device=self.device)
        self._best: Operator | None = None

    def apply(self, values: Tensor, out: Tensor) -> None:
        for start in range(0, len(self._rows), _NODES_PER_CHUNK):
            nodes = slice(start, min(start + _NODES_PER_CHUNK, len(self._rows)))
            q = q_values_of(self._rows.part(nodes), values, self._backend)
            torch.max(q.flatten(1), 1, out=(out[nodes], self._choices[nodes]))
        self._best = Expectation(one_row_each(self._rows, self._choices), self._backend, self.size)

    def between_backups(self, values: Tensor, spare: Tensor) -> Operator:
        if self._best is None:
            self.apply(values, spare)
        assert self._best is not None
        return self._best

    def contraction(self) -> float:
        return self._whole.contraction()

    def signature(self) -> Tensor:
        return self._whole.signature()
