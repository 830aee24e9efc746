"""Chooses how long, and in how many substeps, each action is followed."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.survey import survey
from torchrl_fe.geometry.mesh import Mesh

_NOISE_STRIDE = 0.7  # a jump by noise, in sqrt(cells) cells
_STRIDE = 1.6  # the longer step, in sqrt(cells) cells at top speed
TWO_HOLDS = (1, 1 / 5)  # a short one too, since hitting or missing can hang on when the action switches
FORGOTTEN = 40  # gamma**tau is then below rounding, so capping tau there changes nothing


class Hold(NamedTuple):
    dt: float
    substeps: int


class Scheme(NamedTuple):
    """How actions are followed. Each hold gives every vertex one row for each action.

    The longer step integrates the flow for a time `dt` that all vertices share. Scheme (3) of Munos (1996)
    freezes the velocity and reward rate at the vertex, and stops at the opposite face of the simplex or
    after `dt`.
    """

    frozen: bool
    holds: tuple[Hold, ...]
    steps: int = 0  # in the horizon, which needs every row to last exactly `dt`
    jump_checks: int = 1  # how often a jump by noise looks for the terminal set

    @property
    def code_type(self) -> torch.dtype:
        """32 bits place a point to 1e-8 of a cell; the published scheme is kept exact."""
        return torch.int64 if self.frozen else torch.int32


def choose_scheme(
    problem: ControlProblem,
    mesh: Mesh,
    frozen: bool,
    dt: float | None = None,
    horizon: float | None = None,
) -> Scheme:
    rate = -math.log(problem.gamma)
    if frozen and horizon is None:
        return Scheme(
            True, (Hold(dt or FORGOTTEN / rate, 1 if problem.is_terminal is None else 2 * mesh.dimension),)
        )
    found, cells = survey(problem, mesh.cells, mesh.device), torch.tensor(mesh.cells)
    cells_per_time = found.speeds * cells
    if frozen:  # no vertex may pass its simplex
        crossings = float(cells_per_time.topk(min(2, len(cells))).values.sum())
        durations = [1 / max(crossings, 1 / (dt or math.inf), 1e-300)]
    elif dt is None:
        pace = max(found.variation / 4, rate, 1 / (horizon or math.inf))
        durations = hold_times(
            found.speeds, found.steady, mesh.cells, pace, (1 / 3,) if horizon else TWO_HOLDS
        )
        durations = [mesh.hold_scale * time for time in durations]
        if found.diffusion > 0:  # noise smooths the values, so that one hold of about a cell's time is best
            durations = [min(durations[0], _NOISE_STRIDE**2 / (found.diffusion * max(mesh.cells)))]
    else:
        durations = [dt]
    if problem.allowed is not None and not frozen:
        # A hold that passes a constraint is ruled out, so one of a single cell must always be there.
        one_cell = min(durations[-1], 1 / max(float(cells_per_time.max()), 1e-300))
        durations = [one_cell] if horizon else [durations[0], one_cell]
    steps = 0
    if horizon is not None:
        steps = max(1, math.ceil(horizon / durations[0] - 1e-9))
        durations = [horizon / steps]
    # Half a cell at a time, or a thin obstacle would be jumped.
    per_time = 2 * float(cells_per_time.norm())
    if problem.is_terminal is None and problem.allowed is None:
        per_time = float(cells_per_time.max()) / max(0.5, found.smooth_cells)
    per_time = max(per_time, 0 if frozen else 4 * found.variation)
    holds = tuple(Hold(time, max(1, math.ceil(time * per_time))) for time in durations)
    return Scheme(
        frozen, holds, steps, math.ceil(2 * max(mesh.cells) * math.sqrt(found.diffusion * durations[0])) or 1
    )


def hold_times(
    speeds: Tensor, steady: Tensor, cells: list[int], pace: float, shares: tuple[float, ...]
) -> list[float]:
    """Shares of the longer step, given top speeds in box widths and the `pace` at which anything else changes.

    Holding an action costs about dt, and interpolating about width^2 / dt for each unit of time.
    """
    counts = torch.tensor(cells, dtype=torch.float64)
    dt = 1 / max(float((speeds * counts.sqrt()).max()) / _STRIDE, pace * math.sqrt(min(cells)))
    # Whole cells, so that a flow at constant speed lands on vertices and is not smeared.
    pitch = float((speeds * counts * steady).max())
    return [round(share * dt * pitch) / pitch if share * dt * pitch >= 1 else share * dt for share in shares]


def best_hold(q: Tensor, actions: int) -> Tensor:
    """From the Q of each row to that of each action."""
    return q if q.shape[-1] == actions else q.unflatten(-1, (-1, actions)).amax(-2)
