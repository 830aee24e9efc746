"""A log's actions, as a finite set to plan with and as numbers to regress on."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from torchrl_fe.logs.action_levels import levels_of
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import distinct_actions, looks_continuous

AT_A_STOP = 3  # rows at the very end of an action's range show that the actuator goes no further

_MOST_VALUES = 24  # of one number; with more, too few rows show each, and their sizes say more
_MOST_CATEGORIES = 64
_LEVELS = {1: 5, 2: 3, 3: 3}  # for each column of a continuous action, by the number of columns
_FEWEST_LEVELS = 2


def are_amounts(seen: Tensor, steps: int) -> bool:
    """Whether these distinct actions are better taken as continuous, as the 256 steps of a PWM signal are."""
    columns = seen.reshape(len(seen), -1).T
    return looks_continuous(seen, steps) or any(len(column.unique()) > _MOST_VALUES for column in columns)


@dataclass(frozen=True)
class ActionCoding:
    """Attributes: `levels` `[m]` or `[m, c]` are the log's actions, or some that span them if they are continuous."""

    levels: Tensor
    is_continuous: bool
    centre: Tensor  # [c]
    spread: Tensor

    @classmethod
    def of(cls, taken: Tensor, levels: Tensor | None = None, is_continuous: bool = False) -> Self:
        """From the actions of a log, and the action set if that is known."""
        numbers = taken.reshape(len(taken), -1).double()
        spread = numbers.std(0, correction=0)
        scale = (numbers.mean(0), spread.where(spread > 0, 1))
        if levels is not None:
            return cls(levels, is_continuous, *scale)
        seen = distinct_actions(taken)[0]
        if not are_amounts(seen, len(taken)):
            return cls(seen, False, *scale)
        columns = taken.reshape(len(taken), -1).T
        each = [levels_of(column, _LEVELS.get(len(columns), _FEWEST_LEVELS)).tolist() for column in columns]
        grid = cls(taken.new_tensor(list(itertools.product(*each))).view(-1, *taken.shape[1:]), True, *scale)
        return cls(grid.levels[grid.columns(taken).unique()], True, *scale)

    @classmethod
    def of_log(cls, data: Transitions, is_table: bool) -> Self:
        """Words, and the actions of a table, are never amounts."""
        is_listed = data.action_names is not None or is_table
        return cls.of(data.actions, distinct_actions(data.actions)[0] if is_listed else None)

    @property
    def is_categorical(self) -> bool:
        """Whether each action has an effect of its own in a regression."""
        return not self.is_continuous and len(self.levels) <= _MOST_CATEGORIES

    def standardised(self, actions: Tensor) -> Tensor:
        return (actions.reshape(len(actions), -1).double() - self.centre) / self.spread

    def columns(self, actions: Tensor) -> Tensor:
        """The place of the nearest level."""
        return self.nearest(self.standardised(actions))

    def nearest(self, amounts: Tensor) -> Tensor:
        """The same, of standardised actions."""
        squares, directions = self._standard_levels
        return torch.addmm(squares, amounts, directions).argmin(1)

    @cached_property
    def _standard_levels(self) -> tuple[Tensor, Tensor]:
        levels = self.standardised(self.levels)
        return levels.square().sum(1), -2 * levels.T

    @cached_property
    def _indicators(self) -> Tensor:
        count = len(self.levels)
        identity = torch.eye(count, dtype=torch.float64, device=self.levels.device)
        return (identity - 1 / count)[:, : max(1, count - 1)].contiguous()

    def indicators(self, columns: Tensor) -> Tensor:
        """`[B, m - 1]`. They are centred, so that a rare level falls back on what the others have in common."""
        return self._indicators.index_select(0, columns)

    def features(self, actions: Tensor) -> Tensor:
        """`[B, a]`: what tells one action from another."""
        return self.indicators(self.columns(actions)) if self.is_categorical else self.standardised(actions)

    @property
    def rest(self) -> tuple[float, ...]:
        """The action that is assumed before an episode: the mean of continuous ones, or the level nearest to 0."""
        levels = self.levels.reshape(len(self.levels), -1).double()
        return tuple(
            (self.centre if self.is_continuous else levels[levels.square().sum(1).argmin()]).tolist()
        )
