"""How the clearance and the target's function lie on a mesh, and how finely a path must be followed for them."""

import logging
import math

import torch

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.limits import changes_over_a_cell
from torchrl_fe.models.safety import SafetyModel
from torchrl_fe.models.user_functions import UserFunction, clearance_function
from torchrl_fe.problems.safety import SafetyProblem

_LIKE_UNITS = 3.0  # a target that changes more or less than this many times the clearance is rescaled
_UNLIKE_PARTS = 8.0
_SUBSTEP = 2.0  # cells
_SUBSTEP_IF_THIN = 0.5
_WATCHED_STATES = 256
_WATCHED_TIMES = 256
_log = logging.getLogger("torchrl_fe")


def _unit(function: UserFunction, mesh: KuhnMesh, times: list[float]) -> float:
    """The most that it changes over a cell at its zeros."""
    if function.function is None:
        return 0.0
    return max(float(changes_over_a_cell(function.at(t), mesh).max()) for t in times)


def limit_units(problem: SafetyProblem, mesh: KuhnMesh, times: list[float]) -> list[float]:
    """Such that a cell of room to a "limit" face counts as much as a cell of the clearance, on every axis."""
    axes = [axis for axis, faces in enumerate(problem.domain.faces) if "limit" in faces]
    if not axes:
        return [1.0] * mesh.dimension
    widths = mesh.widths.tolist()
    unit = _unit(clearance_function("clearance", problem.clearance), mesh, times) or widths[axes[0]]
    return [width / unit for width in widths]


def units(model: SafetyModel, mesh: KuhnMesh, times: list[float]) -> tuple[float, float]:
    """What the functions change over a cell, and the factor that makes the target's like the clearance."""
    of_clearance = _unit(model.clearance, mesh, times)
    of_target = _unit(model.target, mesh, times)
    if of_clearance and of_target and abs(math.log(of_clearance / of_target)) > math.log(_LIKE_UNITS):
        return of_clearance, of_clearance / of_target
    return max(of_clearance, of_target) or 1.0, 1.0


def cells_per_substep(model: SafetyModel, mesh: KuhnMesh, times: list[float], unit: float) -> float:
    """Fewer where an obstacle is so thin that a path could step over it. It also checks the clearance's form."""
    if model.clearance.function is None:
        return _SUBSTEP
    is_thin = False
    for t in times:
        field = model.clearance.at(t)(mesh.states())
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
        slopes = (mesh.greatest_nearby(field, 1) + mesh.greatest_nearby(-field, 1))[
            (field < 0) & (field > -unit)
        ]
        if t == 0 and len(slopes) and _UNLIKE_PARTS * slopes.sort().values[len(slopes) // 10] < 2 * unit:
            _log.warning(
                "Parts of the clearance change far more over a cell than others, so the margin is too wide for "
                "those. Divide each part by its own scale, or even out the cells"
            )
    return _SUBSTEP_IF_THIN if is_thin else _SUBSTEP


def pace_of_the_functions(model: SafetyModel, mesh: KuhnMesh, horizon: float | None, unit: float) -> float:
    """How many cells' worth they change in a unit of time, as when an obstacle moves."""
    if horizon is None or not (model.clearance.takes_time or model.target.takes_time):
        return 0.0
    states = mesh.domain.sample(_WATCHED_STATES, torch.Generator().manual_seed(0)).to(mesh.device)
    watched = torch.stack(
        [model.own(states, horizon * n / _WATCHED_TIMES) for n in range(_WATCHED_TIMES + 1)]
    )
    return float(watched.diff(dim=0).nan_to_num(0, 0, 0).abs().max()) / unit * _WATCHED_TIMES / horizon
