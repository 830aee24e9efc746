"""The one Bellman engine.

Every method reduces its problem to N nodes and m actions, and gives each pair a row

    Q(i, a) = reward + discount * (a weighted average of V).

The backup T sets V(i) to the largest Q(i, a). If beta is the largest discount, T shrinks distances in the
sup norm by beta, so ||TV - V*|| <= beta / (1 - beta) ||TV - V||.
"""

from torchrl_fe.bellman.dead_ends import close_dead_ends
from torchrl_fe.bellman.fixed_point import NotConverged, solve_fixed_point
from torchrl_fe.bellman.induction import solve_backwards
from torchrl_fe.bellman.table import Mixtures, Solution, Table

__all__ = [
    "Mixtures",
    "NotConverged",
    "Solution",
    "Table",
    "close_dead_ends",
    "solve_backwards",
    "solve_fixed_point",
]
