"""Observed steps in the form that every rule reads: straight pieces of trajectory with a reward rate."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.discounting import step_worth
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.inputs.transitions import Transitions


class Segments(NamedTuple):
    starts: Tensor  # [B, d]
    moves: Tensor  # [B, d], unwrapped on periodic axes
    columns: Tensor  # the action's place in the action set
    durations: Tensor
    rewards: Tensor  # the reward rate times the duration
    terminated: Tensor
    prizes: Tensor  # paid on arrival where terminated

    def select(self, rows: Tensor | slice) -> "Segments":
        return Segments(*(field[rows] for field in self))

    @property
    def middles(self) -> Tensor:
        return torch.add(self.starts, self.moves, alpha=0.5)


def read_segments(data: Transitions, columns: Tensor, rows: slice, mesh: KuhnMesh, gamma: float) -> Segments:
    """Those of the rows that lie on the mesh and that take time or end something."""
    starts, rewards, ended = data.states[rows].double(), data.rewards[rows].double(), data.terminated[rows]
    moves = mesh.domain.displacement(starts, data.next_states[rows].double())
    prizes = (
        torch.zeros_like(rewards) if data.terminal_rewards is None else data.terminal_rewards[rows].double()
    )
    if data.durations is None:  # a lump becomes the rate that is worth as much
        durations, rewards = torch.ones_like(rewards), rewards * (math.log(gamma) / (gamma - 1))
    else:
        durations = data.durations[rows].double()
    if data.terminal_rewards is None or data.durations is None:
        # A last reward may then be a prize in disguise. As a rate, paths that skirt the end would collect it.
        last = ended.nonzero()[:, 0]
        worth = step_worth(rewards[last], ended[last], durations[last], None, gamma)[0]
        rewards, prizes = (
            rewards.index_fill(0, last, 0),
            prizes.index_add(0, last, worth / gamma ** durations[last]),
        )
    segments = Segments(starts, moves, columns[rows], durations, rewards, ended, prizes)
    usable = mesh.domain.holds(starts, mesh.widths / 2) & ((durations > 0) | ended)
    return segments if usable.all() else segments.select(usable)
