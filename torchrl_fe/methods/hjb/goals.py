"""Goals: targets, and jumps in the running reward. A long step would pass over a small one, or never land in it.

Near one, the shorter step is therefore a single cell. A long step that hits from a vertex may miss from the state
beside it, so actions are then ranked by what one cell of each is worth.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.models.base import Barrier, Outcomes
from torchrl_fe.models.ode import EquationModel
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem
from torchrl_fe.support.progress import chunks

_JUMP = 0.25  # a second difference of the reward, as a share of its range
_VERTICES_PER_CHUNK = 1 << 18
_FINEST_MAP = 4  # times the vertices of a mesh of variable resolution


class Goals(NamedTuple):
    """Marks on the vertices of a mesh with no split cells, each in its shape or None."""

    grid: KuhnMesh
    targets: Tensor | None
    jumps: Tensor | None
    peaks: Tensor | None  # the jumps that lie on the high side
    is_thin: bool  # whether those are all of the high side
    rates: Tensor  # the lowest and the highest running reward at a vertex, under `usual_action`

    def near(self, marks: Tensor, reach: Tensor) -> "Region":
        """Within so many widths of the box of a mark, on each axis."""
        for axis in range(self.grid.dimension):
            marks = _widened(marks, self.grid, axis, float(reach[axis]))
        return Region(self.grid, marks.flatten())


class Region(NamedTuple):
    """The states whose nearest vertex is marked."""

    grid: KuhnMesh
    marks: Tensor

    def holds(self, states: Tensor) -> Tensor:
        return self.marks[self.grid.nearest_vertex(states)]


@dataclass(frozen=True, eq=False)
class NearGoals(EquationModel):
    """One model inside a region, and another outside it."""

    outside: EquationModel
    inside: EquationModel
    region: Region

    @property
    def outcome_count(self) -> int:
        return self.outside.outcome_count

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        near = self.region.holds(at.x)
        parts = [
            (model, rows.nonzero()[:, 0]) for model, rows in ((self.inside, near), (self.outside, ~near))
        ]
        parts = [(model, rows) for model, rows in parts if len(rows)]
        found = [model.of_each(at.rows(rows), barrier) for model, rows in parts]
        places = torch.cat([rows for _, rows in parts]).argsort()
        fields: list[Any] = [
            torch.cat(each)[places] for each in zip(*(own[:4] for own in found), strict=True)
        ]
        notes = {name: torch.cat([own.notes[name] for own in found])[places] for name in found[0].notes}
        return Outcomes(*fields)._replace(notes=notes)


def usual_action(equation: Problem, count: int, device: torch.device) -> Tensor:
    """The smallest action, for each of so many states."""
    actions = equation.actions
    smallest = actions[actions.reshape(len(actions), -1).double().abs().sum(1).argmin()]
    return smallest.to(device).expand(count, *smallest.shape).contiguous()


def find_goals(equation: Problem, mesh: Mesh) -> Goals:
    """A terminal state counts as a target if it pays more than half way from the worst to the best."""
    grid = _plain_map(mesh) if isinstance(mesh, TreeMesh) else mesh
    assert isinstance(grid, KuhnMesh)
    rates = torch.full((grid.size,), math.nan, dtype=torch.float64, device=grid.device)
    paid = rates.clone() if equation.has_terminal_set else None
    for part in chunks("Looking for goals", grid.size, _VERTICES_PER_CHUNK):
        states = grid.states(part)
        if paid is None:
            rates[part] = equation.running_reward(states, usual_action(equation, len(states), grid.device))
            continue
        ends = equation.is_terminal(states)
        free = states[~ends]
        rates[part][~ends] = equation.running_reward(free, usual_action(equation, len(free), grid.device))
        paid[part][ends] = equation.terminal_reward(states[ends])
    span = _span(rates)
    targets = None if paid is None else (paid >= _span(paid).mean()).view(grid.shape)
    jumps = _jumps(rates.view(grid.shape), grid.domain.continuous, _JUMP * float(span[1] - span[0]))
    peaks = None if jumps is None else jumps & (rates.view(grid.shape) > span.mean())
    is_thin = peaks is not None and 0 < int(peaks.sum()) == int((rates > span.mean()).sum())
    return Goals(
        grid, targets if targets is not None and targets.any() else None, jumps, peaks, is_thin, span
    )


def _plain_map(mesh: TreeMesh) -> KuhnMesh:
    shrinking = min(1, (_FINEST_MAP * mesh.size / math.prod(mesh.cells)) ** (1 / mesh.dimension))
    return mesh.roots.with_counts([math.ceil(count * shrinking) for count in mesh.cells])


def _span(field: Tensor) -> Tensor:
    return torch.stack([field.nan_to_num(nan=math.inf).min(), field.nan_to_num(nan=-math.inf).max()])


def _jumps(rates: Tensor, axes: list[int], least: float) -> Tensor | None:
    marks = None
    for axis in axes:
        count = rates.shape[axis]
        bends = rates.diff(2, axis).abs_() > least
        if count > 2 and least > 0 and bends.any():
            marks = torch.zeros_like(rates, dtype=torch.bool) if marks is None else marks
            marks.narrow(axis, 1, count - 2).logical_or_(bends)
    return marks


def _widened(marks: Tensor, grid: KuhnMesh, axis: int, reach: float) -> Tensor:
    """By that share of the axis, and a cell more."""
    count = marks.shape[axis]
    ticks = grid.ticks[axis]
    length = ticks[-1] - ticks[0]
    turns = (-1, 0, 1) if grid.domain.periodic[axis] else (0,)
    line = torch.cat([ticks[:count] + turn * length for turn in turns])
    first = torch.searchsorted(line, ticks[:count] - reach * length, right=True) - 2
    stop = torch.searchsorted(line, ticks[:count] + reach * length) + 2
    none = torch.zeros_like(marks.narrow(axis, 0, 1))
    sums = torch.cat([none, *[marks] * len(turns)], axis).cumsum(axis, dtype=torch.int32)
    return sums.index_select(axis, stop.clamp(max=len(line))) > sums.index_select(axis, first.clamp(min=0))
