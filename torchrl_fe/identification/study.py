"""A log, with the things that every question about it needs, each worked out once."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.metrics import as_periods
from torchrl_fe.identification.axes import Axes
from torchrl_fe.identification.coding import ActionCoding
from torchrl_fe.identification.features import ActionShapes, Features
from torchrl_fe.identification.feedback import SELDOM, LoggedFeedback, find_feedback, find_integral_action
from torchrl_fe.identification.relevance import Relevance, find_relevance
from torchrl_fe.identification.sequences import Sequences, some_of
from torchrl_fe.identification.tables import is_table
from torchrl_fe.problems.transitions import Transitions

FEWEST_ROWS = 200  # from which anything can be held out
_HELD_OUT = 0.25
_LARGE = 60_000
_SAMPLE = 5000  # rows for a regression


class Study:
    """Attributes: `held_out` marks the rows that only judge a fit, and `columns` each row's nearest level."""

    def __init__(self, data: Transitions, periods: Any = None, coding: ActionCoding | None = None) -> None:
        self.data = data
        self.periods = as_periods(periods, data.dimension)
        self.coding = coding or ActionCoding.of_log(data, self.is_table)
        self.sequences = Sequences(data)
        self.rows: Tensor | None = None  # in the whole log, if this is a sample

    @cached_property
    def columns(self) -> Tensor:
        return self.coding.columns(self.data.actions)

    def of_a_sample(self) -> "Study":
        """Itself, or some whole stretches of a large log."""
        if len(self.data) <= _LARGE:
            return self
        rows = self.sequences.share_of_blocks(_LARGE / len(self.data), seed=1).nonzero()[:, 0]
        part = self.of_part(rows)
        part.rows = rows
        return part

    def rows_in_the_whole(self, rows: Tensor) -> Tensor:
        return rows if self.rows is None else self.rows[rows]

    def of_part(self, rows: Tensor) -> "Study":
        return Study(self.data[rows], self.periods, self.coding)

    @cached_property
    def held_out(self) -> Tensor:
        return self.sequences.share_of_blocks(_HELD_OUT)

    @cached_property
    def is_large_enough(self) -> bool:
        """Whether a model can be fitted and judged."""
        going_on = ~self.data.terminated
        judged = int((going_on & self.held_out).sum())
        return judged >= FEWEST_ROWS // 8 and int(going_on.sum()) - judged >= FEWEST_ROWS // 2

    @cached_property
    def sample(self) -> Tensor:
        """Some rows that did not terminate."""
        return some_of(~self.data.terminated, _SAMPLE)

    @cached_property
    def linked_sample(self) -> Tensor:
        """Some of those that continue another row."""
        return some_of(~self.data.terminated & (self.sequences.previous >= 0), _SAMPLE // 2)

    @cached_property
    def axes(self) -> Axes:
        rows = some_of(~self.data.terminated, 4 * _SAMPLE)
        return Axes.of(self.data.states[rows], self.data.next_states[rows], self.periods)

    @cached_property
    def lowest_reward(self) -> Tensor:
        return self.data.rewards.min().double()

    @cached_property
    def shapes(self) -> ActionShapes:
        return ActionShapes(self.coding, self.data.actions[self.sample])

    @cached_property
    def relevance(self) -> Relevance:
        rows = self.sample
        states = self.data.states[rows]
        features = Features(states, self.shapes, self.axes.metric)
        can_end = bool(self.data.terminated.any())
        return find_relevance(features, states, self.data.actions[rows], self.outputs(rows), can_end)

    @cached_property
    def is_table(self) -> bool:
        return is_table(self.data)

    @cached_property
    def feedback(self) -> LoggedFeedback | None:
        """The evidence that a controller made the log."""
        if len(self.coding.levels) == 1 or not self.is_large_enough:
            return None
        if not self.sequences.are_runs:
            return self._feedback_in(self.sample, None)
        previous = self.sequences.previous
        found = self._feedback_in(self.linked_sample, previous)
        if self.coding.is_continuous and not (found and found.is_strong):
            found = (
                find_integral_action(self.data, self.sequences, self.linked_sample, self.held_out) or found
            )
        changes = (self.data.actions != self.data.actions[previous]).reshape(len(previous), -1).any(1) & (
            previous >= 0
        )
        if found or not FEWEST_ROWS / 2 < changes.sum() < SELDOM * len(previous):
            return found
        return self._feedback_in(
            some_of(changes, _SAMPLE), previous
        )  # it may look at the state only now and then

    @property
    def is_steered(self) -> bool:
        """Whether a controller chose much of the action."""
        return self.feedback is not None and self.feedback.is_strong

    def _feedback_in(self, rows: Tensor, previous: Tensor | None) -> LoggedFeedback | None:
        last = None if previous is None else self.codes(previous[rows])
        metric = None if self.is_table else self.axes.metric
        return find_feedback(self.data.states[rows], self.codes(rows), last, self.held_out[rows], metric)

    def codes(self, rows: Tensor) -> Tensor:
        """The features of these rows' actions."""
        return self.coding.features(self.data.actions[rows])

    def moves(self, rows: Tensor) -> Tensor:
        return self.axes.metric.wrap(self.data.next_states[rows].double() - self.data.states[rows])

    def outputs(self, rows: Tensor) -> Tensor:
        """`[n, d + 1]`: the change of state, and the reward."""
        return torch.cat([self.moves(rows), self.data.rewards[rows, None].double()], 1)
