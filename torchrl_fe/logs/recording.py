"""The checked columns of a log, which the readers give and `fe.Transitions` builds on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.statement.actions import holds_words, place_of_word
from torchrl_fe.support.checks import Device, as_device, as_flags, as_floats, as_tensor, require_finite
from torchrl_fe.support.copying import rebuilt
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_names

UNCONFIRMED_ORDER = "as in the file, which no clock or counter bears out"  # in `source`; a fit then checks it


class UserCode:
    """A function that goes with a log in memory. A pickled log leaves it behind, since a lambda cannot go."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Recording:
    """`n` observed steps, as tensors on one device. `fe.Transitions` describes the arguments."""

    reward_function: UserCode | None = None  # that gave the rewards

    @ignoring_the_default_device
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
        device = states.device
        count = len(states)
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
            paid = as_floats("terminal_rewards", terminal_rewards, device)
            self.terminal_rewards = _column("terminal_rewards", paid, count)
        self.episodes: Tensor | None = None
        if episodes is not None:
            self.episodes = _column("episodes", as_tensor("episodes", episodes, device), count)
        self.state_names = as_names("state_names", state_names, self.dimension)
        self.source = dict(source or {})

    @property
    def dimension(self) -> int:
        return self.states.shape[1]

    @property
    def device(self) -> torch.device:
        return self.states.device

    def __len__(self) -> int:
        return len(self.states)

    def replace(self, **changes: Any) -> Self:
        """A copy with some constructor arguments changed."""
        if holds_words(changes.get("actions")):  # new words bring their own names
            changes.setdefault("action_names", None)
        return rebuilt(self, Recording, changes)

    def to(self, device: torch.device | str) -> Self:
        """The same log on a device."""
        return self if as_device(device) == self.device else self.replace(device=device)


def is_order_unconfirmed(data: Recording) -> bool:
    """Whether only their places in a file say that some of its rows follow each other."""
    order = data.source.get("order")
    return UNCONFIRMED_ORDER in (order.values() if isinstance(order, Mapping) else [order])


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
    names = as_names("action_names", names)
    if holds_words(value):
        if names is not None:  # they give the order
            value = [place_of_word(word, names, "action_names") for word in value]
            return _actions(value, names, count, device)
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
    return actions, list(names)
