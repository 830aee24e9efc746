"""One greedy step under hard constraints, by a second function (Elbert, Ebbesen and Guzzella 2013).

C is the least clearance that the best behaviour keeps from now on. V takes the best of the actions that keep C at 0
or more, and where there is none, the action that falls short by least. A penalty would instead be smeared into the
values of feasible states.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.best_rows import q_values_of
from torchrl_fe.bellman.clearances import RULED_OUT, bends_of, clearances_of, flattened, room_to
from torchrl_fe.bellman.judging import CompiledJudge
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.bellman.zooming import Judge, Options, Zoom
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.base import Model
from torchrl_fe.models.discrete import StepModel
from torchrl_fe.simulation.limits import FAR, TOUCHING
from torchrl_fe.statement.interval import Interval

_PRECISION_OF_THE_SAFEST = 0.02  # of the spacing of the levels
_EXTRA = 0.1  # cells, for each unit of caution beyond the first
_LEAST_BACKING = 5e-5  # of the interval, which covers the precision of the search
_MOST_BACKING = 0.01
_NEAR = 1.5  # cells


class Outlook(NamedTuple):
    """What the constraints leave of one step. It does not depend on V."""

    following: Curved  # C after the step
    lasting: Tensor  # [node]: C before it, but for the state's own clearance
    levels: Tensor  # [node, m]: the clearance of each, less its doubt
    doubts: Tensor  # [node, 1]
    safest: Tensor | None  # [node, c], of an interval
    most: Tensor  # [node]: `lasting`, less its doubt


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
    _judges: dict[bool, CompiledJudge] = field(default_factory=dict)  # by whether there are constraints

    @cached_property
    def states(self) -> Tensor:
        return self.mesh.states()

    def rows_of(self, table: Table, tried: Tensor, t: float) -> Rows:
        """For actions `[node, k, c]` of the interval, at the nodes whose rows `table` holds."""
        assert self.interval is not None
        shaped = tried.reshape(len(tried), 1, -1, *self.interval.low.shape)
        return assemble([self.model], self.mesh, self.states, table.shard, t, shaped)

    def judge(self, table: Table, values: Tensor, following: Curved | None, t: float) -> Judge:
        """Gives the `Options` of such actions, from V and C after the step."""
        compiled = self._compiled_judge(values, following)
        states = self.states[table.shard]

        def judged(tried: Tensor) -> Options:
            assert self.interval is not None
            if compiled is not None:
                return compiled(states, tried.reshape(len(tried), -1, *self.interval.low.shape), t)
            rows = self.rows_of(table, tried, t)
            q = rows.worst(q_values_of(rows, values, self.mesh.backend))[:, 0]
            return Options(q, None if following is None else clearances_of(rows, following))

        return judged

    def _compiled_judge(self, values: Tensor, following: Curved | None) -> CompiledJudge | None:
        if not isinstance(self.model, StepModel):
            return None
        is_constrained = following is not None
        if is_constrained not in self._judges:
            self._judges[is_constrained] = CompiledJudge(self.model, self.mesh, is_constrained)
        judge = self._judges[is_constrained]
        judge.look_at(values, following)
        return judge if judge.is_compiled else None

    def outlook(self, table: Table, following: Tensor, t: float = 0.0) -> Outlook:
        """From C after the step."""
        curved = Curved(self.mesh, following)
        levels = table.gathered(clearances_of(table.rows, curved))
        lasting, columns = levels.max(1, keepdim=True)
        safest = None
        if self.interval is not None:
            candidates = self.interval.levels.to(levels.device).view(levels.shape[1], -1)
            safest = candidates[columns[:, 0]]
            if ((lasting > -FAR) & (lasting < FAR)).any():
                start = Options(lasting[table.shard], None)
                judged = self.judge(table, following, curved, t)
                search = Zoom(self.interval, lambda tried: Options(judged(tried).clearance, None), None)  # type: ignore[arg-type]
                found, best = search.run(columns[table.shard], start, None, _PRECISION_OF_THE_SAFEST)
                safest = table.gathered(found)
                lasting = table.gathered(best.q)
        # The same for every action, so that the safest stays the safest.
        doubts = self.doubt(torch.cat([levels, lasting], 1)).amax(1, keepdim=True)
        most = (lasting - doubts)[:, 0]
        is_dead = lasting[:, 0] == RULED_OUT
        lasting = flattened(self.mesh, lasting[:, 0].where(~is_dead, FAR))
        if is_dead.any():
            room = room_to(self.mesh, is_dead)
            lasting = lasting.minimum(room)
            most = most.minimum(room)
        return Outlook(curved, lasting, levels - doubts, doubts, safest, most)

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
        judged = self.judge(table, values, outlook and outlook.following, t)  # type: ignore[arg-type]

        def judge(tried: Tensor) -> Options:
            q, clearance = judged(tried)
            return Options(
                q, None if outlook is None or clearance is None else clearance - outlook.doubts[own]
            )

        guesses = [guess[own] for guess in (last, outlook and outlook.safest) if guess is not None]
        search = Zoom(self.interval, judge, None if least is None else least[own])
        start = levels.at(columns).map(lambda each: each[own])
        commands, best = search.run(
            columns[own], start, torch.stack(guesses, 1) if guesses else None, precision
        )
        return Choice(levels, best.map(table.gathered), least, table.gathered(commands))

    def backed_off(self, table: Table, commands: Tensor, t: float) -> Tensor:
        """Commands on the edge of the possible move in by how much they bend, so that their means are possible too."""
        interval = self.interval
        if interval is None or not table.per_node(lambda rows: rows.rewards.isinf().flatten(1).any(1)).any():
            return commands
        low, high = interval.limits.to(commands.device)
        bends = bends_of(self.mesh, commands, lambda *_: True) / 4
        moves = (bends + _LEAST_BACKING * (high - low)).minimum(_MOST_BACKING * (high - low))
        ways = torch.eye(len(low), dtype=torch.float64, device=low.device)
        tried = (commands[:, None] + moves[:, None] * torch.cat([ways, -ways])).clamp(low, high)[table.shard]
        rows = self.rows_of(table, tried, t)
        above, below = table.gathered(rows.worst(rows.rewards)[:, 0].isinf().double()).chunk(2, 1)
        return (commands + moves * (below - above)).clamp(low, high)

    def doubt(self, clearances: Tensor) -> Tensor:
        """How far `[node, k]` may be overstated between the vertices, by how much it bends near its zero."""
        bends = bends_of(
            self.mesh, clearances, lambda least, most: (least > RULED_OUT) & (least < _NEAR) & (most > -_NEAR)
        )
        return self.caution * (bends + TOUCHING).clamp_(min=0) + _EXTRA * (self.caution - 1)
