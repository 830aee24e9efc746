"""`identify`: a log's model, as a system to step, to sample and to roll out in."""

from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.identification.diagnosis import Examination
from torchrl_fe.identification.glitches import find_outliers, without
from torchrl_fe.identification.rewards import with_reward_function
from torchrl_fe.identification.simulators import LogSimulator
from torchrl_fe.identification.study import FEWEST_ROWS, Study
from torchrl_fe.identification.trials import course_of, spread_over
from torchrl_fe.problems.system import System
from torchrl_fe.problems.transitions import Transitions, require_transitions
from torchrl_fe.statement.steps import Step
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.discounting import discount_for_steps, usual_duration
from torchrl_fe.support.options import as_count

_MOST_STARTS = 100


class IdentifiedSystem(System):
    """A `System` that was fitted to a log. Its `starts` are those of the log's episodes.

    Attributes:
        error: how far it misses held-out states ten steps ahead, as a share of their true change. It is 0 for a
            tabular log, whose steps it repeats.
        doubt: why returns in it cannot be believed, or None.
        sensor_noise: `[d]`, the standard deviation of a reading. Its own states are free of that noise.
    """

    error: float
    doubt: str | None
    sensor_noise: Tensor


class _Stepper:
    """A step function that draws its own luck."""

    def __init__(self, model: LogSimulator, data: Transitions, seed: int) -> None:
        self._model = model
        self._device = data.device
        self._duration = usual_duration(data.durations, data.terminated)
        self._generator = torch.Generator(data.device).manual_seed(seed)

    def __call__(self, states: Tensor, actions: Tensor) -> Step:
        draws = torch.rand(len(states), generator=self._generator, dtype=torch.float64, device=self._device)
        starts, taken = (torch.as_tensor(each).to(self._device, torch.float64) for each in (states, actions))
        arrivals, rewards, ends = (
            field.to(states.device) for field in self._model.step(starts, taken, draws)[:3]
        )
        durations = None if self._duration is None else torch.full_like(rewards, self._duration)
        return Step(arrivals, rewards, ends, durations)


@ignoring_the_default_device
def identify(
    data: Transitions, *, gamma: float | None = None, periods: Any = None, reward: Any = None, seed: int = 0
) -> IdentifiedSystem:
    """Fit a free-running model to a log, and measure its error on rows that it did not see.

    Args:
        gamma, periods, reward: as in `fit_vrl`.
        seed: of what is random in its steps.
    """
    require_transitions(data)
    seed = as_count("seed", seed, least=0)
    discount = discount_for_steps(gamma, usual_duration(data.durations, data.terminated))
    data, step_reward = with_reward_function(data, reward, periods)
    study = Study(without(find_outliers(data), data), periods)
    data = study.data
    examination = Examination(study, step_reward)
    model = examination.model
    if model is None:
        raise ValueError(f"a model needs about {FEWEST_ROWS} steps that do not terminate; log more")
    visited = torch.cat([data.states, data.next_states[~data.terminated]])
    starts = course_of(study.sequences, lambda longest, is_a_limit: longest).starts
    system = IdentifiedSystem(
        _Stepper(model, data, seed),
        study.coding.levels,
        Box.around(visited, study.periods if examination.is_table else examination.study.axes.metric.periods),
        discount,  # type: ignore[arg-type]
        starts=data.states[spread_over(starts, min(len(starts), _MOST_STARTS))],
        state_names=data.state_names,
    )
    system.is_random = not model.is_exact
    system.error = model.error
    system.doubt = examination.doubt
    system.sensor_noise = model.sensor_noise
    return system
