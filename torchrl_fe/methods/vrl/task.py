"""What a fit is asked to solve: a log, its action set, and a discount and a horizon in its own time."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.coding import ActionCoding, are_amounts
from torchrl_fe.identification.history import with_memory
from torchrl_fe.identification.tables import is_table
from torchrl_fe.laws.memory import Memory
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.models.constraints import Allowed, on_observations
from torchrl_fe.models.jumping import RareJumps
from torchrl_fe.models.step_rewards import StepReward
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import (
    as_action_set,
    distinct_actions,
    holds_words,
    infer_actions,
    looks_continuous,
    place_of_word,
    places_in,
)
from torchrl_fe.statement.interval import Interval
from torchrl_fe.support.discounting import NO_DISCOUNT, Discount, discount_for_steps, usual_duration
from torchrl_fe.support.options import as_count, as_number

_CLOCK_JITTER = 0.05  # by which the steps of a horizon may differ


class Timing(NamedTuple):
    """The discount, the horizon rounded to whole steps, and their number (0 without a horizon)."""

    discount: Discount
    horizon: float | None
    steps: int


class LogTask(NamedTuple):
    """Everything about a fit that is not a setting of the method."""

    data: Transitions
    actions: Tensor
    columns: Tensor  # for each row, the place of its action in `actions`
    timing: Timing
    allowed: Allowed | None
    backend: str
    reward: StepReward | None = None
    memory: Memory | None = None  # that its states were made with
    log_rows: Tensor | None = None  # the number of each row in the user's log, if that is not its own
    limits: Tensor | None = None  # [2, c], if a policy may act between the levels
    has_copies: bool = False  # whether a model made the rows, with every action at each state
    jumps: RareJumps | None = None  # that the rows leave out

    @property
    def tries_every_action(self) -> bool:
        return bool(self.columns.bincount(minlength=len(self.actions)).all())

    def periods(self, of_observations: Any) -> Any:
        """Of the axes of its states."""
        if self.memory is None:
            return of_observations
        return (*self.memory.periods, *[None] * len(self.memory.kept))

    def remembering(self, memory: Memory | None) -> "LogTask":
        """In the states of a memory."""
        if memory is None:
            return self
        data, rows = with_memory(self.data, memory)
        return self._replace(
            data=data,
            columns=self.columns[rows],
            log_rows=self.numbers_of(rows),
            allowed=on_observations(self.allowed, memory.observed),
            memory=memory,
        )

    def numbers_of(self, rows: Tensor) -> Tensor:
        """In the user's log."""
        return rows if self.log_rows is None else self.log_rows[rows]

    def part(self, rows: Tensor) -> "LogTask":
        """These rows, and one of each action that they lack."""
        lacking = self.columns[rows].bincount(minlength=len(self.actions)) == 0
        if lacking.any():
            every = torch.arange(len(self.columns), device=rows.device)
            one_of_each = rows.new_zeros(len(self.actions)).scatter_reduce_(0, self.columns, every, "amax")
            rows = torch.cat([rows, one_of_each[lacking]]).sort().values
        return self._replace(data=self.data[rows], columns=self.columns[rows], log_rows=self.numbers_of(rows))


def choose_timing(data: Transitions, gamma: float | None, horizon: float | None) -> Timing:
    """From the user's `gamma` and `horizon`, either of which may be missing."""
    dt = usual_duration(data.durations, data.terminated)
    discount = NO_DISCOUNT if gamma is None and horizon is not None else discount_for_steps(gamma, dt)
    if not discount.rate and horizon is None:
        raise ValueError("gamma = 1 needs a horizon; give horizon=, or a gamma below 1")
    if data.durations is None:
        steps = 0 if horizon is None else as_count("horizon", horizon)
        return Timing(discount, steps or None, steps)
    dt = dt or 1.0
    durations = data.durations.where(~data.terminated, dt)  # a last step may end early
    if durations.min() == 0:
        raise ValueError(f"row {int(durations.argmin())} takes no time and ends nothing; drop such rows")
    if horizon is None:
        return Timing(discount, None, 0)
    row = int((durations - dt).abs().argmax())
    if abs(durations[row] - dt) > _CLOCK_JITTER * dt:
        raise ValueError(
            f"a horizon needs evenly sampled steps, but row {row} lasts {float(durations[row]):g} where most "
            f"last {dt:g}; use gamma alone, or resample the log"
        )
    horizon = as_number("horizon", horizon)
    steps = max(1, round(horizon / dt))
    return Timing(discount, horizon if math.isclose(horizon, steps * dt, rel_tol=1e-6) else steps * dt, steps)


def action_columns(
    data: Transitions, actions: Any, settings: VoronoiSettings
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The action set, by default the log's; each row's place in it; and limits, if that is the nearest level."""
    if isinstance(actions, Interval):
        return _within(actions, data, settings)
    if actions is None:
        seen, columns = (
            distinct_actions(data.actions) if settings.method != "paper" else infer_actions(data.actions)
        )
        if not (are_amounts if settings.chooses else looks_continuous)(seen, len(data)):
            return seen, columns, None
        coding = ActionCoding.of_log(data, is_table(data))
        logged = torch.stack(data.actions.reshape(len(data), -1).double().aminmax(dim=0))
        return coding.levels, coding.columns(data.actions), logged if coding.is_continuous else None
    if data.action_names is not None and holds_words(actions):
        actions = [place_of_word(word, data.action_names, "the log's actions") for word in actions]
    actions = as_action_set(actions, data.device)
    columns = places_in(actions, data.actions)
    require_every_action(actions, columns, "remove it from actions")
    return actions, columns, None


def require_every_action(actions: Tensor, columns: Tensor, remedy: str) -> None:
    """Equation 14."""
    untried = columns.bincount(minlength=len(actions)) == 0
    if untried.any():
        raise ValueError(f"the log never takes the action {actions[untried][0].tolist()}; {remedy}")


def _within(
    interval: Interval, data: Transitions, settings: VoronoiSettings
) -> tuple[Tensor, Tensor, Tensor]:
    if settings.method == "paper" or data.action_names is not None:
        raise ValueError(
            f"actions = {interval} needs the default method, and a log whose actions are numbers; list them"
        )
    logged = data.actions.reshape(len(data), -1).double()
    limits = interval.limits.to(data.device)
    if logged.shape[1] != limits.shape[1]:
        raise ValueError(
            f"each logged action has {logged.shape[1]} number(s), but {interval} has {limits.shape[1]}"
        )
    low, high = logged.aminmax(dim=0)
    if (low == high).any() or (high < limits[0]).any() or (low > limits[1]).any():
        raise ValueError(
            f"the logged actions run from {low.tolist()} to {high.tolist()}, which shows nothing of their effect in "
            f"{interval}; vary each action within that range, and log again"
        )
    dtype = data.actions.dtype if data.actions.is_floating_point() else torch.float64
    levels = interval.levels.to(data.device, dtype).view(-1, *data.actions.shape[1:])
    columns = ActionCoding.of(data.actions, levels, True).columns(data.actions)
    if settings.chooses:
        return levels, columns, limits
    tried, columns = columns.unique(return_inverse=True)  # a planner on the log knows no others
    return levels[tried], columns, limits
