"""Observed steps in the form that learning on a mesh reads: straight pieces of trajectory with a reward rate."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.statement.steps import Step
from torchrl_fe.support.discounting import Discount, step_worth

_ON_A_FACE = 1e-4  # cells


class Segments(NamedTuple):
    """B pieces of trajectory."""

    starts: Tensor  # [B, d]
    moves: Tensor  # [B, d], unwrapped on periodic axes
    columns: Tensor  # the action's place in the action set
    durations: Tensor
    rewards: Tensor  # the reward rate times the duration
    terminated: Tensor
    terminal_rewards: Tensor  # paid on arrival where terminated

    def select(self, rows: Tensor | slice) -> "Segments":
        return Segments(*(field[rows] for field in self))

    def where(self, mask: Tensor) -> "Segments":
        """Those in the mask, which usually holds them all."""
        return self if mask.all() else self.select(mask.nonzero()[:, 0])

    @property
    def middles(self) -> Tensor:
        return torch.add(self.starts, self.moves, alpha=0.5)

    def leave_the_box(self, mesh: KuhnMesh) -> Tensor:
        """Which of them end on or past an exit face."""
        arrivals = self.starts + self.moves
        low, high = (
            mesh.domain.pushes_on(
                "exit", arrivals + way * _ON_A_FACE * mesh.widths, torch.full_like(arrivals, way)
            )
            for way in (-1, 1)
        )
        return (low | high).any(1)


def as_segments(starts: Tensor, columns: Tensor, step: Step, mesh: KuhnMesh, discount: Discount) -> Segments:
    """Those of the steps that start on the mesh, and that take time or end something."""
    starts = starts.double()
    moves = mesh.domain.displacement(starts, step.next_states.double())
    rewards = step.rewards.double()
    ended = step.terminated
    paid = torch.zeros_like(rewards) if step.terminal_rewards is None else step.terminal_rewards.double()
    if step.durations is None:  # a lump becomes the rate that is worth as much
        durations = torch.ones_like(rewards)
        rewards = rewards * (discount.rate / (1 - discount.gamma))
    else:
        durations = step.durations.double()
    if step.terminal_rewards is None or step.durations is None:
        # A last reward may then be a terminal one in disguise. As a rate, paths that skirt the end would collect it.
        last = ended.nonzero()[:, 0]
        worth = step_worth(rewards[last], ended[last], durations[last], None, discount)[0]
        rewards = rewards.index_fill(0, last, 0)
        paid = paid.index_add(0, last, worth / discount.after(durations[last]))
    segments = Segments(starts, moves, columns, durations, rewards, ended, paid)
    usable = mesh.domain.holds(starts, mesh.widths / 2) & ((durations > 0) | ended)
    return segments.where(usable)
