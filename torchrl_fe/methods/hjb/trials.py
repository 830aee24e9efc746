"""Tries short holds on solved values, to find what the longer step cannot see."""

import itertools

import torch
from torch import Tensor

from torchrl_fe.bellman import Table, solve_fixed_point
from torchrl_fe.equations.integration import MIDPOINT, advance
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.rows import build_rows, every_action
from torchrl_fe.equations.schemes import Hold, Scheme
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.kernels.reference import q_values
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.progress import chunks
from torchrl_fe.team import current_team

_SAMPLED_VERTICES = 512
_NEGLIGIBLE_GAIN = 0.005  # on average, as a share of the range of the values
_CRASH = 0.05  # an end that pays this near the lowest value, as a share of their range, is an obstacle
_REACH = 0.75  # cells


def shorter_hold_pays(problem: ControlProblem, mesh: Mesh, hold: Hold, values: Tensor) -> bool:
    """It does where one long hold overshoots what it aims for, as in regulation to a point."""
    vertices = torch.randint(mesh.size, (_SAMPLED_VERTICES,), generator=torch.Generator().manual_seed(0))
    own = values[vertices]
    rows = build_rows(problem, mesh, Scheme(False, (hold,)), mesh.states(vertices.to(mesh.device)))[0]
    gains = q_values(rows, values).amax(1) - own
    return bool(
        gains.clamp(min=0).mean() > _NEGLIGIBLE_GAIN * (own.max() - own.min()) + 1e-5 * own.abs().max()
    )


def keep_clear_of_obstacles(problem: ControlProblem, mesh: Mesh, hold: Hold, rows: Rows, q: Tensor) -> Tensor:
    """`q` with the same V, but with actions ranked so that paths leave a margin round obstacles.

    The best path clears an obstacle by a hair, which a state between vertices then fails to. So the short
    `rows` are solved again, each with the chance of a crash that it has from the states around its vertex.
    Changing the ranking only next to obstacles would not do: the rest would lead back there, and stall.
    """
    values = q.amax(1)
    worst = values.min() + _CRASH * (values.max() - values.min())
    near = (rows.discounts() == 0).any(1).nonzero()[:, 0]
    risks = _crash_risks(problem, mesh, hold, near + current_team().share(mesh.size).start, worst) * (
        rows.part(near).discounts() > 0
    )
    if not current_team().reduce(risks.sum(), "SUM"):
        return q
    rows.rewards[near] = torch.lerp(rows.rewards[near], values.min(), risks)
    rows.weights[near] *= 1 - risks[..., None]
    table = Table(rows, backend=mesh.backend, node_count=mesh.size)
    table.q_values(solve_fixed_point(table, start=values).values[0], rows.rewards)
    return values[:, None] + table.whole(rows.rewards - rows.rewards.amax(1, keepdim=True))


def _crash_risks(problem: ControlProblem, mesh: Mesh, hold: Hold, vertices: Tensor, worst: Tensor) -> Tensor:
    """`[B, m]`: the share of states around each vertex that run into a terminal state paying below `worst`."""
    axes, m = torch.eye(mesh.dimension, dtype=torch.float64), len(problem.actions)
    diagonals = (
        list(itertools.product((-1.0, 1.0), repeat=mesh.dimension)) if mesh.dimension in (2, 3) else []
    )
    offsets = torch.cat([axes, -axes, axes.new_tensor(diagonals).view(-1, mesh.dimension)]).to(mesh.device)
    risks = offsets.new_empty(len(vertices), m)
    for part in chunks("Looking around obstacles", len(vertices), (1 << 17) // (len(offsets) * m) + 1):
        around = problem.domain.confine_(
            mesh.states(vertices[part]) + _REACH * offsets[:, None] * mesh.widths
        )
        arrival = advance(problem, *every_action(around.flatten(0, 1), problem.actions), *hold, MIDPOINT, 1.0)
        crashed = problem.in_terminal_set(arrival.states) & (arrival.prizes < worst) & (arrival.durations > 0)
        risks[part] = crashed.view(m, len(offsets), -1).double().mean(1).T
    return risks
