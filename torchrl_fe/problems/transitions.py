"""A log: the sample of transitions of Fonteneau and Ernst (2010), equation 7."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import torch
from torch import Tensor

from torchrl_fe.logs import log
from torchrl_fe.logs.action_levels import with_action_levels
from torchrl_fe.logs.concatenation import concatenated
from torchrl_fe.logs.recording import Recording

Options = ParamSpec("Options")

_COLUMNS = (
    "states",
    "actions",
    "rewards",
    "next_states",
    "terminated",
    "durations",
    "terminal_rewards",
    "episodes",
)


class Transitions(Recording):
    """`n` observed steps. Every argument may be a tensor, a NumPy array or a list.

    Args:
        states: `[n, d]`, or `[n]` for one state variable.
        actions: `[n]` or `[n, c]` numbers, or `[n]` words, which become indices into `action_names`.
        rewards: `[n]`, what each whole step paid.
        next_states: shaped like `states`.
        terminated: `[n]`, true where nothing follows. A time limit is not termination.
        durations: how long each step took, or one number for all. Its reward then accrues evenly over
            that time. Without durations a step lasts 1 and pays its reward at once.
        terminal_rewards: `[n]`, paid on arrival where `terminated` is true.
        episodes: `[n]` whole numbers that say which episode each step belongs to.
        state_names: a label for each state variable.
        action_names: what the action indices 0, 1, ... stand for.
        source: how a reader understood the file, for people to read.
        device: where to keep the log; by default where `states` lives.
    """

    @staticmethod
    def from_dataframe(frame: Any, **options: Any) -> "Transitions":
        """From a pandas DataFrame with a row for each step. The options are those of `read_log`."""
        return read_log(frame, **options)

    @staticmethod
    def from_tensordict(steps: Any, **options: Any) -> "Transitions":
        """From a TorchRL rollout or batch. One-hot actions become indices. Options as for `read_log`."""
        return read_log(steps, **options)

    @staticmethod
    def from_minari(dataset: Any, **options: Any) -> "Transitions":
        """From a `MinariDataset` or its folder. The options are those of `read_log`."""
        return read_log(dataset, **options)

    @staticmethod
    def concat(logs: Sequence["Transitions"]) -> "Transitions":
        """Several logs of one system as one, on the first one's device. Their episodes stay apart."""
        if not isinstance(logs, list | tuple) or not logs:
            raise ValueError(f"logs must be a list of at least one log, got {logs!r:.80}")
        for data in logs:
            require_transitions(data)
        joined = Transitions(**concatenated(logs))
        joined.reward_function = next((data.reward_function for data in logs if data.reward_function), None)
        return joined

    def __getitem__(self, rows: Any) -> "Transitions":
        """The transitions that a slice, a mask or a list of rows selects."""
        rows = [int(rows)] if isinstance(rows, int) or getattr(rows, "ndim", 1) == 0 else rows
        return self.replace(**{name: column[rows] for name, column in self._columns().items()})

    def __repr__(self) -> str:
        return f"Transitions({len(self):,} steps, {self.dimension} state variable(s), on {self.device})"

    def with_action_levels(self, levels: Any) -> "Transitions":
        """A copy in which each action is replaced by the nearest of a few levels, column by column.

        Args:
            levels: a count, for evenly spaced levels over the logged range without its outer 1%; or a
                list of levels; or a list with one entry for each column, as in `[[3], [0, 50, 100]]`.
        """
        return with_action_levels(self, levels)

    def total_rewards(self) -> Tensor:
        """All that each step paid, its terminal reward included."""
        if self.terminal_rewards is None:
            return self.rewards.double()
        return self.rewards.double() + self.terminal_rewards * self.terminated

    def episode_returns(self) -> Tensor | None:
        """The undiscounted return of each episode, or None if the log does not mark episodes."""
        if self.episodes is None:
            return None
        episodes, order = self.episodes.sort(stable=True)
        lengths = episodes.unique_consecutive(return_counts=True)[1]
        return torch.segment_reduce(self.total_rewards()[order], "sum", lengths=lengths)

    def _columns(self) -> dict[str, Tensor]:
        return {name: column for name in _COLUMNS if (column := getattr(self, name)) is not None}


def require_transitions(data: Any) -> None:
    """Raise unless `data` is a log."""
    if not isinstance(data, Transitions):
        raise ValueError(
            f"data must be Transitions, got {type(data).__name__}; see fe.read_log and fe.collect"
        )


def _giving_transitions(read: Callable[Options, Recording]) -> Callable[Options, Transitions]:
    @functools.wraps(read, assigned=("__name__", "__qualname__", "__doc__"))
    def convert(*args: Options.args, **kwargs: Options.kwargs) -> Transitions:
        fields = dict(vars(read(*args, **kwargs)))
        function = fields.pop("reward_function", None)
        data = Transitions(**fields)
        data.reward_function = function
        return data

    return convert


read_log = _giving_transitions(log.read_log)
