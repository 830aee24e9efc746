"""The backward sweeps of a safety problem, over a horizon or until they settle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchrl_fe.bellman.backups import reach_avoid_q_values
from torchrl_fe.bellman.driver import Iteration
from torchrl_fe.bellman.induction import BackwardInduction, Layer
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.laws.safety import ABSENT
from torchrl_fe.methods.on_mesh.drift import harmless_loss
from torchrl_fe.methods.on_mesh.scheme import Scheme
from torchrl_fe.models.safety import ReachAvoid
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.checkpoints import over_time
from torchrl_fe.support.errors import NotConverged

_SETTLED = 0.1  # these four are in changes of the clearance over a cell
_PLATEAU = 1.5
_STILL = 1e-7
_NEAR = 2.0
_OF_THE_PEAK = 0.7
_GROWTH = 1.6  # of the change, from one doubling to the next


@dataclass(frozen=True)
class Sweeps:
    """They carry the best Q, and not V. The rows read both functions exactly, and V would only add their kinks."""

    scheme: Scheme
    mesh: KuhnMesh
    functions: ReachAvoid
    holds: int = 1  # of the model's steps in one of the scheme's. The disturbance may change at each

    @property
    def has_a_target(self) -> bool:
        return self.functions.problem.target.is_given

    def over_time(self) -> tuple[Tensor, Table]:
        """The layers of a law, and the rows of a step."""
        scheme = self.scheme
        own = self.own(scheme.steps * scheme.dt)
        table = scheme.table((scheme.steps - 1) * scheme.dt)

        def earlier(number: int, later: Layer) -> Layer:
            t = (scheme.steps - number) * scheme.dt
            times = [t + hold * scheme.dt / self.holds for hold in range(self.holds)]
            tables = [scheme.table(each) if scheme.is_timed else table for each in times]
            q = self.q_of_holding(tables, later["law"][:, :-2].amax(1))
            return {"law": torch.cat([q, self.own(t) if scheme.is_timed else own], 1)}

        final = self.final(own)[:, None].expand(-1, len(scheme.levels))
        induction = BackwardInduction(
            scheme.steps, {"law": torch.cat([final, own], 1)}, earlier, self.signature
        )
        induction.run()
        return induction.fields["law"], table

    def q_values(self, table: Table, values: Tensor) -> Tensor:
        following = Curved(self.mesh, values)
        return table.per_node(lambda rows: reach_avoid_q_values(rows, following))

    def q_of_holding(self, tables: Sequence[Table], values: Tensor) -> Tensor:
        """Of holding each action through the steps of those tables in turn."""
        return self.held_before(tables[:-1], self.q_values(tables[-1], values))

    def held_before(self, tables: Sequence[Table], q: Tensor) -> Tensor:
        """Q, when each action is first held through those steps as well."""
        columns = []
        for action, values in enumerate(q.T if tables else ()):
            own = {id(table): table for table in tables}
            own = {key: table.changed(partial(_rows_of_an_action, action)) for key, table in own.items()}
            for table in reversed(tables):
                values = self.q_values(own[id(table)], values.contiguous())[:, 0]
            columns.append(values)
        return torch.stack(columns, 1) if tables else q

    def own(self, t: float) -> Tensor:
        """`[vertices, 2]`: the clearance and the target's function."""
        return self.functions.own(self.scheme.states, t).clamp_(-ABSENT, ABSENT)

    def final(self, own: Tensor) -> Tensor:
        return own.amin(1) if self.has_a_target else own[:, 0]

    def signature(self) -> Tensor:
        scheme = self.scheme
        times = range(scheme.steps + 1) if scheme.is_timed else range(1)
        own = over_time(self.own(step * scheme.dt).clamp(-1e9, 1e9) for step in times)
        return torch.cat([scheme.signature(), own], 1)


class SafeSetIteration(Iteration):
    """With no horizon. That doubles in each round, until the values near zero stop moving.

    A discount would call too much safe.
    """

    description = "Solving for the safe set"
    layers: Tensor

    def __init__(self, sweeps: Sweeps, unit: float, max_sweeps: int) -> None:
        self.table = sweeps.scheme.table()
        self._caps = torch.full_like(sweeps.scheme.states[:, 0], math.inf)
        self._harmless_loss = unit * sweeps.holds * harmless_loss(sweeps.mesh, self.table)
        self.sweeps = self._earlier_sweeps = 0
        self._sweeps = sweeps
        self._unit = unit
        self._max_sweeps = max_sweeps
        self._own = sweeps.own(0.0)
        self._values = values = sweeps.final(self._own)
        self._last_change = 1.0
        cells = max(sweeps.mesh.resolution)
        self._first_round = math.ceil(math.sqrt(cells))
        # What runs away would fall without end, and the cliff beside it would eat into the set.
        self._floor = 2 * min(float(values.min()), 0) - max(float(values.max()), unit)
        self._ceiling = math.inf
        self._cost_of_a_step = 0.0
        if sweeps.has_a_target:
            # With all the time in the world, no action would be better for reaching a target than waiting.
            self._cost_of_a_step = _SETTLED * unit / cells
            # Near the peak of the target's function, errors of interpolation would drown that.
            self._ceiling = min(_PLATEAU * unit, _OF_THE_PEAK * abs(float(values.max())))

    def signature(self) -> Tensor:
        return torch.column_stack([self._sweeps.signature(), self._caps.isfinite()])

    def lower(self, vertices: Tensor, cap: float) -> None:
        """Before it runs again, with values there that may not exceed the cap."""
        self._caps = self._caps.index_fill(0, vertices, cap)
        self._values = self._values.minimum(self._caps)
        self._max_sweeps += self.sweeps
        self._earlier_sweeps = self.sweeps
        self._last_change = 1.0
        self.is_done = False

    def state(self) -> Archive:
        return self._state

    def restore(self, saved: Archive) -> None:
        self._values = saved.tensors["values"].to(self._values.device)
        self.sweeps = saved.contents["sweeps"]
        self._last_change = saved.contents["change"]

    def advance(self) -> float:
        if self.sweeps >= self._max_sweeps:
            raise NotConverged(
                f"after {self.sweeps} sweeps the edge of the set still moves, as it does if part of the system is "
                "slow; give a horizon, or raise max_sweeps"
            )
        before = values = self._values
        self._state = Archive(
            "safety", {"values": before}, {"sweeps": self.sweeps, "change": self._last_change}
        )
        # Longer can only be harder to stay clear, and easier to arrive.
        ratchet = torch.maximum if self._sweeps.has_a_target else torch.minimum
        count = min(
            max(self.sweeps - self._earlier_sweeps, self._first_round), self._max_sweeps - self.sweeps
        )
        for _ in range(count):
            q = (
                self._sweeps.q_of_holding([self.table] * self._sweeps.holds, values)
                .clamp_(self._floor, self._ceiling)
                .sub_(self._cost_of_a_step)
            )
            last = values
            values = (ratchet(values, q.amax(1)) if self.sweeps else q.amax(1)).minimum(self._caps)
            self.sweeps += 1
        self._values = values
        unit = self._unit
        is_near = (before.minimum(values) < _NEAR * unit) & (before.maximum(values) > -_NEAR * unit)
        change = float(((before - values).abs() * is_near).max()) / unit
        # A slow drift moves little at first, but twice as much each time.
        is_dying_out = max(change, self._last_change) < _SETTLED and change < _GROWTH * self._last_change
        is_past_the_first = self.sweeps - self._earlier_sweeps > self._first_round
        self._last_change = change if is_past_the_first else 1.0
        # A drift shows in both. A transient shows only over the round, and errors of interpolation come and go.
        loss = min(self._loss(last, values), self._loss(before, values) / count)
        self.is_done = is_past_the_first and (change < _STILL or is_dying_out) and loss <= self._harmless_loss
        if self.is_done:
            q += (values - q.amax(1))[:, None]
            if (
                self._cost_of_a_step
            ):  # where the corners of a cell disagree on the way, waiting must still lose
                q -= _SETTLED / 2 * unit * (q < q.amax(1, keepdim=True))
            self.layers = torch.cat([q, self._own], 1)[None]
        return float(self.is_done)

    def _loss(self, earlier: Tensor, later: Tensor) -> float:
        """The most that a value just inside the set has fallen."""
        return float(((earlier - later) * ((earlier >= 0) & (earlier < _NEAR * self._unit))).max())


def _rows_of_an_action(action: int, rows: Rows, nodes: slice) -> Rows:
    own = slice(action * rows.disturbances, (action + 1) * rows.disturbances)
    return rows.map(lambda field: field[:, :, own].contiguous())
