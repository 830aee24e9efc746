"""What a closed loop needs of the thing that it controls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import FLAG, REAL
from torchrl_fe.graph.randomness import Stream
from torchrl_fe.graph.trees import Vector, where
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.steps import Step
from torchrl_fe.support.discounting import Discount, step_worth
from torchrl_fe.support.options import as_count
from torchrl_fe.support.ranks import current_ranks


class Move(NamedTuple):
    """One step of one row, as nodes."""

    next_state: Vector
    reward: Any
    ended: Any
    duration: Any
    terminal_reward: Any
    is_spread: Any  # whether the reward is paid evenly over the duration, and not at once
    touched_a_wall: Any = False
    notes: Any = ()  # the plant's own, for `finish` or for an observer

    def worth(self, discount: Discount) -> tuple[Node, Node]:
        """As `step_worth`."""
        graph = self.next_state[0].graph
        fields = self.reward, self.ended, self.duration, self.terminal_reward, self.is_spread
        reward, ended, duration, paid, is_spread = map(graph.operand, fields)
        spread, at_once = (step_worth(reward, ended, lasts, paid, discount) for lasts in (duration, None))
        return where(is_spread, spread, at_once)


def as_fields(step: Step) -> list[Tensor]:
    """The first fields of a `Move`, as tensors. `fields_of_a_move` has their forms."""
    rewards = step.rewards
    durations = torch.ones_like(rewards) if step.durations is None else step.durations
    paid = torch.zeros_like(rewards) if step.terminal_rewards is None else step.terminal_rewards
    return [*step[:3], durations, paid, torch.full_like(step.terminated, step.durations is not None)]  # type: ignore[list-item]


def fields_of_a_move(dimension: int) -> list[tuple[Any, tuple[int, ...]]]:
    """The kind and shape of each of `as_fields`."""
    return [(REAL, (dimension,)), (REAL, ()), (FLAG, ()), (REAL, ()), (REAL, ()), (FLAG, ())]


class Seeding:
    """A simulator's seed, and the steps that it has drawn, so that it goes on where it was."""

    def __init__(self, seed: int) -> None:
        self._seed = as_count("seed", seed, least=0)
        self.steps = 0

    @property
    def seed(self) -> int:
        """Each rank has its own, or all would draw the same paths."""
        return (self._seed + (current_ranks.get().rank << 20)) % 2**63


class Plant:
    """Takes one step of one row.

    Attributes:
        action_shape: of one action, if it is known.
        untraced: the functions that are called as they are, each with the reason.
        has_effects: whether a step changes something outside it, so that a run cannot be repeated.
        state_type: that of the states that it has given.
        feedback: what acts on it, once it is in a loop.
    """

    action_shape: Sequence[int] | None = None
    has_effects = False
    state_type = torch.float64
    feedback: Any = None

    def __init__(self, untraced: dict[str, str], seeding: Seeding, backend: str = "auto") -> None:
        self.untraced = untraced
        self.seeding = seeding
        self.backend = backend

    def begin(self, at: Inputs, stream: Stream) -> Move:
        """The step. Of one that ends, only `ended` need be right yet."""
        raise NotImplementedError

    def finish(self, move: Move) -> Move:
        """The whole of a step that `begin` gave. A loop can leave this until after its last round."""
        return move

    def finer(self) -> bool:
        """Take shorter substeps from now on, if they could avoid a place where a function is not finite."""
        return False
