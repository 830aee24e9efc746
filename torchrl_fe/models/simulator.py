"""An equation as a step function."""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.models.flows import Equation
from torchrl_fe.models.integration import MANY_ON_A_DEVICE, Arrival, Integrator
from torchrl_fe.models.modes import draw_jumps
from torchrl_fe.models.runge_kutta import RUNGE_KUTTA_4
from torchrl_fe.models.scales import measure_scales
from torchrl_fe.models.sde import diffuse
from torchrl_fe.models.steps import Step
from torchrl_fe.support.checks import as_floats, as_states
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count, as_number
from torchrl_fe.support.ranks import current_ranks

_MEASURED_CELLS = 64
_SAMPLED_ENDS = 1 << 14
_SUBSTEPS_PER_JUMP = 50
_SUBSTEPS_PER_BOX = 32
_SUBSTEPS_PER_BOX_WITHOUT_ENDS = 24
_SUBSTEPS_PER_BOX_AMONG_OBSTACLES = 512


class Simulator:
    """Fourth-order Runge-Kutta. A step that ends early says how long it took, so returns discount rightly.

    By default a substep crosses at most 1/24 of the box, or 1/32 if it can end.
    A terminal set is looked for every 1/512.
    """

    def __init__(self, equation: Equation, dt: float, substeps: int | None = None, seed: int = 0) -> None:
        self.equation = equation
        self.dt = as_number("dt", dt)
        self.seed = as_count("seed", seed, least=0)
        self.substeps = None if substeps is None else as_count("substeps", substeps)
        self._looks = 1
        self._generators: dict[torch.device, torch.Generator] = {}
        self._ends: dict[torch.device, Tensor | None] = {}

    @property
    def takes_time(self) -> bool:
        return self.equation.is_timed

    @ignoring_the_default_device
    def __call__(self, x: Any, u: Any, dt: Tensor | None = None, t: Any = 0.0) -> Step:
        """`dt` gives each state a duration of its own, up to the simulator's. `t` is when the step starts."""
        states, batch = as_states("x", x, self.equation.domain.dimension, None)
        step = self._step(states, as_floats("u", u, states.device), batch, dt, t, may_wait=True)
        return Step(*(field.reshape(batch + field.shape[1:]).contiguous() for field in step))  # type: ignore[union-attr]

    def of_sound_input(self, states: Tensor, actions: Tensor, t: Any, may_wait: bool) -> Step:
        """For a caller whose batch is finite, and who looks for NaN in the rewards. It need not wait for a GPU."""
        if states.shape[1] != self.equation.domain.dimension:
            return self(states, actions)
        may_wait = may_wait or (self.equation.can_end and len(states) >= MANY_ON_A_DEVICE)
        if not may_wait and self.equation.terminal_reward.function is not None:
            may_wait = self._an_end(states.device) is None
        return self._step(states, actions, states.shape[:1], None, t, may_wait)

    def _an_end(self, device: torch.device) -> Tensor | None:
        """A state at which a trajectory is always over, if a sample of the box and its rim has one."""
        if device not in self._ends and not self.takes_time:
            domain = self.equation.domain
            points = domain.sample(_SAMPLED_ENDS, torch.Generator().manual_seed(0))
            points = torch.lerp(points.mean(0), points, 1.05)
            has_left = domain.has_left(points).to(device)
            points = domain.confine_(points).to(device)
            ends = points[has_left | self.equation.in_terminal_set(points)]
            self._ends[device] = ends[0] if len(ends) else None
        return self._ends.get(device)

    def _step(
        self, states: Tensor, actions: Tensor, batch: torch.Size, dt: Tensor | None, t: Any, may_wait: bool
    ) -> Step:
        equation = self.equation
        shape = equation.actions.shape[1:]
        if actions.shape != batch + shape:
            raise ValueError(f"u has shape {list(actions.shape)}; these states need {list(batch + shape)}")
        actions = actions.reshape(len(states), *shape)
        times = as_floats("t", t, states.device).expand(batch).flatten() if self.takes_time else None
        arrival = None
        for start in [0.0] if times is None else times.unique().tolist():
            found = self._arrival(states, actions, self.dt if dt is None else dt, start, may_wait)
            arrival = found if arrival is None or times is None else arrival.unless(times == start, found)
        assert arrival is not None
        return Step(
            arrival.states, arrival.rewards, arrival.ended, arrival.durations, arrival.terminal_rewards
        )

    def _arrival(
        self, states: Tensor, actions: Tensor, durations: float | Tensor, t: float, may_wait: bool
    ) -> Arrival:
        equation = self.equation
        if self.substeps is None:  # not before now, since the functions may hold tensors on this device
            self.substeps, self._looks = self._choose_substeps(states.device)
        paid = None
        if equation.switch.function is not None:
            states, paid = equation.at(t).switched(
                equation.domain.confine_(states.to(torch.float64, copy=True)), actions
            )
        if equation.has_noise or equation.jumps.function is not None:
            arrival = self._random_path(states.double(), actions, durations / self.substeps, t)
        else:
            an_end = self._ends.get(states.device)
            integrator = Integrator(
                equation, RUNGE_KUTTA_4, t=t, looks=self._looks, may_wait=may_wait, an_end=an_end
            )
            arrival = integrator.advance(states, actions, durations, self.substeps)
        if paid is None:
            return arrival
        # A step's reward counts as even over its duration, and this is worth as much as `paid` at its start.
        spreading = (arrival.durations / equation.discount.during(arrival.durations)).nan_to_num(nan=1.0)
        return arrival._replace(rewards=arrival.rewards + paid * spreading)

    def _random_path(self, states: Tensor, actions: Tensor, step: float | Tensor, t: float) -> Arrival:
        """In each substep the flow, then the noise, then any jump."""
        assert self.substeps is not None
        seed = self.seed + (current_ranks.get().rank << 20)  # or every rank would draw the same paths
        if states.device not in self._generators:
            self._generators[states.device] = torch.Generator(states.device).manual_seed(seed)
        generator = self._generators[states.device]
        zeros = states.new_zeros(len(states))
        total = Arrival(states, zeros, zeros, zeros.bool(), zeros)
        for number in range(self.substeps):
            equation = self.equation.at(t + (number + 0.5) * self.dt / self.substeps)
            moved = Integrator(equation, RUNGE_KUTTA_4).advance(total.states, actions, step, 1)
            if equation.has_noise:
                moved = diffuse(equation, total.states, actions, moved, generator)
            if equation.jumps.function is not None:
                moved = draw_jumps(equation, actions, moved, generator)
            total = total.then(moved)
        return total

    def _choose_substeps(self, device: torch.device) -> tuple[int, int]:
        """How often it looks for an end in a step, and how many of those looks fall in one Runge-Kutta substep."""
        scales = measure_scales(self.equation, [_MEASURED_CELLS] * self.equation.domain.dimension, device)
        for_noise = _SUBSTEPS_PER_BOX**2 * scales.diffusion
        otherwise = max(8 * scales.variation, for_noise, _SUBSTEPS_PER_JUMP * scales.jump_rate)

        def count(per_box: float) -> int:
            for_speed = min(per_box, _SUBSTEPS_PER_BOX_AMONG_OBSTACLES) * float(scales.speeds.max())
            return max(1 + self.takes_time, math.ceil(self.dt * max(for_speed, otherwise)))

        least = _SUBSTEPS_PER_BOX if self.equation.can_end else _SUBSTEPS_PER_BOX_WITHOUT_ENDS
        smooth = count(max(least, _MEASURED_CELLS / scales.smooth_cells))
        looks = math.ceil(count(math.inf) / smooth) if self.equation.has_terminal_set else 1
        return smooth * looks, looks
