"""Noise, dx = f dt + sigma dW: as 2q branches of a row, and as random jumps of the simulator."""

import math

import torch
from torch import Tensor

from torchrl_fe.discounting import discounted_time
from torchrl_fe.equations.integration import MIDPOINT, RUNGE_KUTTA_4, Arrival, advance
from torchrl_fe.equations.problem import ControlProblem


def _jump(problem: ControlProblem, states: Tensor, jumps: Tensor, checks: int) -> Arrival:
    """Move in a straight line, bouncing off walls. The duration is the share of the jump made before an end."""
    jumps = problem.domain.reflect_(states + jumps) - states
    straight = problem.replace(dynamics=lambda _, u: u, running_reward=None)
    return advance(straight, states, jumps, 1.0, checks if problem.is_terminal else 1, MIDPOINT, 1.0)


def _noise_outside_the_terminal_set(problem: ControlProblem, states: Tensor, actions: Tensor) -> Tensor:
    free = ~problem.in_terminal_set(states)
    asked = free if free.any() else ~free  # only the function knows q
    found = problem.diffusions(states[asked], actions[asked])
    return found.new_zeros(len(states), *found.shape[1:]).index_put_((asked,), found) * free[:, None, None]


def branches(
    problem: ControlProblem,
    states: Tensor,
    actions: Tensor,
    dt: float,
    substeps: int,
    checks: int,
    obey: bool,
) -> list[tuple[Tensor, Arrival]]:
    """The chance and the arrival of each branch: a jump of +-sqrt(q dt) sigma_j, and then the flow.

    Where an end cuts a pair of jumps to the shares s+ and s-, the pair keeps its mean of zero by the chances
    s- : s+, and lasts s+ s- dt, which is how long a Brownian motion takes to leave that interval.
    """
    noise = _noise_outside_the_terminal_set(problem, states, actions)
    jumps = math.sqrt(noise.shape[2] * dt) * noise.permute(2, 0, 1)
    pairs = [[_jump(problem, states, sign * jump, checks) for sign in (1, -1)] for jump in jumps]
    shares = torch.stack([torch.stack([side.durations for side in pair]) for pair in pairs]).clamp(min=1e-9)
    times = shares.prod(1)
    # A pair that lasts less is taken more often, so that every direction diffuses at its own rate.
    chances = shares.flip(1) / shares.sum(1, keepdim=True) * (1 / times / (1 / times).sum(0))[:, None]
    results = []
    for pair, pair_chances, time in zip(pairs, chances, times * dt, strict=True):
        for side, chance in zip(pair, pair_chances, strict=True):
            flowed = advance(problem, side.states, actions, time, substeps, MIDPOINT, problem.gamma, obey)
            if side.ended.any():
                ended = side.ended & (side.durations > 0)
                earned = problem.reward_rates(states[ended], actions[ended]) * discounted_time(
                    time[ended], problem.gamma
                )
                stopped = side._replace(
                    rewards=torch.zeros_like(time).index_put_((ended,), earned), durations=time
                )
                flowed = _either(side.ended, stopped, flowed)
            results.append((chance, flowed))
    return results


def _either(mask: Tensor, chosen: Arrival, otherwise: Arrival) -> Arrival:
    pairs = zip(chosen, otherwise, strict=True)
    return Arrival(*(torch.where(mask.view(-1, *[1] * (one.ndim - 1)), one, other) for one, other in pairs))


def wander(
    problem: ControlProblem,
    states: Tensor,
    actions: Tensor,
    durations: float | Tensor,
    substeps: int,
    generator: torch.Generator,
) -> Arrival:
    """One random path from each state: in each substep the flow, and then a Gaussian jump."""
    step = (
        torch.as_tensor(durations, dtype=torch.float64, device=states.device).expand(len(states)) / substeps
    )
    zeros = step.new_zeros(len(states))
    total = Arrival(states.double(), zeros, zeros, zeros.bool(), zeros)
    for _ in range(substeps):
        flowed = advance(problem, total.states, actions, step, 1, RUNGE_KUTTA_4, 1.0)
        noise = _noise_outside_the_terminal_set(
            problem, problem.domain.confine_(total.states.clone()), actions
        )
        noise = noise * step.sqrt()[:, None, None]
        draws = torch.randn(
            len(states), 1, noise.shape[2], generator=generator, device=step.device, dtype=step.dtype
        )
        jumped = _jump(problem, flowed.states, (noise * draws).sum(2), 1)
        if problem.domain.has_exits:
            jumped = _leave_between(problem, total.states, jumped, noise.square().sum(2), generator)
        share = 1 - 0.5 * jumped.ended  # an end by noise comes halfway through the substep, on average
        moved = _either(
            flowed.ended, flowed, jumped._replace(rewards=flowed.rewards * share, durations=step * share)
        )
        moved = moved._replace(
            rewards=total.rewards + moved.rewards, durations=total.durations + moved.durations
        )
        total = _either(total.ended, total, moved)
    return total


def _leave_between(
    problem: ControlProblem, starts: Tensor, jumped: Arrival, variances: Tensor, generator: torch.Generator
) -> Arrival:
    """A path between two points inside may still have touched an exit, with the chance that a Brownian bridge does."""
    domain, states, ended = problem.domain, jumped.states.clone(), jumped.ended.clone()
    for axis, faces in enumerate(domain.faces):
        for face, end in zip(faces, (float(domain.low[axis]), float(domain.high[axis])), strict=True):
            if face == "exit":
                chance = torch.exp(
                    -2 * (starts[:, axis] - end) * (states[:, axis] - end) / variances[:, axis]
                )
                left = ~ended & (torch.rand(len(states), generator=generator, device=states.device) < chance)
                states[:, axis].masked_fill_(left, end)
                ended |= left
    return jumped._replace(
        states=states, ended=ended, prizes=jumped.prizes.index_put((ended,), problem.prizes(states[ended]))
    )
