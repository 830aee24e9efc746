"""Feeds a learner until a budget is spent, from a driver or from a log."""

from collections.abc import Iterator

import torch

from torchrl_fe.methods.ferl import drivers
from torchrl_fe.methods.ferl.exploration import optimistic_chooser
from torchrl_fe.methods.ferl.learner import FERL
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.support.errors import NotConverged

_PLANS = 64  # how often optimism looks again at what is still unseen
_STEPS_PER_CROSSING = 16  # that a batch must hold of each trajectory, for whole crossings to lie within it
_MOST_PASSES = 2000
_SETTLED = 1e-6  # the change over a pass, as a share of the largest value


def drive(driver: drivers.Driver, total_steps: int, done: int) -> Iterator[float]:
    """Observe from `done` segments on until the budget is spent, yielding the share of it that is."""
    learner = driver.learner
    sampled = learner.method == "paper" and not driver.locates_faces
    between_plans = total_steps // _PLANS if driver.explores else 0
    batch = between_plans
    if learner.direct is not None:  # the direct rules need many small batches
        batch = min(batch, total_steps // updates_wanted(learner))
    batch = driver.size * max(_STEPS_PER_CROSSING if sampled else 1, batch // driver.size)
    choose: drivers.Chooser = driver.random_actions
    next_plan = 0
    while done < total_steps:
        if done >= next_plan:
            choose = (
                optimistic_chooser(driver) if driver.explores and learner.segments else driver.random_actions
            )
            choose = drivers.holding_within_simplices(choose, learner.mesh) if sampled else choose
            next_plan = done + between_plans if driver.explores else total_steps
        count = min(batch, total_steps - done)
        learner.absorb(driver.gather(count, choose))
        done += count
        yield done / total_steps


def updates_wanted(learner: FERL) -> int:
    """How many batches to aim for. The direct rules move values by one simplex in each."""
    return 16 if learner.direct is None else 16 * max(learner.cells)


def reread(
    learner: FERL, data: Transitions, total_steps: int | None, done: int, generator: torch.Generator
) -> Iterator[float]:
    """The direct rules move values one simplex at a time, so they need the log many times over."""
    data = data.to(learner.device)
    direct = learner.direct
    until_settled = direct is not None and total_steps is None
    budget = total_steps or len(data) * (_MOST_PASSES if until_settled else 1)
    if learner.method == "online":  # a stretch of one trajectory would update the same few pairs
        data = data[torch.randperm(len(data), generator=generator, device=learner.device)]
    while done < budget:
        before = direct.q.clone() if direct else 0
        count = min(len(data), budget - done)
        learner.absorb(data if count == len(data) else data[:count])
        done += count
        yield done / budget
        if direct and until_settled and (direct.q - before).abs().max() <= _SETTLED * direct.q.abs().max():
            return
    if until_settled:
        raise NotConverged(
            f"the values still move after {_MOST_PASSES} passes over the log; use method='replay', "
            "or give total_steps to take them as they are"
        )
