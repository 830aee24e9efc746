"""No discount and no horizon: the best total, for problems that end, or that come to rest at no cost.

Such a backup is no contraction, and rows that cost nothing give it many fixed points. The right one is the value of a
policy that surely ends, and that no choice improves. So this is policy iteration from a policy that does end.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.backups import q_values_of
from torchrl_fe.bellman.ending import (
    NO_TOTAL,
    Ending,
    can_stay_within,
    choices_that_end,
    keeping_within,
    most_steps,
    only,
    surely_reaching,
)
from torchrl_fe.bellman.fixed_point import FixedPoint, reward_size
from torchrl_fe.bellman.policy_iteration import Decisions, PolicyIteration, Stopping
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.bellman.tolerance import Tolerance

_FIRST_ROUNDS = 40  # of sweeps from zero, to choose a first policy by
_FIRST_PAIRS = 4
_NEARLY_STILL = 0.01  # of the largest mean change in one of those rounds
_ERROR_OF_THE_STEPS = (
    0.1  # the residual to which the mean number of steps is found, and so its relative error
)
_USEFUL_BOUND = 1000  # times the policy's own steps; a looser bound on any policy's is not worth the sweeps
_REPELLING = 1000  # times the spread of the values, by which a search is kept from nodes that never arrive
_CLEARLY = 1e-10  # of the values: a smaller gain in a step may be the rounding of a 0
_PATIENCE = 1 - 1e-4  # a discount under which a count of steps, or a reward for ever, stays finite


class TotalIteration(PolicyIteration):
    """Nodes that never arrive end at once for nothing, and no choice that is taken can lead to them."""

    description = "Solving for the totals"

    def __init__(self, table: Table, ending: Ending, stopping: Stopping, **options: Any) -> None:
        can_end = ending.can_end
        if not can_end.any():
            raise ValueError(
                NO_TOTAL.format("no trajectory can surely end, and there is no place to rest at no cost")
            )
        if not can_end.all():
            _require_no_gain_for_ever(table, can_end)
            table = table.changed(lambda rows, _: keeping_within(rows, can_end, table.backend))
            table = table.ending_at(~can_end, 0.0)
        super().__init__(table, stopping, **options)
        self._leads = None  # choices also change between passes here
        self._ending = ending
        self._is_proven = False
        self._steps = 1.0

    @property
    def error_bound(self) -> float | None:
        """None unless every step costs something. The error is then still within `tol` of what the policy earns."""
        return self.error.bound if self._is_proven else None

    def _next_evaluation(self) -> FixedPoint | None:
        if self.decisions is None:
            self.decisions = self._first_decisions()
            self._count_the_steps()
            return self._evaluation_of(self._followed(), self._error_of(self._followed()))
        evaluation = super()._next_evaluation()
        return self._again_if_the_steps_have_grown() if evaluation is None else evaluation

    def _adopt(self, evaluation: FixedPoint) -> None:
        super()._adopt(evaluation)
        if self.is_done:
            self._evaluation = self._again_if_the_steps_have_grown()
            self.is_done = self._evaluation is None

    def _again_if_the_steps_have_grown(self) -> FixedPoint | None:
        assumed = self._steps
        self._count_the_steps()
        return None if self._steps <= assumed else self._evaluation_of(self._followed(), None)

    def _sweeps_the_whole_table(self) -> bool:
        return False

    def _first_decisions(self) -> Decisions:
        table = self.table
        levels = table.ending_at(table.dead_ends(), 0.0).operator()
        largest = 0.0
        for _ in range(_FIRST_ROUNDS if table.is_stored else 1):
            before = self.values
            self.values = before.clone()
            levels.sweep(self.values, torch.empty_like(before), _FIRST_PAIRS)
            self.sweeps += 2 * _FIRST_PAIRS
            change = float((self.values - before).abs().mean())
            largest = max(largest, change)
            if change <= _NEARLY_STILL * largest:
                break
        choices = choices_that_end(table, self._ending, table.scores(self.values).flatten(1).argmax(1))
        rests = choices < 0
        choices = self._ending.resting_choices.where(rests, choices)
        decisions = self._no_decisions()
        for nodes, rows in table.parts():
            places = torch.arange(table.own(nodes).start, table.own(nodes).stop, device=choices.device)
            decisions.rows.put(places, rows.chosen(None, choices[nodes]).ending_at(rests[nodes], 0.0))
        decisions.choices = choices[table.shard].int()
        if self._commands is not None:
            decisions.commands = self._commands.levels[decisions.choices % len(self._commands.levels)]
        return decisions

    def _improve(self) -> tuple[bool, float]:
        assert self.decisions is not None
        before = self.decisions.copy()
        has_changed, passed_over = super()._improve()
        has_rested = self._rest_where_that_is_better(self.decisions)
        circles = ~surely_reaching(self._followed(), ~self._ending.can_end) if has_changed else None
        if circles is None or not circles.any():
            return has_changed or has_rested, passed_over
        # With true values, only a circle that earns can be a gain.
        if self._is_thorough and _earns_for_ever(self._followed(), circles, self.values):
            raise ValueError(NO_TOTAL.format("a trajectory can go on earning for ever"))
        nodes = circles[self.table.shard].nonzero()[:, 0]
        self.decisions.rows.put(nodes, before.rows.part(nodes))
        self.decisions.choices[nodes] = before.choices[nodes]
        if self.decisions.commands is not None and before.commands is not None:
            self.decisions.commands[nodes] = before.commands[nodes]
        differs = self.decisions.choices != before.choices
        differs |= (self.decisions.rows.rewards != before.rows.rewards).flatten(1).any(1)
        return bool(self.table.gathered(differs).any()), passed_over

    def _rest_where_that_is_better(self, decisions: Decisions) -> bool:
        table = self.table
        rests = self._ending.can_rest & (table.gathered(self._q_values(decisions.rows)) < -self.ties())
        own = rests[table.shard]
        decisions.rows = decisions.rows.ending_at(own, 0.0)
        decisions.choices[own] = self._ending.resting_choices[table.shard][own].int()
        if decisions.commands is not None and self._commands is not None:
            levels = self._commands.levels
            decisions.commands[own] = levels[decisions.choices[own] % len(levels)]
        return bool(rests.any())

    def _count_the_steps(self) -> None:
        """Over which residuals add up: any good policy's, if that is proven and not too loose, or else this one's."""
        counting = self._followed().changed(lambda rows, _: rows.counting_steps())
        count = self._fixed_point(
            counting, torch.zeros_like(self.values), Tolerance(_ERROR_OF_THE_STEPS, 1.0)
        )
        count.run()
        self.sweeps = count.sweeps
        own = -float(count.values.min()) / (1 - _ERROR_OF_THE_STEPS)
        proven = most_steps(self.table, self.values) if self.passes else math.inf
        self._is_proven = proven <= _USEFUL_BOUND * own
        steps = max(proven, own) if self._is_proven else own
        # With room to spare, so that a slightly longer path does not call for another evaluation.
        self._steps = self._steps if steps <= self._steps and self.passes else 2 * steps
        self._tolerance = Tolerance(self._stopping.tol, self._steps, reward_size(self._followed().operator()))

    def _values_for_a_search(self) -> Tensor:
        can_end = self._ending.can_end
        low, high = self.values.aminmax()
        return self.values.where(can_end, low - _REPELLING * (high - low))

    def _usable(self, rows: Rows) -> Rows:
        can_end = self._ending.can_end
        return rows if can_end.all() else keeping_within(rows, can_end, self.table.backend)


def _require_no_gain_for_ever(table: Table, can_end: Tensor) -> None:
    """What never ends is worth minus infinity only if it loses on the way."""
    earns = table.per_node(lambda rows: (rows.rewards > 0).flatten(1).any(1))
    if (earns & ~can_end).any() and _earns_for_ever(
        table.ending_at(table.dead_ends(), 0.0), ~can_end, torch.zeros_like(can_end, dtype=torch.float64)
    ):
        raise ValueError(NO_TOTAL.format("a trajectory can go on earning for ever"))


def _earns_for_ever(table: Table, among: Tensor, values: Tensor) -> bool:
    """Whether the mean reward for a step can be positive. It is where a patient total stays so all round a circle.

    Rewards are taken less the fall in `values`. That leaves their mean as it is, and evens out their swings.
    """

    def evened(rows: Rows, nodes: slice) -> Rows:
        gains = q_values_of(rows, values, table.backend) - values[nodes, None, None]
        return dataclasses.replace(rows, rewards=gains).discounted(_PATIENCE)

    patient = table.changed(evened).ending_at(~among, 0.0)
    iteration = PolicyIteration(patient, Stopping())
    iteration.run()
    choices = patient.scores(iteration.values).flatten(1).argmax(1)
    least = iteration.error.bound + _CLEARLY * float(values.abs().max()) / (1 - _PATIENCE)
    return can_stay_within(
        table.changed(lambda rows, nodes: rows.chosen(None, choices[nodes])), iteration.values > least
    )


def soonest_among_ties(table: Table, q: Tensor, ties: Tensor, decisions: Decisions) -> Tensor:
    """Q, with ties broken for an action that ends: the soonest to collect a value, or else the one decided on.

    A free wait ties with the way to a reward, but never gets there. Actions that end at once stay tied, so that
    between vertices the neighbours have the say.
    """
    best = q.amax(1, keepdim=True)
    is_tied = q >= best - ties[:, None]
    is_owed = best[:, 0] > ties
    columns = (table.gathered(decisions.choices).long() % q.shape[1])[:, None]
    if (is_owed & (is_tied.sum(1) > 1)).any():

        def counting(rows: Rows, nodes: slice) -> Rows:
            steps = rows.counting_steps().discounted(_PATIENCE)
            return steps.only(is_tied[nodes, None]).ending_at(~is_owed[nodes], 0.0)

        steps = table.changed(counting)
        iteration = PolicyIteration(steps, Stopping())
        iteration.run()
        soonest = steps.q_values(iteration.values).argmax(1, keepdim=True).where(is_owed[:, None], columns)
        is_taken = torch.zeros_like(is_tied).scatter_(1, soonest, True)
        is_over = table.gathered(decisions.rows.discounts().flatten(1).amax(1) == 0) & ~is_owed
        arrives = surely_reaching(only(table, is_taken[:, None]), is_over)
        columns = soonest.where(arrives[:, None], columns)
    ends = table.per_node(lambda rows: (rows.worst(-rows.discounts()) == 0).all(1))
    return best.where(is_tied & ends, q.minimum(best - ties[:, None])).scatter_(1, columns, best)
