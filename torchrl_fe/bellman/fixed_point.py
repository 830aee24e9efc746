"""Infinite horizons: the discounted fixed point, with a proven bound on the error."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.anderson import MEMORY, Anderson
from torchrl_fe.bellman.table import Solution, Table
from torchrl_fe.progress import stage

RELATIVE_TOLERANCE = 1e-6
WORKING_VECTORS = 2 * MEMORY + 8
_KIND = "checkpoint of discounted values"
_ROUNDING = 2.0**-53
_PATIENCE = 2 * MEMORY  # rounds without a better bound, after which extrapolation starts afresh


class NotConverged(RuntimeError):
    """The solver could not prove that its values are within `tol` of the fixed point."""


def solve_fixed_point(
    table: Table, tol: float | None = None, max_sweeps: int | None = None, start: Tensor | None = None
) -> Solution:
    """Values within `tol` of the fixed point; by default, within 1e-6 of the largest |V|.

    A round is some sweeps and then one plain backup, whose change gives the bound. Rounds are extrapolated,
    which removes the slow error that a discount near 1 leaves. The bound does not rely on that. When it
    stops improving, the best values so far are restored and rounds get twice as long, so at worst this is
    value iteration.
    """
    beta = table.contraction()
    if beta >= 1:
        raise ValueError("some step is not discounted at all; use a smaller gamma, or give a horizon")
    values = torch.zeros(table.size, dtype=torch.float64, device=table.device) if start is None else start
    # Any start is safe. Smaller tables that lead up to the saved one must not overwrite it.
    saved = (table.team.recall(_KIND) or [{"values": values[:0]}])[0]["values"]
    values = saved.to(table.device) if len(saved) == table.size else values
    anderson, progress = Anderson(values), _Progress()
    pairs = (
        3 if table.device.type == "cpu" and table.team.size == 1 else 16
    )  # a round ends by waiting for the device
    best, best_bound, sweeps, idle = values, math.inf, 0, 0
    with stage("Solving for the values") as reached:
        while True:
            if max_sweeps is not None:
                pairs = min(pairs, (max_sweeps - sweeps - 1) // 2)
            relaxed, result = values.clone(), torch.empty_like(values)
            table.relax(relaxed, result, pairs)
            table.backup(relaxed, result)
            sweeps += 2 * pairs + 1
            change, size = torch.stack([relaxed.sub_(result).abs_().max(), result.abs().max()]).tolist()
            if not math.isfinite(change):
                raise NotConverged("the values overflowed; scale the rewards down")
            floor = _ROUNDING * size / (1 - beta)
            bound = beta / (1 - beta) * change + floor
            goal = RELATIVE_TOLERANCE * size if tol is None else tol
            if bound <= goal:
                return Solution(result[None], sweeps, bound, table.footprint())
            best, best_bound, idle = (
                (result, bound, 0) if bound < best_bound else (best, best_bound, idle + 1)
            )
            if bound <= 32 * floor and (floor > goal or idle >= _PATIENCE):
                raise NotConverged(
                    f"float64 cannot prove an error below {best_bound:.3g} for values of {size:.3g} at a "
                    f"discount of {beta:.12g} a step, but tol is {goal:.3g}; raise tol or lower gamma"
                )
            if max_sweeps is not None and sweeps >= max_sweeps:
                raise NotConverged(
                    f"after {sweeps} sweeps the error may still be {best_bound:.3g}, above tol = {goal:.3g}; "
                    "raise max_sweeps or tol"
                )
            if table.size >= len(saved):
                table.team.keep(_KIND, partial(_state, best))
            reached(progress.share(best_bound, goal))
            if idle >= _PATIENCE:
                anderson.forget()
                values, pairs, idle = best, 2 * pairs, 0
            else:
                values = anderson.extrapolate(values, result)


def _state(values: Tensor) -> tuple[dict[str, Tensor], dict[str, Any]]:
    return {"values": values}, {}


class _Progress:
    """The share of the digits between the first bound and the goal that has been gained."""

    first: float | None = None

    def share(self, bound: float, goal: float) -> float:
        self.first = self.first or bound
        return math.log(self.first / bound) / math.log(self.first / goal) if self.first > goal > 0 else 0.0
