"""The dynamics in a form that a file can hold, so that the filter needs none of the user's code."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.stored import StoredFunction
from torchrl_fe.laws.flow import StoredFlow
from torchrl_fe.statement.problem import Problem

Rates = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_MISFIT = 0.02  # cells in a substep, far below the margin


def flow_of(problem: Problem, mesh: KuhnMesh, substep: float) -> StoredFlow | None:
    """Traced; or else tabulated, if they are affine in both inputs and the mesh resolves them; or else None."""
    lists = problem.actions, problem.disturbances.points
    actions, disturbances = (
        each.to(mesh.device, torch.float64, copy=True).view(len(each), -1) for each in lists
    )
    stored = _stored(lambda x, u, d, t: problem.dynamics(x, u, d, t=t), problem, mesh)
    if stored is None and not problem.dynamics.takes_time:
        tabulated = _tabulated(problem, mesh, actions, disturbances, substep)
        stored = None if tabulated is None else _stored(tabulated, problem, mesh)
    return None if stored is None else StoredFlow(mesh, stored, actions, disturbances, substep)


def _stored(rates: Rates, problem: Problem, mesh: KuhnMesh) -> StoredFunction | None:
    examples = partial(problem.compilation.examples, "xudt")
    traced = RowFunction("dynamics", lambda *row: [rates(*row)], examples, device=mesh.device).trace
    return None if traced is None else StoredFunction.of(traced, mesh.device)


def _tabulated(
    problem: Problem, mesh: KuhnMesh, actions: Tensor, disturbances: Tensor, substep: float
) -> Rates | None:
    """At each vertex, the rates at the middle of the inputs and their slopes. It is tried between all of those."""
    inputs = torch.cat(
        [actions.repeat(len(disturbances), 1), disturbances.repeat_interleave(len(actions), 0)], 1
    )
    middle = inputs.mean(0)
    spreads = inputs.amax(0) - middle
    spreads = spreads.where(spreads > 0, 1) / len(middle)
    vertices = mesh.states()

    def true_rates(states: Tensor, both: Tensor) -> Tensor:
        u, d = both.expand(len(states), -1).tensor_split([actions.shape[1]], 1)
        shapes = problem.actions.shape[1:], problem.disturbances.points.shape[1:]
        return problem.dynamics(states, u.reshape(len(u), *shapes[0]), d.reshape(len(d), *shapes[1]))

    drifts = true_rates(vertices, middle)
    slopes = [true_rates(vertices, middle + offset) - drifts for offset in spreads.diag()]
    table = torch.stack([drifts, *slopes], 1)

    def rates(x: Tensor, u: Tensor, d: Tensor, t: Tensor | None = None) -> Tensor:
        corners, weights = mesh.corners(x)
        local = (table[corners] * weights[..., None, None]).sum(1)
        offsets = (torch.column_stack([u, d]) - middle) / spreads
        return local[:, 0] + (local[:, 1:] * offsets[..., None]).sum(1)

    generator = torch.Generator().manual_seed(0)
    states = mesh.domain.sample(mesh.size, generator).to(mesh.device)
    one, other = inputs[torch.randint(len(inputs), (2, mesh.size), generator=generator).to(mesh.device)]
    between = torch.lerp(one, other, torch.rand(mesh.size, 1, generator=generator).to(one))
    errors = rates(states, *between.tensor_split([actions.shape[1]], 1)) - true_rates(states, between)
    return rates if (errors.abs() * substep <= _MISFIT * mesh.widths).all() else None
