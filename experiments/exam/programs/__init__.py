"""Dynamic programs with independent answers, for `fe.solve_dp` under its default options.

Where the library chooses the cells, the detail says whether it claimed its accuracy or warned.
"""

from .continuous import bermudan_put, crra_savings, linear_quadratic, reorder_in_any_units, storage
from .finite import finite_mdp, shortest_path, worst_case_game

FAMILIES = (
    finite_mdp,
    shortest_path,
    worst_case_game,
    linear_quadratic,
    crra_savings,
    storage,
    bermudan_put,
    reorder_in_any_units,
)
