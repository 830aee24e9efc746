"""A log: the sample of transitions of Fonteneau and Ernst (2010), equation 7."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.checks import Device, as_device, as_flags, as_floats, as_tensor, require_finite
from torchrl_fe.inputs.actions import holds_words


class Transitions:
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

    def __init__(
        self,
        states: Any,
        actions: Any,
        rewards: Any,
        next_states: Any,
        terminated: Any = None,
        *,
        durations: Any = None,
        terminal_rewards: Any = None,
        episodes: Any = None,
        state_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        source: Mapping[str, Any] | None = None,
        device: Device = None,
    ) -> None:
        states = _state_matrix("states", states, None if device is None else as_device(device))
        device, count = states.device, len(states)
        next_states = _state_matrix("next_states", next_states, device)
        if next_states.shape != states.shape:
            raise ValueError(
                f"next_states has shape {list(next_states.shape)} but states has {list(states.shape)}; "
                "give one next state for each state"
            )
        dtype = torch.promote_types(states.dtype, next_states.dtype)
        self.states: Tensor = states.to(dtype)
        self.next_states: Tensor = next_states.to(dtype)
        self.actions, self.action_names = _actions(actions, action_names, count, device)
        self.rewards = _column("rewards", as_floats("rewards", rewards, device), count)
        self.terminated = torch.zeros(count, dtype=torch.bool, device=device)
        if terminated is not None:
            self.terminated = _column("terminated", as_flags("terminated", terminated, device), count)
        self.durations = None if durations is None else _durations(durations, count, device)
        self.terminal_rewards: Tensor | None = None
        if terminal_rewards is not None:
            prizes = as_floats("terminal_rewards", terminal_rewards, device)
            self.terminal_rewards = _column("terminal_rewards", prizes, count)
        self.episodes: Tensor | None = None
        if episodes is not None:
            self.episodes = _column("episodes", as_tensor("episodes", episodes, device), count)
        self.state_names = None if state_names is None else [str(name) for name in state_names]
        if self.state_names is not None and len(self.state_names) != self.dimension:
            raise ValueError(f"state_names needs {self.dimension} name(s), got {self.state_names}")
        self.source = dict(source or {})

    @staticmethod
    def from_dataframe(frame: Any, **options: Any) -> "Transitions":
        """From a pandas DataFrame with a row for each step. The options are those of `read_log`."""
        from torchrl_fe.logs import read_log

        return read_log(frame, **options)

    @staticmethod
    def from_tensordict(steps: Any, **options: Any) -> "Transitions":
        """From a TorchRL rollout or batch. One-hot actions become indices. Options as for `read_log`."""
        from torchrl_fe.logs import read_log

        return read_log(steps, **options)

    @staticmethod
    def from_minari(dataset: Any, **options: Any) -> "Transitions":
        """From a `MinariDataset` or its folder. The options are those of `read_log`."""
        from torchrl_fe.logs import read_log

        return read_log(dataset, **options)

    @property
    def dimension(self) -> int:
        return self.states.shape[1]

    @property
    def device(self) -> torch.device:
        return self.states.device

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, rows: Any) -> "Transitions":
        """The transitions that a slice, a mask or a list of rows selects."""
        rows = [int(rows)] if isinstance(rows, int) or getattr(rows, "ndim", 1) == 0 else rows
        return self.replace(**{name: column[rows] for name, column in self._columns().items()})

    def __repr__(self) -> str:
        return f"Transitions({len(self):,} steps, {self.dimension} state variable(s), on {self.device})"

    def replace(self, **changes: Any) -> "Transitions":
        """A copy with some constructor arguments changed."""
        return Transitions(**{**vars(self), **changes})

    def to(self, device: torch.device | str) -> "Transitions":
        return self if as_device(device) == self.device else self.replace(device=device)

    def with_action_levels(self, levels: Any) -> "Transitions":
        """A copy in which each action is replaced by the nearest of a few levels, column by column.

        Args:
            levels: a count, for evenly spaced levels over the logged range without its outer 1%; or a
                list of levels; or a list with one entry for each column, as in `[[3], [0, 50, 100]]`.
        """
        from torchrl_fe.logs.action_levels import with_action_levels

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
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def _state_matrix(name: str, value: Any, device: Device) -> Tensor:
    states = as_floats(name, value, device)
    if states.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape [n, d], one row per step; got {list(states.shape)}")
    if states.numel() == 0:
        raise ValueError(f"{name} is empty; a log needs at least one transition")
    return states.reshape(len(states), -1)


def _column(name: str, column: Tensor, count: int) -> Tensor:
    if column.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{name} has shape {list(column.shape)}; give one entry for each of the {count} states"
        )
    return column.reshape(count)


def _durations(value: Any, count: int, device: Device) -> Tensor:
    durations = as_floats("durations", value, device)
    durations = _column("durations", durations if durations.ndim else durations.repeat(count), count)
    if durations.min() < 0:
        row = int(durations.argmin())
        raise ValueError(f"durations holds {durations[row].item()} in row {row}; time cannot run backwards")
    return durations


def _actions(
    value: Any, names: Sequence[str] | None, count: int, device: Device
) -> tuple[Tensor, list[str] | None]:
    if holds_words(value):
        words, value = np.unique(np.asarray(value, dtype=str).reshape(-1), return_inverse=True)
        names = words.tolist()
    actions = as_tensor("actions", value, device)
    if actions.ndim not in (1, 2) or len(actions) != count or actions.numel() == 0:
        raise ValueError(f"actions has shape {list(actions.shape)}; it must be [{count}] or [{count}, c]")
    if actions.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch can hardly compute with these
        actions = actions.long()
    require_finite("actions", actions)
    if names is None:
        return actions, None
    if actions.ndim != 1 or actions.is_floating_point() or actions.min() < 0 or actions.max() >= len(names):
        raise ValueError(f"with action_names, actions must be whole numbers from 0 to {len(names) - 1}")
    return actions, [str(name) for name in names]
