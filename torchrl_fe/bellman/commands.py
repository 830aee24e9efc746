"""The continuous action of each node, which the passes of policy iteration improve."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.judging import Following
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.search import LONGEST_STRIDE, Effort, IntervalSearch
from torchrl_fe.bellman.table import Scored, Table
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.models.base import Model, OwnActions


class Commands:
    """Keeps the best action so far for each of this rank's nodes and each time step.

    Args:
        searches: one for each time step, the shortest last.
        levels: `[m, c]`, the table's actions.
        states: of this rank's nodes.
        clearance, needed: C after the step, and how much of it an action must keep at each of those nodes.
        first: a guess for each of them.
        are_warm: whether the values to begin from are those of good commands, which the levels alone would spoil.
    """

    def __init__(
        self,
        searches: Sequence[IntervalSearch],
        table: Table,
        mesh: Mesh,
        levels: Tensor,
        states: Tensor,
        clearance: Curved | None = None,
        needed: Tensor | None = None,
        first: Tensor | None = None,
        are_warm: bool = False,
    ) -> None:
        self.are_warm = are_warm
        self.levels = levels.to(states.device).view(len(levels), -1)
        self._searches = searches
        self._table = table
        self._mesh = mesh
        self._states = states
        self._clearance = clearance
        self._needed = needed
        first = self.levels[:1].expand(len(states), -1) if first is None else first
        self._best = first.repeat(len(searches), 1, 1)
        self._strides = states.new_full(self._best.shape[:2], LONGEST_STRIDE)

    def begin_pass(self, effort: Effort) -> None:
        """A lone vertex can be caught on a bump that it has itself made in V, so two neighbours' actions are tried."""
        self._effort = effort
        self.are_warm = True
        table = self._table
        mesh = self._mesh
        strides = (
            [mesh.strides[axis] for axis in mesh.domain.continuous] if isinstance(mesh, KuhnMesh) else []
        )
        diagonal = sum(strides) or 1
        everyones = [table.gathered(each) for each in self._best]
        self._neighbours = [
            [each.roll(way * diagonal, 0)[table.shard] for way in (1, -1)] for each in everyones
        ]

    def improved(self, part: Scored, values: Tensor, own_q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The Q, the time step and the action of the best command at some nodes, whose policy has that Q."""
        own = self._table.own(part.nodes)
        needed = None if self._needed is None else self._needed[own]
        best_q = torch.full_like(own_q, -math.inf)
        best_step = torch.zeros_like(own_q, dtype=torch.long)
        best = self._best[-1, own]
        for step in reversed(range(len(self._searches))):
            last = self._best[step, own]
            level_q, level = part.q[:, step].max(1)
            restarts = level_q > own_q
            guesses = [last, *(each[own] for each in self._neighbours[step])]
            guesses[1] = self.levels[level].where(restarts[:, None], guesses[1])
            is_shortest = step == len(self._searches) - 1
            if (
                self._effort.scans and not is_shortest
            ):  # a peak shows in any time step, so one scan serves all
                guesses[2] = self._best[-1, own]
            found = self._searches[step].best(
                self._states[own],
                guesses,
                Following(values, self._clearance),
                self._effort._replace(scans=self._effort.scans and is_shortest),
                needed,
                self._strides[step, own].masked_fill(restarts, LONGEST_STRIDE),
            )
            self._best[step, own] = found.commands
            self._strides[step, own] = found.strides
            wins = found.q > best_q
            best_q = best_q.maximum(found.q)
            best_step.masked_fill_(wins, step)
            best = found.commands.where(wins[:, None], best)
        return best_q, best_step, best

    def rows_of(self, nodes: Tensor, time_steps: Tensor, commands: Tensor) -> Rows:
        """For some of this rank's nodes."""
        models = [search.judge.model for search in self._searches]
        actions = commands.view(len(commands), *models[0].actions.shape[1:])
        return rows_in_own_time_steps(models, self._mesh, self._states[nodes], time_steps, actions)


def rows_in_own_time_steps(
    models: Sequence[Model], mesh: Mesh, states: Tensor, time_steps: Tensor, actions: Tensor
) -> Rows:
    """One choice for each state, as `Rows.chosen` gives it."""
    rows = None
    for step, model in enumerate(models):
        places = (time_steps == step).nonzero()[:, 0]
        if not len(places):
            continue
        own = assemble(
            [model], mesh, states[places], actions=OwnActions(actions[places, None])
        ).without_notes()
        if len(places) == len(states):
            return own
        rows = rows or own.map(lambda field: field.new_empty(len(states), *field.shape[1:]))
        rows.put(places, own)
    assert rows is not None
    return rows
