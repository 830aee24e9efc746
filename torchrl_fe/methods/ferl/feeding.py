"""Feeds a learner until a budget is spent, from a driver or from a log."""

from collections.abc import Iterator

import torch

from torchrl_fe.bellman import NotConverged
from torchrl_fe.inputs.transitions import Transitions
from torchrl_fe.methods.ferl import drivers
from torchrl_fe.methods.ferl.exploration import optimistic_chooser
from torchrl_fe.methods.ferl.learner import FERL
from torchrl_fe.team import ALONE, current_team, run_as

_PLANS = 64  # how often optimism looks again at what is still unseen
_MOST_PASSES = 2000
_SETTLED = 1e-6  # the change over a pass, as a share of the largest value


def drive(driver: drivers.Driver, total_steps: int, optimistic: bool) -> Iterator[float]:
    """Observe until the budget is spent, yielding the share of it that is."""
    learner, done = driver.learner, 0
    sampled = learner.method == "paper" and not driver.locates_faces
    between_plans = total_steps // _PLANS if optimistic else 0
    # The direct rules need many small batches, but crossings are joined within one batch only.
    batch = (
        between_plans
        if learner.direct is None
        else min(between_plans, total_steps // updates_wanted(learner))
    )
    batch = driver.size * max(16 if sampled else 1, batch // driver.size)
    choose: drivers.Chooser = driver.random_actions
    next_plan = 0
    while done < total_steps:
        if done >= next_plan:
            choose = (
                run_as(ALONE, optimistic_chooser, driver)
                if optimistic and learner.segments
                else driver.random_actions
            )
            choose = drivers.holding_within_simplices(choose, learner.mesh) if sampled else choose
            next_plan = done + between_plans if optimistic else total_steps
        count = min(batch, total_steps - done)
        learner.observe(driver.gather(count, choose), group=current_team().group)
        done += count
        yield done / total_steps


def updates_wanted(learner: FERL) -> int:
    """How many batches to aim for. The direct rules move values by one simplex in each."""
    return 16 if learner.direct is None else 16 * max(learner.cells)


def reread(
    learner: FERL, data: Transitions, total_steps: int | None, generator: torch.Generator
) -> Iterator[float]:
    """The direct rules move values one simplex at a time, so they need the log many times over."""
    data, direct = data.to(learner.device), learner.direct
    budget = len(data) * (1 if direct is None else _MOST_PASSES) if total_steps is None else total_steps
    if learner.method == "online":  # a stretch of one trajectory would update the same few pairs
        data = data[torch.randperm(len(data), generator=generator, device=learner.device)]
    done = 0
    while done < budget:
        before = direct.q.clone() if direct else 0
        count = min(len(data), budget - done)
        learner.observe(data if count == len(data) else data[:count], group=current_team().group)
        done += count
        yield done / budget
        if (
            direct
            and total_steps is None
            and (direct.q - before).abs().max() <= _SETTLED * direct.q.abs().max()
        ):
            return
    if direct and total_steps is None:
        raise NotConverged(
            f"the values still move after {_MOST_PASSES} passes over the log; use method='replay', "
            "or give total_steps to take them as they are"
        )
