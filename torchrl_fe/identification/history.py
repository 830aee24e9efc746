"""Puts earlier observations and actions into the states of a log."""

from collections.abc import Iterable

import torch
from torch import Tensor

from torchrl_fe.identification.sequences import Sequences
from torchrl_fe.identification.study import Study
from torchrl_fe.laws.memory import Memory
from torchrl_fe.problems.transitions import Transitions


def memory_of(study: Study, places: Iterable[int]) -> Memory | None:
    """That keeps these places of the full state. What comes from far back must pass through each later step."""
    observed = study.data.dimension
    rest = study.coding.rest
    width = observed + len(rest)
    kept = sorted({later for place in places for later in range(place, observed - 1, -width)})
    if not kept:
        return None
    periods = study.axes.metric.periods if study.is_large_enough else study.periods
    return Memory((kept[-1] - observed) // width + 1, periods, rest, tuple(kept))


def whole_memory(study: Study, steps: int) -> Memory:
    """That keeps all of so many steps, at least one."""
    observed = study.data.dimension
    memory = memory_of(study, range(observed, observed + steps * (observed + len(study.coding.rest))))
    assert memory is not None
    return memory


def remembered_at(sequences: Sequences, rows: Tensor, memory: Memory) -> Tensor:
    """What a policy would remember on reaching these rows, had it taken the logged actions."""
    data = sequences.data
    actions = data.actions.reshape(len(data), -1)
    parts = [torch.ones_like(rows, dtype=torch.float64)[:, None]]
    for _ in range(memory.steps):
        earlier = sequences.previous[rows]
        rows = earlier.where(earlier >= 0, rows)
        observations = data.states[rows].double()
        assumed = memory.assumed_actions(observations)
        parts += [observations, actions[rows].double().where(earlier[:, None] >= 0, assumed)]
    return torch.cat(parts, 1)


def states_at(sequences: Sequences, rows: Tensor, memory: Memory | None) -> Tensor:
    """Those of a memory, in float64."""
    observations = sequences.data.states[rows].double()
    return (
        observations if memory is None else memory.state(observations, remembered_at(sequences, rows, memory))
    )


def require_trajectories(sequences: Sequences, steps: int) -> None:
    """Raise unless most rows have so many steps before them."""
    count = int((sequences.run_ages >= steps).sum())
    if 2 * count < len(sequences.data):
        raise ValueError(
            f"history = {steps} needs trajectories, but only {count:,} of {len(sequences.data):,} rows have that "
            "many steps before them; each next state must be the state of the following row of its episode"
        )


def state_names(data: Transitions, memory: Memory | None) -> list[str] | None:
    """Of the states of a memory."""
    return data.state_names if memory is None else memory.names(data.state_names)


def with_memory(data: Transitions, memory: Memory) -> tuple[Transitions, Tensor]:
    """The rows that have enough steps before them, in the states of that memory, and their numbers."""
    sequences = Sequences(data)
    rows = (sequences.run_ages >= memory.steps).nonzero()[:, 0]
    part = data[rows]
    states = states_at(sequences, rows, memory)
    arrivals = memory.next_states(states, part.actions.double(), part.next_states.double())
    states, arrivals = (each.to(data.states.dtype) for each in (states, arrivals))
    return part.replace(states=states, next_states=arrivals, state_names=state_names(data, memory)), rows
