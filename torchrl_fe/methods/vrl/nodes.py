"""From the rows of a log to sites, which predict, and nodes, which hold values."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.bellman.operators import Mixtures
from torchrl_fe.geometry.neighbours import NeighbourAverage, Neighbours
from torchrl_fe.kernels.averaging import Averaging
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.models.predictors import Jumping, Predictor, SiteSteps
from torchrl_fe.support.discounting import step_worth

_SPACING_SAMPLE = 1 << 14  # nodes


class LogModel(NamedTuple):
    """A predictor, and the nodes that it leads to."""

    predictor: Predictor
    node_states: Tensor  # the logged next states from which something follows, near ones together
    mixtures: Mixtures | None = None

    def sample_of_nodes(self) -> Tensor:
        return self.node_states[:: len(self.node_states) // _SPACING_SAMPLE + 1]


def one_site_for_each_row(
    task: LogTask, metric: Metric, averaging: Averaging, distinct_nodes: bool = False
) -> LogModel:
    """The log as it is. It is copied, so that changing the log does not change a policy."""
    data = task.data
    rewards, discounts = step_worth(
        data.rewards, data.terminated, data.durations, data.terminal_rewards, task.timing.discount
    )
    node_states, successors = _nodes(task, metric, distinct_nodes)
    log_rows = task.numbers_of(torch.arange(len(data), dtype=torch.int32, device=data.device)).int()
    steps = SiteSteps(log_rows, rewards.clone(), discounts, data.next_states.clone(), successors)
    sites = NeighbourAverage(
        Neighbours(data.states.clone(), task.columns.int(), metric, task.backend), averaging
    )
    return LogModel(Jumping(sites=sites, steps=steps), node_states)


def first_equal(points: Tensor, groups: Tensor | None, metric: Metric, backend: str) -> Tensor:
    """The lowest row of each point's group that lies at the same place: by the tie rule, its nearest."""
    first = torch.arange(len(points), device=points.device)
    for rows in Neighbours(points, groups, metric).members():
        members = points[rows]
        first[rows] = rows[Neighbours(members, None, metric, backend).search(members, 1)[0].flatten()]
    return first


def _nodes(task: LogTask, metric: Metric, distinct: bool) -> tuple[Tensor, Tensor]:
    """The nodes' states, and the node that each row of the log leads to."""
    data = task.data
    rows = (~data.terminated).nonzero()[:, 0]
    if not len(rows):  # nothing needs a value, but the table cannot be empty
        rows = torch.arange(len(data), device=data.device)
    states = data.next_states.index_select(0, rows)
    copies = None
    if distinct:
        firsts, copies = first_equal(states, None, metric, task.backend).unique(return_inverse=True)
        states = states[firsts]
    # Near nodes read near values, so this order keeps both the search and the sweeps in the cache.
    order = kernels.select(task.backend, data.device).spatial_order(states, metric)
    nodes = torch.empty(len(order), dtype=torch.int32, device=data.device)
    nodes.index_copy_(0, order, torch.arange(len(order), dtype=torch.int32, device=data.device))
    successors = nodes.new_zeros(len(data)).index_copy_(0, rows, nodes if copies is None else nodes[copies])
    return states.index_select(0, order), successors
