"""The options of Voronoi RL, and their defaults."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

from torchrl_fe.support.options import (
    as_count,
    as_history,
    as_number,
    as_switch,
    refuse_options,
    require_choice,
)
from torchrl_fe.support.settings import given, option

# Algorithm 1: the one nearest transition, in the states' own units, with nothing added.
_PUBLISHED: dict[str, Any] = {
    "neighbours": 1,
    "displacement": False,
    "penalty": 0.0,
    "support": math.inf,
    "merge_repeats": False,
}

# The options that say what to solve, and not how.
_OF_THE_TASK = {"gamma", "horizon", "history", "seed", "periods", "tol", "max_sweeps"}


@dataclass(frozen=True)
class VoronoiSettings:
    """`fit_vrl` explains each of these."""

    gamma: float | None = option(None, "The discount per unit of time; 0.99 a step, or 1 with a horizon.")
    horizon: float | None = option(None, "How long the task lasts.")
    history: int | None = option(None, "The most earlier steps that the state may draw on.")
    seed: int = option(0, "Of what is random in the fit.")
    method: str = option("default", "'paper' for the published algorithm; ferl also has 'online'.")
    neighbours: int = option(16, "Logged transitions to average for each action.")
    weighting: str = option("inverse", "Weigh them by 'inverse' distance, or 'uniform'.")
    penalty: float = option(0.2, "The cost of straying from the data.")
    support: float = option(3.0, "Rule out actions this many times further from data.")
    merge_repeats: bool = option(True, "Average the outcomes of a repeated state and action.")
    displacement: bool | None = option(None, "Predict the neighbours' change of state.")
    trend: bool = option(True, "With displacement, first fit a quadratic to the whole log.")
    scale: Any = option("learned", "What to divide each state variable by: 1,0.5 or 'std' or 'learned'.")
    periods: Any = option(None, "Each axis's period, or inf, as in 6.2832,inf.")
    norm: float = option(2, "1, 2 or inf.")
    tol: float | None = option(None, "A bound on the distance to the model's fixed point.")
    max_sweeps: int | None = option(None, "Fail rather than sweep more often.")
    chooses: bool = False  # whether the user left the planner's settings open

    @classmethod
    def of(cls, method: str, **options: Any) -> Self:
        """The method's defaults, with those of `options` that are not None, checked."""
        require_choice("method", method, ("default", "paper"))
        options = given(**options)
        for name, check in _CHECKS.items():
            if name in options:
                options[name] = check(name, options[name])
        preset = {**_PUBLISHED, "scale": 1.0} if method == "paper" else {}
        chooses = method == "default" and options.keys() <= _OF_THE_TASK
        settings = cls(method=method, chooses=chooses, **preset | options)
        if method == "paper":
            refuse_options("does not apply to method 'paper'", history=settings.history or None)
        require_choice("weighting", settings.weighting, ("inverse", "uniform"))
        if settings.history and not isinstance(settings.scale, str):
            raise ValueError(
                "scale cannot be numbers with a history, which adds variables; use 'std' or 'learned'"
            )
        if settings.displacement is False:
            refuse_options("applies only with displacement", trend=options.get("trend"))
        return settings

    @property
    def are_published(self) -> bool:
        """Whether these settings make the model of the paper."""
        return all(getattr(self, name) == value for name, value in _PUBLISHED.items())

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


_CHECKS: dict[str, Any] = {
    "history": as_history,
    "seed": lambda name, value: as_count(name, value, least=0),
    "neighbours": as_count,
    "penalty": lambda name, value: as_number(name, value, ends="[)"),
    "support": lambda name, value: as_number(name, value, low=1, ends="[]"),
    "merge_repeats": as_switch,
    "displacement": as_switch,
    "trend": as_switch,
    "tol": as_number,
    "max_sweeps": as_count,
}
