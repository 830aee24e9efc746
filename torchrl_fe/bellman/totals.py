"""No discount and no horizon: the best total, for problems that end, or that come to rest at no cost.

Such a backup is no contraction. Rows that cost nothing give it many fixed points, and the right one is the limit of
plain sweeps from zero, so nothing is extrapolated. Where no end can be reached the values would fall for ever, so
every node may give up, at a price that is raised until it deters no node that can arrive.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.best_rows import one_row_each
from torchrl_fe.bellman.fixed_point import RELATIVE_TOLERANCE, solve_fixed_point
from torchrl_fe.bellman.operators import Operator
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.bellman.table import Table
from torchrl_fe.support.archives import Archive
from torchrl_fe.support.errors import NotConverged
from torchrl_fe.support.monitoring import monitored

_CROSSINGS = 4  # of the box, at the usual cost, as a first guess at what arriving costs
_PAIRS = 4  # of sweeps in a round
_FIRST_SUSPICION = 16  # rounds, after which values that still rise are examined
_MOST_SWEEPS = 200_000
_WHOLE = 1 - 1e-9  # weights that add up to this much lose nothing to an end
_MOST_DOUBLINGS = 12
_STALLED = 4  # a last backup that changes this many times more than its whole round
_TIE = 2e-6  # of the largest value
_PATIENCE = 0.999  # a discount that keeps the count of steps finite
_ROUNDING = 1e-13
_STILL_GROWING = 1.005  # of the nodes that arrive, from one price to the next
NO_TOTAL = "the total reward has no finite value, because {}; use a gamma below 1, or give a horizon"


class Totals(NamedTuple):
    """The solution, with what was paid for giving up, and each node's chance of that if any does."""

    solution: Solution
    price: float
    giving_up: Tensor | None


def solve_totals(
    table: Table, price: float, tol: float | None = None, max_sweeps: int | None = None
) -> Totals:
    """`price` is a first guess at the largest cost of arriving."""
    _require_a_way_out(table)
    solution = _solve_at_price(table, price, tol, max_sweeps)
    sweeps = solution.sweeps
    arriving = 0
    for _ in range(_MOST_DOUBLINGS):
        values = solution.values[0]
        if values.min() > -price:
            return Totals(solution._replace(sweeps=sweeps), price, None)
        dearer = _solve_at_price(table, 2 * price, tol, max_sweeps, values)
        sweeps += dearer.sweeps
        # A value falls with the price by just the chance of paying it.
        giving_up = ((values - dearer.values[0]) / price).clamp(0, 1)
        count = int((giving_up < 0.5).sum())
        if count <= _STILL_GROWING * arriving and dearer.values.min() <= -2 * price:
            if not count:
                raise ValueError(NO_TOTAL.format("no trajectory can end, or come to rest at no cost"))
            return Totals(solution._replace(sweeps=sweeps), price, giving_up)
        arriving = count
        solution = dearer
        price *= 2
    raise ValueError(NO_TOTAL.format("more and more states arrive only at an ever greater cost"))


def first_price(table: Table, steps_across: float) -> float:
    """A guess at the largest cost of arriving, given how many steps cross the box."""

    def read(rows: Rows) -> Tensor:
        sizes = rows.rewards[:, 0].abs().nan_to_num(posinf=0)
        ends = rows.discounts()[:, 0] == 0
        return torch.stack([(sizes * ~ends).mean(1), (sizes * ends).amax(1)], 1)

    sizes = table.per_node(read)
    return float(_CROSSINGS * steps_across * sizes[:, 0].mean() + 2 * sizes[:, 1].max()) or 1.0


def favouring_progress(table: Table, values: Tensor, q: Tensor) -> Tensor:
    """Q, with ties broken for the action that collects the value soonest. A free wait ties, but never ends."""
    best = q.amax(1, keepdim=True)
    slack = _TIE * float(best.abs().max())
    ties = q >= best - slack
    is_owed = best[:, 0] > slack
    if not (is_owed & (ties.sum(1) > 1)).any():
        return q

    def counting_steps(rows: Rows, nodes: slice) -> Rows:
        counted = -is_owed[nodes, None].double().expand_as(ties[nodes]).where(ties[nodes], math.inf)
        weights = _PATIENCE * rows.weights * is_owed[nodes, None, None, None]
        return dataclasses.replace(rows, rewards=rows.for_each_row(counted), weights=weights)

    steps = table.changed(counting_steps)
    soonest = steps.q_values(solve_fixed_point(steps.operator()).values[0]).argmax(1, keepdim=True)
    return q.minimum(best - slack).scatter_(1, soonest, best).where(is_owed[:, None], q)


def totals_report(solution: Solution, giving_up: Tensor | None) -> dict[str, Any]:
    """What a report adds where there is no discount."""
    report: dict[str, Any] = {
        "never_arrive": 0.0 if giving_up is None else float((giving_up >= 0.5).double().mean())
    }
    if solution.error_bound is None:
        report["stopped_by"] = "the rate at which the changes shrink, which proves no bound"
    return report


def _solve_at_price(
    table: Table, price: float, tol: float | None, max_sweeps: int | None, start: Tensor | None = None
) -> Solution:
    """Sweep until the error is within `tol`: provably if every step costs something, and else by its rate of decay."""
    operator = table.operator()
    values = torch.zeros(operator.size, dtype=torch.float64, device=operator.device)
    least_cost, best_end = _least_cost_and_best_end(table)
    with monitored("Solving for the totals", lambda: operator.signature() + price) as (resumed, callback):
        start = start if resumed is None else resumed.tensors["values"].to(operator.device)
        values = values if start is None else start.clone()
        last_change = math.inf
        rounds = 0
        is_plain = not operator.sweeps_in_place
        while True:
            values, change, residual, rise = _round(operator, values, price, is_plain)
            rounds += 1
            sweeps = rounds * (2 * _PAIRS + 1)
            size = float(values.abs().max())
            goal = RELATIVE_TOLERANCE * size if tol is None else tol
            bound = _proven_bound(residual, least_cost, best_end - float(values.min()))
            to_come = change**2 / (last_change - change) if change < last_change < math.inf else math.inf
            callback(0.0, lambda now=values: Archive("totals", {"values": now}, {}))  # type: ignore[misc]
            if bound is not None and bound <= goal:
                return Solution(values[None], sweeps, bound)
            if not is_plain and residual > _STALLED * change:  # sweeps in place know nothing of giving up
                is_plain = True
                change = math.inf
            elif change <= _ROUNDING * size or (bound is None and max(change, to_come) <= goal):
                return Solution(values[None], sweeps, None)
            if sweeps >= (max_sweeps or _MOST_SWEEPS):
                raise NotConverged(
                    f"after {sweeps} sweeps the totals still change by {change:.3g}; raise max_sweeps or tol, "
                    "or use a gamma below 1"
                )
            is_due = rounds >= _FIRST_SUSPICION and rounds & (rounds - 1) == 0
            if is_due and rise > 0 and _can_earn_for_ever(table, values):
                raise ValueError(NO_TOTAL.format("a trajectory can go on earning for ever"))
            last_change = change


def _round(
    operator: Operator, before: Tensor, price: float, is_plain: bool
) -> tuple[Tensor, float, float, float]:
    """The new values, their largest change over the round and in its last backup, and their largest rise."""
    values = before.clone()
    result = torch.empty_like(values)
    for _ in range(_PAIRS):
        if is_plain:
            operator.apply(values, result)
            operator.apply(result.clamp_(min=-price), values)
        else:
            operator.sweep(values, result, 1)
        values.clamp_(min=-price)
    operator.apply(values, result)
    changes = result.clamp_(min=-price) - before
    figures = torch.stack([changes.abs().max(), (result - values).abs().max(), changes.max()])
    change, residual, rise = figures.tolist()
    return result, change, residual, rise


def _proven_bound(residual: float, least_cost: float, most_to_lose: float) -> float | None:
    """If each step costs c and a backup moves V by at most d < c, V's greedy policy and the best one both end
    within about `most_to_lose` / (c - d) steps on average, and each step adds at most d to the error."""
    if least_cost <= 0:
        return None
    if residual >= least_cost:
        return math.inf
    steps = 1 + (most_to_lose + residual) / (least_cost - residual)
    return residual * steps * (1 + residual / least_cost)


def _least_cost_and_best_end(table: Table) -> tuple[float, float]:
    def read(rows: Rows) -> Tensor:
        goes_on = rows.discounts() > 0
        best = [rows.rewards.where(kind, -math.inf).flatten(1).amax(1) for kind in (goes_on, ~goes_on)]
        return torch.stack(best, 1)

    going_on, ending = table.per_node(read).amax(0).tolist()
    return -going_on, ending


def _require_a_way_out(table: Table) -> None:
    ways = table.per_node(lambda rows: ((rows.discounts() < _WHOLE) | (rows.rewards >= 0)).flatten(1).any(1))
    if not ways.any():
        raise ValueError(NO_TOTAL.format("nothing ends, and there is no place to rest at no cost"))


def _can_earn_for_ever(table: Table, values: Tensor) -> bool:
    """Whether the best rows keep to some set of nodes, never end there, and raise the values all over it."""

    def best_rows(rows: Rows, nodes: slice) -> Rows:
        worst, answers = rows.q_values(values).view(len(rows), -1, rows.disturbances).min(2)
        choices = worst.argmax(1, keepdim=True)
        return one_row_each(rows, (choices * rows.disturbances + answers.gather(1, choices))[:, 0])

    greedy = table.changed(best_rows)
    following = greedy.operator()
    later = values.clone()
    spare = torch.empty_like(values)
    for _ in range(_FIRST_SUSPICION * _PAIRS):  # long enough to go round a cycle
        following.apply(later, spare)
        following.apply(spare, later)
    rises = later - values > RELATIVE_TOLERANCE * values.abs().max()
    leaves = ~(rises & greedy.per_node(lambda rows: rows.discounts().flatten() >= _WHOLE))
    spread = greedy.changed(lambda rows, _: dataclasses.replace(rows, rewards=torch.zeros_like(rows.rewards)))
    while True:
        spread.operator().apply(leaves.double(), spare)
        more = leaves | (spare > 1 - _WHOLE)
        if torch.equal(more, leaves):
            return not bool(leaves.all())
        leaves = more
