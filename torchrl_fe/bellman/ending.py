"""No discount: which nodes can end, or rest at no cost, for certain. Only the graph of the rows decides that."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.backups import q_values_of
from torchrl_fe.bellman.rows import RowAxis, Rows
from torchrl_fe.bellman.table import Table
from torchrl_fe.bellman.tolerance import typical_size

NO_TOTAL = "the total reward has no finite value, because {}; use a gamma below 1, or give a horizon"
WHOLE = 1 - 1e-12  # weights that add up to this much lose nothing to an end
_LINKED = 1e-12  # a share of a row's links; less is rounding
_FREE = 1e-20  # of the usual reward; a smaller cost is the rounding of a 0
_PAIRS = 2  # of sweeps, between looks at what they have reached


class Ending(NamedTuple):
    """`[node]` each."""

    can_end: Tensor  # or come to rest
    can_rest: Tensor  # for ever, earning no less than 0 in each step
    resting_choices: Tensor  # that do so


def find_ending(table: Table) -> Ending:
    """The largest set whose nodes can all reach an end or a rest by choices that cannot leave it."""
    usual = typical_size(table.per_node(lambda rows: rows.rewards.flatten(1).amax(1)))
    free = _links(table.changed(lambda rows, _: rows.only(rows.worst(rows.rewards) >= -_FREE * usual)))
    everywhere = torch.ones(table.node_count, dtype=torch.bool, device=table.rows.rewards.device)
    can_rest, stays = _closed_within(free, everywhere)
    links = _links(table)
    can_end = everywhere
    while True:
        can_end, is_usable = _closed_within(links, can_end)
        reached = surely_reaching(only(table, is_usable), can_rest)
        if torch.equal(reached, can_end):
            return Ending(can_end, can_rest, stays.flatten(1).byte().argmax(1))
        can_end = reached


def only(table: Table, is_usable: Tensor) -> Table:
    """With the choices outside a mask `[node, time step, action]` ruled out."""
    return table.changed(lambda rows, nodes: rows.only(is_usable[nodes]))


def keeping_within(rows: Rows, inside: Tensor, backend: str) -> Rows:
    """With the choices ruled out that may lead outside a set of nodes."""
    return rows.only(rows.worst(q_values_of(_links_of(rows), inside.double() - 1, backend)) > -_LINKED)


def can_stay_within(table: Table, inside: Tensor) -> bool:
    """Whether some choices keep to a part of that set for ever, with no end."""
    lasting = table.changed(lambda rows, _: rows.only(rows.worst(rows.discounts()) >= WHOLE))
    return bool(_closed_within(_links(lasting), inside)[0].any())


def _links(table: Table) -> Table:
    return table.changed(lambda rows, _: _links_of(rows))


def _links_of(rows: Rows) -> Rows:
    """Rows that earn nothing, and weigh alike all that can happen, however unlikely it is."""
    rewards = torch.zeros_like(rows.rewards).where(rows.rewards > -math.inf, -math.inf)
    weights = (rows.weights > 0).double() / rows.weights.shape[RowAxis.OUTCOME]
    return dataclasses.replace(rows, rewards=rewards, weights=weights, notes={})


def _closed_within(links: Table, inside: Tensor) -> tuple[Tensor, Tensor]:
    """The largest part of a set that can be kept to, and the choices that keep to it."""
    while True:
        stays = (links.scores(inside.double() - 1) > -_LINKED) & inside[:, None, None]
        kept = stays.flatten(1).any(1)
        if torch.equal(kept, inside):
            return inside, stays
        inside = kept


def surely_reaching(table: Table, goals: Tensor) -> Tensor:
    """The nodes from which an end or a goal has some chance, whatever the disturbance.

    If no choice can leave those, then it is certain.
    """

    def progress(rows: Rows, nodes: slice) -> Rows:
        is_possible = rows.for_each_row(rows.possible())
        links = _links_of(rows)
        ends = (rows.discounts() < WHOLE) & is_possible
        rows = dataclasses.replace(
            links, rewards=ends.double(), weights=links.weights * is_possible[..., None]
        )
        return rows.ending_at(goals[nodes], 1.0)

    operator = table.changed(progress).operator()
    reached = goals
    while True:
        chances = reached.double()
        operator.sweep(chances, torch.empty_like(chances), _PAIRS)
        more = chances > _LINKED
        if torch.equal(more, reached):
            return reached
        reached = more


def choices_that_end(table: Table, ending: Ending, preferred: Tensor) -> Tensor:
    """`[node]`: the preferred choices wherever they surely end, and others that lead there. -1 is to rest."""

    def chances(rows: Rows, nodes: slice) -> Rows:
        return dataclasses.replace(
            rows, rewards=(1 - rows.discounts()).where(rows.rewards > -math.inf, -math.inf)
        )

    followed = table.changed(lambda rows, nodes: rows.chosen(None, preferred[nodes]))
    reached = surely_reaching(followed, ~ending.can_end)
    progress = table.changed(chances)
    choices = preferred
    while not reached.all():
        likeliest, best = progress.scores(reached.double()).flatten(1).max(1)
        likeliest = likeliest.where(~reached, 0)
        # The likelier first, or the time to an end could be beyond any solver.
        joins = (likeliest > 1 - WHOLE) & (likeliest >= likeliest.max() / 2)
        if not joins.any():
            joins = ending.can_rest & ~reached
            best = torch.full_like(best, -1)
        if not joins.any():
            raise ValueError(NO_TOTAL.format("some trajectories end only with a chance below 1e-12 a step"))
        choices = best.where(joins, choices)
        reached = reached | joins
    return choices


def most_steps(table: Table, values: Tensor) -> float:
    """A bound on the mean steps to an end under any choices that earn about those values, if every step costs.

    If each row earns at most R times its chance of ending, less c times the rest, then c steps <= R - V.
    """

    def dearest_free(rows: Rows) -> Tensor:
        return rows.rewards.where(rows.discounts() >= WHOLE, -math.inf).flatten(1).amax(1)

    cost = -float(table.per_node(dearest_free).max())
    if cost <= 0:
        return math.inf
    if cost == math.inf:  # every step may end
        discounts = table.per_node(
            lambda rows: rows.discounts().where(rows.rewards > -math.inf, 0).flatten(1).amax(1)
        )
        contraction = float(discounts.max())
        return contraction / (1 - contraction)

    def prize(rows: Rows) -> Tensor:
        going_on = rows.discounts()
        prizes = (rows.rewards + cost * going_on) / (1 - going_on)
        return prizes.where(going_on < WHOLE, -math.inf).flatten(1).amax(1)

    return 2 + 2 * float(table.per_node(prize).max() - values.min()) / cost
