"""How long, and in how many substeps, an action is followed on a mesh."""

import math
from typing import NamedTuple

import torch

from torchrl_fe.simulation.survey import Scales

STRIDE = 1.6  # the longer step, in sqrt(cells) cells at top speed
LONG_AND_SHORT = (1, 1 / 5)  # shares of it; hitting or missing can hang on when the action switches
FORGOTTEN = 40  # after this many time constants of the discount, what follows is below rounding


class TimeStep(NamedTuple):
    """How long an action is held, and in how many pieces that time is integrated."""

    dt: float
    substeps: int
    looks: int = 1  # for an end, in each substep

    def finest(self) -> "TimeStep":
        """With a substep for each look."""
        return TimeStep(self.dt, self.substeps * self.looks)


def longer_steps(scales: Scales, cells: list[int], pace: float, shares: tuple[float, ...]) -> list[float]:
    """Shares of the longer step, given the `pace` at which anything but the state changes.

    Holding an action costs about dt, and interpolating about width^2 / dt for each unit of time.
    """
    counts = torch.tensor(cells, dtype=torch.float64)
    per_time = max(float((scales.speeds * counts.sqrt()).max()) / STRIDE, pace * math.sqrt(min(cells)))
    dt = 1 / (per_time or scales.diffusion or 1.0)
    # Whole cells, so that a flow at constant speed lands on vertices and is not smeared.
    pitch = float((scales.speeds * counts * scales.steady).max())
    return [round(share * dt * pitch) / pitch if share * dt * pitch >= 1 else share * dt for share in shares]


def substeps_per_time(scales: Scales, cells: list[int], among_obstacles: bool) -> float:
    """Half a cell at a time where a thin obstacle could be jumped; else as far as the functions are linear."""
    cells_per_time = scales.speeds * torch.tensor(cells)
    if among_obstacles:
        return 2 * float(cells_per_time.norm())
    return float(cells_per_time.max()) / max(0.5, scales.smooth_cells)


def time_step(dt: float, looks_in_unit_time: float, most_looks: int = 1) -> TimeStep:
    """A step of `dt` with enough looks, of which up to `most_looks` fall in one substep."""
    looks = max(1, math.ceil(dt * looks_in_unit_time))
    substeps = math.ceil(looks / most_looks)
    return TimeStep(dt, substeps, math.ceil(looks / substeps))


def steps_in(horizon: float, dt: float) -> int:
    """The fewest equal steps of at most `dt` that fill a horizon."""
    return max(1, math.ceil(horizon / dt - 1e-9))
