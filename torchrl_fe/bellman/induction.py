"""Finite horizons: backward induction."""

from functools import partial

import torch
from torch import Tensor

from torchrl_fe.bellman.operators import Operator
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.monitoring import monitored
from torchrl_fe.support.pages import on_huge_pages


def solve_backwards(
    operator: Operator, layers: int, final: Tensor | None = None, max_sweeps: int | None = None
) -> Solution:
    """The values with 0, 1, ... `layers - 1` steps to go. Those at the end are `final`, or zero."""
    require_sweeps(layers - 1, max_sweeps)
    values = on_huge_pages(torch.empty(layers, operator.size, dtype=torch.float64, device=operator.device))
    values[0] = 0 if final is None else final

    def signature() -> Tensor:
        return torch.cat([operator.signature(), values[0, :, None]], 1)

    with monitored("Backward induction", signature) as (resumed, callback):
        known = 1
        if resumed is not None:
            saved = resumed.tensors["layers"][:layers]
            known = len(saved)
            values[:known] = saved
        for layer in range(known, layers):
            operator.apply(values[layer - 1], values[layer])
            callback(layer / layers, partial(_state, values[: layer + 1]))
    return Solution(values, layers - known, 0.0)


def require_sweeps(steps: int, max_sweeps: int | None) -> None:
    """Raise if a horizon takes more sweeps than are allowed."""
    if max_sweeps is not None and max_sweeps < steps:
        raise NotConverged(f"the horizon takes {steps} sweeps, but max_sweeps is {max_sweeps}; raise it")


def _state(layers: Tensor) -> Archive:
    return Archive("backward induction", {"layers": layers}, {})
