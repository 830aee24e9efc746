"""Puts earlier observations and actions into the states of a log."""

import dataclasses

import torch
from torch import Tensor

from torchrl_fe.identification.features import Features
from torchrl_fe.identification.regression import share_explained
from torchrl_fe.identification.sequences import Sequences
from torchrl_fe.identification.study import Study
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.laws.memory import Memory
from torchrl_fe.problems.transitions import Transitions

_WELL_PREDICTED = 0.1  # a quadratic leaves less than this of a smooth system
_WORTH_AN_AXIS = 0.1  # of what is still unexplained; each axis makes neighbours scarcer


def with_memory(data: Transitions, memory: Memory) -> tuple[Transitions, Tensor]:
    """The rows that have enough steps before them, in the states of that memory, and their numbers."""
    previous = Sequences(data).previous
    rows = earlier = torch.arange(len(data), device=data.device)
    actions = data.actions.reshape(len(data), -1).double()
    parts = [torch.ones_like(actions[:, :1])]
    for _ in range(memory.steps):
        earlier = previous[earlier].where(earlier >= 0, -1)
        parts += [data.states[earlier].double(), actions[earlier]]
    rows = rows[earlier >= 0]
    if 2 * len(rows) < len(data):
        raise ValueError(
            f"history = {memory.steps} needs trajectories, but only {len(rows):,} of {len(data):,} rows have that "
            "many steps before them; each next state must be the state of the following row of its episode"
        )
    part = data[rows]
    remembered = torch.cat(parts, 1)[rows]
    states = memory.state(part.states, remembered)
    arrivals = memory.state(part.next_states, memory.after(part.states, part.actions, remembered))
    names = memory.names(data.state_names or [f"x{axis}" for axis in range(data.dimension)])
    return part.replace(states=states, next_states=arrivals, state_names=names), rows


def choose_memory(study: Study, steps: int) -> Memory:
    """Keep what helps to predict the next observation, the reward or a controller's action."""
    dimension = study.data.dimension
    levels = study.coding.levels.reshape(len(study.coding.levels), -1).double()
    rest = levels[levels.square().sum(1).argmin()]
    every = tuple(range(dimension, dimension + steps * (dimension + len(rest))))
    periods = study.axes.metric.periods if study.is_large_enough else study.periods
    memory = Memory(steps, periods, tuple(rest.tolist()), every)
    full = Study(with_memory(study.data, memory)[0], [*periods, *[None] * len(every)], study.coding)
    if not full.is_large_enough:
        return memory
    rows = full.sample
    states = full.data.states[rows]
    held_out = full.held_out[rows]
    codes = full.codes(rows)
    outputs = full.outputs(rows)[:, [*range(dimension), -1]]
    questions = [(codes, outputs)] + [(codes[:, :0], codes)] * bool(study.feedback)

    def design(axes: list[int], given: Tensor) -> Tensor:
        metric = Metric((1.0,) * len(axes), tuple(full.periods[axis] for axis in axes))
        features = Features(states[:, axes], given, metric)
        return features(states[:, axes], given, features.sizes[:2][-1])

    def gain(axis: int) -> float:
        shares = (
            share_explained(
                design(axes, given), design([*axes, axis], given), targets, held_out, _WELL_PREDICTED
            )
            for given, targets in questions
        )
        return max(float(share.sum()) for share in shares)

    axes = list(range(dimension))
    while left := [axis for axis in every if axis not in axes]:
        best, axis = max((gain(axis), axis) for axis in left)
        if best < _WORTH_AN_AXIS:
            break
        axes.append(axis)
    # What is kept from far back must pass through each later step, or the state could not be predicted.
    kept = {later for axis in axes[dimension:] for later in range(axis, dimension - 1, -memory.width)}
    return dataclasses.replace(memory, kept=tuple(sorted(kept)))
