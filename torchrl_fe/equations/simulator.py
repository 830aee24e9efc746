"""A problem as a step function."""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.checks import as_count, as_floats, as_number, as_states
from torchrl_fe.equations.diffusion import wander
from torchrl_fe.equations.integration import RUNGE_KUTTA_4, advance
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.survey import survey
from torchrl_fe.inputs.steps import Step
from torchrl_fe.team import current_team

_SURVEY_CELLS = 64
_SUBSTEPS_PER_BOX = 32
_SUBSTEPS_PER_BOX_AMONG_OBSTACLES = 512


class Simulator:
    """Fourth-order Runge-Kutta. A step that ends early says how long it took, so returns discount rightly.

    By default a substep crosses at most 1/32 of the box, or 1/512 if there is a terminal set to jump over.
    """

    def __init__(
        self, problem: ControlProblem, dt: float, substeps: int | None = None, seed: int = 0
    ) -> None:
        self.problem, self.dt = problem, as_number("dt", dt)
        self.seed = as_count("seed", seed, least=0)
        self._generator: torch.Generator | None = None
        self.substeps = None if substeps is None else as_count("substeps", substeps)

    def __call__(self, x: Any, u: Any, dt: Tensor | None = None) -> Step:
        """`dt` gives each state a duration of its own, up to the simulator's."""
        problem = self.problem
        states, batch = as_states("x", x, problem.domain.dimension, None)
        actions, shape = as_floats("u", u, states.device), problem.actions.shape[1:]
        if actions.shape != batch + shape:
            raise ValueError(f"u has shape {list(actions.shape)}; these states need {list(batch + shape)}")
        if self.substeps is None:  # not before now, since the functions may hold tensors on this device
            self.substeps = self._choose_substeps(states.device)
        actions = actions.reshape(len(states), *shape)
        durations = self.dt if dt is None else dt
        if problem.noise is None:
            arrival = advance(problem, states, actions, durations, self.substeps, RUNGE_KUTTA_4, 1.0)
        else:
            seed = self.seed + (current_team().rank << 20)  # or every rank would draw the same paths
            self._generator = self._generator or torch.Generator(states.device).manual_seed(seed)
            arrival = wander(problem, states, actions, durations, self.substeps, self._generator)
        fields = arrival.states, arrival.rewards, arrival.ended, arrival.durations, arrival.prizes
        return Step(*(field.reshape(batch + field.shape[1:]).contiguous() for field in fields))

    def _choose_substeps(self, device: torch.device) -> int:
        found = survey(self.problem, [_SURVEY_CELLS] * self.problem.domain.dimension, device)
        per_box: float = (
            _SUBSTEPS_PER_BOX if self.problem.is_terminal is None else _SUBSTEPS_PER_BOX_AMONG_OBSTACLES
        )
        per_box = max(per_box, min(_SURVEY_CELLS / found.smooth_cells, _SUBSTEPS_PER_BOX_AMONG_OBSTACLES))
        return max(
            1,
            math.ceil(
                self.dt
                * max(
                    per_box * float(found.speeds.max()),
                    8 * found.variation,
                    _SUBSTEPS_PER_BOX**2 * found.diffusion,
                )
            ),
        )
