"""The part of an interval that is really used. Time steps set by its far ends would be much too short."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.methods.hjb.tables import Solved, Task
from torchrl_fe.models.scales import measure_scales

_PILOT_VERTICES = 300
_FEWEST_CELLS = 4
_WIDE = 2.0  # times the top speed under the usual actions
_OUTER = 0.02  # of the vertices take an action beyond the usual ones, on either side


def with_usual_actions(task: Task, mesh: KuhnMesh, solve: Callable[[Task, KuhnMesh], Solved]) -> Task:
    """A coarse solution shows them, if the ends of the interval are what sets the top speed."""
    equation = task.equation
    count = max(_FEWEST_CELLS, min(32, 2 * round(_PILOT_VERTICES ** (1 / mesh.dimension) / 2)))
    if equation.interval is None or 4 * count**mesh.dimension > mesh.size:
        return task
    cells = [count] * mesh.dimension
    low, high = equation.interval.limits

    def top_speed(actions: Tensor) -> float:
        return float(
            measure_scales(dataclasses.replace(equation, actions=actions), cells, mesh.device).speeds.max()
        )

    def between(least: Tensor, most: Tensor) -> Tensor:
        shares = (equation.actions.reshape(len(equation.actions), -1) - low) / (high - low)
        return torch.lerp(least, most, shares).view_as(equation.actions)

    fastest = top_speed(equation.actions)
    least_push = torch.zeros_like(low).clamp(low, high)
    if fastest <= _WIDE * top_speed(between(least_push, least_push)[:1]):
        return task
    try:
        law = solve(task, KuhnMesh(mesh.domain, cells, mesh.device, mesh.backend, mesh.anchor)).law
    except ValueError:  # the real mesh may see what this one cannot, and will say so if not
        return task
    assert law.steering is not None
    commands = law.steering.commands.flatten(0, 1).cpu()
    usual = between(*commands.quantile(commands.new_tensor([_OUTER, 1 - _OUTER]), dim=0))
    return task._replace(usual_actions=usual) if fastest > _WIDE * top_speed(usual) > 0 else task
