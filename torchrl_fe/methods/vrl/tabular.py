"""A log of ids, solved from its counts. An action that was never logged at a state is ruled out there."""

import torch
from torch import Tensor

from torchrl_fe.identification.tables import state_ids
from torchrl_fe.methods.vrl.planner import plan
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.methods.vrl.unseen_ids import with_unseen_ids
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.support.discounting import usual_duration


def from_counts(task: LogTask, settings: VoronoiSettings, least: float = 1) -> VoronoiPolicy:
    """Besides each state's commonest action, it takes only those that were logged there `least` times."""
    ids, next_ids = state_ids(task.data)
    counts = _table(task, ids, torch.ones_like(ids))
    usable = (counts >= least) | (counts == counts.amax(1, keepdim=True))
    task = _closed(task, ids, next_ids, counts)
    if least > 1:
        task = task.part(usable[ids, task.columns].nonzero()[:, 0])
    own_steps = {"neighbours": 1, "support": 1.0, "penalty": 0.0, "displacement": False, "scale": 1.0}
    settings = settings.replace(**own_steps)
    policy = plan(task._replace(reward=None), settings)
    filled = with_unseen_ids(task, policy, float(policy.values.min()))
    if filled is None:
        return policy
    logged_sites = len(policy.free_law.predictor.sites.points)  # type: ignore[attr-defined]
    policy = plan(filled._replace(reward=None), settings)
    policy.settings["logged_sites"] = logged_sites
    return policy


def _table(task: LogTask, ids: Tensor, amounts: Tensor) -> Tensor:
    """`[states, m]`: the sum over each pair's rows."""
    size = int(ids.max()) + 1
    sums = amounts.new_zeros(size, len(task.actions))
    return sums.index_put_((ids, task.columns), amounts, accumulate=True)


def _closed(task: LogTask, ids: Tensor, next_ids: Tensor, counts: Tensor) -> LogTask:
    """A step to a state where nothing was logged ends there, and gets what the worst known state can keep up."""
    data = task.data
    unknown = ~torch.isin(next_ids, ids)
    if not unknown.any():
        return task
    best = (_table(task, ids, data.total_rewards()) / counts).nan_to_num(nan=-torch.inf).amax(1)
    floor = float(best[best.isfinite()].min())
    floor = min(floor, 0.0) if data.terminated.any() or task.timing.steps else floor
    duration = usual_duration(data.durations, data.terminated) or 1.0
    decay = float(task.timing.discount.after(torch.tensor(duration, dtype=torch.float64)))
    steps = min(task.timing.steps or torch.inf, 1 / (1 - decay) if decay < 1 else torch.inf)
    paid = torch.zeros_like(data.total_rewards()) if data.terminal_rewards is None else data.terminal_rewards
    closed = data.replace(
        terminated=data.terminated | unknown, terminal_rewards=paid.masked_fill(unknown, floor * steps)
    )
    return task._replace(data=closed)
