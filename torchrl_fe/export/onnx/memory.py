"""A policy's history in ONNX. The caller carries it from one step to the next."""

import math

import numpy as np

from torchrl_fe.export.onnx.graph import Value
from torchrl_fe.laws.memory import Memory


def past_steps(memory: Memory, observations: Value, remembered: Value) -> list[Value]:
    """The observation and the action `[B, width]` of each step back."""
    graph = observations.graph
    flag = remembered.take([0], 1)
    resting = graph.op("Concat", observations, flag * 0 + np.array([memory.rest]), axis=1)
    places = 1 + np.arange(memory.steps * memory.width).reshape(memory.steps, -1)
    return [remembered.take(each, 1).where(flag > 0, resting) for each in places]


def state_with(memory: Memory, observations: Value, past: list[Value]) -> Value:
    """`Memory.state`."""
    periods = np.nan_to_num(memory.periods, posinf=0)
    parts = [observations]
    later = observations
    for step in past:
        earlier = step.take(np.arange(memory.observed), 1)
        change = later - earlier
        turns = (change / np.where(periods > 0, periods, math.inf) + 0.5).floor()
        parts += [change - turns * periods, step.take(np.arange(memory.observed, memory.width), 1)]
        later = earlier
    return observations.graph.op("Concat", *parts, axis=1).take([*range(memory.observed), *memory.kept], 1)


def memory_after(memory: Memory, observations: Value, actions: Value, past: list[Value]) -> Value:
    """`Memory.after`."""
    taken = actions.double().reshape(-1, len(memory.rest))
    flag = observations.take([0], 1) * 0 + 1
    return observations.graph.op("Concat", flag, observations, taken, *past[:-1], axis=1)
