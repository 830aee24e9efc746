"""What lets code for states be written once, for a batch `[..., d]` and for the nodes of one row."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.operations import kind_of
from torchrl_fe.graph.trees import graph_of, vector

States = Any  # a tensor `[..., d]`, or an array of d nodes


def columns_of(states: States) -> Sequence[Any]:
    """One for each axis."""
    return states.unbind(-1) if isinstance(states, Tensor) else states


def from_columns(columns: Iterable[Any]) -> States:
    """States from their columns."""
    listed = list(columns)
    return torch.stack(listed, -1) if isinstance(listed[0], Tensor) else vector(listed)


def filled(states: States, value: float, dtype: torch.dtype = torch.float64) -> Any:
    """A column that has this value for each of the states."""
    if isinstance(states, Tensor):
        return states.new_full(states.shape[:-1], value, dtype=dtype)
    return graph_of(states).operand(value, kind_of(dtype))
