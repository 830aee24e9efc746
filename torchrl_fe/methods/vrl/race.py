"""Compares policies in a model of the log, and says how they stand against the log's own controller."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.simulators import LogSimulator
from torchrl_fe.identification.study import Study
from torchrl_fe.identification.trials import Actor, Runs, course_of, simulate, spread_over
from torchrl_fe.interop.runner import time_of_step
from torchrl_fe.methods.vrl.task import Task
from torchrl_fe.models.constraints import permitted
from torchrl_fe.policies.base import Policy
from torchrl_fe.support.discounting import usual_duration

MOST_LOST = 0.25  # of the episodes; if more leave the log, their mean is a guess
_MORE_LOST = 0.1  # than the holder's, which rules a challenger out
_OUTLOOKS = 5  # times 1 / (1 - gamma), after which rewards no longer count
_MOST_STEPS = 1000
_STANDARD_ERRORS = 2
_NEGLIGIBLE = 0.005  # of a return


class Standing(NamedTuple):
    """How much more one controller earns than another, and how much of that may be error."""

    lead: float
    margin: float

    @property
    def is_clear(self) -> bool:
        return self.lead > self.margin


class Race:
    """Episodes from the starts of the log's own, for as long as those ran."""

    def __init__(self, task: Task, study: Study, episodes: int, most_steps: int = _MOST_STEPS) -> None:
        self._task = task
        data = task.data
        rate = task.timing.discount.rate * (usual_duration(data.durations, data.terminated) or 1.0)
        outlook = _OUTLOOKS / rate if rate else math.inf

        def steps(longest: int, is_a_limit: bool) -> int:
            wanted = longest if is_a_limit and longest <= 2 * outlook else outlook
            return math.ceil(min(wanted, task.timing.steps or math.inf, most_steps))

        course = course_of(study.sequences, steps)
        places = spread_over(torch.arange(len(course.starts), device=data.device), episodes)
        self.steps = course.steps
        self.starts = study.data.states[course.starts[places]]
        self._distinct = min(episodes, len(course.starts))
        self.logged = course.returns[places] if study.sequences.are_runs else None

    def run(self, model: LogSimulator, entrants: Mapping[str, Policy | Actor]) -> dict[str, Runs]:
        allowed = self._task.allowed
        count = len(self._task.actions)
        actors = [
            actor_of(each.obeying(allowed)) if isinstance(each, Policy) else each
            for each in entrants.values()
        ]
        can_act = None if allowed is None else lambda states: permitted(allowed, states, count).any(1)
        return dict(
            zip(entrants, simulate(model, actors, self.starts, self.steps, can_act=can_act), strict=True)
        )

    def bias(self, behaviour: Runs) -> float:
        """By how much the model misses the log's own return, when it is driven as the log was."""
        if self.logged is None:
            return 0.0
        miss, chance = standing(behaviour.returns, self.logged, 0.0)
        return max(0.0, abs(miss) - chance / 2)

    def shows_a_failure(self, clone: Runs, planner: Runs) -> bool:
        """Whether the clone mostly leaves the log and loses by it, while a planner earns what the log did."""
        if self.logged is None or clone.lost_share < 2 * MOST_LOST or planner.lost_share > _MORE_LOST:
            return False
        return (
            standing(self.logged, clone.returns, 0.0).is_clear
            and not standing(self.logged, planner.returns, 0.0).is_clear
        )

    def against_the_log(self, runs: Runs, behaviour: Runs | None, bias: float) -> Standing:
        """The lesser of its leads: over what the log really earned, and over its controller in the model."""
        standings = [] if behaviour is None else [standing(runs.returns, behaviour.returns, bias)]
        if self.logged is not None:
            logged = self.logged.repeat(len(runs.returns) // len(self.logged))
            standings.append(standing(runs.returns, logged, bias, self._distinct))
        return min(standings, key=lambda each: each.lead - each.margin)

    def evidence(self, results: Mapping[str, Runs]) -> dict[str, Any]:
        """For a report. A return that rests on states beyond the log is withheld."""
        return {
            "steps": self.steps,
            "episodes": len(self.starts),
            "logged": None if self.logged is None else float(self.logged.mean()),
            "returns": {
                name: runs.mean if runs.lost_share <= MOST_LOST else None for name, runs in results.items()
            },
        }


def actor_of(policy: Policy) -> Actor:
    """A policy, as a simulation calls it."""
    return lambda states, step, running: policy.decide(states, time_of_step(policy, step), running)


def standing(returns: Tensor, than: Tensor, bias: float, independent: int | None = None) -> Standing:
    """Of paired episodes."""
    leads = returns - than
    error = float(leads.std(correction=0)) / math.sqrt(independent or len(leads))
    return Standing(
        float(leads.mean()), _STANDARD_ERRORS * error + bias + _NEGLIGIBLE * abs(float(than.mean()))
    )


def winner(results: Mapping[str, Runs], holder: str, bias: float) -> str:
    """The best of those that clearly beat the holder, and that keep to the log about as well; or the holder."""
    held = results[holder]
    challengers = [
        name
        for name, runs in results.items()
        if runs.lost_share <= held.lost_share + _MORE_LOST
        and standing(runs.returns, held.returns, bias).is_clear
    ]
    return max(challengers, key=lambda name: results[name].mean, default=holder)


def logged_behaviour(study: Study, feedback: Callable[[Tensor], Tensor] | None, random_share: float) -> Actor:
    """The log's controller with its randomness: the `feedback`, if any, and the log's own departures from that."""
    data = study.data
    generator = torch.Generator(data.device).manual_seed(1)
    order = study.sequences.order
    if not study.sequences.are_runs:
        order = order[torch.randperm(len(order), generator=generator, device=data.device)]
    taken = data.actions[order].double()
    departures = taken if feedback is None else taken - feedback(data.states[order]).double()
    low, high = taken.aminmax(dim=0)
    levels = study.coding.levels.double()

    def act(states: Tensor, step: int, running: Tensor) -> Tensor:
        rows = (
            torch.arange(len(states), device=states.device) * (len(order) // len(states) + 1) + step
        ) % len(order)
        if feedback is None:
            return taken[rows]
        if not study.coding.is_categorical:
            return (feedback(states) + departures[rows]).clamp(low, high)
        draws = torch.rand(2, len(states), generator=generator, device=states.device)
        at_random = (draws[0] < random_share).view(-1, *[1] * (levels.ndim - 1))
        return levels[(draws[1] * len(levels)).long()].where(at_random, feedback(states))

    return act
