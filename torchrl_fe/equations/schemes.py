"""Turns a problem into the rows of a Bellman table on a mesh: where each vertex goes under each action."""

import math
from typing import NamedTuple, cast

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
TWO_HOLDS = (1, 1 / 5)  # a short one too, since hitting or missing can hang on when the action switches
FORGOTTEN = 40  # gamma**tau is then below rounding, so capping tau there changes nothing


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
        return Scheme(
            True, (Hold(dt or FORGOTTEN / rate, 1 if problem.is_terminal is None else 2 * mesh.dimension),)
        )
    found, cells = survey(problem, mesh.cells, mesh.device), torch.tensor(mesh.cells)
    cells_per_time = found.speeds * cells
    if frozen:  # no vertex may pass its simplex
        crossings = float(cells_per_time.topk(min(2, len(cells))).values.sum())
        durations = [1 / max(crossings, 1 / (dt or math.inf), 1e-300)]
    elif dt is None:
        pace = max(found.variation / 4, rate, 1 / (horizon or math.inf))
        durations = hold_times(
            found.speeds, found.steady, mesh.cells, pace, (1 / 3,) if horizon else TWO_HOLDS
        )
    else:
        durations = [dt]
    if problem.allowed is not None and not frozen:
        # A hold that passes a constraint is ruled out, so one of a single cell must always be there.
        one_cell = min(durations[-1], 1 / max(float(cells_per_time.max()), 1e-300))
        durations = [one_cell] if horizon else [durations[0], one_cell]
    steps = 0
    if horizon is not None:
        steps = max(1, math.ceil(horizon / durations[0] - 1e-9))
        durations = [horizon / steps]
    # Half a cell at a time, or a thin obstacle would be jumped.
    per_time = 2 * float(cells_per_time.norm())
    if problem.is_terminal is None and problem.allowed is None:
        per_time = float(cells_per_time.max()) / max(0.5, found.smooth_cells)
    per_time = max(per_time, 0 if frozen else 4 * found.variation)
    return Scheme(frozen, tuple(Hold(time, max(1, math.ceil(time * per_time))) for time in durations), steps)


def hold_times(
    speeds: Tensor, steady: Tensor, cells: list[int], pace: float, shares: tuple[float, ...]
) -> list[float]:
    """Shares of the longer step, given top speeds in box widths and the `pace` at which anything else changes.

    Holding an action costs about dt, and interpolating about width^2 / dt for each unit of time.
    """
    counts = torch.tensor(cells, dtype=torch.float64)
    dt = 1 / max(float((speeds * counts.sqrt()).max()) / _STRIDE, pace * math.sqrt(min(cells)))
    # Whole cells, so that a flow at constant speed lands on vertices and is not smeared.
    pitch = float((speeds * counts * steady).max())
    return [round(share * dt * pitch) / pitch if share * dt * pitch >= 1 else share * dt for share in shares]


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
        states, held = every_action(mesh.states(part), actions)
        for number, hold in enumerate(scheme.holds):
            if scheme.frozen:
                arrival = _cross_simplex(problem, mesh, scheme, states, held)
            else:
                arrival = advance(
                    problem, states, held, *hold, MIDPOINT, problem.gamma, obey=number + 1 < len(scheme.holds)
                )
            if problem.is_terminal is not None:
                met = arrival.prizes[arrival.ended][problem.in_terminal_set(arrival.states[arrival.ended])]
                seen = torch.stack([torch.cat([seen[:1], met]).min(), torch.cat([seen[1:], met]).max()])
            filled = arrival_rows(problem, mesh, arrival, scheme.code_type)
            for field, column in zip((rewards, nodes, weights, codes), cast(tuple, filled), strict=False):
                target = field[part, number * m : (number + 1) * m].transpose(0, 1)
                target.copy_(column.view(target.shape))
    return Rows(rewards, nodes, weights, codes, mesh.moves), seen


def every_action(states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """All the states under the first action, then all under the second, and so on."""
    return states.T.repeat(1, len(actions)).T, actions.to(states.device).repeat_interleave(len(states), 0)


def arrival_rows(problem: ControlProblem, mesh: KuhnMesh, arrival: Arrival, code_type: torch.dtype) -> Rows:
    """One row `[B, 1]` for each arrival."""
    decay = torch.exp(math.log(problem.gamma) * arrival.durations)
    first, codes = mesh.locate(arrival.states, code_type)
    if problem.is_terminal is not None:
        codes = _hide_corners_behind_obstacles(problem, mesh, arrival.states, first, codes)
    worth = torch.addcmul(arrival.rewards, decay, arrival.prizes)
    return Rows(
        worth, first[:, None], decay.masked_fill_(arrival.ended, 0)[:, None], codes[:, None], mesh.moves
    )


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
    velocities = frozen[:, :-1].masked_fill_(problem.domain.pushes_on("wall", states, frozen[:, :-1]), 0)
    dt, substeps = scheme.holds[0]
    tau = dt if scheme.steps else mesh.crossing_time(velocities).clamp(max=dt)
    # The frozen values ride along as the "action" of a problem with the same ends.
    straight = problem.replace(dynamics=lambda _, u: u[:, :-1], running_reward=lambda _, u: u[:, -1])
    return advance(straight, states, frozen, tau, substeps, MIDPOINT, problem.gamma)


def _hide_corners_behind_obstacles(
    problem: ControlProblem, mesh: KuhnMesh, points: Tensor, first: Tensor, codes: Tensor
) -> Tensor:
    """Take the weight off corners beyond an obstacle thinner than a cell, or values would leak through."""
    vertices, weights = reference.corners(first, codes, mesh.moves)
    ends = mesh.states(vertices)
    ways, hidden = (
        problem.domain.displacement(points[:, None], ends),
        torch.zeros_like(weights, dtype=torch.bool),
    )
    stops = math.ceil(2 * math.sqrt(mesh.dimension))
    for stop in range(1, stops):
        between = problem.domain.confine_(torch.add(points[:, None], ways, alpha=stop / stops))
        hidden |= problem.in_terminal_set(between.flatten(0, 1)).view(weights.shape)
    hidden[hidden.clone()] = ~problem.in_terminal_set(ends[hidden])
    weights = weights.masked_fill(hidden, 0)
    changed = hidden.any(1) & (weights.sum(1) > 0)
    tails = weights[changed].flip(1).cumsum(1).flip(1)
    fractions = (tails[:, 1:] / tails[:, :1] * code_unit(codes.dtype)).round().to(codes.dtype)
    codes[changed] = fractions << MOVE_BITS | codes[changed] & (1 << MOVE_BITS) - 1
    return codes
