"""Which row of a log follows which."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchrl_fe.problems.transitions import Transitions

MOST_LAGS = 8  # of the autoregression of misses; fewer leave the noise of a sensor to bias a fit

_FEWEST_BLOCKS = 40  # a log with fewer episodes is cut into about this many stretches
_LONGEST_BLOCK = 2000
_STRETCH = 100  # rows


@dataclass(frozen=True)
class Series:
    """Rows in order of time."""

    rows: Tensor
    ages: Tensor  # how many of those just before each one lead up to it without a gap

    def lagged(self, values: Tensor, count: int) -> Tensor:
        """`[n, count]`: the value 1, 2, ... steps before each row, or 0 across a gap."""
        windows = torch.nn.functional.pad(values, (count, 0)).unfold(0, len(values), 1)
        return (windows[:count].flip(0) * self._reaches[:count]).T

    def filtered(self, columns: Tensor, coefficients: Tensor) -> Tensor:
        """`[n, k]`, less what an autoregression with these coefficients predicts of them."""
        source = columns.T.contiguous()
        result = source.clone()
        factors = self._reaches[: len(coefficients)] * -coefficients[:, None]
        for back, factor in enumerate(factors[: len(columns)], 1):
            result[:, back:].addcmul_(source[:, :-back], factor[back:])
        return result.T

    def centred(self, columns: Tensor, trust: Tensor) -> Tensor:
        """`[n, k]`, less their means over the trusted rows of each stretch."""
        stretches, lengths = self._stretches
        sums, counts = (
            torch.segment_reduce(each, "sum", lengths=lengths) for each in (columns * trust[:, None], trust)
        )
        return (columns - (sums / counts.clamp(min=1)[:, None])[stretches]) * trust[:, None]

    @property
    def stretch_count(self) -> int:
        return len(self._stretches[1])

    @cached_property
    def _stretches(self) -> tuple[Tensor, Tensor]:
        numbers = (self.ages % _STRETCH == 0).cumsum(0) - 1
        return numbers, numbers.unique_consecutive(return_counts=True)[1]

    @cached_property
    def _reaches(self) -> Tensor:
        """`[MOST_LAGS, n]`: 1 where the row so many steps before is there."""
        return (self.ages > torch.arange(MOST_LAGS, device=self.ages.device)[:, None]).double()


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
        return torch.empty_like(self.order).index_copy_(0, self.order, _since(self._opens))

    @cached_property
    def run_ages(self) -> Tensor:
        """How many lead up to it without a gap."""
        return torch.empty_like(self.order).index_copy_(0, self.order, _since(self.previous[self.order] < 0))

    @cached_property
    def blocks(self) -> Tensor:
        """Numbers for whole episodes, or for stretches of long ones. Near rows tell on each other, so a log is
        split only between blocks."""
        longest = min(max(1, len(self.order) // _FEWEST_BLOCKS), _LONGEST_BLOCK)
        opens = (self.ages % longest == 0)[self.order]
        return torch.empty_like(self.order).index_copy_(0, self.order, opens.cumsum(0) - 1)

    @cached_property
    def positions(self) -> Tensor:
        """For each row, its place in the whole `series`; or if it terminated, that of the next."""
        goes_on = (~self.data.terminated[self.order]).long()
        return torch.empty_like(self.order).index_copy_(0, self.order, goes_on.cumsum(0) - goes_on)

    def series(self, most: int | None = None, in_stretches: bool = True) -> Series:
        """At most so many of the rows that did not terminate, from all over the log."""
        rows = self.order[~self.data.terminated[self.order]]
        if most is not None and len(rows) > most:
            length = _STRETCH if in_stretches and self.are_runs else 1
            stretches = rows[: len(rows) // length * length].view(-1, length)
            rows = stretches[
                some_of(torch.ones_like(stretches[:, 0], dtype=torch.bool), most // length)
            ].flatten()
        return Series(rows, _since(self.previous[rows] != rows.roll(1)))

    def share_of_blocks(self, share: float, seed: int = 0) -> Tensor:
        """A mask of the rows in that share of the blocks, drawn at random."""
        count = int(self.blocks.max()) + 1
        ranks = torch.randperm(count, generator=torch.Generator().manual_seed(seed)).to(self.blocks.device)
        return (ranks < max(1, round(share * count)))[self.blocks]


def _since(marks: Tensor) -> Tensor:
    """How far each place is from the latest that is marked."""
    places = torch.arange(len(marks), device=marks.device)
    return places - places.where(marks, 0).cummax(0).values


def some_of(mask: Tensor, most: int) -> Tensor:
    """At most so many of the rows in a mask, evenly spread."""
    rows = mask.nonzero()[:, 0]
    if len(rows) <= most:
        return rows
    # With a random offset within each stride, so that no period of the log is met in step.
    offsets = torch.rand(most, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return rows[((torch.arange(most) + offsets) * (len(rows) / most)).long().to(rows.device)]
