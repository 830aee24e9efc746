"""The part of an interval that is really used, as coarse solutions show it.

Time steps set by its far ends would be much too short, and a search between its levels much too rough.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.methods.on_mesh.results import Solved
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.statement.interval import Interval
from torchrl_fe.statement.problem import Problem
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.errors import NotConverged

Pilot = Callable[[EquationTask, KuhnMesh], Solved]

_PILOT_VERTICES = 300
_PILOT_CELLS = (4, 32)  # at least and at most
_WIDE = 2.0  # times the top speed under the usual actions
_OUTER = 0.02  # of the vertices take an action beyond the usual ones, on either side
_ROOM = 4.0  # times the strongest action of a pilot is kept
_NARROWING = (0.1, 0.3)  # the share of an interval that one pilot leaves, at least and at most
_MOST_PILOTS = 8
_PILOT_DISCOUNT = 0.01  # in a crossing of the box at top speed, so that a pilot needs no set point


def narrowed(task: EquationTask, device: torch.device, backend: str, solve: Pilot) -> EquationTask:
    """Without the far ends of an interval that stands for no limit at all."""
    for _ in range(_MOST_PILOTS):
        equation = task.equation
        mesh = KuhnMesh(equation.domain, _pilot_cells(equation), device, backend)
        fastest = _speed_of_the_ends(equation, mesh, 1 / _NARROWING[0])
        if equation.interval is None or equation.interval.bounds is not None or not fastest:
            break
        discount = Discount.at_rate(max(equation.discount.rate, _PILOT_DISCOUNT * fastest))
        commands = _commands(
            task._replace(equation=dataclasses.replace(equation, discount=discount), is_average=False),
            mesh,
            solve,
        )
        if commands is None:
            break
        limits = equation.interval.limits
        centre = _least_push(equation.interval)
        shares = _ROOM * (commands - centre).abs().amax(0) / (limits - centre).abs().amax(0)
        shares = shares.clamp(min=_NARROWING[0]).where((shares > 0) & (shares < _NARROWING[1]), 1)
        if (shares == 1).all():
            break
        reach = shares * (limits - centre).abs().amax(0)
        interval = Interval(
            *limits.clamp(centre - reach, centre + reach).view(2, *equation.interval.low.shape)
        )
        task = task._replace(
            equation=dataclasses.replace(equation, actions=interval.levels, interval=interval)
        )
    return task


def with_usual_actions(task: EquationTask, mesh: KuhnMesh, solve: Pilot) -> EquationTask:
    """With those that the time steps should be chosen by."""
    equation = task.equation
    coarse = mesh.with_counts([_pilot_cells(equation)] * mesh.dimension, task.anchor)
    fastest = _speed_of_the_ends(equation, coarse, _WIDE) if 2 * coarse.size <= mesh.size + 1 else 0.0
    commands = _commands(task, coarse, solve) if fastest else None
    if equation.interval is None or commands is None:
        return task
    low, high = equation.interval.limits
    shares = (equation.actions.reshape(len(equation.actions), -1) - low) / (high - low)
    least, most = commands.quantile(commands.new_tensor([_OUTER, 1 - _OUTER]), dim=0)
    usual = torch.lerp(least, most, shares).view_as(equation.actions)
    return (
        task._replace(usual_actions=usual)
        if fastest > _WIDE * _top_speed(equation, usual, coarse) > 0
        else task
    )


def _pilot_cells(equation: Problem) -> int:
    count = 2 * round(_PILOT_VERTICES ** (1 / equation.domain.dimension) / 2)
    return min(max(count, _PILOT_CELLS[0]), _PILOT_CELLS[1])


def _least_push(interval: Interval) -> Tensor:
    return torch.zeros_like(interval.spacing).clamp(*interval.limits)


def _top_speed(equation: Problem, actions: Tensor, mesh: KuhnMesh) -> float:
    return float(Survey(equation, mesh.device).scales(mesh.cells, actions=actions).speeds.max())


def _speed_of_the_ends(equation: Problem, mesh: KuhnMesh, factor: float) -> float:
    """The top speed, if it is that many times the one under the least push, and otherwise 0."""
    if equation.interval is None:
        return 0.0
    fastest = _top_speed(equation, equation.actions, mesh)
    calm = _least_push(equation.interval).view_as(equation.actions[:1])
    return fastest if fastest > factor * _top_speed(equation, calm, mesh) else 0.0


def _commands(task: EquationTask, mesh: KuhnMesh, solve: Pilot) -> Tensor | None:
    """`[n, c]`, or None where the pilot fails. The real mesh may see what this one cannot, and will say so if not."""
    try:
        steering = solve(task, mesh).law.steering
    except (ValueError, NotConverged):
        return None
    assert steering is not None
    commands = steering.commands if steering.ended is None else steering.commands[:, ~steering.ended]
    return commands.flatten(0, 1).cpu() if commands.numel() else None
