"""Noise, dx = f dt + sigma dW: as 2q outcomes of a model.

Interpolation adds variance of its own, so each jump is shortened until the total is sigma^2 dt. A jump stops where it
meets an end. Its pair is then reweighted to keep a mean of zero, and lasts as long as a Brownian motion takes to leave
that interval.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.models.base import Barrier, Outcomes
from torchrl_fe.models.ode import EquationModel, as_outcomes
from torchrl_fe.simulation.flows import StraightLines
from torchrl_fe.simulation.integrator import Integrator
from torchrl_fe.simulation.paths import Arrival
from torchrl_fe.simulation.time_steps import TimeStep
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem

_NEWTON_STEPS = 3
_FURTHEST = 10


class RowClock(NamedTuple):
    """A time step for each row: until, on every noisy axis, noise has spread or drift has moved it far enough."""

    spreads: Tensor  # [d], in cells
    strides: Tensor
    noisy: Tensor
    shortest: float
    longest: float

    def durations(self, velocities: Tensor, noise: Tensor, widths: Tensor) -> Tensor:
        spreading = noise.square().sum(2) / (self.spreads * widths).square()
        rates = spreading.maximum(velocities.abs() / (self.strides * widths))
        # No axis may go much further than that while another is waited for.
        rate = rates.where(self.noisy, math.inf).amin(1).maximum(rates.amax(1) / _FURTHEST)
        return rate.reciprocal().clamp(self.shortest, self.longest)


@dataclass(frozen=True, eq=False)
class SdeModel(EquationModel):
    """Each outcome is a jump of +-sqrt(q dt) sigma_j, and then the flow.

    Interpolation spreads each arrival further, so the jumps are shortened until the variance in all is right.

    Where an end cuts a pair of jumps to the shares s+ and s-, the pair keeps its mean of zero by the chances
    s- : s+, and lasts s+ s- dt, which is how long a Brownian motion takes to leave that interval.
    """

    jump_checks: int  # how often a jump looks for the terminal set
    sources: int  # q
    mesh: Mesh
    clock: RowClock | None = None  # in place of the shared time step

    @property
    def outcome_count(self) -> int:
        return 2 * self.sources

    def of_each(self, at: Inputs, barrier: Barrier | None) -> Outcomes:
        problem = self.problem
        halfway = at._replace(t=at.t + self.time_step.dt / 2)
        noise = _noise_outside_the_terminal_set(problem, halfway)
        dt = self._durations(at, noise)
        integrator = self.integrator(barrier)
        calm = integrator.advance(at, self.time_step._replace(dt=dt))[0]  # type: ignore[arg-type]
        jumps = (noise.shape[2] * dt[:, None]).sqrt() * noise.permute(2, 0, 1)
        jumps = jumps * self._shortening(calm.states, jumps)[:, None]
        pairs = [
            [_jump(problem, halfway, sign * jump, self.jump_checks) for sign in (1, -1)] for jump in jumps
        ]
        shares = torch.stack([torch.stack([side.durations for side in pair]) for pair in pairs]).clamp(
            min=1e-9
        )
        times = shares.prod(1)
        # A pair that lasts less is taken more often, so that every direction diffuses at its own rate.
        chances = shares.flip(1) / shares.sum(1, keepdim=True) * (1 / times / (1 / times).sum(0))[:, None]
        is_whole = (times > 1 - 1e-9).all(0) & ~calm.ended
        branches = []
        for pair, pair_chances, time in zip(pairs, chances, times * dt, strict=True):
            for side, chance in zip(pair, pair_chances, strict=True):
                flowed = integrator.advance(at._replace(x=side.states), self.time_step._replace(dt=time))[0]
                # Noise builds up over the step, so on average the reward sees half of it.
                halved = (flowed.rewards + calm.rewards) / 2
                flowed = flowed._replace(rewards=halved.where(is_whole & ~flowed.ended, flowed.rewards))
                if side.ended.any():
                    flowed = flowed.unless(side.ended, self._ended_by_noise(halfway, side, time))
                branches.append((chance, flowed))
        return as_outcomes(branches, problem.discount)

    def _durations(self, at: Inputs, noise: Tensor) -> Tensor:
        if self.clock is None:
            return torch.full_like(at.x[:, 0], self.time_step.dt)
        free = ~self.problem.is_terminal(*at)
        velocities = at.x.new_zeros(at.x.shape)
        velocities[free] = self.problem.dynamics(*at.rows(free))
        return self.clock.durations(velocities, noise, self.mesh.widths_at(at.x))

    def _shortening(self, centres: Tensor, jumps: Tensor) -> Tensor:
        """`[B]`, by Newton's method. The variance is convex and piecewise linear in it."""
        mesh = self.mesh
        jumps = torch.cat([jumps, -jumps]) / mesh.widths
        variances = jumps.square().mean(0)
        wanted = variances.square().sum(1)  # each axis counts by its own share of the noise
        share = torch.ones_like(wanted)
        for _ in range(_NEWTON_STEPS):
            landings = torch.addcmul(centres, share[:, None], jumps * mesh.widths).flatten(0, 1)
            fractions = mesh.in_cells(landings).remainder_(1).view_as(jumps)
            widths = 1.0 if mesh.is_even else (mesh.widths_at(landings) / mesh.widths).view_as(jumps)
            added = ((fractions * (1 - fractions) * widths**2).mean(0) * variances).sum(1)
            slope = 2 * share * wanted + ((jumps * (1 - 2 * fractions) * widths).mean(0) * variances).sum(1)
            excess = (share.square() - 1) * wanted + added
            share = (share - excess / slope.clamp(min=1e-300)).clamp(0, 1)
        return share

    def _ended_by_noise(self, at: Inputs, jump: Arrival, time: Tensor) -> Arrival:
        """It earns the rate of its start for as long as the pair lasts."""
        moved = jump.ended & (jump.durations > 0)
        rates = self.problem.running_reward(*at.rows(moved))
        earned = torch.zeros_like(time).index_put_(
            (moved,), rates * self.problem.discount.during(time[moved])
        )
        return jump._replace(rewards=earned, durations=time)


def _jump(problem: Problem, at: Inputs, jumps: Tensor, checks: int) -> Arrival:
    """Move in a straight line, bouncing off walls. The duration is the share of the jump made before an end."""
    jumps = problem.domain.reflected(at.x + jumps) - at.x
    # One substep of length 1 reads the functions half a unit after its start.
    along = Inputs(at.x, torch.nn.functional.pad(jumps, (0, 1)), t=at.t - 0.5)
    step = TimeStep(1.0, 1, checks if problem.has_terminal_set else 1)
    problem.compilation.offer(at.x, at.t)
    return Integrator(StraightLines(problem)).advance(along, step)[0]


def _noise_outside_the_terminal_set(problem: Problem, at: Inputs) -> Tensor:
    free = ~problem.is_terminal(*at)
    asked = free if free.any() else ~free  # only the function knows q
    found = problem.noise(*at.rows(asked))
    return found.new_zeros(len(at.x), *found.shape[1:]).index_put_((asked,), found) * free[:, None, None]
