"""Dynamic programming in a model of a log."""

from typing import Any, NamedTuple

from torch import Tensor

from torchrl_fe.bellman.fixed_point import solve_fixed_point
from torchrl_fe.bellman.induction import solve_backwards
from torchrl_fe.bellman.table import Table
from torchrl_fe.laws.voronoi import VoronoiLaw
from torchrl_fe.methods.vrl.nodes import LogModel
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.models.base import Model
from torchrl_fe.models.constraints import Constrained


class SolvedLog(NamedTuple):
    """A law, the table that it came from, and what the report says of both."""

    law: VoronoiLaw
    table: Table
    report: dict[str, Any]
    cells: Tensor | None = None  # the matrix V of Algorithm 1


def solve(task: LogTask, log_model: LogModel, model: Model, settings: VoronoiSettings) -> SolvedLog:
    """Give each node its rows in `model`, and find the values over the task's horizon, or for ever."""
    predictor, node_states, mixtures = log_model
    steps = task.timing.steps
    if task.allowed is not None:
        model = Constrained(model, task.allowed)
    table = Table.build([model], predictor.geometry, node_states, task.backend, mixtures)
    possible = table.per_node(lambda rows: rows.rewards.isfinite())
    report: dict[str, Any] = {"coverage": int(possible.count_nonzero()) / possible.numel()}
    if task.allowed is not None:
        is_dead = table.dead_ends()
        table = table.ending_at(is_dead, table.penalty_for_a_dead_end(steps))
        report["dead_ends"] = int(is_dead.sum())
    if steps:
        solution = solve_backwards(table.operator(), steps, max_sweeps=settings.max_sweeps)
    else:
        solution = solve_fixed_point(table.operator(), settings.tol, settings.max_sweeps)
    report |= {**table.footprint(), "sweeps": solution.sweeps, "error_bound": solution.error_bound}
    return SolvedLog(VoronoiLaw(predictor, solution.values, task.timing.horizon), table, report)
