"""`identify`: a log's model, as a system to step, to sample, to solve and to roll out in."""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.identification.diagnosis import Examination
from torchrl_fe.identification.disorder import require_order
from torchrl_fe.identification.grouping import representatives
from torchrl_fe.identification.history import state_names, states_at
from torchrl_fe.identification.rewards import with_reward_function
from torchrl_fe.identification.sifting import sift
from torchrl_fe.identification.simulators import LogSimulator, Luck
from torchrl_fe.identification.study import FEWEST_ROWS, Study
from torchrl_fe.identification.trials import course_of, spread_over
from torchrl_fe.problems.system import System
from torchrl_fe.problems.transitions import Transitions, require_transitions
from torchrl_fe.statement.interval import Interval
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.shocks import Shocks
from torchrl_fe.statement.steps import Step
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.discounting import discount_for_steps, usual_duration
from torchrl_fe.support.options import as_count, as_history
from torchrl_fe.support.threads import yielding_the_cores

_MOST_STARTS = 100
_SHOCKS = 16
_DRAWS = 4096


class IdentifiedSystem(System):
    """A `System` that was fitted to a log. Its `starts` are those of the log's episodes.

    Its state is the observation, and then whatever earlier changes and actions the log shows it to need.

    Attributes:
        error: how far it misses held-out states ten steps ahead, as a share of their true change. It is 0 for a
            tabular log, whose steps it repeats.
        doubt: why returns in it cannot be believed, or None.
        sensor_noise: `[d]`, the standard deviation of a reading. Its own states are free of that noise.
    """

    error: float
    doubt: str | None
    sensor_noise: Tensor
    with_shocks: System  # the same, as the solvers take it

    def as_problem(self, backend: str = "auto", horizon: float | None = None) -> Problem:
        return self.with_shocks.as_problem(backend, horizon)


class _Steps:
    """Of the model's best fit. Called, it draws its own luck from all that the log had."""

    def __init__(self, model: LogSimulator, seed: int) -> None:
        data = model.study.data
        self._model = model
        self.hidden_variables = len(model.memory.kept) if model.memory else 0  # which a policy need not see
        self._device = data.device
        self._duration = usual_duration(data.durations, data.terminated)
        self._generator = torch.Generator(data.device).manual_seed(seed)

    def __call__(self, states: Tensor, actions: Tensor) -> Step:
        draws = torch.rand(len(states), generator=self._generator, dtype=torch.float64, device=self._device)
        return self._step(states, actions, self._model.fresh_luck(draws))

    def shaken(self, x: Tensor, u: Tensor, w: Tensor) -> Step:
        """Under one of `shocks`."""
        w = w.to(self._device)
        return self._step(x, u, Luck(torch.zeros_like(w[:, 0], dtype=torch.long), w[:, 0], w[:, 1:]))

    def shocks(self) -> Shocks:
        """A draw and the misses. A few stand for all, with their mean and spread, and with any jumps apart."""
        draws = (torch.arange(_DRAWS, dtype=torch.float64, device=self._device) + 0.5) / _DRAWS
        if self._model.is_exact and not self._model.is_random:
            return Shocks(torch.cat([draws.mean()[None], self._model.fresh_luck(draws).misses.mean(0)])[None])
        luck = self._model.fresh_luck(draws)
        misses, is_local = luck.misses.cpu(), self._model.local_outputs.cpu()
        shuffled = draws.cpu()[torch.randperm(_DRAWS, generator=torch.Generator().manual_seed(0))]
        points = torch.cat([0.5 + (shuffled[:, None] - 0.5) * is_local.any(), misses * ~is_local], 1)
        values, shares = representatives(points, _SHOCKS)
        values[:, 0].clamp_(0, 1 - 1 / _DRAWS)
        return Shocks(values, shares)

    def _step(self, states: Tensor, actions: Tensor, luck: Luck) -> Step:
        starts, taken = (torch.as_tensor(each).to(self._device, torch.float64) for each in (states, actions))
        arrivals, rewards, ends = (
            field.to(states.device) for field in self._model.step(starts, taken, luck)[:3]
        )
        durations = None if self._duration is None else torch.full_like(rewards, self._duration)
        return Step(arrivals, rewards, ends, durations)


@ignoring_the_default_device
@yielding_the_cores()
def identify(
    data: Transitions,
    *,
    gamma: float | None = None,
    periods: Any = None,
    reward: Any = None,
    history: int | None = None,
    seed: int = 0,
) -> IdentifiedSystem:
    """Fit a free-running model to a log, and measure its error on rows that it did not see. `solve_dp` takes it.

    Args:
        gamma, periods, reward, history: as in `fit_vrl`.
        seed: of what is random in its steps.
    """
    require_transitions(data)
    require_order(data)
    seed = as_count("seed", seed, least=0)
    discount: Any = discount_for_steps(gamma, usual_duration(data.durations, data.terminated))
    data, step_reward = with_reward_function(data, reward, periods)
    sifted = sift(data, periods)
    whole = Study(sifted.data, periods)
    history = None if history is None else as_history("history", history)
    examination = Examination(whole, step_reward, history=history)
    # Lags that only sharpen a noisy reading are not worth the axes.
    if (
        history is None
        and examination.model
        and examination.model.memory
        and not examination.diagnosis.hidden_state
    ):
        examination = Examination(whole, step_reward, history=0)
    model = examination.model
    if model is None:
        raise ValueError(f"a model needs about {FEWEST_ROWS} steps that do not terminate; log more")
    study = model.study
    data = whole.data
    visited = torch.cat([data.states, data.next_states[~data.terminated]])
    axis_periods = whole.periods if examination.is_table else study.axes.metric.periods
    if model.memory is not None:
        visited = states_at(study.sequences, torch.arange(len(study.data), device=data.device), model.memory)
        axis_periods = (*axis_periods, *[math.inf] * len(model.memory.kept))
    starts = course_of(study.sequences, lambda longest, is_a_limit: longest).starts
    starts = states_at(study.sequences, spread_over(starts, min(len(starts), _MOST_STARTS)), model.memory)
    steps = _Steps(model, seed)
    low, high = data.actions.aminmax(dim=0)
    is_a_range = study.coding.is_continuous and bool((low < high).all())
    actions = Interval(low, high) if is_a_range else study.coding.levels
    box = Box.around(visited, axis_periods)
    names = state_names(data, model.memory)
    system = IdentifiedSystem(
        steps, actions, box, discount, starts=starts.to(data.states.dtype), state_names=names
    )
    if examination.is_table:
        whole_axes = [
            axis for axis, wraps in enumerate(box.periodic) if not wraps and visited[:, axis].std() > 0
        ]
        box = Box(box.low, box.high, box.boundary, whole_axes)
    system.with_shocks = System(
        steps.shaken, actions, box, discount, shocks=steps.shocks(), state_names=names
    )
    system.is_random = not model.is_exact
    system.error = model.error
    system.doubt = examination.doubt
    system.sensor_noise = model.sensor_noise
    return system
