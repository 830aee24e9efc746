"""Measures how fast and how smooth a problem is, to choose time steps without asking the user."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.equations.problem import ControlProblem

_FEWEST_POINTS, _MOST_POINTS = 1 << 9, 1 << 16  # along the lines of each axis


class Survey(NamedTuple):
    speeds: Tensor  # [d]: the top speed along each axis, in widths of the box per unit of time
    steady: Tensor  # [d]: whether much of the flow has just that speed
    variation: float  # how much those speeds typically change across the box
    smooth_cells: float  # over how many cells the velocities and the reward rate are nearly linear
    diffusion: float = 0.0  # q times the top variance of the noise, in widths squared per unit of time


def survey(problem: ControlProblem, cells: list[int], device: torch.device) -> Survey:
    """Sample the problem's functions, outside the terminal set, along lines of a mesh."""
    domain, dimension = problem.domain, len(cells)
    generator = torch.Generator().manual_seed(0)
    actions, counts = problem.actions.to(device), torch.tensor(cells)
    points = min(max(math.prod(cells) // 16, _FEWEST_POINTS), _MOST_POINTS)
    lines = []
    for axis, count in enumerate(cells):
        shape = (1 if dimension == 1 else points // count + 1, 1, dimension)
        shares = torch.rand(shape, generator=generator, dtype=torch.float64).repeat(1, count + 1, 1)
        shares[..., axis] = torch.linspace(0, 1, count + 1, dtype=torch.float64)
        lines.append(shares.flatten(0, 1))
    states = domain.confine_(torch.lerp(domain.low, domain.high, torch.cat(lines))).to(device)
    free = ~problem.in_terminal_set(states)
    x = states[free].repeat(len(actions), 1)
    u = actions.repeat_interleave(len(x) // len(actions), 0)
    speeds = problem.velocities(x, u) / (domain.high - domain.low).to(device)
    sampled = torch.cat([speeds.T, problem.reward_rates(x, u)[None]]).view(dimension + 1, len(actions), -1)
    if not len(x):
        return Survey(
            torch.zeros(dimension, dtype=torch.float64),
            torch.zeros(dimension, dtype=torch.bool),
            0.0,
            math.inf,
        )
    diffusion = 0.0
    if problem.noise is not None:
        noise = problem.diffusions(x, u) / (domain.high - domain.low).to(device)[:, None]
        diffusion = noise.shape[2] * float(noise.square().sum(1).max())
    fields = sampled.new_full((dimension + 1, len(actions), len(states)), math.nan)
    fields[..., free] = sampled
    top = sampled[:-1].abs().amax((1, 2))
    sizes = torch.cat([top.max().expand(dimension), (sampled[-1].max() - sampled[-1].min())[None]])
    variation = roughness = 0.0
    for count, field in zip(counts.tolist(), fields.split([len(line) for line in lines], 2), strict=True):
        slopes = field.unflatten(2, (-1, count + 1)).diff()
        # A mean, so that one jump in the dynamics does not shorten every step.
        variation = max(variation, count * float(slopes[:-1].abs().nanmean((1, 2, 3)).nan_to_num().max()))
        if count > 1:
            bends = slopes.diff().abs_().nan_to_num_().amax((1, 2, 3)) / sizes
            roughness = max(roughness, count * float(bends.nan_to_num(posinf=0).max()))
    # The midpoint rule over c cells is off by c^2 / 24 of a second difference. Allow size / (4 cells).
    return Survey(
        top.cpu(),
        is_steady(speeds.abs(), top),
        variation,
        math.sqrt(6 / roughness) if roughness else math.inf,
        diffusion,
    )


def is_steady(speeds: Tensor, top: Tensor) -> Tensor:
    return ((speeds - top).abs() <= 1e-6 * top).double().mean(0).cpu() > 0.1


def time_to_cross_a_cell(problem: ControlProblem, cells: list[int], device: torch.device) -> float:
    """At top speed; 1 where nothing moves."""
    return 1 / (float((survey(problem, cells, device).speeds * torch.tensor(cells)).max()) or 1.0)
