"""The best of some actions under a constraint, and the search of an interval for it."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.statement.interval import Interval

_CANDIDATES_WORTH_A_CALL = 1 << 13  # with fewer, the time goes into calling the model
_COARSEST_FOR_VECTORS = 2e-3  # of the spacing of the levels; each digit takes many passes
_NEAR_THE_ENDS = 24  # halvings of the spacing, in which a narrow range of possible actions is looked for


class Options(NamedTuple):
    """Q and the clearance of some actions at each node, `[node, k]`."""

    q: Tensor
    clearance: Tensor | None

    def best(self, least: Tensor | None) -> Tensor:
        """`[node, 1]`: the best column with at least that clearance, or else the one with most."""
        if self.clearance is None or least is None:
            return self.q.argmax(1, keepdim=True)
        best, column = self.q.where(self.clearance >= least[:, None], -math.inf).max(1, keepdim=True)
        return column.where(
            best > -math.inf, self.clearance.where(self.q > -math.inf, -math.inf).argmax(1, keepdim=True)
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> "Options":
        return Options(change(self.q), None if self.clearance is None else change(self.clearance))

    def at(self, columns: Tensor) -> "Options":
        return self.map(lambda field: field.gather(1, columns))

    def beside(self, other: "Options") -> "Options":
        q = torch.cat([self.q, other.q], 1)
        if self.clearance is None or other.clearance is None:
            return Options(q, None)
        return Options(q, torch.cat([self.clearance, other.clearance], 1))


Judge = Callable[[Tensor], Options]  # of candidates [node, k, c]


@dataclass(frozen=True)
class Zoom:
    """Zooms in on the best action of an interval. Unlike a parabola it is not misled by kinks or by limits."""

    interval: Interval
    judge: Judge
    least: Tensor | None

    def run(
        self, columns: Tensor, best: Options, guesses: Tensor | None, precision: float
    ) -> tuple[Tensor, Options]:
        interval = self.interval
        low, high = interval.limits.to(columns.device)
        levels = interval.levels.to(columns.device).view(-1, len(low))
        own = levels[columns[:, 0]]
        reach = interval.spacing.to(columns.device).expand_as(own)
        is_stuck = best.q == -math.inf
        if is_stuck.any():
            halvings = torch.arange(1, _NEAR_THE_ENDS, dtype=torch.float64, device=low.device)
            shares = 0.5 ** halvings[:, None] / (interval.count - 1)
            ends = torch.cat([torch.lerp(low, high, shares), torch.lerp(high, low, shares)])
            own, best = self._better(own, best, ends.expand(len(own), -1, -1))
            reach = reach.minimum((own - low).minimum(high - own)).where(is_stuck, reach)
        if guesses is not None:
            own, best = self._better(own, best, guesses)
        precision = precision if len(low) == 1 else max(precision, _COARSEST_FOR_VECTORS)
        offsets, shrinking = _pattern(len(low), len(own))
        for _ in range(math.ceil(math.log(precision) / math.log(shrinking))):
            tried = torch.addcmul(own[:, None], offsets.to(own.device), reach[:, None])
            own, best = self._better(own, best, tried.clamp_(low, high))
            reach = reach * shrinking
        return own, best

    def _better(self, own: Tensor, best: Options, tried: Tensor) -> tuple[Tensor, Options]:
        options = best.beside(self.judge(tried))
        columns = options.best(self.least)
        candidates = torch.cat([own[:, None], tried], 1)
        return candidates.take_along_dim(columns[..., None], 1)[:, 0], options.at(columns)


def _pattern(numbers: int, nodes: int) -> tuple[Tensor, float]:
    """Offsets `[k, c]` within a reach of 1, and by how much the reach then shrinks."""
    if numbers == 1:
        side = max(1, min(15, _CANDIDATES_WORTH_A_CALL // (2 * nodes)))
        steps = [step / (side + 1) for step in range(-side, side + 1) if step]
        return torch.tensor(steps, dtype=torch.float64)[:, None], 1 / (side + 1)
    # Diagonals too, or it would stop at a limit that ties two numbers together.
    ways = [
        way for way in itertools.product((-0.5, 0.0, 0.5), repeat=numbers) if 0 < sum(map(bool, way)) <= 2
    ]
    return torch.tensor(ways, dtype=torch.float64), 0.7
