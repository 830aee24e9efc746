"""The rows of a Bellman table, with a name for each axis."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import reduce

import torch
from torch import Tensor

from torchrl_fe.kernels import reference
from torchrl_fe.kernels.rows import FlatRows


class Axis(IntEnum):
    """The axes of `Rows`, in order. The controller chooses a time step and an action."""

    NODE = 0
    TIME_STEP = 1
    ACTION = 2
    OUTCOME = 3


@dataclass(frozen=True)
class Rows:
    """Q = rewards + the sum, over the outcomes, of weights times the value of each entry.

    An outcome that leans on several nodes has an entry for each, unless it is in the compact form that
    `FlatRows` describes.
    """

    rewards: Tensor  # [node, time step, action]; -inf rules the choice out
    nodes: Tensor  # [node, time step, action, outcome]
    weights: Tensor  # likewise
    codes: Tensor | None = None  # [node, time step, action, outcome, d]
    moves: Tensor | None = None
    notes: Mapping[str, Tensor] = field(default_factory=dict)  # from the models: [node, time step, ...]
    disturbances: int = 1  # the action axis holds so many rows for each action in turn

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def nbytes(self) -> int:
        stored = (self.rewards, self.nodes, self.weights, self.codes, self.moves)
        return sum(tensor.nbytes for tensor in stored if tensor is not None)

    def discounts(self) -> Tensor:
        return self.weights.sum(Axis.OUTCOME)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        """Rows made by changing each tensor in the same way, along the node or the time step."""
        codes = None if self.codes is None else change(self.codes)
        notes = {name: change(note) for name, note in self.notes.items()}
        return Rows(
            change(self.rewards),
            change(self.nodes),
            change(self.weights),
            codes,
            self.moves,
            notes,
            self.disturbances,
        )

    def worst(self, field: Tensor) -> Tensor:
        """`[node, time step, action]`: the least over the disturbances, of something found for each row."""
        if self.disturbances == 1:
            return field
        return reduce(torch.minimum, field.unflatten(Axis.ACTION, (-1, self.disturbances)).unbind(-1))

    def for_each_row(self, field: Tensor) -> Tensor:
        """`[node, 1, row]`, from `[node, action]`."""
        return field.repeat_interleave(self.disturbances, 1)[:, None]

    def part(self, nodes: slice | Tensor) -> "Rows":
        return self.map(lambda tensor: tensor[nodes])

    def flat(self) -> FlatRows:
        """The same memory as the kernels read it, with one axis for all that the controller chooses."""

        def merged(tensor: Tensor) -> Tensor:
            return tensor.flatten(Axis.TIME_STEP, Axis.ACTION)

        codes = None if self.codes is None else merged(self.codes)
        return FlatRows(merged(self.rewards), merged(self.nodes), merged(self.weights), codes, self.moves)

    def q_values(self, values: Tensor) -> Tensor:
        """`[node, time step, action]`, by the reference kernel, which suits a few rows."""
        return reference.q_values(self.flat(), values).view(self.rewards.shape)
