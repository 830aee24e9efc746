"""One greedy step under hard constraints, by a second function (Elbert, Ebbesen and Guzzella 2013).

C is the least clearance that the best behaviour keeps from now on. V takes the best of the actions that keep C at 0
or more, and where there is none, the action that falls short by least. A penalty would instead be smeared into the
values of feasible states.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.best_rows import q_values_of
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.base import Model
from torchrl_fe.models.interval import Interval
from torchrl_fe.models.limits import FAR, LEAST_CLEARANCE, OVERSHOOT, TOUCHING

RULED_OUT = -FAR - 1  # the clearance of an action whose reward is -inf
_CANDIDATES_WORTH_A_CALL = 1 << 13  # with fewer, the time goes into calling the model
_PRECISION_OF_THE_SAFEST = 0.02  # of the spacing of the levels
_EXTRA = 0.1  # cells, for each unit of caution beyond the first
_COARSEST_FOR_VECTORS = 2e-3  # of the spacing of the levels; each digit takes many passes
_STEEPEST = 1.5  # for each cell
_NEAR = 1.5  # cells
_NEAR_THE_ENDS = 24  # halvings of the spacing, in which a narrow range of possible actions is looked for


class Outlook(NamedTuple):
    """What the constraints leave of one step. It does not depend on V."""

    following: Curved  # C after the step
    lasting: Tensor  # [node]: C before it, but for the state's own clearance
    levels: Tensor  # [node, m]: the clearance of each, less its doubt
    doubts: Tensor  # [node, 1]
    safest: Tensor | None  # [node, c], of an interval
    most: Tensor  # [node]: `lasting`, less its doubt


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


class Choice(NamedTuple):
    """For every node of the mesh."""

    levels: Options
    best: Options  # with one column
    least: Tensor | None  # the clearance that an action had to keep
    commands: Tensor | None  # [node, c]: the best action of an interval


@dataclass(frozen=True)
class Chooser:
    """`margin` is the clearance to keep if possible, in cells."""

    model: Model
    mesh: KuhnMesh
    interval: Interval | None
    margin: float
    caution: float = 1.0  # a factor on the doubts

    @cached_property
    def states(self) -> Tensor:
        return self.mesh.states()

    def outlook(self, table: Table, following: Tensor, t: float = 0.0) -> Outlook:
        """From C after the step."""
        curved = Curved(self.mesh, following)
        levels = table.gathered(_clearances(table.rows, curved))
        lasting, columns = levels.max(1, keepdim=True)
        safest = None
        if self.interval is not None:
            candidates = self.interval.levels.to(levels.device).view(levels.shape[1], -1)
            safest = candidates[columns[:, 0]]
            if ((lasting > -FAR) & (lasting < FAR)).any():
                start = Options(lasting[table.shard], None)
                search = _Search(self, table, t, lambda rows: Options(_clearances(rows, curved), None), None)
                found, best = search.run(columns[table.shard], start, None, _PRECISION_OF_THE_SAFEST)
                safest = table.gathered(found)
                lasting = table.gathered(best.q)
        # The same for every action, so that the safest stays the safest.
        doubts = self.doubt(torch.cat([levels, lasting], 1)).amax(1, keepdim=True)
        flattened = _flattened(self.mesh, lasting[:, 0].clamp(min=-FAR))
        return Outlook(curved, flattened, levels - doubts, doubts, safest, (lasting - doubts)[:, 0])

    def choose(
        self,
        table: Table,
        values: Tensor,
        outlook: Outlook | None,
        t: float = 0.0,
        last: Tensor | None = None,
        precision: float = 1e-4,
    ) -> Choice:
        """`table` holds the levels. The search of an interval also tries the `last` commands."""
        levels = Options(table.q_values(values), None if outlook is None else outlook.levels)
        least = None if outlook is None else outlook.most.clamp(min(self.margin, TOUCHING), self.margin)
        columns = levels.best(least)
        if self.interval is None:
            return Choice(levels, levels.at(columns), least, None)
        own = table.shard

        def judge(rows: Rows) -> Options:
            q = q_values_of(rows, values, self.mesh.backend)[:, 0]
            if outlook is None:
                return Options(q, None)
            return Options(q, _clearances(rows, outlook.following) - outlook.doubts[own])

        guesses = [guess[own] for guess in (last, outlook and outlook.safest) if guess is not None]
        search = _Search(self, table, t, judge, None if least is None else least[own])
        start = levels.at(columns).map(lambda field: field[own])
        commands, best = search.run(
            columns[own], start, torch.stack(guesses, 1) if guesses else None, precision
        )
        return Choice(levels, best.map(table.gathered), least, table.gathered(commands))

    def doubt(self, clearances: Tensor) -> Tensor:
        """How far `[node, k]` may be overstated between the vertices, by how much it bends near its zero."""
        field = clearances.view(*self.mesh.shape, -1)
        total = torch.full_like(field, _EXTRA * (self.caution - 1))
        for axis in self.mesh.domain.continuous:
            line = field.movedim(axis, 0)
            if len(line) > 2:
                lowest, highest = line.unfold(0, 3, 1).aminmax(dim=-1)
                counts = (lowest > RULED_OUT) & (lowest < _NEAR) & (highest > -_NEAR)
                bends = (line.diff(2, 0).abs_() + TOUCHING).clamp_(min=0).mul_(counts)
                total.movedim(axis, 0).add_(torch.cat([bends[:1], bends, bends[-1:]]), alpha=self.caution)
        return total.view_as(clearances)


def _flattened(mesh: KuhnMesh, clearance: Tensor) -> Tensor:
    """With the same zeros, but no cliffs. An unstable flow makes those, and they hide where the edge lies."""
    return clearance / (Curved(mesh, clearance).steepness / _STEEPEST).clamp(min=1)


def _clearances(rows: Rows, following: Curved) -> Tensor:
    """`[node, k]`: the least on the way, or after the worst outcome that goes on."""
    assert rows.codes is not None
    least = following.at(rows.nodes, rows.codes).masked_fill_(rows.weights == 0, FAR).amin(-1)
    if LEAST_CLEARANCE in rows.notes:
        least = least.add_(rows.notes[OVERSHOOT]).minimum(rows.notes[LEAST_CLEARANCE])
    return least.clamp_(min=-FAR).masked_fill_(rows.rewards == -math.inf, RULED_OUT)[:, 0]


@dataclass(frozen=True)
class _Search:
    """Zooms in on the best action of an interval. Unlike a parabola it is not misled by kinks or by limits."""

    chooser: Chooser
    table: Table
    t: float
    judge: Callable[[Rows], Options]
    least: Tensor | None

    def run(
        self, columns: Tensor, best: Options, guesses: Tensor | None, precision: float
    ) -> tuple[Tensor, Options]:
        interval = self.chooser.interval
        assert interval is not None
        low, high = interval.limits.to(columns.device)
        levels = interval.levels.to(columns.device).view(-1, len(low))
        own = levels[columns[:, 0]]
        reach = interval.spacing.to(columns.device).expand_as(own)
        is_stuck = best.q == -math.inf
        if is_stuck.any():
            shares = 0.5 ** torch.arange(1, _NEAR_THE_ENDS, dtype=torch.float64, device=low.device)[
                :, None
            ] / (interval.count - 1)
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
        chooser = self.chooser
        assert chooser.interval is not None
        shaped = tried.reshape(len(tried), 1, -1, *chooser.interval.low.shape)
        rows = assemble([chooser.model], chooser.mesh, chooser.states, self.table.shard, self.t, shaped)
        options = best.beside(self.judge(rows))
        columns = options.best(self.least)
        return torch.cat([own[:, None], tried], 1).take_along_dim(columns[..., None], 1)[:, 0], options.at(
            columns
        )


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
