"""The rows of a Bellman table, with a name for each axis."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.kernels import reference
from torchrl_fe.kernels.rows import FlatRows

_STORED = ("rewards", "nodes", "weights", "codes")


class RowAxis(IntEnum):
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

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """One after another, without their notes."""
        names = [name for name in _STORED if getattr(parts[0], name) is not None]
        fields: Any = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], notes={}, **fields)

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def nbytes(self) -> int:
        stored = (self.rewards, self.nodes, self.weights, self.codes, self.moves)
        return sum(tensor.nbytes for tensor in stored if tensor is not None)

    def discounts(self) -> Tensor:
        return self.weights.sum(RowAxis.OUTCOME)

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
        return reduce(torch.minimum, field.unflatten(RowAxis.ACTION, (-1, self.disturbances)).unbind(-1))

    def for_each_row(self, field: Tensor) -> Tensor:
        """From something found for each choice, `[node, time step, action]`."""
        return field if self.disturbances == 1 else field.repeat_interleave(self.disturbances, RowAxis.ACTION)

    def possible(self) -> Tensor:
        """`[node, time step, action]`: the choices that no disturbance rules out."""
        return self.worst(self.rewards) > -math.inf

    def only(self, is_usable: Tensor) -> "Rows":
        """With the choices outside a mask ruled out."""
        return replace(self, rewards=self.rewards.where(self.for_each_row(is_usable), -math.inf))

    def discounted(self, factor: float) -> "Rows":
        """With what follows each step worth only that share."""
        return replace(self, weights=factor * self.weights)

    def counting_steps(self) -> "Rows":
        """With a reward of -1 for each possible choice."""
        return replace(self, rewards=torch.full_like(self.rewards, -1.0)).only(self.possible())

    def ending_at(self, is_an_end: Tensor, reward: float) -> "Rows":
        """With every choice at the nodes of a mask ending at once, for that reward."""
        goes_on = ~is_an_end[:, None, None]
        return replace(
            self, rewards=self.rewards.where(goes_on, reward), weights=self.weights * goes_on[..., None]
        )

    def chosen(self, nodes: Tensor | None, choices: Tensor) -> "Rows":
        """One choice for each of those nodes, or for all. Choices are numbered through the time steps and actions."""
        nodes = torch.arange(len(self), device=choices.device) if nodes is None else nodes
        first = nodes * self.rewards.shape[1:].numel() + choices * self.disturbances
        places = (first[:, None] + torch.arange(self.disturbances, device=first.device)).flatten()

        def picked(field: Tensor) -> Tensor:
            found = field.flatten(0, RowAxis.ACTION).index_select(0, places)
            return found.view(len(nodes), 1, self.disturbances, *field.shape[3:])

        return self.without_notes().map(picked)

    def without_notes(self) -> "Rows":
        return replace(self, notes={})

    def put(self, nodes: Tensor, others: "Rows") -> None:
        """Overwrite the rows of those nodes, but not their notes."""
        for name in _STORED:
            if (own := getattr(self, name)) is not None:
                own.index_copy_(0, nodes, getattr(others, name))

    def part(self, nodes: slice | Tensor) -> "Rows":
        return self.map(lambda tensor: tensor[nodes])

    def flat(self) -> FlatRows:
        """The same memory as the kernels read it, with one axis for all that the controller chooses."""

        def merged(tensor: Tensor) -> Tensor:
            return tensor.flatten(RowAxis.TIME_STEP, RowAxis.ACTION)

        codes = None if self.codes is None else merged(self.codes)
        return FlatRows(merged(self.rewards), merged(self.nodes), merged(self.weights), codes, self.moves)

    def q_values(self, values: Tensor) -> Tensor:
        """`[node, time step, action]`, by the reference kernel, which suits a few rows."""
        return reference.q_values(self.flat(), values).view(self.rewards.shape)
