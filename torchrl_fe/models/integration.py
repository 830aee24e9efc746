"""Follows held actions through a flow, stopping at the moment that a trajectory ends."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.models.base import Barrier
from torchrl_fe.models.flows import Flow
from torchrl_fe.models.runge_kutta import MIDPOINT, RungeKutta, Substepper, Taken
from torchrl_fe.models.user_functions import ArgumentsChanged
from torchrl_fe.support.devices import constant
from torchrl_fe.support.discounting import NO_DISCOUNT, Discount

_BITS = 44  # to which an end is located within a substep
_FIRST_BITS = 16  # where a second fit follows
_POINTS_PER_CALL = {"cpu": 1 << 16}  # of the terminal set's function, so that its work stays in the cache
_FEW_STATES = {"cpu": 1 << 8}  # cost no more to test at 15 times than at one, which gains 4 bits a round
MANY_ON_A_DEVICE = 1 << 17  # trajectories; with so many, a wait costs less than work on all of them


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


class _Followed(NamedTuple):
    """Up to the start of the substep in which each trajectory ends or halts, if it does."""

    states: Tensor
    rewards: Tensor
    durations: Tensor
    lead: (
        Tensor | None
    )  # the share of that substep that is left at the first look that found an end; -1 if none did


@dataclass(frozen=True)
class Integrator:
    """Ends are looked for along a parabola through each substep, and then located on it.

    A trajectory that the `barrier` stops gets a reward of -inf. In a partial flow, one that would enter an
    unknown place halts before that substep, without ending.

    The user's answers are checked once, at the end: one that is not finite leaves NaN in the reward.
    """

    flow: Flow
    rule: RungeKutta = MIDPOINT
    discount: Discount = NO_DISCOUNT
    barrier: Barrier | None = None
    t: float = 0.0  # at the start
    looks: int = 1  # so many of the substeps that are asked for are integrated as one, and only looked at
    bits: int = _BITS  # to which a second-order rule locates an end between two looks
    may_wait: bool = True  # if not, it keeps to masks and fixed shapes, and the caller must look for NaN
    an_end: Tensor | None = None  # stands in for masked rows, where the terminal reward may be undefined

    def advance(self, states: Tensor, actions: Tensor, durations: float | Tensor, substeps: int) -> Arrival:
        """Hold each action for its duration."""
        if self.flow.is_timed:
            return self._advance_in_time(states, actions, durations, substeps)
        states = states.to(torch.float64).contiguous()
        unchecked = dataclasses.replace(self, flow=self.flow.unchecked)
        try:
            arrival = unchecked._advance(states, actions.clone(), durations, substeps)
        except ArgumentsChanged:
            return self.advance(states, actions, durations, substeps)
        if not self.may_wait or self.flow.unchecked is self.flow:
            return arrival
        total = arrival.rewards.sum() + arrival.terminal_rewards.sum()
        if math.isfinite(total) or (self.barrier is not None and total == -math.inf):
            return arrival
        # This raises, unless only a long substep reached into an obstacle where the flow is singular.
        return dataclasses.replace(self, looks=1)._advance(states, actions, durations, substeps)

    def _advance_in_time(
        self, states: Tensor, actions: Tensor, durations: float | Tensor, substeps: int
    ) -> Arrival:
        """Each substep sees the flow as it is halfway through, which is exact for a schedule that it lies within."""
        longest = durations if isinstance(durations, float | int) else float(durations.max())
        total = None
        for number in range(substeps):
            held = dataclasses.replace(
                self, flow=self.flow.at(self.t + (number + 0.5) * longest / substeps), looks=1
            )
            piece = held.advance(states if total is None else total.states, actions, durations / substeps, 1)
            total = piece if total is None else total.then(piece, self.discount)
        assert total is not None
        return total

    def _advance(self, states: Tensor, actions: Tensor, durations: float | Tensor, substeps: int) -> Arrival:
        count = math.ceil(substeps / self.looks)
        length = durations / count
        length = length.double().expand(len(states)).contiguous() if isinstance(length, Tensor) else length
        stepper = Substepper(self.flow, self.rule, self.discount, actions, length)
        states, has_left = stepper.confined(states)
        if not self.flow.can_end:
            followed = self._follow(stepper, states, count)
            return Arrival(*followed[:3], has_left[0], torch.zeros_like(followed.rewards))
        is_over = self._stops(states, has_left)[0]
        looks = math.ceil(substeps / count)
        if self.may_wait:
            return self._among_ends_by_rows(stepper, states, is_over, count, looks)
        followed = self._follow(stepper, states, count, looks, ~is_over)
        assert followed.lead is not None
        ends = followed.lead >= 0
        points, rewards, time = self._finish(stepper, followed.states, followed.lead.clamp(min=0), looks)
        states = points.where(ends[:, None], followed.states)
        rewards = rewards * self.discount.after(followed.durations) if self.discount.rate else rewards
        ended = is_over | ends
        paid_at = states if self.an_end is None else states.where(ended[:, None], self.an_end)
        return Arrival(
            states,
            followed.rewards + rewards.where(ends, 0),
            followed.durations + time.where(ends, 0),
            ended,
            self.flow.terminal_rewards(paid_at).where(ended, 0),
        )

    def _among_ends_by_rows(
        self, stepper: Substepper, states: Tensor, ended: Tensor, count: int, looks: int
    ) -> Arrival:
        """Only the trajectories that need it are followed, and finished."""
        free = (~ended).nonzero()[:, 0]
        rewards, durations, terminal_rewards = states.new_zeros(3, len(states))
        if len(free):
            stepper = _for_rows(stepper, free)
            followed = self._follow(stepper, states.index_select(0, free), count, looks)
            for whole, part in zip((states, rewards, durations), followed[:3], strict=True):
                whole.index_copy_(0, free, part)
            assert followed.lead is not None
            hits = (followed.lead >= 0).nonzero()[:, 0]
            if len(hits):
                rows = free[hits]
                states[rows], reward, time = self._finish(
                    _for_rows(stepper, hits), states[rows], followed.lead[hits], looks
                )
                rewards[rows] += self.discount.after(durations[rows]) * reward
                durations[rows] += time
                ended.index_fill_(0, rows, True)
        rows = ended.nonzero()[:, 0]
        terminal_rewards[rows] = self.flow.terminal_rewards(states[rows])
        return Arrival(states, rewards, durations, ended, terminal_rewards)

    def _stops(self, points: Tensor, has_left: Tensor) -> Tensor:
        if not self.flow.has_terminal_set:
            return has_left
        return has_left | self.flow.in_terminal_set(points).view_as(has_left)

    def _lead(self, stepper: Substepper, taken: Taken, shares: Tensor, ticks: tuple[float, ...]) -> Tensor:
        """The largest tick before `shares` at which each trajectory has ended, or -1."""
        size = max(1, _POINTS_PER_CALL.get(shares.device.type, 1 << 24) // (len(taken.arrivals) or 1))
        lead = None
        for start in range(0, len(ticks), size):
            some = ticks[start : start + size]
            stopped = self._stops(*stepper.look(taken, shares, some))
            found = torch.where(
                stopped, constant(some, shares.device)[:, None], constant(-1.0, shares.device)
            )
            found = found[0] if len(some) == 1 else found.amax(0)
            lead = found if lead is None else lead.maximum(found)
        assert lead is not None
        return lead

    def _follow(
        self, stepper: Substepper, states: Tensor, count: int, looks: int = 1, running: Tensor | None = None
    ) -> _Followed:
        flow = self.flow
        rewards = nothing = states.new_zeros(len(states))
        can_stop = flow.can_end or flow.is_partial
        is_plain = not can_stop and not self.discount.rate
        taken = nothing
        lead = nothing - 1 if flow.can_end else None
        running = torch.ones_like(nothing, dtype=torch.bool) if can_stop and running is None else running
        whole = constant((1.0,), states.device)
        for number in range(count):
            if self.barrier is not None and number and len(states):
                rewards = rewards.masked_fill(self.barrier(states, stepper.actions), -math.inf)
            step = stepper.take(states, rewards if is_plain else nothing)
            earned = step.substep.rewards
            if running is None:
                states = step.arrivals
            else:
                if lead is None:
                    running = running & ~earned.isnan()
                else:
                    found = self._lead(stepper, step, whole, tuple(look / looks for look in range(looks)))
                    lead = found.where(running, lead)
                    running = running & (found < 0)
                taken = taken + running
                states = step.arrivals.where(running[:, None], states)
                earned = earned.where(running, nothing)
            rewards = earned if is_plain else _added(rewards, earned, self.discount, number * stepper.length)
        durations = taken * stepper.steps if can_stop else torch.add(nothing, stepper.steps, alpha=count)
        return _Followed(states, rewards, durations, lead)

    def _finish(
        self, stepper: Substepper, states: Tensor, lead: Tensor, looks: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The point, reward and time at which trajectories end, given that they do within one substep.

        The point is on the terminal side.
        """
        nothing = torch.zeros_like(lead)
        refits = self.rule.order > 2
        taken = stepper.take(states, nothing)
        bits = _FIRST_BITS if refits else self.bits
        share = self._earliest(stepper, taken, 1 - lead, 1 / looks, bits)
        points = stepper.look(taken, share, (0.0,))[0]
        time = share * stepper.steps
        if refits:  # stages past the end blurred that fit, so fit again up to it
            stepper = dataclasses.replace(stepper, length=time)
            taken = stepper.take(states, nothing)
            latest = 1 + 0.1 / looks
            is_found = self._lead(stepper, taken, constant((latest,), states.device), (0.0,)) >= 0
            share = self._earliest(stepper, taken, nothing + latest, min(latest, 2 / looks), _BITS - 4)
            points = stepper.look(taken, share, (0.0,))[0].where(is_found[:, None], points)
            time = time * share.where(is_found, 1)
        if not self.flow.has_running_reward:
            return points, 0 * taken.substep.rewards, time
        return points, dataclasses.replace(stepper, length=time).take(states, nothing).substep.rewards, time

    def _earliest(self, stepper: Substepper, taken: Taken, shares: Tensor, width: float, bits: int) -> Tensor:
        """Narrows down where each trajectory ends, within `width` before `shares` of the substep."""
        is_few = not self.may_wait or len(shares) < _FEW_STATES.get(shares.device.type, MANY_ON_A_DEVICE)
        parts = 16 if is_few else 2
        for _ in range(math.ceil(bits / math.log2(parts))):
            width /= parts
            ticks = tuple(part * width for part in range(1, parts))
            shares = shares - self._lead(stepper, taken, shares, ticks).clamp_(min=0)
        return shares


def _for_rows(stepper: Substepper, rows: Tensor) -> Substepper:
    length = stepper.length[rows] if isinstance(stepper.length, Tensor) else stepper.length
    return dataclasses.replace(stepper, actions=stepper.actions.index_select(0, rows), length=length)


def _added(rewards: Tensor, earned: Tensor, discount: Discount, delay: float | Tensor) -> Tensor:
    if isinstance(delay, Tensor):
        return torch.addcmul(rewards, earned, discount.after(delay))
    return torch.add(rewards, earned, alpha=math.exp(-discount.rate * delay))
