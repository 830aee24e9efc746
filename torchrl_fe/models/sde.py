"""Noise, dx = f dt + sigma dW: as 2q outcomes of a model, and as random paths for the simulator."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.models.base import Barrier, Outcomes, every_pair
from torchrl_fe.models.flows import Equation, StraightLines
from torchrl_fe.models.integration import Arrival, Integrator
from torchrl_fe.models.ode import EquationModel, as_outcomes, mesh_integrator

_NEWTON_STEPS = 3
_FURTHEST = 10
_OVERSHOOT = 0.5826  # -zeta(1/2) / sqrt(2 pi)


class RowClock(NamedTuple):
    """A time step for each row: until, on every noisy axis, noise has spread or drift has moved it far enough."""

    spreads: Tensor  # [d]
    strides: Tensor
    noisy: Tensor
    shortest: float
    longest: float

    def durations(self, velocities: Tensor, noise: Tensor) -> Tensor:
        rates = (noise.square().sum(2) / self.spreads.square()).maximum(velocities.abs() / self.strides)
        # No axis may go much further than that while another is waited for.
        rate = rates.where(self.noisy, math.inf).amin(1).maximum(rates.amax(1) / _FURTHEST)
        return rate.reciprocal().clamp(self.shortest, self.longest)


@dataclass(frozen=True)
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
    looks: int = 1  # as in `Integrator`

    @property
    def outcome_count(self) -> int:
        return 2 * self.sources

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        equation = self.equation.at(t + self.time_step.dt / 2)
        starts, held = every_pair(states, actions)
        noise = _noise_outside_the_terminal_set(equation, starts, held)
        dt = self._durations(starts, held, noise)
        integrator = mesh_integrator(self.equation, barrier, t, self.looks)
        calm = integrator.advance(starts, held, dt, self.time_step.substeps)
        jumps = (noise.shape[2] * dt[:, None]).sqrt() * noise.permute(2, 0, 1)
        jumps = jumps * self._shortening(calm.states, jumps)[:, None]
        pairs = [
            [_jump(equation, starts, sign * jump, self.jump_checks) for sign in (1, -1)] for jump in jumps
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
                flowed = integrator.advance(side.states, held, time, self.time_step.substeps)
                # Noise builds up over the step, so on average the reward sees half of it.
                halved = (flowed.rewards + calm.rewards) / 2
                flowed = flowed._replace(rewards=halved.where(is_whole & ~flowed.ended, flowed.rewards))
                if side.ended.any():
                    flowed = flowed.unless(
                        side.ended, self._ended_by_noise(equation, starts, held, side, time)
                    )
                branches.append((chance, flowed))
        return as_outcomes(branches, len(actions), equation.discount)

    def _durations(self, starts: Tensor, held: Tensor, noise: Tensor) -> Tensor:
        if self.clock is None:
            return torch.full_like(starts[:, 0], self.time_step.dt)
        free = ~self.equation.in_terminal_set(starts)
        velocities = starts.new_zeros(starts.shape)
        velocities[free] = self.equation.velocities(starts[free], held[free])
        return self.clock.durations(velocities, noise)

    def _shortening(self, centres: Tensor, jumps: Tensor) -> Tensor:
        """`[B]`, by Newton's method. The variance is convex and piecewise linear in it."""
        places = self.mesh.in_cells(centres)
        jumps = torch.cat([jumps, -jumps]) / self.mesh.widths
        variances = jumps.square().mean(0)
        wanted = variances.square().sum(1)  # each axis counts by its own share of the noise
        share = torch.ones_like(wanted)
        for _ in range(_NEWTON_STEPS):
            fractions = torch.addcmul(places, share[:, None], jumps).remainder_(1)
            added = ((fractions * (1 - fractions)).mean(0) * variances).sum(1)
            slope = 2 * share * wanted + ((jumps * (1 - 2 * fractions)).mean(0) * variances).sum(1)
            excess = (share.square() - 1) * wanted + added
            share = (share - excess / slope.clamp(min=1e-300)).clamp(0, 1)
        return share

    def _ended_by_noise(
        self, equation: Equation, starts: Tensor, held: Tensor, jump: Arrival, time: Tensor
    ) -> Arrival:
        """It earns the rate of its start for as long as the pair lasts."""
        moved = jump.ended & (jump.durations > 0)
        rates = equation.running_reward(starts[moved], held[moved])
        earned = torch.zeros_like(time).index_put_(
            (moved,), rates * self.equation.discount.during(time[moved])
        )
        return jump._replace(rewards=earned, durations=time)


def diffuse(
    equation: Equation, starts: Tensor, actions: Tensor, flowed: Arrival, generator: torch.Generator
) -> Arrival:
    """Add a Gaussian jump to one substep of the flow."""
    step = flowed.durations
    inside = equation.domain.confine_(starts.clone())
    noise = _noise_outside_the_terminal_set(equation, inside, actions) * step.sqrt()[:, None, None]
    draws = torch.randn(
        len(starts), 1, noise.shape[2], generator=generator, device=step.device, dtype=step.dtype
    )
    jumped = _jump(equation, flowed.states, (noise * draws).sum(2), 1)
    if equation.domain.has_exits:
        jumped = _leave_between(equation, starts, jumped, noise.square().sum(2), generator)
    if equation.has_terminal_set:
        jumped = _touch_between(equation, jumped, noise)
    share = 1 - 0.5 * jumped.ended  # an end by noise comes halfway through the substep, on average
    return jumped._replace(rewards=flowed.rewards * share, durations=step * share).unless(
        flowed.ended, flowed
    )


def _jump(equation: Equation, states: Tensor, jumps: Tensor, checks: int) -> Arrival:
    """Move in a straight line, bouncing off walls. The duration is the share of the jump made before an end."""
    jumps = equation.domain.reflect_(states + jumps) - states
    unpaid = torch.nn.functional.pad(jumps, (0, 1))
    substeps = checks if equation.has_terminal_set else 1
    return Integrator(StraightLines(equation)).advance(states, unpaid, 1.0, substeps)


def _noise_outside_the_terminal_set(equation: Equation, states: Tensor, actions: Tensor) -> Tensor:
    free = ~equation.in_terminal_set(states)
    asked = free if free.any() else ~free  # only the function knows q
    found = equation.noise(states[asked], actions[asked])
    return found.new_zeros(len(states), *found.shape[1:]).index_put_((asked,), found) * free[:, None, None]


def _leave_between(
    equation: Equation, starts: Tensor, jumped: Arrival, variances: Tensor, generator: torch.Generator
) -> Arrival:
    """A path between two points inside may still have touched an exit, with the chance that a Brownian bridge does."""
    domain = equation.domain
    states = jumped.states.clone()
    ended = jumped.ended.clone()
    for axis, faces in enumerate(domain.faces):
        for face, end in zip(faces, (float(domain.low[axis]), float(domain.high[axis])), strict=True):
            if face == "exit":
                chance = torch.exp(
                    -2 * (starts[:, axis] - end) * (states[:, axis] - end) / variances[:, axis]
                )
                left = ~ended & (torch.rand(len(states), generator=generator, device=states.device) < chance)
                states[:, axis].masked_fill_(left, end)
                ended |= left
    paid = jumped.terminal_rewards.index_put((ended,), equation.terminal_rewards(states[ended]))
    return jumped._replace(states=states, ended=ended, terminal_rewards=paid)


def _touch_between(equation: Equation, jumped: Arrival, noise: Tensor) -> Arrival:
    """Looking only now and then misses touches, as if the terminal set were further off by a known share of a jump.

    So it is brought that much nearer (Broadie, Glasserman and Kou 1997).
    """
    states = jumped.states
    ended = jumped.ended
    for offset in torch.cat([noise, -noise], 2).unbind(2):
        probes = equation.domain.confine_(torch.add(jumped.states, offset, alpha=_OVERSHOOT))
        touches = equation.in_terminal_set(probes) & ~ended
        states = probes.where(touches[:, None], states)
        ended = ended | touches
    paid = jumped.terminal_rewards.index_put((ended,), equation.terminal_rewards(states[ended]))
    return jumped._replace(states=states, ended=ended, terminal_rewards=paid)
