"""Turns a problem into the rows of a Bellman table on a mesh: where each vertex goes under each action."""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.equations.diffusion import branches
from torchrl_fe.equations.integration import MIDPOINT, Arrival, advance
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.schemes import Hold, Scheme
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.progress import chunks
from torchrl_fe.team import ALONE, current_team

_ROWS_PER_CHUNK = {"cpu": 1 << 17}
_ROWS_PER_DEVICE_CHUNK = 1 << 22


def build_rows(
    problem: ControlProblem, mesh: Mesh, scheme: Scheme, starts: Tensor | None = None
) -> tuple[Rows, Tensor]:
    """This rank's rows, or those of other `starts`; and the range of the prizes met in the terminal set."""
    team = current_team() if starts is None else ALONE
    m, own = len(problem.actions), range(mesh.size)[team.share(mesh.size)]
    count = len(own if starts is None else starts)
    seen = mesh.widths.new_tensor([math.inf, -math.inf])
    fields: list[Any] = []
    for part in chunks(
        "Following the flow", count, _ROWS_PER_CHUNK.get(mesh.device.type, _ROWS_PER_DEVICE_CHUNK) // m + 1
    ):
        states, held = every_action(
            mesh.states(slice(own[part].start, own[part].stop)) if starts is None else starts[part],
            problem.actions,
        )
        for number, hold in enumerate(scheme.holds):
            outcomes = _follow(problem, mesh, scheme, hold, states, held, obey=number + 1 < len(scheme.holds))
            for _, arrival in outcomes if problem.is_terminal else ():
                met = arrival.prizes[arrival.ended][problem.in_terminal_set(arrival.states[arrival.ended])]
                seen = torch.stack([torch.cat([seen[:1], met]).min(), torch.cat([seen[1:], met]).max()])
            rows = _join([_arrival_rows(problem, mesh, *outcome, scheme.code_type) for outcome in outcomes])
            columns = [column for column in rows[:4] if column is not None]
            fields = fields or [
                column.new_empty(count, len(scheme.holds) * m, *column.shape[1:]) for column in columns
            ]
            for field, column in zip(fields, columns, strict=True):
                field[part, number * m : (number + 1) * m] = column.unflatten(0, (m, -1)).transpose(0, 1)
    seen = torch.stack([team.reduce(seen[0], "MIN"), team.reduce(seen[1], "MAX")])
    return rows._replace(**dict(zip(Rows._fields, fields, strict=False))), seen


def every_action(states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """All the states under the first action, then all under the second, and so on."""
    return states.T.repeat(1, len(actions)).T, actions.to(states.device).repeat_interleave(len(states), 0)


def _follow(
    problem: ControlProblem, mesh: Mesh, scheme: Scheme, hold: Hold, states: Tensor, held: Tensor, obey: bool
) -> list[tuple[Tensor | float, Arrival]]:
    if scheme.frozen:
        assert isinstance(mesh, KuhnMesh)
        return [(1.0, _cross_simplex(problem, mesh, scheme, states, held))]
    if problem.noise is not None:
        return [*branches(problem, states, held, *hold, scheme.jump_checks, obey)]
    return [(1.0, advance(problem, states, held, *hold, MIDPOINT, problem.gamma, obey))]


def _arrival_rows(
    problem: ControlProblem, mesh: Mesh, chance: Tensor | float, arrival: Arrival, code_type: torch.dtype
) -> Rows:
    decay = torch.exp(math.log(problem.gamma) * arrival.durations)
    worth = chance * torch.addcmul(arrival.rewards, decay, arrival.prizes)
    rows = mesh.reading(arrival.states, code_type, _visible_weights(problem, mesh, arrival.states))
    return rows._replace(
        rewards=worth, weights=rows.weights * (chance * decay.masked_fill_(arrival.ended, 0))[:, None]
    )


def _join(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    rewards, nodes, weights, codes, moves = zip(*parts, strict=True)
    joined = None if codes[0] is None else torch.cat(codes, 1)
    return Rows(torch.stack(rewards).sum(0), torch.cat(nodes, 1), torch.cat(weights, 1), joined, moves[0])


def _cross_simplex(
    problem: ControlProblem, mesh: KuhnMesh, scheme: Scheme, states: Tensor, held: Tensor
) -> Arrival:
    """Equation 3. It departs in integrating the discount over tau exactly, which makes f = 0 harmless, and in
    deciding exits for each action, since V = R is wrong on a face that no action can leave through."""
    free = ~problem.in_terminal_set(states)
    frozen = states.new_zeros(len(states), mesh.dimension + 1)
    frozen[free, :-1] = problem.velocities(states[free], held[free])
    frozen[free, -1] = problem.reward_rates(states[free], held[free])
    velocities = frozen[:, :-1].masked_fill_(problem.domain.pushes_on("wall", states, frozen[:, :-1]), 0)
    dt, substeps = scheme.holds[0]
    tau = dt if scheme.steps else mesh.crossing_time(velocities).clamp(max=dt)
    # The frozen values ride along as the "action" of a problem with the same ends.
    straight = problem.replace(dynamics=lambda _, u: u[:, :-1], running_reward=lambda _, u: u[:, -1])
    return advance(straight, states, frozen, tau, substeps, MIDPOINT, problem.gamma)


def _visible_weights(problem: ControlProblem, mesh: Mesh, points: Tensor) -> Tensor | None:
    """No weight on corners beyond an obstacle thinner than a cell, or values would leak through it."""
    if problem.is_terminal is None:
        return None
    vertices, weights = mesh.corners(points)
    ends, hidden = mesh.states(vertices), torch.zeros_like(weights, dtype=torch.bool)
    ways, stops = problem.domain.displacement(points[:, None], ends), math.ceil(2 * math.sqrt(mesh.dimension))
    for stop in range(1, stops):
        between = problem.domain.confine_(torch.add(points[:, None], ways, alpha=stop / stops))
        hidden |= problem.in_terminal_set(between.flatten(0, 1)).view(weights.shape)
    hidden[hidden.clone()] = ~problem.in_terminal_set(ends[hidden])
    visible = weights.masked_fill(hidden, 0)
    total = visible.sum(1, keepdim=True)
    return (visible / total).where(total > 0, weights)
