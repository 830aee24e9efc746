"""From the rows of a log to sites, nodes and a Bellman table."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.bellman import Mixtures
from torchrl_fe.discounting import step_worth
from torchrl_fe.geometry.sites import Sites
from torchrl_fe.geometry.trend import fit_trend, flat_trend, own_moves
from torchrl_fe.inputs.constraints import Allowed, permitted
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.kernels.averaging import Averaging
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.methods.vrl.adaptation import FEWEST_ROWS_PER_AXIS, moves_are_predictable
from torchrl_fe.progress import chunks
from torchrl_fe.team import current_team

_MOST_AXES_FOR_A_TREND = 16
_SPACING_SAMPLE = 1 << 14  # nodes
_ENTRIES_PER_CHUNK = {"cpu": 1 << 19}
_ENTRIES_PER_DEVICE_CHUNK = 1 << 25


class Model(NamedTuple):
    sites: Sites
    node_states: Tensor  # the logged next states from which something follows, near ones together
    mixtures: Mixtures | None


class Recipe(NamedTuple):
    """The options of `fit_vrl` that shape the model."""

    gamma: float
    averaging: Averaging
    backend: str
    merge_repeats: bool
    displacement: bool | None
    trend: bool


def build_model(data: Transitions, actions: Tensor, columns: Tensor, metric: Metric, recipe: Recipe) -> Model:
    gamma, averaging, backend, merge_repeats, displacement, _ = recipe
    rewards, discounts = step_worth(
        data.rewards, data.terminated, data.durations, data.terminal_rewards, gamma
    )
    log_rows = torch.arange(len(data), device=data.device)
    first_rows = _first_equal(data.states, columns, metric, backend) if merge_repeats else log_rows
    repeats = merge_repeats and not torch.equal(first_rows, log_rows)
    node_states, successors = _nodes(data, metric, backend, distinct=repeats)
    sites = Sites(
        states=data.states.clone(),
        columns=columns.int(),
        log_rows=log_rows.int(),
        rewards=rewards.clone(),
        discounts=discounts,
        next_states=data.next_states.clone(),
        successors=successors,
        metric=metric,
        averaging=averaging,
        backend=backend,
    )
    model = _merge(sites, node_states, first_rows) if repeats else Model(sites, node_states, None)
    if displacement is False or (
        displacement is None and len(model.sites.states) < FEWEST_ROWS_PER_AXIS * data.dimension
    ):
        return model
    sites.moves, sites.node_states = metric.wrap(data.next_states.double() - data.states), node_states
    going_on = ~data.terminated
    trend = flat_trend(data.states, len(actions), metric)
    if recipe.trend and going_on.any() and data.dimension <= _MOST_AXES_FOR_A_TREND:
        trend = fit_trend(data.states[going_on], columns[going_on], actions, sites.moves[going_on], metric)
    sites.trend_frame, sites.trend_coefficients = trend
    sites.moves -= own_moves(trend, data.states, columns, metric)
    displaced = _merge(sites, node_states, first_rows).sites if repeats else sites
    if displacement is None and not moves_are_predictable(displaced):
        sites.moves = sites.node_states = sites.trend_frame = sites.trend_coefficients = None
        return model
    # The penalty is then for arriving far from the nodes. The trend answers for leaving from far away.
    displaced.averaging, displaced.arriving = (
        averaging._replace(penalty=0.0),
        averaging._replace(support=math.inf),
    )
    return Model(displaced, node_states, None)


def _first_equal(points: Tensor, groups: Tensor | None, metric: Metric, backend: str) -> Tensor:
    """The lowest row of each point's group that lies at the same place: by the tie rule, its nearest."""
    first = torch.arange(len(points), device=points.device)
    for group in range(1 if groups is None else int(groups.max()) + 1):
        rows = first.clone() if groups is None else (groups == group).nonzero()[:, 0]
        members = points[rows]
        first[rows] = rows[kernels.Neighbours(members, None, metric, backend).search(members, 1)[0].flatten()]
    return first


def _nodes(data: Transitions, metric: Metric, backend: str, distinct: bool) -> tuple[Tensor, Tensor]:
    """The nodes' states, and the node that each row of the log leads to."""
    rows = (~data.terminated).nonzero()[:, 0]
    if not len(rows):  # nothing needs a value, but the table cannot be empty
        rows = torch.arange(len(data), device=data.device)
    states, copies = data.next_states.index_select(0, rows), None
    if distinct:
        firsts, copies = _first_equal(states, None, metric, backend).unique(return_inverse=True)
        states = states[firsts]
    # Near nodes read near values, so this order keeps both the search and the sweeps in the cache.
    order = kernels.select(backend, data.device).spatial_order(states, metric)
    nodes = torch.empty(len(order), dtype=torch.int32, device=data.device)
    nodes.index_copy_(0, order, torch.arange(len(order), dtype=torch.int32, device=data.device))
    successors = nodes.new_zeros(len(data)).index_copy_(0, rows, nodes if copies is None else nodes[copies])
    return states.index_select(0, order), successors


def _merge(logged: Sites, node_states: Tensor, first_rows: Tensor) -> Model:
    """One site for each state-action pair, worth the mean of its outcomes.

    It is the values of the next states that are averaged. Their mean position may be no state at all.
    """
    firsts, site_of_row, counts = first_rows.unique(return_inverse=True, return_counts=True)
    by_site = site_of_row.argsort(stable=True)

    def total(column: Tensor) -> Tensor:
        return torch.segment_reduce(column[by_site], "sum", lengths=counts)

    carried = total(logged.discounts)
    shares = logged.discounts / carried.where(carried > 0, 1)[site_of_row]
    going_on = (shares > 0).nonzero()[:, 0]
    followed = firsts.scatter_reduce(0, site_of_row[going_on], going_on, "amin", include_self=False)
    sites = dataclasses.replace(
        logged,
        states=logged.states[firsts],
        columns=logged.columns[firsts],
        log_rows=firsts.int(),
        rewards=total(logged.rewards) / counts,
        discounts=carried / counts,
        next_states=logged.next_states[followed],
        successors=logged.successors[followed],
    )
    if logged.moves is not None:
        sites.moves = total(shares[:, None] * logged.moves).to(logged.moves.dtype)
        return Model(sites, node_states, None)

    node_count = len(node_states)
    keys, order = (site_of_row * node_count + logged.successors)[going_on].sort(stable=True)
    keys, copies = keys.unique_consecutive(return_counts=True)
    owners, outcomes = (keys // node_count).unique_consecutive(return_counts=True)
    mixed = outcomes > 1
    if not mixed.any():
        return Model(sites, node_states, None)
    weights = torch.segment_reduce(shares[going_on][order], "sum", lengths=copies)
    entries = mixed.repeat_interleave(outcomes)
    offsets = torch.nn.functional.pad(outcomes[mixed].cumsum(0), (1, 0))
    sites.successors[owners[mixed]] = node_count + torch.arange(len(offsets) - 1, device=keys.device).int()
    return Model(sites, node_states, Mixtures(offsets, (keys % node_count)[entries], weights[entries]))


def build_rows(model: Model, action_count: int, allowed: Allowed | None = None) -> tuple[Rows, Tensor]:
    """This rank's rows, and the nearest sites `[N, m]` of their nodes: the matrix V of Algorithm 1.

    This also measures the spacing of the data, and stores it in the sites' averaging.
    """
    sites, states = model.sites, model.node_states
    sample = states[:: len(states) // _SPACING_SAMPLE + 1]
    searched = sites.search(sample, ordered=True)
    sites.averaging = _with_spacing(sites, sites.averaging, *searched)
    if sites.arriving is not None:
        rewards, _, arrivals = sites.displace(sample, *searched)
        around = sites.node_index.search(arrivals[rewards.flatten().isfinite()], sites.arriving.neighbours)
        sites.arriving = _with_spacing(sites, sites.arriving, *around)
    states = states[current_team().share(len(states))]
    shape = (len(states), action_count, sites.averaging.neighbours)
    rewards, weights = (states.new_empty(size, dtype=torch.float64) for size in (shape[:2], shape))
    cells, nodes = (states.new_empty(size, dtype=torch.int32) for size in (shape[:2], shape))
    entries = _ENTRIES_PER_CHUNK.get(states.device.type, _ENTRIES_PER_DEVICE_CHUNK)
    for part in chunks("Finding neighbours", len(states), max(1, entries // (shape[1] * shape[2]))):
        found, separations = sites.search(states[part], ordered=True)
        cells[part], mask = (
            found[..., 0],
            None if allowed is None else permitted(allowed, states[part], action_count),
        )
        rewards[part], nodes[part], weights[part] = sites.rows(states[part], found, separations, mask)[:3]
    return Rows(rewards, nodes, weights), cells


def _with_spacing(sites: Sites, averaging: Averaging, found: Tensor, separations: Tensor) -> Averaging:
    """The mean distance to a neighbour, over supported actions: one rare action must not inflate it for all."""
    plain_mean = averaging._replace(uniform=True, penalty=1.0, spacing=1.0)
    means = sites.weigh(found.clone(), separations, plain_mean)[1]
    return averaging._replace(spacing=float(means[means.isfinite()].mean()) or 1.0)
