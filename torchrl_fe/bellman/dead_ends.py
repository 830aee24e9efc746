"""Nodes at which every action is ruled out."""

import math

from torch import Tensor

from torchrl_fe.kernels.rows import Rows
from torchrl_fe.team import current_team

_AVERSION = 10


def close_dead_ends(rows: Rows, steps: int) -> Tensor:
    """End there, at a value far below any return, and say which of these rows those are.

    Minus infinity would be exact, but it spreads through every average that touches it.
    """
    dead, discounts = rows.rewards.amax(1) == -math.inf, rows.discounts()
    sizes = rows.rewards.abs().nan_to_num(posinf=0)
    team = current_team()
    if steps:  # low enough to outweigh all rewards even on the last step
        worst = (
            team.reduce(sizes.max(), "MAX")
            * steps
            / max(float(team.reduce(discounts.max(), "MAX")) ** steps, 1e-6)
        )
    else:
        worst = team.reduce((sizes / (1 - discounts)).max(), "MAX")
    rows.rewards[dead], rows.weights[dead] = -_AVERSION * (float(worst) or 1.0), 0
    return dead
