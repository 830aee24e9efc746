"""The controllers that the default chooses among."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.diagnosis import Examination
from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.history import states_at
from torchrl_fe.identification.integrating import clones_of
from torchrl_fe.identification.race import WORTHWHILE
from torchrl_fe.identification.trials import Contender
from torchrl_fe.laws.clone import Imitation
from torchrl_fe.laws.memory import Memory
from torchrl_fe.methods.vrl.linear_laws import LocalModel
from torchrl_fe.methods.vrl.model_logs import log_of_the_model
from torchrl_fe.methods.vrl.planner import plan
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.models.constraints import on_observations, permitted
from torchrl_fe.policies.networks import ClonePolicy, NetworkPolicy, RiccatiPolicy
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.support.discounting import usual_duration
from torchrl_fe.support.threads import scipy_on_one_thread

PLANNER = "a planner on the log"
CLONE = "a clone of the log's controller"

_IN_THE_MODEL = "a planner in a model of the log"
_SMOOTH = "a planner that averages widely"
_FAVOUR = 0.02  # of its cost, for a favourite that is no clone; the race cannot tell smaller gaps
_FOR_CAUTION = 0.01  # likewise for each step of it, since a real plant has lags that no log shows
_SMOOTH_NEIGHBOURS = 64
_MOST_AXES_TO_AVERAGE = 4  # with more, so many neighbours are not near
_MOST_AXES_TO_PLAN = 8
_MODELLED_PAIRS = 36_000
_SPACINGS_TO_CROSS = 20  # times the standard deviations that the log spans
_PAIRS_FOR_VALUES = 8000
_NEIGHBOURS_FOR_VALUES = 6


class Candidate(NamedTuple):
    """A controller to race, and what makes its policy should it win."""

    contender: Callable[[], Contender]
    policy: Callable[[], VoronoiPolicy]
    in_hand: float  # a share of its cost, that counts in its favour


class Candidates:
    """Those that could win on one log."""

    def __init__(
        self, task: LogTask, settings: VoronoiSettings, found: Examination, model: FittedDynamics
    ) -> None:
        self._task = task
        # The rule of support would rule out the way back: an action may be rare near a state because it leaves quickly.
        self._settings = settings.replace(periods=model.study.axes.metric.periods, support=math.inf)
        self._found = found
        self._model = model
        self._is_steered = model.study.is_steered
        # Actions that were rounded to levels are not the controller's, so their copy is not safe by birth.
        self.favours_a_clone = self._is_steered and "action_levels" not in task.data.source

    def all(self) -> dict[str, Candidate]:
        """The favourite comes first. It is the one that leans least on the model."""
        found = self._found
        # A log that is mostly exploration needs no clone to fall back on, and a network takes long to train.
        is_worth_a_clone = self._is_steered or found.doubt or self._task.limits is not None
        clones = self._clones() if found.diagnosis.closed_loop and is_worth_a_clone else {}
        if found.doubt:
            return clones or self._planners()
        laws, are_enough = self._riccati_laws()
        planners = {} if are_enough else self._planners()
        every = clones | planners | laws if self.favours_a_clone else planners | laws | clones
        name, favourite = next(iter(every.items()))
        in_hand = WORTHWHILE if self.favours_a_clone else favourite.in_hand + _FAVOUR
        return every | {name: favourite._replace(in_hand=in_hand)}

    def _clones(self) -> dict[str, Candidate]:
        return {
            f"{CLONE}, with memory" if memory else CLONE: self._of_a_network(
                ClonePolicy, self._within_limits(imitation), memory
            )
            for imitation, memory in clones_of(self._model.study, self._task.limits, self._settings.history)
        }

    def _riccati_laws(self) -> tuple[dict[str, Candidate], bool]:
        """With whether they leave a planner nothing to gain."""
        task = self._task
        if task.data.action_names is not None or len(task.actions) == 1:
            return {}, False
        levels = task.actions.reshape(len(task.actions), -1).double()
        limits = torch.stack(levels.aminmax(dim=0)) if task.limits is None else task.limits
        rate = task.timing.discount.rate * (usual_duration(task.data.durations, task.data.terminated) or 1.0)
        with scipy_on_one_thread():
            local = LocalModel(self._model, limits, self._settings.seed)
            found = list(local.controllers(rate or 1 / task.timing.steps, self._settings.history))
        laws = {}
        for name, network, memory, caution in found:
            imitation = self._within_limits(Imitation(network, task.actions, limits))
            law = self._of_a_network(RiccatiPolicy, imitation, memory)
            laws[name] = law._replace(in_hand=law.in_hand + _FOR_CAUTION * caution)
        return laws, bool(laws) and local.is_exact and task.limits is not None and task.allowed is None

    def _planners(self) -> dict[str, Candidate]:
        found, model, task = self._found, self._model, self._task
        diagnosis = found.diagnosis
        memory = model.memory if diagnosis.hidden_state and self._settings.history != 0 else None
        if memory and not self._settings.history and memory.observed + len(memory.kept) > _MOST_AXES_TO_PLAN:
            memory = None
        hold = self._steps_to_hold()
        is_blurred = bool(model.sensor_noise.any()) or hold > 1
        is_continuous = task.limits is not None
        in_the_model = {}
        if self._is_steered or is_blurred or model.is_random or is_continuous:
            in_the_model[_IN_THE_MODEL] = self._of_a_planner(
                lambda rows: self._planner_in_the_model(memory, hold), memory
            )
        # A controller's actions, rounded to levels, show next to nothing of the others.
        if (self._is_steered and is_continuous) or not task.tries_every_action:
            return in_the_model
        on_the_log = {
            PLANNER: self._of_a_planner(partial(self._planner_on_the_log, self._settings, memory), memory)
        }
        if model.is_random and task.data.dimension <= _MOST_AXES_TO_AVERAGE:
            wide = {
                "neighbours": _SMOOTH_NEIGHBOURS,
                "weighting": "uniform",
                "penalty": 0.0,
                "displacement": False,
            }
            # Merged, the many rows at a wall would count as one, and those beside it would speak for them.
            settings = self._settings.replace(**wide, merge_repeats=False)
            on_the_log[_SMOOTH] = self._of_a_planner(
                partial(self._planner_on_the_log, settings, memory), memory
            )
        return in_the_model | on_the_log if is_blurred and not found.doubt else on_the_log | in_the_model

    def _steps_to_hold(self) -> int:
        """An action, in the model's log, so that the state moves further than its rows lie apart."""
        slow = self._found.diagnosis.oversampled
        if slow is None or self._task.timing.steps:
            return 1
        axes = int((self._model.moved_weights > 0).sum())
        spacing = (_MODELLED_PAIRS / len(self._task.actions)) ** (-1 / axes)
        return min(slow.window, math.ceil(_SPACINGS_TO_CROSS * spacing / slow.move))

    def _of_a_planner(
        self, fit: Callable[[Tensor | None], VoronoiPolicy], memory: Memory | None
    ) -> Candidate:
        """`fit` takes some rows of the log, or None for all. A large log races on a sample."""
        fitted: dict[bool, VoronoiPolicy] = {}

        def policy(rows: Tensor | None = None) -> VoronoiPolicy:
            if (rows is None) not in fitted:
                fitted[rows is None] = fit(rows)
            return fitted[rows is None]

        def contender() -> Contender:
            return Contender.of(policy(self._found.study.rows).obeying(self._task.allowed))

        return Candidate(contender, policy, _in_hand(memory))

    def _planner_on_the_log(
        self, settings: VoronoiSettings, memory: Memory | None, rows: Tensor | None
    ) -> VoronoiPolicy:
        task = self._task if rows is None else self._task.part(rows)
        return plan(task.remembering(memory), settings)

    def _planner_in_the_model(self, memory: Memory | None, hold: int) -> VoronoiPolicy:
        """On a log that is free of the sensors' noise and of the logged controller's choices."""
        seed = self._settings.seed
        return plan(
            log_of_the_model(self._task, self._model, memory, _MODELLED_PAIRS, seed, hold, explores=True),
            self._settings,
        )

    def _within_limits(self, imitation: Imitation) -> Imitation:
        task = self._task
        if task.limits is None:
            return imitation
        return dataclasses.replace(imitation, limits=task.limits, is_continuous=task.allowed is None)

    def _of_a_network(
        self, kind: type[NetworkPolicy], imitation: Imitation, memory: Memory | None
    ) -> Candidate:
        task = self._task
        count = len(task.actions)
        allowed = on_observations(task.allowed, task.data.dimension)

        def columns(states: Tensor) -> Tensor:
            preferences = imitation.preferences(states)
            if allowed is not None:
                preferences = preferences.where(permitted(allowed, states, count), -math.inf)
            return preferences.argmax(1)

        def act(states: Tensor, step: int, running: Tensor) -> Tensor:
            return imitation.actions(states) if allowed is None else task.actions[columns(states)]

        def its_choice(observations: Tensor) -> Tensor:
            fresh = observations.new_zeros(len(observations), memory.size if memory else 0)
            states = observations if memory is None else memory.state(observations, fresh)
            chosen = torch.nn.functional.one_hot(columns(states), count).bool()
            return chosen if allowed is None else chosen & permitted(allowed, states, count)

        def policy() -> VoronoiPolicy:
            study = self._model.study
            states = states_at(study.sequences, study.sample, memory)
            return kind.from_critic(self._critic(its_choice), imitation, memory, states)

        return Candidate(lambda: Contender(act, memory), policy, _in_hand(memory))

    def _critic(self, its_choice: Callable[[Tensor], Tensor]) -> VoronoiPolicy:
        """The values of following a controller in the model, by the observation alone."""
        task = log_of_the_model(self._task, self._model, None, _PAIRS_FOR_VALUES, self._settings.seed)
        settings = self._settings.replace(scale="std", neighbours=_NEIGHBOURS_FOR_VALUES, penalty=0.0)
        critic = plan(task._replace(allowed=its_choice, limits=None), settings)
        critic.settings["constrained"] = self._task.allowed is not None
        if self._task.allowed is None:
            del critic.report["dead_ends"]
        return critic


def _in_hand(memory: Memory | None) -> float:
    """A policy that remembers needs more of its caller."""
    return 0.0 if memory is None else -WORTHWHILE
