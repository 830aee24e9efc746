"""Which row of a log follows which."""

from functools import cached_property

import torch
from torch import Tensor

from torchrl_fe.problems.transitions import Transitions

_FEWEST_BLOCKS = 40  # a log with fewer episodes is cut into about this many stretches
_LONGEST_BLOCK = 2000


class Sequences:
    """The rows of a log in order of time. A row continues another if it starts where that one arrived.

    Attributes:
        order: the rows, episode by episode.
        previous, following: for each row, the one before and after it, or -1.
    """

    def __init__(self, data: Transitions) -> None:
        rows = torch.arange(len(data), device=data.device)
        self.data = data
        self.order = rows if data.episodes is None else data.episodes.argsort(stable=True)
        before = self.order[:-1]
        after = self.order[1:]
        linked = (data.next_states[before] == data.states[after]).all(1) & ~data.terminated[before]
        same_episode = linked if data.episodes is None else data.episodes[before] == data.episodes[after]
        linked = linked & same_episode
        self.previous = torch.full_like(rows, -1).index_copy_(0, after, before.where(linked, -1))
        self.following = torch.full_like(rows, -1).index_copy_(0, before, after.where(linked, -1))
        self._opens = torch.nn.functional.pad(~same_episode, (1, 0), value=True)  # in order of time

    @cached_property
    def are_runs(self) -> bool:
        """Whether the log holds trajectories, and not single steps from scattered states."""
        return bool((self.previous >= 0).double().mean() > 0.5)

    @cached_property
    def ages(self) -> Tensor:
        """How many rows of its episode come before each row."""
        places = torch.arange(len(self.order), device=self.order.device)
        in_order = places - places.where(self._opens, 0).cummax(0).values
        return torch.empty_like(places).index_copy_(0, self.order, in_order)

    @cached_property
    def blocks(self) -> Tensor:
        """Numbers for whole episodes, or for stretches of long ones. Near rows tell on each other, so a log is
        split only between blocks."""
        longest = min(max(1, len(self.order) // _FEWEST_BLOCKS), _LONGEST_BLOCK)
        opens = (self.ages % longest == 0)[self.order]
        return torch.empty_like(self.order).index_copy_(0, self.order, opens.cumsum(0) - 1)

    def share_of_blocks(self, share: float, seed: int = 0) -> Tensor:
        """A mask of the rows in that share of the blocks, drawn at random."""
        count = int(self.blocks.max()) + 1
        ranks = torch.randperm(count, generator=torch.Generator().manual_seed(seed)).to(self.blocks.device)
        return (ranks < max(1, round(share * count)))[self.blocks]


def some_of(mask: Tensor, most: int) -> Tensor:
    """At most so many of the rows in a mask, evenly spread."""
    rows = mask.nonzero()[:, 0]
    if len(rows) <= most:
        return rows
    # With a random offset within each stride, so that no period of the log is met in step.
    offsets = torch.rand(most, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return rows[((torch.arange(most) + offsets) * (len(rows) / most)).long().to(rows.device)]
