"""Finds out whether the shocks only move one whole-number axis, as a Markov chain of incomes or prices does."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.base import every_pair
from torchrl_fe.models.discrete import Chain, StepModel
from torchrl_fe.statement.inputs import Inputs

_WORTH_IT = 1 << 18  # outcomes in the whole table
_OUTCOMES_PER_CHUNK = 1 << 19
_SAMPLED_VERTICES = 256


def find_chain(model: StepModel, mesh: KuhnMesh, tries_all: bool) -> Chain | None:
    """Tries every shock under every action, at every vertex or at a sample of them."""
    shocks = model.problem.shocks
    per_vertex = len(model.actions) * (0 if shocks is None else len(shocks.values))
    if not mesh.domain.integer or mesh.size * per_vertex < _WORTH_IT:
        return None
    vertices = torch.randperm(mesh.size, generator=torch.Generator().manual_seed(0)).to(mesh.device)
    states = mesh.states(vertices if tries_all else vertices[:_SAMPLED_VERTICES])
    for axis in mesh.domain.integer:
        modes = states[:1].repeat(mesh.shape[axis], 1)
        modes[:, axis] = mesh.domain.low[axis] + torch.arange(len(modes), device=mesh.device)
        matrix = _chances_of_modes(model, mesh, axis, *every_pair(modes, model.actions[:1]))
        if matrix is not None:
            chain = Chain(axis, matrix, mesh.shape)
            parts = states.split(_OUTCOMES_PER_CHUNK // per_vertex + 1)
            if all(holds(chain, model, mesh, *every_pair(part, model.actions)) for part in parts):
                return chain
    return None


def holds(chain: Chain, model: StepModel, mesh: KuhnMesh, x: Tensor, u: Tensor) -> bool:
    """Whether the chain tells all that the shocks do to these pairs."""
    chances = _chances_of_modes(model, mesh, chain.axis, x, u)
    expected = chain.matrix[(x[:, chain.axis] - mesh.domain.low[chain.axis]).long()]
    return chances is not None and torch.allclose(chances, expected, rtol=0, atol=1e-12)


def _chances_of_modes(model: StepModel, mesh: KuhnMesh, axis: int, x: Tensor, u: Tensor) -> Tensor | None:
    """`[B, modes]`, or None if the shocks change anything but that axis."""
    assert model.problem.shocks is not None
    count = len(model.problem.shocks.values)
    taken = model.stepped(Inputs(x, u), count)
    columns = list(taken.next_states.unbind(1))
    modes = (columns.pop(axis) - mesh.domain.low[axis]).view(len(x), count)
    others = (
        field.double().nan_to_num(nan=math.pi).view(len(x), count)
        for field in (*columns, *taken[1:])
        if field is not None
    )
    if not all((field == field[:, :1]).all() for field in others):
        return None
    if not torch.equal(modes, modes.round().clamp(0, mesh.shape[axis] - 1)):
        return None
    return x.new_zeros(len(x), mesh.shape[axis]).scatter_add_(
        1, modes.long(), model.problem.chances(Inputs(x, u))
    )
