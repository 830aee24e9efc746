"""An equation as a step function."""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.models.flows import Equation
from torchrl_fe.models.integration import RUNGE_KUTTA_4, Arrival, Integrator
from torchrl_fe.models.modes import draw_jumps
from torchrl_fe.models.scales import measure_scales
from torchrl_fe.models.sde import diffuse
from torchrl_fe.models.steps import Step
from torchrl_fe.support.checks import as_count, as_floats, as_number, as_states
from torchrl_fe.support.ranks import current_ranks

_MEASURED_CELLS = 64
_SUBSTEPS_PER_JUMP = 50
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

    @property
    def takes_time(self) -> bool:
        return bool(self.equation.timed_functions)

    def __call__(self, x: Any, u: Any, dt: Tensor | None = None, t: Any = 0.0) -> Step:
        """`dt` gives each state a duration of its own, up to the simulator's. `t` is when the step starts."""
        equation = self.equation
        states, batch = as_states("x", x, equation.domain.dimension, None)
        actions = as_floats("u", u, states.device)
        shape = equation.actions.shape[1:]
        if actions.shape != batch + shape:
            raise ValueError(f"u has shape {list(actions.shape)}; these states need {list(batch + shape)}")
        actions = actions.reshape(len(states), *shape)
        times = as_floats("t", t, states.device).expand(batch).flatten() if self.takes_time else None
        arrival = None
        for start in [0.0] if times is None else times.unique().tolist():
            found = self._arrival(states, actions, self.dt if dt is None else dt, start)
            arrival = found if arrival is None or times is None else arrival.unless(times == start, found)
        assert arrival is not None
        step = Step(
            arrival.states, arrival.rewards, arrival.ended, arrival.durations, arrival.terminal_rewards
        )
        return Step(*(field.reshape(batch + field.shape[1:]).contiguous() for field in step))  # type: ignore[union-attr]

    def _arrival(self, states: Tensor, actions: Tensor, durations: float | Tensor, t: float) -> Arrival:
        equation = self.equation
        if self.substeps is None:  # not before now, since the functions may hold tensors on this device
            self.substeps = self._choose_substeps(states.device)
        paid = None
        if equation.switch.function is not None:
            states, paid = equation.at(t).switched(
                equation.domain.confine_(states.to(torch.float64, copy=True)), actions
            )
        if equation.has_noise or equation.jumps.function is not None:
            arrival = self._random_path(states.double(), actions, durations / self.substeps, t)
        else:
            arrival = Integrator(equation, RUNGE_KUTTA_4, t=t).advance(
                states, actions, durations, self.substeps
            )
        if paid is None:
            return arrival
        # A step's reward counts as even over its duration, and this is worth as much as `paid` at its start.
        spreading = (arrival.durations / equation.discount.during(arrival.durations)).nan_to_num(nan=1.0)
        return arrival._replace(rewards=arrival.rewards + paid * spreading)

    def _random_path(self, states: Tensor, actions: Tensor, step: float | Tensor, t: float) -> Arrival:
        """In each substep the flow, then the noise, then any jump."""
        assert self.substeps is not None
        seed = self.seed + (current_ranks.get().rank << 20)  # or every rank would draw the same paths
        self._generator = self._generator or torch.Generator(states.device).manual_seed(seed)
        zeros = states.new_zeros(len(states))
        total = Arrival(states, zeros, zeros, zeros.bool(), zeros)
        for number in range(self.substeps):
            equation = self.equation.at(t + (number + 0.5) * self.dt / self.substeps)
            moved = Integrator(equation, RUNGE_KUTTA_4).advance(total.states, actions, step, 1)
            if equation.has_noise:
                moved = diffuse(equation, total.states, actions, moved, self._generator)
            if equation.jumps.function is not None:
                moved = draw_jumps(equation, actions, moved, self._generator)
            total = total.then(moved)
        return total

    def _choose_substeps(self, device: torch.device) -> int:
        scales = measure_scales(self.equation, [_MEASURED_CELLS] * self.equation.domain.dimension, device)
        per_box = max(_SUBSTEPS_PER_BOX, _MEASURED_CELLS / scales.smooth_cells)
        if self.equation.has_terminal_set or per_box > _SUBSTEPS_PER_BOX_AMONG_OBSTACLES:
            per_box = _SUBSTEPS_PER_BOX_AMONG_OBSTACLES
        for_speed = per_box * float(scales.speeds.max())
        for_noise = _SUBSTEPS_PER_BOX**2 * scales.diffusion
        for_jumps = _SUBSTEPS_PER_JUMP * scales.jump_rate
        return max(
            1 + self.takes_time,
            math.ceil(self.dt * max(for_speed, 8 * scales.variation, for_noise, for_jumps)),
        )
