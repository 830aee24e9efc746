"""Turns a problem into the rows of a Bellman table on a mesh: where each vertex goes under each action."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.equations.integration import MIDPOINT, Arrival, advance
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.equations.survey import survey
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.kernels import reference
from torchrl_fe.kernels.rows import MOVE_BITS, Rows, code_unit
from torchrl_fe.progress import chunks

_ROWS_PER_CHUNK = {"cpu": 1 << 17}
_ROWS_PER_DEVICE_CHUNK = 1 << 22
_STRIDE = 1.6  # the longer step, in sqrt(cells) cells at top speed
_FORGOTTEN = 40  # gamma**tau is then below rounding, so capping tau there changes nothing


class Hold(NamedTuple):
    dt: float
    substeps: int


class Scheme(NamedTuple):
    """How actions are followed. Each hold gives every vertex one row for each action.

    The longer step integrates the flow for a time `dt` that all vertices share. Scheme (3) of Munos (1996)
    freezes the velocity and reward rate at the vertex, and stops at the opposite face of the simplex or
    after `dt`.
    """

    frozen: bool
    holds: tuple[Hold, ...]
    steps: int = 0  # in the horizon, which needs every row to last exactly `dt`

    @property
    def code_type(self) -> torch.dtype:
        """32 bits place a point to 1e-8 of a cell; the published scheme is kept exact."""
        return torch.int64 if self.frozen else torch.int32


def choose_scheme(
    problem: ControlProblem,
    mesh: KuhnMesh,
    frozen: bool,
    dt: float | None = None,
    horizon: float | None = None,
) -> Scheme:
    rate = -math.log(problem.gamma)
    if frozen and horizon is None:
        return Scheme(True, (Hold(dt or _FORGOTTEN / rate, 1 if problem.is_terminal is None else 2),))
    found, cells = survey(problem, mesh.cells, mesh.device), torch.tensor(mesh.cells)
    cells_per_time = found.speeds * cells
    if frozen:  # no vertex may pass its simplex
        crossings = float(cells_per_time.topk(min(2, len(cells))).values.sum())
        durations = [1 / max(crossings, 1 / (dt or math.inf), 1e-300)]
    elif dt is None:
        # Holding an action costs about dt, and interpolating about width^2 / dt for each unit of time.
        pace = max(found.variation / 4, rate, 1 / (horizon or math.inf)) * math.sqrt(min(mesh.cells))
        durations = [1 / max(float((found.speeds * cells.sqrt()).max()) / _STRIDE, pace)]
        if problem.can_end:  # hitting or missing hangs on when the action switches, so offer a short hold too
            durations = [durations[0] / 3] if horizon else [durations[0], durations[0] / 5]
        # Whole cells, so that a flow at constant speed lands on vertices and is not smeared.
        fastest = float(cells_per_time.max())
        durations = [round(time * fastest) / fastest if time * fastest >= 1 else time for time in durations]
    else:
        durations = [dt]
    steps = 0
    if horizon is not None:
        steps = max(1, math.ceil(horizon / durations[0] - 1e-9))
        durations = [horizon / steps]
    # Half a cell at a time, or a thin obstacle would be jumped.
    reach = 0.5 if problem.is_terminal is not None else max(0.5, found.smooth_cells)
    per_time = max(float(cells_per_time.max()) / reach, 0 if frozen else 4 * found.variation)
    return Scheme(frozen, tuple(Hold(time, max(1, math.ceil(time * per_time))) for time in durations), steps)


def table_bytes(vertices: int, dimension: int, actions: int, scheme: Scheme) -> int:
    return vertices * actions * len(scheme.holds) * (20 + dimension * scheme.code_type.itemsize)


def build_rows(problem: ControlProblem, mesh: KuhnMesh, scheme: Scheme) -> tuple[Rows, Tensor]:
    """The rows, and the lowest and highest terminal reward met in the terminal set (infinite if none was)."""
    actions, device = problem.actions.to(mesh.device), mesh.device
    m, shape = len(actions), (mesh.size, len(scheme.holds) * len(actions), 1)
    rewards, weights = (torch.empty(size, dtype=torch.float64, device=device) for size in (shape[:2], shape))
    nodes = torch.empty(shape, dtype=torch.int32, device=device)
    codes = torch.empty(*shape, mesh.dimension, dtype=scheme.code_type, device=device)
    seen = rewards.new_tensor([math.inf, -math.inf])
    size = _ROWS_PER_CHUNK.get(device.type, _ROWS_PER_DEVICE_CHUNK) // m + 1
    for part in chunks("Following the flow", mesh.size, size):
        vertices = mesh.states(part)
        states, held = vertices.T.repeat(1, m).T, actions.repeat_interleave(len(vertices), 0)
        for number, hold in enumerate(scheme.holds):
            if scheme.frozen:
                arrival = _cross_simplex(problem, mesh, scheme, states, held)
            else:
                arrival = advance(problem, states, held, *hold, MIDPOINT, problem.gamma)
            decay = torch.exp(math.log(problem.gamma) * arrival.durations)
            first, located = mesh.locate(arrival.states, scheme.code_type)
            if problem.is_terminal is not None:
                located = _hide_corners_behind_obstacles(problem, mesh, arrival.states, first, located)
                met = arrival.prizes[arrival.ended][problem.in_terminal_set(arrival.states[arrival.ended])]
                seen = torch.stack([torch.cat([seen[:1], met]).min(), torch.cat([seen[1:], met]).max()])
            worth = torch.addcmul(arrival.rewards, decay, arrival.prizes)
            filled = worth, first, decay.masked_fill_(arrival.ended, 0), located
            for field, column in zip((rewards, nodes, weights, codes), filled, strict=True):
                target = field[part, number * m : (number + 1) * m].transpose(0, 1)
                target.copy_(column.view(target.shape))
    return Rows(rewards, nodes, weights, codes, mesh.moves), seen


def best_hold(q: Tensor, actions: int) -> Tensor:
    """From the Q of each row to that of each action."""
    return q if q.shape[-1] == actions else q.unflatten(-1, (-1, actions)).amax(-2)


def _cross_simplex(
    problem: ControlProblem, mesh: KuhnMesh, scheme: Scheme, states: Tensor, held: Tensor
) -> Arrival:
    """Equation 3. It departs in integrating the discount over tau exactly, which makes f = 0 harmless, and in
    deciding exits for each action, since V = R is wrong on a face that no action can leave through."""
    free = ~problem.in_terminal_set(states)
    frozen = states.new_zeros(len(states), mesh.dimension + 1)
    frozen[free, :-1] = problem.velocities(states[free], held[free])
    frozen[free, -1] = problem.reward_rates(states[free], held[free])
    velocities = stop_at_walls(problem, states, frozen[:, :-1])
    dt, substeps = scheme.holds[0]
    tau = dt if scheme.steps else mesh.crossing_time(velocities).clamp(max=dt)
    # The frozen values ride along as the "action" of a problem with the same ends.
    straight = problem.replace(dynamics=lambda _, u: u[:, :-1], running_reward=lambda _, u: u[:, -1])
    return advance(straight, states, frozen, tau, substeps, MIDPOINT, problem.gamma)


def stop_at_walls(problem: ControlProblem, states: Tensor, velocities: Tensor) -> Tensor:
    """Remove, in place, the part of each velocity that pushes into a wall."""
    domain = problem.domain
    for axis, faces in enumerate(domain.faces):
        for face, end, outwards in zip(faces, (domain.low, domain.high), (-1, 1), strict=True):
            if face == "wall":
                column = velocities[:, axis]
                column.masked_fill_((states[:, axis] == float(end[axis])) & (outwards * column > 0), 0)
    return velocities


def _hide_corners_behind_obstacles(
    problem: ControlProblem, mesh: KuhnMesh, points: Tensor, first: Tensor, codes: Tensor
) -> Tensor:
    """Take the weight off corners beyond an obstacle thinner than a cell, or values would leak through."""
    vertices, weights = reference.corners(first, codes, mesh.moves)
    ends = mesh.states(vertices)
    halfway = problem.domain.confine_(
        points[:, None] + problem.domain.displacement(points[:, None], ends) / 2
    )
    hidden = problem.in_terminal_set(halfway.flatten(0, 1)).view(weights.shape).clone()
    hidden[hidden.clone()] = ~problem.in_terminal_set(ends[hidden])
    weights = weights.masked_fill(hidden, 0)
    changed = hidden.any(1) & (weights.sum(1) > 0)
    tails = weights[changed].flip(1).cumsum(1).flip(1)
    fractions = (tails[:, 1:] / tails[:, :1] * code_unit(codes.dtype)).round().to(codes.dtype)
    codes[changed] = fractions << MOVE_BITS | codes[changed] & (1 << MOVE_BITS) - 1
    return codes
