"""How the clearance and the target's function lie on a mesh, and how finely a path must be followed for them."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.safety import ReachAvoid
from torchrl_fe.simulation.limits import changes_over_a_cell
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem

_LIKE_UNITS = 3.0  # a target that changes more or less than this many times the clearance is rescaled
_SUBSTEP = 2.0  # cells
_SUBSTEP_IF_THIN = 0.5
_WATCHED_STATES = 256
_WATCHED_TIMES = 256


def _unit(function: Callable[..., Tensor] | None, mesh: KuhnMesh, times: list[float]) -> float:
    """The most that it changes over a cell at its zeros."""
    if function is None:
        return 0.0
    return max(float(changes_over_a_cell(partial(function, t=t), mesh).max()) for t in times)


def limit_units(problem: Problem, mesh: KuhnMesh, times: list[float]) -> list[float]:
    """Such that a cell of room to a "limit" face counts as much as a cell of the clearance, on every axis."""
    axes = [axis for axis, faces in enumerate(problem.domain.faces) if "limit" in faces]
    if not axes:
        return [1.0] * mesh.dimension
    widths = mesh.widest.tolist()
    unit = _unit(problem.clearance if problem.clearance.is_given else None, mesh, times) or widths[axes[0]]
    return [width / unit for width in widths]


def units(functions: ReachAvoid, mesh: KuhnMesh, times: list[float]) -> tuple[float, float]:
    """What the functions change over a cell, and the factor that makes the target's like the clearance."""
    problem = functions.problem
    of_clearance = _unit(functions.clearance if problem.has_limits else None, mesh, times)
    of_target = _unit(problem.target if problem.target.is_given else None, mesh, times)
    if of_clearance and of_target and abs(math.log(of_clearance / of_target)) > math.log(_LIKE_UNITS):
        return of_clearance, of_clearance / of_target
    return max(of_clearance, of_target) or 1.0, 1.0


def cells_per_substep(functions: ReachAvoid, mesh: KuhnMesh, times: list[float], unit: float) -> float:
    """Fewer where an obstacle is so thin that a path could step over it. It also checks the clearance's form."""
    if not functions.problem.has_limits:
        return _SUBSTEP
    is_thin = False
    for t in times:
        field = functions.clearance(mesh.states(), t)
        low, high = field.aminmax()
        if (
            low < high
            and min(mesh.resolution) > 4
            and ((field == low) | (field == high)).all()
            and mesh.domain.continuous
        ):
            raise ValueError(
                "clearance has only two values, which do not say where in a cell the edge lies; "
                "return a signed distance"
            )
        deepest = mesh.greatest_nearby(-field, 2)
        is_thin |= bool(((field < unit / 2) & (deepest == -field) & (deepest < unit) & (low < high)).any())
    return _SUBSTEP_IF_THIN if is_thin else _SUBSTEP


def pace_of_the_functions(functions: ReachAvoid, mesh: KuhnMesh, horizon: float | None, unit: float) -> float:
    """How many cells' worth they change in a unit of time, as when an obstacle moves."""
    if horizon is None or not (functions.problem.clearance.takes_time or functions.problem.target.takes_time):
        return 0.0
    survey = Survey(functions.problem, mesh.device)
    times = torch.linspace(0, horizon, _WATCHED_TIMES + 1, dtype=torch.float64)
    watched = survey.signals(
        lambda at: functions.own(at.x, at.t), Inputs(survey.states(_WATCHED_STATES)), times
    )
    return float(watched.diff(dim=0).nan_to_num(0, 0, 0).abs().max()) / unit * _WATCHED_TIMES / horizon
