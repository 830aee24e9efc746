"""Logs whose states are ids or counts."""

import torch
from torch import Tensor

from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import distinct_actions, looks_continuous

# Of the rows, those whose state was seen only once. It is the chance that the next state will be a new one.
_NOVEL = 0.1
_NOVEL_IN_FEW = 0.35
_FEW = 200
_GLANCE = 64


def is_table(data: Transitions) -> bool:
    """Whether the states are whole numbers that keep coming back."""
    for states in (data.states[:_GLANCE], data.states, data.next_states[~data.terminated]):
        if (states != states.round()).any():
            return False
    once = distinct_actions(data.states)[1].bincount() == 1
    if once.sum() > (_NOVEL if len(data) >= _FEW else _NOVEL_IN_FEW) * len(data):
        return False
    return not looks_continuous(distinct_actions(data.actions)[0], len(data))


def state_ids(data: Transitions) -> tuple[Tensor, Tensor]:
    """A number for each row's state, and for its next state."""
    arrivals = data.next_states.where(~data.terminated[:, None], data.states)
    return distinct_actions(torch.cat([data.states, arrivals]))[1].chunk(2)  # type: ignore[return-value]
