"""Follows held actions through a flow, stopping at the moment that a trajectory ends."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.models.base import Barrier
from torchrl_fe.models.flows import Flow
from torchrl_fe.support.discounting import NO_DISCOUNT, Discount

_BITS = 44  # to which an end is located within a substep
_FEW_STATES = 512  # cost no more to test at 15 times than at one, which gains 4 bits a round


class RungeKutta(NamedTuple):
    """An explicit rule in which each stage is reached along the slope of the one before it."""

    order: int
    times: tuple[float, ...]  # of the stages, as shares of the step
    weights: tuple[float, ...]


MIDPOINT = RungeKutta(order=2, times=(0.0, 0.5), weights=(0.0, 1.0))
RUNGE_KUTTA_4 = RungeKutta(order=4, times=(0.0, 0.5, 0.5, 1.0), weights=(1 / 6, 1 / 3, 1 / 3, 1 / 6))


class Arrival(NamedTuple):
    """Where B trajectories are after one time step, or where they ended."""

    states: Tensor  # [B, d], in the box
    rewards: Tensor  # [B]: the running reward, discounted to the start
    durations: Tensor
    ended: Tensor
    terminal_rewards: Tensor  # 0 where it has not ended

    def unless(self, mask: Tensor, other: "Arrival") -> "Arrival":
        """`other` in the rows of the mask."""
        pairs = zip(other, self, strict=True)
        return Arrival(*(torch.where(mask.view(-1, *[1] * (one.ndim - 1)), one, own) for one, own in pairs))

    def then(self, later: "Arrival", discount: Discount = NO_DISCOUNT) -> "Arrival":
        """Both in turn, where the first has not ended."""
        rewards = torch.addcmul(self.rewards, discount.after(self.durations), later.rewards)
        return later._replace(rewards=rewards, durations=self.durations + later.durations).unless(
            self.ended, self
        )


@dataclass(frozen=True)
class Integrator:
    """Ends are looked for after every substep, and then located inside it.

    A trajectory that the `barrier` stops gets a reward of -inf. In a partial flow, one that would enter an
    unknown place halts before that substep, without ending.
    """

    flow: Flow
    rule: RungeKutta = MIDPOINT
    discount: Discount = NO_DISCOUNT
    barrier: Barrier | None = None
    t: float = 0.0  # at the start

    def advance(self, states: Tensor, actions: Tensor, durations: float | Tensor, substeps: int) -> Arrival:
        """Hold each action for its duration."""
        if self.flow.is_timed:
            return self._advance_in_time(states, actions, durations, substeps)
        # Column-major, because most of the work is on one axis at a time.
        states = states.T.to(torch.float64, memory_format=torch.contiguous_format, copy=True).T
        step = torch.as_tensor(durations, dtype=torch.float64, device=states.device) / substeps
        if self.flow.can_end:
            return self._advance_among_ends(states, actions, step, substeps)
        states, rewards, taken = self._follow(self.flow.domain.confine_(states), actions, step, substeps)
        nothing = torch.zeros_like(rewards)
        return Arrival(states, rewards, taken * step, nothing.bool(), nothing)

    def _advance_in_time(
        self, states: Tensor, actions: Tensor, durations: float | Tensor, substeps: int
    ) -> Arrival:
        """Each substep sees the flow as it is halfway through, which is exact for a schedule that it lies within."""
        longest = durations if isinstance(durations, float | int) else float(durations.max())
        total = None
        for number in range(substeps):
            held = dataclasses.replace(self, flow=self.flow.at(self.t + (number + 0.5) * longest / substeps))
            piece = held.advance(states if total is None else total.states, actions, durations / substeps, 1)
            total = piece if total is None else total.then(piece, self.discount)
        assert total is not None
        return total

    def _advance_among_ends(self, states: Tensor, actions: Tensor, step: Tensor, substeps: int) -> Arrival:
        ended = self._stops(states)
        self.flow.domain.confine_(states)
        rewards, elapsed, terminal_rewards = states.new_zeros(3, len(states))
        free = (~ended).nonzero()[:, 0]  # the dynamics may be singular inside an obstacle
        actions = actions[free]
        step = step[free] if step.ndim else step
        states[free], rewards[free], taken = self._follow(states.T[:, free].T, actions, step, substeps)
        elapsed[free] = taken * step
        hits = (taken < substeps).nonzero()[:, 0]
        if len(hits):
            rows = free[hits]
            last_steps = step.expand(len(free))[hits]
            states[rows], last_reward, last_time = self._finish(states[rows], actions[hits], last_steps)
            rewards[rows] += self.discount.after(elapsed[rows]) * last_reward
            elapsed[rows] += last_time
            ended[rows] = True
        terminal_rewards[ended] = self.flow.terminal_rewards(states[ended])
        return Arrival(states, rewards, elapsed, ended, terminal_rewards)

    def _stops(self, points: Tensor) -> Tensor:
        domain = self.flow.domain
        left = domain.has_left(points)
        if not self.flow.has_terminal_set:
            return left
        return left | self.flow.in_terminal_set(domain.confine_(points.clone()))

    def _substep(self, states: Tensor, actions: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The end, not yet brought back into the box; the discounted reward; and the first velocity."""
        length = step[..., None]
        point = end = states
        reward = None
        slopes: list[Tensor] = []
        for time, weight, worth in zip(self.rule.times, self.rule.weights, self._worths(step), strict=True):
            if slopes:
                point = self.flow.domain.confine_(torch.addcmul(states, slopes[-1], length, value=time))
            if not weight:
                slopes.append(self.flow.velocities(point, actions))
                continue
            slope, reward_rate = self.flow.rates(point, actions)
            slopes.append(slope)
            end = torch.addcmul(end, slope, length, value=weight)
            reward = reward_rate * worth if reward is None else reward.addcmul_(reward_rate, worth)
        assert reward is not None
        return end, reward, slopes[0]

    def _worths(self, step: Tensor) -> Sequence[Tensor]:
        """What a reward rate of 1 at each stage adds. They sum so that a constant rate is integrated exactly."""
        whole = self.discount.during(step)
        if not self.discount.rate or 1 in self.rule.weights:
            return [whole if weight in (0, 1) else weight * whole for weight in self.rule.weights]
        shares = [
            weight * self.discount.after(time * step) for time, weight in zip(*self.rule[1:], strict=True)
        ]
        return [share * whole / sum(shares) for share in shares]

    def _follow(
        self, states: Tensor, actions: Tensor, step: Tensor, substeps: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The states, rewards and number of whole substeps before each trajectory would end or halt."""
        can_stop = self.flow.can_end or self.flow.is_partial
        rewards = states.new_zeros(len(states))
        taken = torch.full_like(rewards, 0 if can_stop else substeps)
        running = torch.ones_like(rewards, dtype=torch.bool)
        for number in range(substeps):
            if self.barrier is not None and number and len(states):
                rewards.masked_fill_(self.barrier(states, actions), -math.inf)
            end, reward, _ = self._substep(states, actions, step)
            if can_stop:
                running &= ~(end[:, 0].isnan() if self.flow.is_partial else self._stops(end))
                taken += running
                end = states.where(~running[:, None], end)
                reward = reward.where(running, 0)
            states = self.flow.domain.confine_(end)
            rewards.addcmul_(reward, self.discount.after(number * step))
        return states, rewards, taken

    def _finish(self, states: Tensor, actions: Tensor, step: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The point, reward and time at which trajectories end, given that they do within `step`."""
        point, time, _ = self._first_stop(states, actions, step, step)
        if self.rule.order > 2:  # stages past the end blurred that fit, so fit again up to it
            better, better_time, found = self._first_stop(states, actions, time, 1.1 * time)
            point = better.where(found[:, None], point)
            time = better_time.where(found, time)
        return self.flow.domain.confine_(point), self._substep(states, actions, time)[1], time

    def _first_stop(
        self, states: Tensor, actions: Tensor, step: Tensor, limit: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Search along a parabola through the substep. The point given is on the terminal side."""
        end, _, velocities = self._substep(states, actions, step)
        bend = ((end - states) / step[:, None] - velocities) / step[:, None]

        def position(times: Tensor) -> Tensor:
            return torch.addcmul(states, times[..., None], torch.addcmul(velocities, times[..., None], bend))

        bits = 4 if len(states) < _FEW_STATES else 1
        earlier = torch.arange(1, 1 << bits, device=states.device)[:, None]
        found = self._stops(position(limit))
        time = width = limit
        for _ in range(_BITS // bits):
            width = width / (1 << bits)
            stopped = self._stops(position(time - earlier * width).flatten(0, 1)).view(len(earlier), -1)
            time = time - width * (earlier * stopped).amax(0)
        return position(time).where((time != step)[:, None], end), time, found
