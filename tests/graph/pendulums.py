"""A rollout of coupled pendulums under a law that reads a table, as nodes and as plain torch."""

import math

import torch

from torchrl_fe.graph.control import repeat, require, store
from torchrl_fe.graph.trees import all_finite, graph_of, vector, where

CELLS = 4
ACTIONS = 3
TOP_SPEED = 4.0
LEAST_RETURN = 0.5  # a row ends when it has earned this


def table_for(size):
    """The value of each action at each vertex."""
    return torch.randn(
        (CELLS + 1) ** size * ACTIONS, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )


def _slopes(state, torque):
    """Of columns, which may be nodes or tensors. Each angle is followed by its speed."""
    angles = state[0::2]
    slopes = []
    for number, speed in enumerate(state[1::2]):
        coupling = (angles[number - 1] - angles[number]).sin()
        slopes += [speed, angles[number].sin() + 0.5 * torque - 0.1 * speed + 0.3 * coupling]
    return slopes, sum(angle.cos() for angle in angles)


def _torque(state, entry, strides):
    """The best action, interpolated along the edges at the cell's first vertex."""
    places = [((column + TOP_SPEED) * (CELLS / 2 / TOP_SPEED)).clamp(0.0, CELLS - 0.5) for column in state]
    first = sum(place.long() * stride for place, stride in zip(places, strides, strict=True))
    worths = []
    for action in range(ACTIONS):
        base = entry(first + action)
        rises = [entry(first + stride + action) - base for stride in strides]
        worths.append(
            base + sum(rise * (place - place.floor()) for rise, place in zip(rises, places, strict=True))
        )
    return (worths[2] > worths[1]).double() - (worths[0] > worths[1]).double()


def _strides(size):
    return [ACTIONS * (CELLS + 1) ** axis for axis in range(size)]


def _refuse(state, torque):
    raise ValueError(f"no slope at {state.tolist()}")


def rollout(start, steps, step, table, record):
    """The last state and the return, by the classical Runge-Kutta method. It records each state."""
    graph = graph_of(start)
    strides = [graph.setting(stride) for stride in _strides(len(start))]

    def advance(number, carried):
        state, earned = carried
        torque = _torque(state, table.__getitem__, strides)

        def stage(order, partial):
            point, end, earned = partial
            slopes, rate = _slopes(point, torque)
            require(all_finite([*slopes, rate]), (point, torque), _refuse)
            share = where((order == 0) | (order == 3), 1 / 6, 1 / 3) * step
            reach = where(order == 2, 1.0, 0.5) * step
            return state + vector(slopes) * reach, end + vector(slopes) * share, earned + rate * share

        _, end, earned = repeat(4, stage, (state, state, earned))
        store(record, number, end)
        return end, earned

    return repeat(steps, advance, (start, 0.0), lambda carried: carried[1] < LEAST_RETURN)


def rollout_in_torch(starts, steps, step, table):
    """The same, and the record, which is NaN once a row has ended."""
    state = starts.T
    earned = torch.zeros(len(starts), dtype=torch.float64)
    record = []
    for _ in range(steps):
        torque = _torque(state, table.take, _strides(len(state)))
        point, end, gain = state, state, 0.0
        for share, reach in ((1 / 6, 0.5), (1 / 3, 0.5), (1 / 3, 1.0), (1 / 6, 0.0)):
            slopes, rate = _slopes(point, torque)
            point = state + torch.stack(slopes) * (reach * step)
            end = end + torch.stack(slopes) * (share * step)
            gain = gain + rate * (share * step)
        is_going = earned < LEAST_RETURN
        record.append(end.where(is_going, math.nan))
        state = end.where(is_going, state)
        earned = (earned + gain).where(is_going, earned)
    return state.T, earned, torch.stack(record)
