"""Optimism, for simulators that cannot start anywhere: head for the pairs that were seen least."""

import dataclasses

import torch
from torch import Tensor

from torchrl_fe.bellman.fixed_point import solve_fixed_point
from torchrl_fe.bellman.table import Table
from torchrl_fe.methods.ferl.drivers import Chooser, Driver
from torchrl_fe.models.learned_crossing import LearnedCrossing

_RANDOM_SHARE = 0.2  # of actions, without which trajectories from one start would all be the same
_TOLERANCE = 1e-4


def optimistic_chooser(driver: Driver) -> Chooser:
    """Plan in the flow learned so far, for a reward of novelty. An unvisited pair is worth the most there is.

    The real rewards play no part: before the first success they may all be equal, and say nothing.
    """
    statistics = driver.learner.statistics
    mesh = statistics.mesh
    model = LearnedCrossing(statistics, 1.0)
    table = Table.build([model], mesh, mesh, mesh.backend, whole=True)
    typical_step = statistics.times.sum() / driver.learner.segments
    novelty = 1 / (1 + statistics.times / typical_step.where(typical_step > 0, 1))
    # An end earns its novelty once, as a short step would; it must not look like a place to stay.
    discounts = table.rows.discounts()[:, 0]
    goes_on = (discounts > 0) & (model.endings.hazards == 0)
    time_share = 1 - discounts.where(goes_on, statistics.discount.after(typical_step))
    rewards = (novelty * time_share).where(model.visited, 1)[:, None]
    table = table.changed(lambda rows, _: dataclasses.replace(rows, rewards=rewards))
    q = table.q_values(solve_fixed_point(table.operator(), _TOLERANCE).values[0])

    def choose(states: Tensor) -> Tensor:
        draws = torch.rand(len(states), len(q[0]) + 1, generator=driver.generator, device=states.device)
        best = torch.add(mesh.interpolate(q, states), draws[:, 1:], alpha=1e-12).argmax(1)  # ties go anywhere
        return best.where(draws[:, 0] > _RANDOM_SHARE, driver.random_actions(states))

    return choose
