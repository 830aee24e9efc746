"""The edges of what a reward of -inf leaves possible: among the states, and in an interval."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.clearances import bends_of
from torchrl_fe.bellman.judging import Following
from torchrl_fe.bellman.search import NEAR_AN_END, Effort
from torchrl_fe.methods.on_mesh.scheme import Scheme

NUDGE = 1e-3  # cells
_LEAST_BACKING = 2e-5  # of the interval, which covers the precision of the search
_MOST_BACKING = 0.01


def best_rewards(scheme: Scheme, states: Tensor, t: float = 0.0) -> tuple[Tensor, Tensor | None]:
    """The most that one step from each state can earn, and with an interval the action that does."""
    if scheme.interval is None:
        rows = assemble(scheme.models[-1:], scheme.mesh, states, t=t)
        return rows.worst(rows.rewards).flatten(1).amax(1), None
    nothing = Following(states.new_zeros(scheme.mesh.size), None, t)
    first = scheme.levels[:1].expand(len(states), -1)
    found = scheme.searches[-1].best(states, [first], nothing, Effort())
    return found.q, found.commands


def with_poles_nudged(scheme: Scheme, is_dead: Tensor) -> Scheme:
    """Where the reward only falls to -inf on the way to a vertex, as log(c) does at no wealth, that stands for a state
    just inside. Otherwise the whole cell beside it would be lost, and with it all that must come near."""
    vertices = is_dead.nonzero()[:, 0]
    if not len(vertices) or scheme.is_finite:
        return scheme
    mesh = scheme.mesh
    domain = mesh.domain
    states = scheme.states[vertices]
    inwards = ((domain.low + domain.high).to(mesh.device) / 2 - states).sign()
    inwards *= mesh.widths_at(states, inwards)
    inwards[:, domain.integer] = 0
    ways = torch.cat([states + cells * inwards for cells in (NUDGE**2, NUDGE, 1)])
    nearest, near, beside = best_rewards(scheme, domain.confined(ways))[0].chunk(3)
    is_a_pole = (nearest > -math.inf) & (near < beside) & (near - nearest > (beside - near) / 2)
    if not is_a_pole.any():
        return scheme
    nudged = scheme.states.index_add(0, vertices, NUDGE * inwards * is_a_pole[:, None])
    return dataclasses.replace(scheme, nudged=nudged)


def backed_off(scheme: Scheme, commands: Tensor, following: Following, times: Tensor | None = None) -> Tensor:
    """Commands on the edge of the possible move in by how much they bend, so that their means are possible too.

    Args:
        commands: `[vertex, c]`, or `[vertex, layer, c]` for layers at those `times`.
    """
    interval = scheme.interval
    assert interval is not None
    mesh: Any = scheme.mesh
    low, high = interval.limits.to(commands.device)
    bends = bends_of(mesh, commands, lambda *_: True, by_length=True) / 4
    from_the_ends = (commands - low).minimum(high - commands).abs()
    least = _LEAST_BACKING * (high - low).minimum(from_the_ends / NEAR_AN_END)
    moves = (bends + least).minimum(_MOST_BACKING * (high - low))
    states = scheme.states[scheme.shard]
    if times is not None:
        following = following._replace(t=times.repeat(len(states)))
        states = states.repeat_interleave(len(times), 0)

    def is_ruled_out(tried: Tensor) -> Tensor:
        actions = tried[scheme.shard].reshape(-1, *interval.low.shape)
        q = scheme.judges[-1].of_pairs(states, actions, following).q
        return scheme.gathered(q.view(-1, *commands.shape[1:-1]) == -math.inf)

    def within(tried: Tensor) -> Tensor:
        """Functions for its ends clip an action themselves."""
        return tried if interval.bounds else tried.clamp(low, high)

    ways = torch.eye(len(low), dtype=torch.float64, device=low.device)
    above, below = (
        torch.stack([is_ruled_out(within(commands + sign * moves * way)) for way in ways], -1)
        for sign in (1, -1)
    )
    return within(commands + moves * (below.double() - above.double()))


def nearest_outside(mesh: Any, is_inside: Tensor) -> Tensor:
    """For each vertex of a Kuhn mesh, the nearest that is not in a set, and in the same mode if there is one."""
    from scipy.ndimage import distance_transform_edt

    apart = [max(mesh.shape) if axis.is_whole else 1 for axis in mesh.domain.axes]
    places = distance_transform_edt(
        is_inside.view(mesh.shape).cpu().numpy(), apart, False, return_indices=True
    )
    return torch.from_numpy(np.ravel_multi_index(tuple(places), mesh.shape)).flatten().to(is_inside.device)
