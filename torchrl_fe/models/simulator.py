"""An equation as a step function."""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.models.flows import Equation
from torchrl_fe.models.integration import RUNGE_KUTTA_4, Integrator
from torchrl_fe.models.scales import measure_scales
from torchrl_fe.models.sde import sample_paths
from torchrl_fe.models.steps import Step
from torchrl_fe.support.checks import as_count, as_floats, as_number, as_states
from torchrl_fe.support.ranks import current_ranks

_MEASURED_CELLS = 64
_SUBSTEPS_PER_BOX = 32
_SUBSTEPS_PER_BOX_AMONG_OBSTACLES = 512


class Simulator:
    """Fourth-order Runge-Kutta. A step that ends early says how long it took, so returns discount rightly.

    By default a substep crosses at most 1/32 of the box, or 1/512 if there is a terminal set to jump over.
    """

    def __init__(self, equation: Equation, dt: float, substeps: int | None = None, seed: int = 0) -> None:
        self.equation = equation
        self.dt = as_number("dt", dt)
        self.seed = as_count("seed", seed, least=0)
        self.substeps = None if substeps is None else as_count("substeps", substeps)
        self._generator: torch.Generator | None = None

    def __call__(self, x: Any, u: Any, dt: Tensor | None = None) -> Step:
        """`dt` gives each state a duration of its own, up to the simulator's."""
        equation = self.equation
        states, batch = as_states("x", x, equation.domain.dimension, None)
        actions = as_floats("u", u, states.device)
        shape = equation.actions.shape[1:]
        if actions.shape != batch + shape:
            raise ValueError(f"u has shape {list(actions.shape)}; these states need {list(batch + shape)}")
        if self.substeps is None:  # not before now, since the functions may hold tensors on this device
            self.substeps = self._choose_substeps(states.device)
        held = (states, actions.reshape(len(states), *shape), self.dt if dt is None else dt, self.substeps)
        if equation.has_noise:
            seed = self.seed + (current_ranks.get().rank << 20)  # or every rank would draw the same paths
            self._generator = self._generator or torch.Generator(states.device).manual_seed(seed)
            arrival = sample_paths(equation, *held, self._generator)
        else:
            arrival = Integrator(equation, RUNGE_KUTTA_4).advance(*held)
        step = Step(
            arrival.states, arrival.rewards, arrival.ended, arrival.durations, arrival.terminal_rewards
        )
        return Step(*(field.reshape(batch + field.shape[1:]).contiguous() for field in step))  # type: ignore[union-attr]

    def _choose_substeps(self, device: torch.device) -> int:
        scales = measure_scales(self.equation, [_MEASURED_CELLS] * self.equation.domain.dimension, device)
        per_box = max(_SUBSTEPS_PER_BOX, _MEASURED_CELLS / scales.smooth_cells)
        if self.equation.has_terminal_set or per_box > _SUBSTEPS_PER_BOX_AMONG_OBSTACLES:
            per_box = _SUBSTEPS_PER_BOX_AMONG_OBSTACLES
        for_speed = per_box * float(scales.speeds.max())
        for_noise = _SUBSTEPS_PER_BOX**2 * scales.diffusion
        return max(1, math.ceil(self.dt * max(for_speed, 8 * scales.variation, for_noise)))
