"""From the models of an equation to a scheme, and from that to a law. Both methods go through these."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.methods.hjb.goals import Goals
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.methods.hjb.visibility import (
    LineOfSight,
    cells_near_ends,
    require_visible_rewards,
    require_visible_targets,
)
from torchrl_fe.methods.on_mesh.results import Solved
from torchrl_fe.methods.on_mesh.scheme import Rests, Scheme
from torchrl_fe.models.base import Model
from torchrl_fe.models.constraints import Constrained
from torchrl_fe.models.ode import EquationModel
from torchrl_fe.simulation.limits import TOUCHING, Limits
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.statement.actions import places_in


class Discretisation(NamedTuple):
    """A scheme, with the bare models behind it and the goals that it was made for."""

    scheme: Scheme
    models: Sequence[EquationModel]
    goals: Goals | None = None
    one_cell: EquationModel | None = None  # the short step beside a goal
    needs_every_step: bool = True  # if not, the shorter one must earn its place
    control_period: float | None = None  # for the report, wherever limits or disturbances are stated

    def with_the_longest_step(self) -> "Discretisation":
        return self._replace(scheme=self.scheme.with_the_longest_step(), models=self.models[:1])


def scheme_of(task: EquationTask, mesh: Mesh, models: Sequence[EquationModel], **fields: Any) -> Scheme:
    """With the obstacles, the constraints and the set points of the task."""
    equation = task.equation
    wrapped: list[Model] = list(models)
    if equation.has_terminal_set:
        near_ends = cells_near_ends(equation, mesh)
        wrapped = [LineOfSight(model, mesh, near_ends) for model in models]
    if task.allowed is not None:
        # The shortest step is never stopped on the way, so that an allowed action always has a row.
        wrapped = [Constrained(model, task.allowed, on_the_way=model is not wrapped[-1]) for model in wrapped]
    rests = None if fields.get("steps") or task.is_average else _rests(task, mesh, fields.get("limits"))
    is_timed = bool(task.timed_functions)
    dt = models[0].time_step.dt
    fields["is_average"] = task.is_average
    fields["substeps"] = models[0].time_step.finest().substeps
    return Scheme(
        mesh, wrapped, equation.discount, equation.interval, dt, is_timed=is_timed, rests=rests, **fields
    )


def _rests(task: EquationTask, mesh: Mesh, limits: Limits | None) -> Rests | None:
    on_set_points = _on_set_points(task, mesh, limits)
    if task.regulator is None:
        return on_set_points
    assert isinstance(mesh, KuhnMesh)
    led = task.regulator.rests(mesh)
    if on_set_points is None:
        return led
    is_new = ~torch.isin(led.vertices, on_set_points.vertices)
    held = on_set_points._replace(actions=on_set_points.actions.view(len(on_set_points.values), -1))
    vertices, actions, values = (
        torch.cat([own, more[is_new]]) for own, more in zip(held[:3], led[:3], strict=True)
    )
    return Rests(vertices, actions, values, stays=False)


def _on_set_points(task: EquationTask, mesh: Mesh, limits: Limits | None) -> Rests | None:
    rest = task.rest
    if rest is None:
        return None
    equation = task.equation
    corners, weights = mesh.corners(rest.states)
    vertices = corners.gather(1, weights.argmax(1, keepdim=True))[:, 0]
    states = mesh.states(vertices)
    # The vertex nearest to a point on the edge of a goal may lie outside it.
    counts = equation.running_reward(states, rest.actions) >= rest.rate - rest.leeway
    counts[0] = True
    if limits is not None:
        counts &= limits.at(states, 0.0) >= TOUCHING
    if task.allowed is not None:
        columns = places_in(equation.actions.to(mesh.device), rest.actions)
        counts &= task.allowed(states).gather(1, columns[:, None])[:, 0]
    values = torch.full_like(states[:, 0], rest.rate / (equation.discount.rate or 1.0))
    return Rests(vertices[counts], rest.actions[counts], values[counts]) if counts.any() else None


def checked_table(task: EquationTask, discretisation: Discretisation) -> Table:
    """That of the last step before any horizon, unless the mesh misses a target or the solve cannot fit in memory."""
    scheme = discretisation.scheme
    scheme.require_room()
    table = scheme.table(max(scheme.steps - 1, 0) * scheme.dt)
    if not scheme.is_timed:
        if discretisation.goals is not None:
            require_visible_rewards(task.equation, discretisation.goals)
        require_visible_targets(discretisation.models[0], scheme.mesh, table, task.final_reward.is_given)
    return table


def completed(task: EquationTask, discretisation: Discretisation, solved: Solved) -> Solved:
    """With what the law and the report need to know of the equation and its time steps."""
    scheme = discretisation.scheme
    equation = task.equation
    period = discretisation.control_period
    law = dataclasses.replace(solved.law, dt=scheme.dt, control_period=period if scheme.is_sampled else None)
    if law.steering is not None:
        ended = equation.is_terminal(scheme.mesh.states()) if equation.has_terminal_set else None
        periods = Survey(equation, scheme.mesh.device).action_periods()
        if not scheme.is_sampled:  # a sampled law's commands must be the very ones whose clearance was found
            periods = periods if law.bounds is None else torch.zeros_like(periods)
            law = dataclasses.replace(law, steering=law.steering._replace(periods=periods, ended=ended))
    report = {
        "dt": scheme.dt,
        **({} if period is None else {"control_period": period}),
        "time_steps": len(scheme.models),
        "substeps": scheme.substeps,
        "coverage": 1.0,
    }
    return solved._replace(law=law, report=report | solved.report)
