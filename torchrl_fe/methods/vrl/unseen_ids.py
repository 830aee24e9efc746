"""What to do at an id where nothing was logged. One neighbour's action may be a rare one, such as a pick-up that
works only there, so it takes the action that loses least at several. No plan counts on such a step: it ends, at the
lowest value."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import distinct_actions

_VOTERS = 7
_SPARSEST = 4  # whole-number points in the log's range for each known one; beyond that the ids are just names


def with_unseen_ids(task: LogTask, policy: VoronoiPolicy, lowest_value: float) -> LogTask | None:
    """The task with one more row for each gap among its ids, or None if there is none."""
    data = task.data
    known, ids = distinct_actions(data.states)
    low, high = known.long().aminmax(dim=0)
    if (
        not len(known) < math.prod((high - low + 1).tolist()) <= _SPARSEST * len(known)
        or len(known) < _VOTERS
    ):
        return None
    ticks = [
        torch.arange(first, last + 1, device=data.device)
        for first, last in zip(low.tolist(), high.tolist(), strict=True)
    ]
    points = torch.cartesian_prod(*ticks).reshape(-1, data.dimension).to(known.dtype)
    found, separations = Neighbours(known, None, Metric.euclidean(data.dimension), task.backend).search(
        points, _VOTERS
    )
    unseen = separations[:, 0, 0] > 0
    voters = found[unseen, 0].long()
    losses = _losses(policy.free_law.q_values(known, 0.0).double())
    say = 1 + 1e-3 / separations[unseen, 0].double()  # the nearest breaks a tie
    columns = (say[..., None] * losses[voters]).sum(1).argmin(1)
    rows: Tensor = ids.new_zeros(len(known)).scatter_reduce_(
        0, ids, torch.arange(len(ids), device=ids.device), "amax"
    )
    gaps = Transitions(
        points[unseen],
        task.actions[columns],
        say.new_zeros(len(voters)),
        points[unseen],
        torch.ones_like(columns, dtype=torch.bool),
        durations=None if data.durations is None else 0.0,
        terminal_rewards=say.new_full((len(voters),), lowest_value),
        action_names=data.action_names,
    )
    return task._replace(
        data=Transitions.concat([data, gaps]),
        columns=torch.cat([task.columns, columns]),
        log_rows=task.numbers_of(torch.cat([torch.arange(len(ids), device=ids.device), rows[voters[:, 0]]])),
    )


def _losses(q: Tensor) -> Tensor:
    """Against the best action. An untried one loses what it usually does where it is wrong."""
    losses = q.amax(1, keepdim=True) - q
    wrong = losses.where(losses.isfinite() & (losses > 0), torch.nan)
    usual = wrong.nanmean(0)
    return losses.where(losses.isfinite(), usual.where(~usual.isnan(), wrong.nanmean().nan_to_num(nan=1.0)))
