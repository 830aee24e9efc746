"""A scheme with no horizon, solved: with a discount or without, over listed actions or an interval."""

import dataclasses
from dataclasses import dataclass
from functools import partial
from typing import Self

from torch import Tensor

from torchrl_fe.bellman.fixed_point import solve_fixed_point
from torchrl_fe.bellman.search import ActionSearch
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.bellman.table import Table
from torchrl_fe.bellman.totals import first_price, solve_totals, totals_report
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.tables import Scheme, Solved, Task, build_checked_table, search_for, stationary


@dataclass(frozen=True)
class ForEver:
    """A table and its solution."""

    task: Task
    scheme: Scheme
    table: Table
    solution: Solution
    search: ActionSearch | None
    price: float | None = None  # of giving up, without a discount
    giving_up: Tensor | None = None

    @classmethod
    def solve(cls, task: Task, scheme: Scheme, settings: HjbSettings, start: Tensor | None) -> Self:
        table = build_checked_table(task, scheme)
        search = search_for(task, scheme)
        table = table if search is None else search.widened(table)
        price = (
            None if task.equation.discount.rate else first_price(table, max(scheme.mesh.resolution) ** 0.5)
        )

        limits = (settings.tol, settings.max_sweeps)
        if price is None:
            exactly = partial(solve_fixed_point, table.operator(), *limits)
            solution = exactly(start) if search is None else search.solve(table, start, exactly)
            return cls(task, scheme, table, solution, search)
        found = []

        def in_total(guess: Tensor | None = None) -> Solution:
            found.append(solve_totals(table, price, *limits))
            return found[-1].solution

        solution = in_total() if search is None else search.solve(table, None, in_total, -price)
        return cls(task, scheme, table, solution, search, *found[-1][1:])

    @property
    def values(self) -> Tensor:
        return self.solution.values[0]

    def solved(self) -> Solved:
        """It uses up the table."""
        law, report = stationary(self.task, self.scheme, self.table, self.solution, self.search)
        if self.price is None:
            return Solved(law, report)
        giving_up = self.giving_up
        report |= totals_report(self.solution, giving_up)
        return Solved(
            law if giving_up is None else dataclasses.replace(law, clearance=0.5 - giving_up[None]), report
        )
