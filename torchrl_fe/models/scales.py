"""Measures how fast and how smooth an equation is, to choose time steps without asking the user."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.models.flows import Equation

# Along the lines of each axis.
_FEWEST_POINTS = 1 << 9
_MOST_POINTS = 1 << 16
_STEADY_SHARE = 0.1  # of the flow that must move at the top speed, for that speed to count as constant


class Scales(NamedTuple):
    """The scales of a flow, with lengths in widths of the box."""

    speeds: Tensor  # [d]: the top speed along each axis
    steady: Tensor  # [d]: whether much of the flow has just that speed
    variation: float = 0.0  # how much those speeds typically change across the box
    smooth_cells: float = math.inf  # over how many cells the velocities and the reward rate are nearly linear
    diffusion: float = 0.0  # q times the top variance of the noise for each unit of time
    noise_sources: int = 1  # q
    noisy: Tensor = torch.tensor(False)  # [d]: the axes that noise acts on
    jump_rate: float = 0.0  # the highest, of all kinds together
    jump_kinds: int = 0


def measure_scales(equation: Equation, cells: list[int], device: torch.device) -> Scales:
    """Sample the equation's functions, outside the terminal set, along lines of a mesh."""
    dimension = len(cells)
    actions = equation.actions.to(device)
    widths = (equation.domain.high - equation.domain.low).to(device)
    lines = _lines_along_each_axis(equation.domain, cells)
    states = torch.cat(lines).to(device)
    free = ~equation.in_terminal_set(states)
    x = states[free].repeat(len(actions), 1)
    if not len(x):
        return Scales(torch.zeros(dimension, dtype=torch.float64), torch.zeros(dimension, dtype=torch.bool))
    u = actions.repeat_interleave(len(x) // len(actions), 0)
    velocities, reward_rates = equation.rates(x, u)
    speeds = velocities / widths
    top = speeds.abs().amax(0)
    if top[equation.domain.integer].any():
        raise ValueError(
            f"dynamics moves the whole-number axes {equation.domain.integer}; return 0 there, and change them "
            "with switch= or jumps="
        )
    rates = equation.jumps_from(x, u)[0] if equation.jumps.function else x[:, :0]
    diffusion = 0.0
    sources = 1
    noisy = torch.zeros(dimension, dtype=torch.bool)
    if equation.has_noise:
        noise = equation.noise(x, u) / widths[:, None]
        sources = noise.shape[2]
        noisy = noise.any(2).any(0).cpu()
        diffusion = sources * float(noise.square().sum(1).max())

    fields = speeds.new_full((dimension + 1, len(actions), len(states)), math.nan)
    fields[..., free] = torch.cat([speeds.T, reward_rates[None]]).view(dimension + 1, len(actions), -1)
    sizes = torch.cat([top.max().expand(dimension), (reward_rates.max() - reward_rates.min())[None]])
    variation = roughness = 0.0
    along_axes = fields.split([len(line) for line in lines], 2)
    for axis in equation.domain.continuous:
        count = cells[axis]
        slopes = along_axes[axis].unflatten(2, (-1, count + 1)).diff()
        # A mean, so that one jump in the dynamics does not shorten every step.
        variation = max(variation, count * float(slopes[:-1].abs().nanmean((1, 2, 3)).nan_to_num().max()))
        if count > 1:
            bends = slopes.diff().abs_().nan_to_num_().amax((1, 2, 3)) / sizes
            roughness = max(roughness, count * float(bends.nan_to_num(posinf=0).max()))
    # The midpoint rule over c cells is off by c^2 / 24 of a second difference. Allow size / (4 cells).
    smooth_cells = math.sqrt(6 / roughness) if roughness else math.inf
    of_chance = diffusion, sources, noisy, float(rates.sum(1).max()), rates.shape[1]
    return Scales(top.cpu(), is_steady(speeds.abs(), top), variation, smooth_cells, *of_chance)


def widest(each: list[Scales]) -> Scales:
    """Scales that cover all of those."""
    return each[0]._replace(
        speeds=torch.stack([scales.speeds for scales in each]).amax(0),
        variation=max(scales.variation for scales in each),
        smooth_cells=min(scales.smooth_cells for scales in each),
        diffusion=max(scales.diffusion for scales in each),
        jump_rate=max(scales.jump_rate for scales in each),
    )


def _lines_along_each_axis(domain: Box, cells: list[int]) -> list[Tensor]:
    """For each axis, the points of some randomly placed lines that cross the box a cell at a time."""
    generator = torch.Generator().manual_seed(0)
    points = min(max(math.prod(cells) // 16, _FEWEST_POINTS), _MOST_POINTS)
    lines = []
    for axis, count in enumerate(cells):
        shape = (1 if len(cells) == 1 else points // count + 1, 1, len(cells))
        shares = torch.rand(shape, generator=generator, dtype=torch.float64).repeat(1, count + 1, 1)
        shares[..., axis] = torch.linspace(0, 1, count + 1, dtype=torch.float64)
        lines.append(domain.confine_(torch.lerp(domain.low, domain.high, shares.flatten(0, 1))))
    return lines


def is_steady(speeds: Tensor, top: Tensor) -> Tensor:
    """For each axis, whether much of the flow moves at just the top speed."""
    return ((speeds - top).abs() <= 1e-6 * top).double().mean(0).cpu() > _STEADY_SHARE


def time_to_cross_a_cell(equation: Equation, cells: list[int], device: torch.device) -> float:
    """At top speed; where nothing flows, a tenth of the time to a jump, or else 1."""
    scales = measure_scales(equation, cells, device)
    return 1 / (float((scales.speeds * torch.tensor(cells)).max()) or 10 * scales.jump_rate or 1.0)
