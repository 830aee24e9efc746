"""The safety filter. It follows a proposal for its period, and keeps it or finds the nearest that is safe."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.graph.subroutines import as_a_subroutine
from torchrl_fe.laws.base import Time
from torchrl_fe.laws.safety import SafetyLaw
from torchrl_fe.support.tracing import current_tracer

_PARTS = 4  # into which each round cuts the way to a safe action
_ROUNDS = 3
_GENTLER = 0.25
_PROBE = 0.03  # of the actions' range, for the slopes of the room
_STRIDES = (0.1, 0.25, 0.5, 1.0)  # of that range, up those slopes
_SAME_ACTION = 1e-6  # of the actions' range
_ROUND_ENOUGH = 0.97  # a polygon of 16 corners reaches this share of its circle


class Filtered(NamedTuple):
    """What a filter answers."""

    actions: Tensor
    intervened: Tensor  # whether the proposal failed its test. To be brought into range is no failure


@dataclass(frozen=True)
class Filter:
    """For one control period.

    Attributes:
        is_held: whether that is longer than the law's time step.
        is_listed: whether it gives only listed actions. Those need no flow, since the table has tested them.
    """

    law: SafetyLaw
    period: float
    is_held: bool
    is_listed: bool

    def apply(self, states: Tensor, proposed: Tensor, t: Time) -> Filtered:
        """For proposals `[B, c]`."""
        states = states.double()
        times = torch.zeros_like(states[:, 0]) + t
        proposed = self._within_range(proposed)
        if self.is_listed:
            return self._nearest_listed(states, proposed, times)
        room = self._room(states, proposed[:, None], times)
        is_unsafe = ~(room[:, 0] >= 0)
        if current_tracer.get() is not None or not states.is_cpu:  # neither can pick rows without waiting
            nearest = self._nearest_safe(states, proposed, times, room)
            return Filtered(nearest.where(is_unsafe[:, None], proposed), is_unsafe)
        rows = is_unsafe.nonzero()[:, 0]
        if len(rows):
            nearest = self._nearest_safe(states[rows], proposed[rows], times[rows], room[rows])
            proposed = proposed.index_copy(0, rows, nearest)
        return Filtered(proposed, is_unsafe)

    def _room(self, states: Tensor, actions: Tensor, times: Tensor) -> Tensor:
        """`[B, n]`, for actions `[B, n, c]`: the least of V over the margin, all the way, under every disturbance."""
        parts = states[:, None], actions, times[:, None, None]
        rows = (part.expand(*actions.shape[:2], -1).flatten(0, 1) for part in parts)
        return as_a_subroutine("room", self._room_of_each, *rows)[0].view(actions.shape[:2])

    def _room_of_each(self, states: Tensor, actions: Tensor, times: Tensor) -> list[Tensor]:
        flow = self.law.flow
        assert flow is not None
        disturbances = flow.switching_disturbances if self.is_held else flow.disturbances
        parts = states[:, None], actions[:, None], disturbances, times[:, None]
        rows = (part.expand(len(states), len(disturbances), -1).flatten(0, 1) for part in parts)
        (least,) = as_a_subroutine("least on a path", self._least_on_a_path, *rows)
        return [least.view(len(states), -1).amin(1) - self.law.margin]

    def _least_on_a_path(self, x: Tensor, u: Tensor, d: Tensor, t: Tensor) -> list[Tensor]:
        assert self.law.flow is not None
        points, moments = self.law.flow.path(x, u, d, t, self.period)
        return [self.law.sure_values(points.flatten(0, 1), moments.flatten()).view(len(x), -1).amin(1)]

    def _nearest_safe(self, states: Tensor, proposed: Tensor, times: Tensor, room: Tensor) -> Tensor:
        """The nearer of the first that pass on two ways: to a listed action, and straight uphill."""
        listed = self._choices.expand(len(states), -1, -1)
        rooms = self._room(states, listed, times)
        ends = [self._aim(proposed, room, listed, rooms, self._last_resort(states, times, listed, rooms))]
        if proposed.shape[1] > 1:
            uphill = self._uphill(states, proposed, times, room)
            ends.append(self._aim(proposed, room, uphill, self._room(states, uphill, times), ends[0]))
        aims = torch.stack(ends, 1)
        fractions = torch.arange(1, _PARTS, dtype=torch.float64, device=states.device) / _PARTS
        safe_shares = torch.ones_like(aims[..., :1])
        for narrowing in range(_ROUNDS):
            shares = safe_shares - _PARTS**-narrowing * fractions
            candidates = torch.lerp(proposed[:, None, None], aims[:, :, None], shares[..., None])
            passes = self._room(states, candidates.flatten(1, 2), times).view_as(shares) >= 0
            safe_shares = shares.where(passes, safe_shares).amin(2, keepdim=True)
        found = torch.lerp(proposed[:, None], aims, safe_shares)
        return _taken(found, self._distances(proposed, found).argmin(1))

    def _aim(self, proposed: Tensor, room: Tensor, aims: Tensor, rooms: Tensor, otherwise: Tensor) -> Tensor:
        """Of those that pass, the one towards which the room seems to come to 0 soonest."""
        passes = rooms >= 0
        shares = room / (room - rooms)
        nearest = (shares.square() * self._distances(proposed, aims)).where(passes, math.inf).argmin(1)
        return _taken(aims, nearest).where(passes.any(1, keepdim=True), otherwise)

    def _last_resort(self, states: Tensor, times: Tensor, choices: Tensor, rooms: Tensor) -> Tensor:
        """The safest action; or for a long period the roomiest, if it keeps the half margin that was attacked."""
        safest = self.law.safest_actions(states, times, self.is_held)
        if not self.is_held:
            return safest
        most, roomiest = rooms.max(1)
        return _taken(choices, roomiest).where(most[:, None] >= -self.law.margin / 2, safest)

    @property
    def _choices(self) -> Tensor:
        """The listed actions, and for a long period some that do as much in it as those do in one step."""
        actions = self.law.actions
        return (
            torch.cat([actions, torch.lerp(actions.mean(0), actions, _GENTLER)]) if self.is_held else actions
        )

    def _uphill(self, states: Tensor, proposed: Tensor, times: Tensor, room: Tensor) -> Tensor:
        """`[B, strides, c]`. They leave alone any number of the action that does no harm."""
        widths = self.law.widths
        inwards = torch.where(proposed > self.law.actions.mean(0), -1.0, 1.0)
        probes = proposed[:, None] + inwards[:, None] * (_PROBE * widths).diag()
        slopes = (self._room(states, probes, times) - room) * inwards
        direction = slopes / slopes.abs().amax(1, keepdim=True).clamp(min=_SAME_ACTION * self.law.margin)
        aims = torch.stack([proposed + stride * widths * direction for stride in _STRIDES], 1)
        return self._within_range(aims.flatten(0, 1)).view_as(aims)

    def _nearest_listed(self, states: Tensor, proposed: Tensor, times: Tensor) -> Filtered:
        law = self.law
        passes = law.sure_q(states, times, self.is_held) >= law.margin
        least, nearest = self._distances(proposed, law.actions).where(passes, math.inf).min(1)
        safest = law.safest_actions(states, times, self.is_held)
        actions = law.actions[nearest].where(passes.any(1, keepdim=True), safest)
        return Filtered(actions, least > _SAME_ACTION**2)

    def _distances(self, proposed: Tensor, others: Tensor) -> Tensor:
        """`[B, n]`, squared."""
        return ((proposed[:, None] - others) / self.law.widths).square().sum(2)

    def _within_range(self, proposed: Tensor) -> Tensor:
        """In the box round the list, and no further out than some listed action, which rounds off a ball."""
        actions = self.law.actions
        widths = self.law.widths
        proposed = proposed.clamp(*actions.aminmax(dim=0))
        if actions.shape[1] == 1:
            return proposed
        centre = actions.mean(0)
        offsets = (proposed - centre) / widths
        reach = (offsets @ ((actions - centre) / widths).T).amax(1, keepdim=True)
        size = offsets.square().sum(1, keepdim=True)
        return (centre + (proposed - centre) * reach / size).where(
            reach < _ROUND_ENOUGH * size - _SAME_ACTION, proposed
        )


def _taken(actions: Tensor, columns: Tensor) -> Tensor:
    return actions.take_along_dim(columns[:, None, None], 1)[:, 0]
