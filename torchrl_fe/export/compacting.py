"""Fits a controller into a budget of bytes, as a table of its decisions."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh, vertex_shape
from torchrl_fe.geometry.ticks import Layout, respaced
from torchrl_fe.laws.action_table import FULL_SCALE, ActionTable, packed
from torchrl_fe.laws.base import Time
from torchrl_fe.laws.clone import CloneLaw
from torchrl_fe.laws.controller import Controller
from torchrl_fe.laws.linear import Handover
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.laws.voronoi import VoronoiLaw
from torchrl_fe.statement.interval import Interval
from torchrl_fe.support.progress import chunks

Decide = Callable[[Tensor, Time], Tensor]

_SAMPLES = 20_000
_JUDGED_SAMPLES = 4096
_PROBE = 1 / 32  # of an axis
_MOST_VERTICES = 1 << 22
_PART = 1 << 14
_SAME_COMMAND = 0.01  # of a continuous range


class Tabulator:
    """Cells go to the axes along which the decision changes most, in the log or else all over the box."""

    def __init__(self, controller: Controller, decide: Decide) -> None:
        law = controller.law
        if not isinstance(law, MeshLaw | VoronoiLaw | CloneLaw) or _keeps_limits(law):
            raise ValueError(
                "max_bytes is too small for this policy, and a compact table would not keep its hard limits; "
                "raise max_bytes, or solve on fewer cells"
            )
        if isinstance(law, CloneLaw) and law.predictor.sites.points.shape[1] < controller.bounds.shape[1]:
            raise ValueError(
                "max_bytes is too small for this policy, and no table of its history is smaller; raise it"
            )
        self._controller = controller
        self._law = law
        self._decide = decide
        self._device = controller.actions.device
        self._limits = controller.limits
        count = len(controller.actions)
        self._bits = (
            16 if self._limits is not None else next(bits for bits in (1, 2, 4, 8, 16) if count <= 1 << bits)
        )
        self._fields = (
            controller.actions[0].numel()
            if self._limits is not None
            else count
            if controller.takes_mask
            else 1
        )
        self._domain, self._most_cells, self._points = self._region()
        self._changes = self._changes_along_each_axis()

    def table(self, entry_bytes: int) -> ActionTable:
        """The finest whose entries fit, or the one of a single cell."""
        vertices = min(8 * entry_bytes // (self._bits * self._fields), _MOST_VERTICES)
        mesh = KuhnMesh(self._domain, self._layout(self._cells(vertices)), self._device)
        parts = [self._marked_entries(mesh.states(part)) for part in chunks("Tabulating", mesh.size, _PART)]
        steering = getattr(self._law, "steering", None)
        is_smooth = self._limits is not None and not (steering and steering.periods.any())
        words = packed(torch.cat(parts), self._bits)
        table = ActionTable(
            mesh, words, self._fields, self._bits, self._controller.actions, self._limits, is_smooth
        )
        handover = self._handover
        return (
            table
            if handover is None
            else dataclasses.replace(table, linear=handover.linear, level=handover.level)
        )

    @property
    def _handover(self) -> Handover | None:
        return self._law.handover if isinstance(self._law, MeshLaw) and self._limits is not None else None

    def _layout(self, counts: list[int]) -> Layout:
        """Dense where the law's own mesh is, with a vertex on any set point."""
        layout: Layout = list(counts)
        law = self._law
        if isinstance(law, MeshLaw) and isinstance(law.mesh, KuhnMesh):
            centre = self._handover and self._handover.linear.centre
            own = slice(law.mesh.dimension)
            layout[own] = respaced(law.mesh.layout, law.mesh.domain, counts[own], centre)
        return layout

    def _marked_entries(self, points: Tensor) -> Tensor:
        entries = self._entries(points)
        if self._handover is not None and isinstance(self._law, MeshLaw):
            entries[:, 0] += self._law.hands_over(points).int() - entries[:, 0] % 2
        return entries

    def regret(self, table: ActionTable) -> float:
        """By the law's own Q: what the table's actions lose, as a share of what actions drawn by chance would."""
        states, t = self._split(self._points[1::2][:_JUDGED_SAMPLES])
        q = self._law.q_values(states, t)
        is_known = q.isfinite().all(1)
        own, tabled = (
            self._worth(q, each) for each in (self._decide(states, t), self._decided_by(table, states, t))
        )
        by_chance = (q.amax(1) - q.mean(1))[is_known].sum()
        return float(((own - tabled)[is_known].sum() / by_chance).nan_to_num(0, 0, 0))

    def _worth(self, q: Tensor, actions: Tensor) -> Tensor:
        """The Q of each row's action, by parabolas between the levels of an interval."""
        listed = self._controller.actions.double().view(q.shape[1], -1)
        actions = actions.double().view(len(actions), -1)
        if self._limits is None or not isinstance(self._law, MeshLaw):
            return q.gather(1, torch.cdist(actions, listed).argmin(1, keepdim=True))[:, 0]
        levels, weights = Interval.through(listed).between_levels(actions)
        return (q.gather(1, levels) * weights).sum(1)

    def _decided_by(self, table: ActionTable, states: Tensor, t: Time) -> Tensor:
        allowed = states.new_ones(len(states), len(self._controller.actions), dtype=torch.bool)
        return table.decide(states, t, allowed if self._controller.takes_mask else None)

    def agreement(self, table: ActionTable) -> float:
        """On states that did not choose the cells."""
        states, t = self._split(self._points[1::2])
        gaps = (self._decided_by(table, states, t).double() - self._decide(states, t).double()).view(
            len(states), -1
        )
        slack = 0 if self._limits is None else _SAME_COMMAND * (self._limits[1] - self._limits[0])
        return float((gaps.abs() <= slack).all(1).double().mean())

    def _region(self) -> tuple[Box, list[float], Tensor]:
        """The table's box, the most cells that each axis can use, and some of the points that matter."""
        law = self._law
        generator = torch.Generator().manual_seed(0)
        low, _, high = self._controller.bounds.cpu().double().clone()
        if isinstance(law, MeshLaw):
            points = law.mesh.domain.sample(2 * _SAMPLES, generator)
            faces: list[Any] = [
                "periodic" if pair[0] == "periodic" else "wall" for pair in law.mesh.domain.faces
            ]
            whole = list(law.mesh.domain.integer)
        else:
            logged = law.predictor.sites.points.cpu().double()
            points = logged[torch.randint(len(logged), (2 * _SAMPLES,), generator=generator)]
            periods = law.predictor.sites.metric.periods
            box = Box.around(torch.stack([low, high]), periods)
            low, high, faces = box.low, box.high, list(box.boundary)
            is_whole = (logged == logged.round()).all(0) & (low == low.round()) & (high == high.round())
            whole = [axis for axis, wraps in enumerate(box.periodic) if is_whole[axis] and not wraps]
        most = [float(high[axis] - low[axis]) if axis in whole else math.inf for axis in range(len(low))]
        ends = [low.tolist(), high.tolist()]
        if horizon := self._controller.horizon:
            steps = (law.critic if isinstance(law, CloneLaw) else law).steps
            times = torch.randint(steps, (len(points), 1), generator=generator).double() * horizon / steps
            points = torch.cat([points, times], 1)
            ends = [[*ends[0], 0.0], [*ends[1], horizon * max(steps - 1, 0.25) / steps]]
            faces.append("wall")
            most.append(max(steps - 1, 1))
        modes = [axis for axis in whole if isinstance(law, MeshLaw)]  # these are never interpolated
        return Box(ends[0], ends[1], faces, modes), most, points.to(self._device)

    def _changes_along_each_axis(self) -> list[float]:
        points = self._points[::2][: _SAMPLES // 4]
        own = self._entries(points)
        changes = []
        for axis, width in enumerate((self._domain.high - self._domain.low).tolist()):
            share = max(_PROBE, 1 / self._most_cells[axis])
            moved = points.clone()
            moved[:, axis] += share * width
            gaps = (self._entries(self._domain.confined(moved)) - own).abs().amax(1).double()
            change = gaps.clamp(max=1) if self._limits is None else gaps / FULL_SCALE
            changes.append(float(change.mean()) / share)
        return changes

    def _cells(self, vertices: int) -> list[int]:
        """Each next few cells go where they remove the most disagreement for their cost."""
        domain = self._domain
        cells = [
            round(self._most_cells[axis]) if axis in domain.integer else 1 for axis in range(domain.dimension)
        ]
        while True:
            options = []
            for axis, change in enumerate(self._changes):
                more = [
                    *cells[:axis],
                    int(min(cells[axis] * 1.01 + 1, self._most_cells[axis])),
                    *cells[axis + 1 :],
                ]
                if more != cells and math.prod(vertex_shape(domain, more)) <= vertices:
                    options.append(((change + _PROBE) / cells[axis], more))
            if not options:
                return cells
            cells = max(options)[1]

    def _split(self, points: Tensor) -> tuple[Tensor, Time]:
        return (
            (points, 0.0)
            if self._controller.horizon is None
            else (points[:, :-1].contiguous(), points[:, -1])
        )

    def _entries(self, points: Tensor) -> Tensor:
        states, t = self._split(points)
        if self._limits is not None:
            low, high = self._limits
            commands = self._decide(states, t).double().view(len(states), -1)
            return ((commands - low) / (high - low).clamp(min=1e-300) * FULL_SCALE).round().int()
        law = self._law
        q = law.scores(states, t)
        if not self._controller.takes_mask:
            return q.argmax(1, keepdim=True).int()
        # Those that the law rules out come last, in the order that it would give them without that rule.
        order = (q if law.relaxed is None else law.relaxed.q_values(states, t)).argsort(
            dim=1, descending=True, stable=True
        )
        order = order.gather(1, q.gather(1, order).isinf().int().argsort(dim=1, stable=True))
        return (q.shape[1] - 1 - order.argsort(1)).int()


def _keeps_limits(law: Any) -> bool:
    if not (isinstance(law, MeshLaw) and law.is_sampled):
        return False
    return law.guard is not None or bool(law.mesh.domain.continuous and (law.q < law.tainted).any())
