"""Follows held actions through a problem's flow, stopping at the moment that a trajectory ends."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.discounting import discounted_time
from torchrl_fe.equations.problem import ControlProblem
from torchrl_fe.inputs.actions import places_in

# Each stage's time within the step, which it reaches along the slope before it, and its weight.
MIDPOINT = ((0.0, 0.0), (0.5, 1.0))
RUNGE_KUTTA_4 = ((0.0, 1 / 6), (0.5, 1 / 3), (0.5, 1 / 3), (1.0, 1 / 6))
Stages = tuple[tuple[float, float], ...]

_BITS = 44  # to which the end is located within a substep


class Arrival(NamedTuple):
    states: Tensor  # [B, d], in the box
    rewards: Tensor  # [B]: the running reward, discounted to the start
    durations: Tensor
    ended: Tensor
    prizes: Tensor  # R where ended, else 0


def advance(
    problem: ControlProblem,
    states: Tensor,
    actions: Tensor,
    durations: float | Tensor,
    substeps: int,
    stages: Stages,
    gamma: float,
    obey: bool = False,
) -> Arrival:
    """Hold each action for its duration. Ends are looked for after every substep, then located inside it.

    With `obey`, a hold that enters states where its action is not allowed gets a reward of -inf.
    """
    # Column-major, because most of the work is on one axis at a time.
    states = states.T.to(torch.float64, memory_format=torch.contiguous_format, copy=True).T
    flow, count = _Flow(problem, stages, gamma, obey), len(states)
    step = torch.as_tensor(durations, dtype=torch.float64, device=states.device) / substeps
    if not problem.can_end:
        states, rewards, _ = flow.follow(problem.domain.confine_(states), actions, step, substeps)
        nothing = torch.zeros_like(rewards)
        return Arrival(states, rewards, (step * substeps).expand(count), nothing.bool(), nothing)

    ended = flow.stops(states)
    problem.domain.confine_(states)
    rewards, elapsed, prizes = states.new_zeros(3, count)
    free = (~ended).nonzero()[:, 0]  # the dynamics may be singular inside an obstacle
    actions, step = actions[free], step[free] if step.ndim else step
    states[free], rewards[free], taken = flow.follow(states.T[:, free].T, actions, step, substeps)
    elapsed[free] = taken * step
    hits = (taken < substeps).nonzero()[:, 0]
    if len(hits):
        rows = free[hits]
        states[rows], last_reward, last_time = flow.finish(
            states[rows], actions[hits], step.expand(len(free))[hits]
        )
        rewards[rows] += gamma ** elapsed[rows] * last_reward
        elapsed[rows] += last_time
        ended[rows] = True
    prizes[ended] = problem.prizes(states[ended])
    return Arrival(states, rewards, elapsed, ended, prizes)


class _Flow:
    def __init__(self, problem: ControlProblem, stages: Stages, gamma: float, obey: bool) -> None:
        self.obey = obey and problem.allowed is not None
        self.problem, self.domain, self.stages, self.gamma = problem, problem.domain, stages, gamma

    def stops(self, points: Tensor) -> Tensor:
        left = self.domain.has_left(points)
        if self.problem.is_terminal is None:
            return left
        return left | self.problem.in_terminal_set(self.domain.confine_(points.clone()))

    def substep(self, states: Tensor, actions: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The end, not yet brought back into the box; the discounted reward; and the first velocity."""
        length = step[..., None]
        first = slope = self.problem.velocities(states, actions)
        end, rate, total = states, states.new_zeros(()), states.new_zeros(())
        for time, weight in self.stages:
            point = states
            if time:
                point = self.domain.confine_(torch.addcmul(states, slope, length, value=time))
                slope = self.problem.velocities(point, actions)
            if weight:
                end = torch.addcmul(end, slope, length, value=weight)
                share = weight * torch.exp(math.log(self.gamma) * time * step)
                rate, total = rate + share * self.problem.reward_rates(point, actions), total + share
        # Normalised so that a constant rate is integrated exactly.
        return end, rate * (discounted_time(step, self.gamma) / total), first

    def follow(
        self, states: Tensor, actions: Tensor, step: Tensor, substeps: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The states, rewards and number of whole substeps before each trajectory would end."""
        rewards, taken = states.new_zeros(2, len(states))
        running = states.new_ones(len(states), dtype=torch.bool)
        columns = (
            places_in(self.problem.actions.to(states.device), actions) if self.obey and len(states) else None
        )
        for number in range(substeps):
            if columns is not None and number:
                forbidden = ~self.problem.permitted(states).gather(1, columns[:, None])[:, 0]
                rewards.masked_fill_(forbidden, -math.inf)
            end, reward, _ = self.substep(states, actions, step)
            if self.problem.can_end:
                running &= ~self.stops(end)
                taken += running
                end, reward = states.where(~running[:, None], end), reward * running
            states = self.domain.confine_(end)
            rewards.addcmul_(reward, self.gamma ** (number * step))
        return states, rewards, taken

    def finish(self, states: Tensor, actions: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The point, reward and time at which trajectories end, given that they do within `step`."""
        point, time, _ = self._first_stop(states, actions, step, step)
        if self.stages is RUNGE_KUTTA_4:  # stages past the end blurred that fit, so fit again up to it
            better, better_time, found = self._first_stop(states, actions, time, 1.1 * time)
            point, time = better.where(found[:, None], point), better_time.where(found, time)
        return self.domain.confine_(point), self.substep(states, actions, time)[1], time

    def _first_stop(
        self, states: Tensor, actions: Tensor, step: Tensor, limit: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Search along a parabola through the substep. The point given is on the terminal side."""
        end, _, velocities = self.substep(states, actions, step)
        bend = ((end - states) / step[:, None] - velocities) / step[:, None]

        def position(times: Tensor) -> Tensor:
            return torch.addcmul(states, times[..., None], torch.addcmul(velocities, times[..., None], bend))

        # A few states cost no more to test at 15 times than at one, which gains 4 bits a round.
        bits = 4 if len(states) < 512 else 1
        earlier = torch.arange(1, 1 << bits, device=states.device)[:, None]
        found, time, width = self.stops(position(limit)), limit, limit
        for _ in range(_BITS // bits):
            width = width / (1 << bits)
            stopped = self.stops(position(time - earlier * width).flatten(0, 1)).view(len(earlier), -1)
            time = time - width * (earlier * stopped).amax(0)
        return position(time).where((time != step)[:, None], end), time, found
