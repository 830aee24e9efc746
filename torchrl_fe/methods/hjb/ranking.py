"""The order of the actions at each vertex. A long step suits only the vertex itself, so Q's may not be the best."""

import dataclasses
from typing import Any

from torch import Tensor

from torchrl_fe.bellman.fixed_point import solve_fixed_point
from torchrl_fe.bellman.table import Table
from torchrl_fe.methods.hjb.for_ever import ForEver
from torchrl_fe.methods.hjb.obstacles import cautious_table
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.tables import Solved, wrapped_models

# A vertex inside a goal wants to stay, which is wrong for a state just outside. So those outside get the say.
_DEFERENCE = 0.05
_IMPATIENCE = 1e-4  # for each step, which tells a way to the target from an equally valued delay


def ranked(problem: ForEver, settings: HjbSettings) -> Solved:
    """The law of a solved problem. V is unchanged."""
    task = problem.task
    scheme = problem.scheme
    values = problem.values
    if problem.search is not None or task.allowed is not None:
        return problem.solved()
    ranking = None
    if task.equation.has_terminal_set and len(scheme.models) > 1:
        ranking = cautious_table(scheme, problem.table, values)
    is_indifferent = problem.price is not None and not task.equation.running_reward.is_given
    if ranking is None and is_indifferent:
        ranking = problem.table.changed(lambda rows, _: rows.map(lambda field: field[:, -1:].contiguous()))
    report: dict[str, Any] = {}
    if ranking is not None:
        if problem.price is not None:
            ranking = ranking.changed(
                lambda rows, _: dataclasses.replace(rows, weights=(1 - _IMPATIENCE) * rows.weights)
            )
        second = solve_fixed_point(ranking.operator(), settings.tol, settings.max_sweeps, values)
        scores = ranking.q_values(second.values[0])
        report = {"obstacle_sweeps": second.sweeps}
        if problem.solution.error_bound is not None:
            report["error_bound"] = max(problem.solution.error_bound, second.error_bound or 0.0)
    elif scheme.one_cell is not None:
        models = wrapped_models(task, scheme._replace(models=[scheme.one_cell]))
        scores = Table.build(models, scheme.mesh, scheme.mesh, scheme.mesh.backend).q_values(
            values, last_use=True
        )
    else:
        return problem.solved()
    goals = scheme.goals
    if goals is not None and goals.peaks is not None and goals.grid is scheme.mesh:
        scores[goals.peaks.flatten()] *= _DEFERENCE
    law, solved = problem.solved()
    return Solved(dataclasses.replace(law, q=_in_the_order_of(law.q[0], scores)[None]), solved | report)


def _in_the_order_of(q: Tensor, scores: Tensor) -> Tensor:
    return q.amax(1, keepdim=True) + (scores - scores.amax(1, keepdim=True))
