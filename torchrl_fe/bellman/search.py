"""Continuous actions: beside its rows for a few levels, each node keeps one for the best action found so far.

That action is improved by a parabola through its neighbours, and every candidate is followed through the model
itself. So each row is a real one, and the values can only be those of a real policy.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.best_rows import q_values_of
from torchrl_fe.bellman.fixed_point import approach_fixed_point
from torchrl_fe.bellman.rows import Axis, Rows
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.bellman.table import Table
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.models.base import Model
from torchrl_fe.statement.interval import Interval

# Notes [node, time step, c].
_OWN = "own action"
_STRIDE = "stride of the search"
_SHRINKING = 3.0  # of the stride in one pass, at most
_LEAST_STRIDE = 1e-4  # of the spacing of the levels
_LEAST_STRIDE_IN_TIME = 0.02  # with a horizon the best action keeps moving
_FIRST_PASSES = 3  # of the last step before a horizon, which has no earlier search to go on from
_SMOOTHING = 0.5  # of the interval, over sqrt(cells): a change that moves the arrival by about 1.5 cells
_HARMLESS = 0.4  # of what that change loses
_COUPLED_PASSES = 3
_MOST_ROUNDS = 12
_MOST_ATTEMPTS = 3
_SETTLED = 3e-4  # the mean change of the values in a round, as a share of their spread
_NEAR_ENOUGH = 3e-3  # likewise, from the values that the actions were chosen by to the exact ones


@dataclass(frozen=True)
class ActionSearch:
    """Improves the last action of a table that `widened` gave, in place."""

    models: Sequence[Model]
    mesh: Mesh
    interval: Interval

    @cached_property
    def _states(self) -> Tensor:
        return self.mesh.states()

    def widened(self, table: Table) -> Table:
        """With one more action, which is ruled out until the first search."""

        def widen(rows: Rows, nodes: slice) -> Rows:
            wider = dataclasses.replace(rows, notes={}).map(
                lambda field: torch.cat([field, field[:, :, :1]], Axis.ACTION)
            )
            wider.rewards[:, :, -1] = -math.inf
            own = rows.rewards.new_zeros(*rows.rewards.shape[:2], len(self.interval.spacing))
            return dataclasses.replace(wider, notes={**rows.notes, _OWN: own, _STRIDE: own.clone()})

        return table.changed(widen)

    def solve(
        self,
        table: Table,
        start: Tensor | None,
        exactly: Callable[[Tensor], Solution],
        floor: float = -math.inf,
    ) -> Solution:
        """Search and sweep in turn until the values settle, and then solve `exactly` from that guess."""
        operator = table.operator()
        values = (
            torch.zeros(operator.size, dtype=torch.float64, device=operator.device)
            if start is None
            else start
        )
        values, sweeps = approach_fixed_point(operator, values, floor)
        for _ in range(_MOST_ATTEMPTS):
            for number in range(_MOST_ROUNDS):
                before = values
                self.improve(table, before)
                if number:
                    self._borrow(table, before)
                values, more = approach_fixed_point(operator, before, floor)
                sweeps += more
                if _are_alike(values, before, _SETTLED):
                    break
            solution = exactly(values)
            sweeps += solution.sweeps
            if _are_alike(solution.values[0], values, _NEAR_ENOUGH):
                break
            values = solution.values[0]
        return solution._replace(sweeps=sweeps)

    def improve_in_time(self, table: Table, values: Tensor, is_first: bool, t: float = 0.0) -> None:
        """For one step of a backward induction."""
        for _ in range(_FIRST_PASSES if is_first else 1):
            self.improve(table, values, t, _LEAST_STRIDE_IN_TIME)

    def improve(self, table: Table, values: Tensor, t: float = 0.0, least: float = _LEAST_STRIDE) -> None:
        """One pass over the numbers of each node's action, for each time step."""
        rows = table.rows
        own = rows.notes[_OWN]
        strides = rows.notes[_STRIDE]
        low, high = self.interval.limits.to(own.device)
        spacing = self.interval.spacing.to(own.device)
        q = self._q_values(rows, values)
        at_level, level = q[..., :-1].max(Axis.ACTION)
        restarts = at_level > q[..., -1]
        best = at_level.where(restarts, q[..., -1])
        levels = self.interval.levels.to(own.device).view(-1, len(low))
        own.copy_(levels[level].where(restarts[..., None], own))
        strides.copy_(torch.where(restarts[..., None], spacing / 2, strides))
        _adopt(rows, rows, level, restarts)

        def attempt(number: int, tried: Tensor) -> Tensor:
            """The Q of these candidates, the best of which may be adopted."""
            found, scores = self._tried(table, values, t, own, number, tried)
            score, column = scores.max(Axis.ACTION)
            wins = score > best
            best.copy_(score.where(wins, best))
            own[..., number] = tried.gather(2, column[..., None])[..., 0].where(wins, own[..., number])
            _adopt(rows, found, column, wins)
            return scores

        for number in range(len(low)):
            centre = own[..., number].clone()
            at_centre = best.clone()
            stride = strides[..., number]
            offsets = _either_side(centre, stride, low[number], high[number])
            rises = attempt(number, centre[..., None] + offsets) - at_centre[..., None]
            peak = centre + _peak(offsets, rises).clamp(-2 * stride, 2 * stride)
            peak = peak.clamp(low[number], high[number])
            # From an end, it looks just inside the other one, which for an angle is next door.
            across = torch.where(centre == low[number], high[number] - stride, low[number] + stride)
            is_at_an_end = (peak == centre) & ((centre == low[number]) | (centre == high[number]))
            attempt(number, across.where(is_at_an_end, peak)[..., None])
            moved = (own[..., number] - centre).abs().maximum(stride / _SHRINKING)
            stride.copy_(moved.clamp(least * spacing[number], spacing[number] / 2))

    def _borrow(self, table: Table, values: Tensor) -> None:
        """Try the actions of two neighbours. A lone vertex can be caught on a bump that it has itself made in V."""
        rows = table.rows
        own = rows.notes[_OWN]
        everyones = table.gathered(own)
        diagonal = sum(self.mesh.strides) if isinstance(self.mesh, KuhnMesh) else 1
        tried = torch.stack([everyones.roll(way * diagonal, 0)[table.shard] for way in (1, -1)], Axis.ACTION)
        found, scores = self._followed(table, values, 0.0, tried)
        score, column = scores.max(Axis.ACTION)
        wins = score > self._q_values(rows, values)[..., -1]
        chosen = tried.take_along_dim(column[..., None, None], Axis.ACTION)[:, :, 0].where(
            wins[..., None], own
        )
        strides = rows.notes[_STRIDE]
        strides.copy_(strides.maximum((chosen - own).abs() / _SHRINKING))
        own.copy_(chosen)
        _adopt(rows, found, column, wins)

    def smooth(self, table: Table, values: Tensor, widths: Tensor | None = None) -> None:
        """Move the actions, but not their rows, to the peaks of parabolas that span more than a cell.

        The very best action lands on a vertex, where interpolation loses least. Such actions jump from one node to
        the next, and between them a state can come to rest. `widths` `[c]` are those of the actions in use.
        """
        own = table.rows.notes[_OWN]
        low, high = self.interval.limits.to(own.device)
        widths = high - low if widths is None else widths.to(own.device)
        strides = _SMOOTHING * widths / math.sqrt(max(self.mesh.resolution))
        best = self._q_values(table.rows, values)[..., -1]
        at_centre = best
        for number in list(range(len(low))) * (1 if len(low) == 1 else _COUPLED_PASSES):
            centre = own[..., number]
            offsets = _either_side(centre, strides[number], low[number], high[number])
            rises = (
                self._tried(table, values, 0.0, own, number, centre[..., None] + offsets)[1]
                - at_centre[..., None]
            )
            move = _peak(offsets, rises).clamp(-strides[number], strides[number])
            peak = (centre + move).clamp(low[number], high[number])
            at_peak = self._tried(table, values, 0.0, own, number, peak[..., None])[1][..., 0]
            # At a real kink, such as the edge of a target, the parabola is wrong, and its peak loses much.
            is_harmless = best - at_peak <= -_HARMLESS * rises.mean(2).nan_to_num(neginf=0)
            is_harmless &= (low[number] < centre) & (centre < high[number])
            centre.copy_(peak.where(is_harmless, centre))
            at_centre = at_peak.where(is_harmless, at_centre)

    def _tried(
        self, table: Table, values: Tensor, t: float, own: Tensor, number: int, tried: Tensor
    ) -> tuple[Rows, Tensor]:
        """The rows and the Q of `tried` `[node, time step, k]`, in place of one number of each action."""
        actions = own[:, :, None].repeat(1, 1, tried.shape[2], 1)
        actions[..., number] = tried
        return self._followed(table, values, t, actions)

    def _followed(self, table: Table, values: Tensor, t: float, actions: Tensor) -> tuple[Rows, Tensor]:
        shaped = actions.view(*actions.shape[:3], *self.interval.low.shape)
        found = assemble(self.models, self.mesh, self._states, table.shard, t, shaped)
        return found, self._q_values(found, values)

    def commands(self, table: Table, values: Tensor) -> Tensor:
        """`[node, c]`: the action found for each node's best time step."""

        def read(rows: Rows) -> Tensor:
            time_steps = self._q_values(rows, values)[..., -1].argmax(Axis.TIME_STEP)
            return rows.notes[_OWN].take_along_dim(time_steps[:, None, None], 1)[:, 0]

        return table.per_node(read)

    def _q_values(self, rows: Rows, values: Tensor) -> Tensor:
        return q_values_of(rows, values, self.mesh.backend)


def _are_alike(values: Tensor, others: Tensor, share: float) -> bool:
    """But for a constant, which changes no choice."""
    differences = values - others
    spread = (values - values.median()).abs().median()
    return bool(
        (differences - differences.median()).abs().mean() <= share * spread + 1e-9 * values.abs().max()
    )


def _adopt(rows: Rows, source: Rows, columns: Tensor, where: Tensor) -> None:
    """Copy those columns of `source` into the last of `rows`."""
    for name in ("rewards", "nodes", "weights", "codes"):
        target = getattr(rows, name)
        if target is not None:
            shape = (*where.shape, *[1] * (target.ndim - 2))
            index = columns.view(shape).expand(*where.shape, 1, *target.shape[3:])
            chosen = getattr(source, name).gather(Axis.ACTION, index)
            target[:, :, -1:] = chosen.where(where.view(shape), target[:, :, -1:])


def _either_side(centre: Tensor, stride: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`[..., 2]` offsets. At an end of the interval, both lie on the inner side."""
    below = (low - centre).maximum(-stride)
    above = (high - centre).minimum(stride)
    return torch.stack([below.where(below < 0, above / 2), above.where(above > 0, below / 2)], -1)


def _peak(offsets: Tensor, rises: Tensor) -> Tensor:
    """Of the parabola through these two points and the origin. If it has none, far in the direction that rises."""
    slopes = rises / offsets
    bend = (slopes[..., 1] - slopes[..., 0]) / (offsets[..., 1] - offsets[..., 0])
    slope = slopes[..., 0] - bend * offsets[..., 0]
    return torch.where(bend < 0, -slope / (2 * bend), slope * math.inf).nan_to_num(nan=0.0)
