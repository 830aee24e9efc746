"""Optimism, for simulators that cannot start anywhere: head for the pairs that were seen least."""

import torch
from torch import Tensor

from torchrl_fe.bellman import Table, solve_fixed_point
from torchrl_fe.methods.ferl.drivers import Chooser, Driver
from torchrl_fe.methods.ferl.replay import replay_rows

_RANDOM_SHARE = 0.2  # of actions, without which trajectories from one start would all be the same
_TOLERANCE = 1e-4


def optimistic_chooser(driver: Driver) -> Chooser:
    """Plan in the flow learned so far, for a reward of novelty. An unvisited pair is worth the most there is.

    The real rewards play no part: before the first success they may all be equal, and say nothing.
    """
    ledger, mesh = driver.learner.ledger, driver.learner.mesh
    endings = ledger.endings()
    rows, visited = replay_rows(ledger, endings, 1.0, longer_step=False), ledger.visited(endings)
    typical_step = ledger.times.sum() / driver.learner.segments
    novelty = 1 / (1 + ledger.times / typical_step.where(typical_step > 0, 1))
    # An end earns its novelty once, as a short step would; it must not look like a place to stay.
    time_share = (1 - rows.discounts()).where(rows.discounts() > 0, 1 - ledger.gamma**typical_step)
    time_share = time_share.where(endings.hazards == 0, 1 - ledger.gamma**typical_step)
    q = (novelty * time_share).where(visited, 1)
    table = Table(rows._replace(rewards=q), backend=mesh.backend)
    table.q_values(solve_fixed_point(table, _TOLERANCE).values[0], q)

    def choose(states: Tensor) -> Tensor:
        draws = torch.rand(len(states), len(q[0]) + 1, generator=driver.generator, device=states.device)
        best = torch.add(mesh.interpolate(q, states), draws[:, 1:], alpha=1e-12).argmax(1)  # ties go anywhere
        return best.where(draws[:, 0] > _RANDOM_SHARE, driver.random_actions(states))

    return choose
