"""Finds out whether the shocks only move one whole-number axis, as a Markov chain of incomes or prices does."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.base import every_pair
from torchrl_fe.models.discrete import Chain, StepModel

_WORTH_IT = 1 << 18  # outcomes in the whole table
_MOST_VERTICES = 1 << 16  # that are each tried under one action
_VERTICES_WITH_EVERY_ACTION = 16


def find_chain(model: StepModel, mesh: KuhnMesh) -> Chain | None:
    """Tries every shock at each vertex under some action, and with each action at some vertices."""
    shocks = model.shocks
    if (
        shocks is None
        or not mesh.domain.integer
        or mesh.size * len(model.actions) * len(shocks.values) < _WORTH_IT
    ):
        return None
    generator = torch.Generator().manual_seed(0)
    actions = model.actions.to(mesh.device)
    states = mesh.states(torch.randperm(mesh.size, generator=generator)[:_MOST_VERTICES].to(mesh.device))
    drawn = actions[torch.randint(len(actions), (len(states),), generator=generator).to(mesh.device)]
    few = every_pair(states[:_VERTICES_WITH_EVERY_ACTION], actions)
    x, u = (torch.cat(pair) for pair in zip((states, drawn), few, strict=True))
    count = len(shocks.values)
    taken = model.stepped(x, u, 0.0, count)
    arrivals = taken.next_states.view(len(x), count, -1)
    moved = [axis for axis in range(mesh.dimension) if not _is_the_same(arrivals[..., axis])]
    others = (field.view(len(x), count) for field in taken[1:] if field is not None)
    if len(moved) != 1 or moved[0] not in mesh.domain.integer or not all(map(_is_the_same, others)):
        return None
    axis = moved[0]
    low = float(mesh.domain.low[axis])
    size = mesh.shape[axis]
    modes = (x[:, axis] - low).long()
    next_modes = arrivals[..., axis] - low
    if not torch.equal(next_modes, next_modes.round().clamp(0, size - 1)) or len(modes.unique()) < size:
        return None
    chances = x.new_zeros(len(x), size).scatter_add_(1, next_modes.long(), shocks.chances(x, u))
    matrix = x.new_zeros(size, size).index_copy_(0, modes, chances)
    return (
        Chain(axis, matrix, mesh.shape)
        if torch.allclose(chances, matrix[modes], rtol=0, atol=1e-12)
        else None
    )


def _is_the_same(by_shock: Tensor) -> bool:
    numbers = by_shock.double().nan_to_num(nan=math.pi)
    return bool((numbers == numbers[:, :1]).all())
