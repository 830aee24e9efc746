"""Logs whose states are ids or counts."""

import torch
from torch import Tensor

from torchrl_fe.identification.sequences import some_of
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import distinct_actions, looks_continuous
from torchrl_fe.support.least_squares import left_by, size_of

# Of the rows, those whose state was seen only once. It is the chance that the next state will be a new one.
_NOVEL = 0.1
_NOVEL_IN_FEW = 0.35
_FEW = 200
_GLANCE = 64
_SAMPLE = 5000
_SMOOTH = 0.1  # of its spread, by which a linear fit may miss a variable


def is_table(data: Transitions) -> bool:
    """Whether the states are whole numbers that keep coming back."""
    for states in (data.states[:_GLANCE], data.states, data.next_states[~data.terminated]):
        if (states != states.round()).any():
            return False
    ids = distinct_actions(data.states)[1]
    once = ids.bincount() == 1
    if once.sum() > (_NOVEL if len(data) >= _FEW else _NOVEL_IN_FEW) * len(data):
        return False
    actions, columns = distinct_actions(data.actions)
    if looks_continuous(actions, len(data)):
        return False
    is_thin = 2 * len((ids * len(actions) + columns).unique()) < len(once) * len(actions)
    return not (is_thin and data.action_names is None and _moves_smoothly(data))


def _moves_smoothly(data: Transitions) -> bool:
    """As a quantity does that a sensor reads in whole units. Its neighbours then tell more than its few counts."""
    rows = some_of(~data.terminated, _SAMPLE)
    if len(rows) < _FEW:
        return False
    states = data.states[rows].double()
    inputs = torch.cat([states, data.actions[rows].reshape(len(rows), -1)], 1)
    moves = data.next_states[rows] - states
    misses = size_of(left_by(inputs, moves))
    return bool(((misses <= _SMOOTH * states.std(0)) & (misses <= moves.std(0) / 2)).all())


def state_ids(data: Transitions) -> tuple[Tensor, Tensor]:
    """A number for each row's state, and for its next state."""
    arrivals = data.next_states.where(~data.terminated[:, None], data.states)
    return distinct_actions(torch.cat([data.states, arrivals]))[1].chunk(2)  # type: ignore[return-value]
