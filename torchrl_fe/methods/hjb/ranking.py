"""The order of the actions at each vertex. A long step suits only the vertex itself, so Q's may not be the best."""

import dataclasses

import torch
from torch import Tensor

from torchrl_fe.bellman.policy_iteration import PolicyIteration, Stopping
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.methods.hjb.discretisation import Discretisation, scheme_of
from torchrl_fe.methods.hjb.obstacles import cautious_table
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.methods.on_mesh.infinite_horizon import InfiniteHorizon
from torchrl_fe.methods.on_mesh.results import Solved

# A vertex inside a goal wants to stay, which is wrong for a state just outside. So those outside get the say.
_DEFERENCE = 0.05
_SLIGHTLY = 1e-6
_IMPATIENCE = 1e-4  # for each step, which tells a way to the target from an equally valued delay


def ranked(
    task: EquationTask, discretisation: Discretisation, solution: InfiniteHorizon, stopping: Stopping
) -> Solved:
    """The law of a solution, for acting at any time. V is unchanged."""
    scheme, models, goals, one_cell, *_ = discretisation
    equation = task.equation
    if scheme.interval is not None:
        usual = task.usual_actions
        widths = None if usual is None else (usual.amax(0) - usual.amin(0)).flatten()
        return solution.solved(task.rest is not None or not equation.has_terminal_set, widths)
    solved = solution.solved()
    if task.allowed is not None or scheme.is_sampled:
        return solved
    table, values = solution.for_ranking()
    ranking = None
    if equation.has_terminal_set and len(models) > 1:
        ranking = cautious_table(models[-1], scheme.mesh, table, values)
    if ranking is None and not scheme.discount.rate and not equation.running_reward.is_given:
        ranking = table.changed(lambda rows, _: rows.map(lambda field: field[:, -1:].contiguous()))
    report = solved.report
    if ranking is not None:
        if not scheme.discount.rate:
            ranking = ranking.changed(lambda rows, _: rows.discounted(1 - _IMPATIENCE))
        second = PolicyIteration(ranking, stopping, values)
        second.run()
        scores = ranking.q_values(second.values)
        report = report | {"obstacle_sweeps": second.sweeps}
        if solution.error_bound is not None:
            report["error_bound"] = max(solution.error_bound, second.error.bound)
    elif one_cell is not None:
        scores = scheme_of(task, scheme.mesh, [one_cell]).table().q_values(values)
    else:
        return solved
    if goals is not None and goals.peaks is not None and goals.grid is scheme.mesh:
        scores[goals.peaks.flatten()] *= _DEFERENCE
    if goals is not None and goals.targets is not None and goals.grid is scheme.mesh:
        scores = _with_targets_like_their_neighbours(scores, goals.grid, goals.targets.flatten())
    law = dataclasses.replace(solved.law, q=_in_the_order_of(solved.law.q[0], scores)[None])
    return solved._replace(law=law, report=report)


def _with_targets_like_their_neighbours(scores: Tensor, mesh: KuhnMesh, is_a_target: Tensor) -> Tensor:
    """A state that rounding leaves just outside a target leans only on its vertices, where every action is as good."""
    losses = scores.amax(1, keepdim=True) - scores
    nearby = torch.stack([mesh.greatest_nearby(column.contiguous(), 1) for column in losses.T], 1)
    return (-_SLIGHTLY * nearby).where(is_a_target[:, None], scores)


def _in_the_order_of(q: Tensor, scores: Tensor) -> Tensor:
    return q.amax(1, keepdim=True) + (scores - scores.amax(1, keepdim=True)).to(q.dtype)
