"""Running sums of what was seen near each vertex under each action. Their size never grows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.models.segments import Segments
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.ranks import current_ranks

_TRACE = 1e-6  # of an end: marks a pair as leading to one, without adding to its rate of ending
_MARGIN = 1e-3  # by which an unvisited pair is worse than the worst return, so that it loses ties too
_FASTEST_END = 2  # times the top speed of the steps that went on


class Endings(NamedTuple):
    """What the statistics say of ends, for each pair `[N, m]`."""

    hazards: Tensor  # ends inside the box per unit of time; infinite if nothing else was seen
    terminal_rewards: Tensor
    exits: Tensor  # whether trajectories were seen leaving the box here
    exit_rewards: Tensor
    known: Tensor  # [N]: whether anything at all was seen


class FlowStatistics:
    """Each segment is shared among the corners of a simplex by barycentric coordinate.

    Attributes:
        flow: `[N, m, d + 2]` time, reward and displacement, credited at midpoints.
        ends: `[N, m + 1, 4]` ends inside the box and their rewards, then exits and theirs, credited on arrival.
            The last column counts states that were already terminal, whatever the action.
    """

    def __init__(self, mesh: KuhnMesh, actions: int, discount: Discount) -> None:
        self.mesh = mesh
        self.discount = discount
        self.flow = mesh.widths.new_zeros(mesh.size, actions, mesh.dimension + 2)
        self.ends = mesh.widths.new_zeros(mesh.size, actions + 1, 4)

    def add(self, segments: Segments, longest_move: float = math.inf) -> Segments:
        """Count the segments, and give them back with every end at a place that the flow can reach.

        Nothing follows a termination, so logs put anything in its next state: the reset, zero or -999. An end
        that lies too far for the speeds seen, or over `longest_move` cells away, is moved along the mean flow.
        """
        ends = segments.terminated.nonzero()[:, 0]
        if not len(ends):
            self._add_shared(segments)
            return segments
        going_on = ~segments.terminated
        top_speeds = (segments.moves / segments.durations[:, None]).abs().where(going_on[:, None], 0).amax(0)
        if not self._is_too_far(segments.select(ends), top_speeds, longest_move).any():
            self._add_shared(segments)
            return segments
        self._add_shared(segments.select(going_on))
        last = self._along_the_flow_if_too_far(segments.select(ends), top_speeds, longest_move)
        self._add_shared(last)
        return segments._replace(moves=segments.moves.index_copy(0, ends, last.moves))

    def _is_too_far(self, last: Segments, speeds: Tensor, longest_move: float) -> Tensor:
        widths = self.mesh.widths_at(last.starts)
        reach = 1 + _FASTEST_END * speeds * last.durations[:, None] / widths
        return (last.moves.abs() / widths > reach.clamp(max=longest_move)).any(1)

    def _along_the_flow_if_too_far(self, last: Segments, top_speeds: Tensor, longest_move: float) -> Segments:
        corners, weights = self.mesh.corners(last.starts)
        sums = (self.flow[corners, last.columns[:, None]] * weights[..., None]).sum(1)
        velocities = _ratio(sums[:, 2:], sums[:, :1])
        too_far = self._is_too_far(last, top_speeds.maximum(velocities.abs()), longest_move)
        too_far &= self.times.any()  # with no flow to compare it with, an end is believed
        limit = longest_move * self.mesh.widths
        along = (velocities * last.durations[:, None]).clamp(-limit, limit)
        return last._replace(moves=along.where(too_far[:, None], last.moves))

    def _add_shared(self, segments: Segments) -> None:
        """Each rank credits its share of the segments, and the sums are added up."""
        ranks = current_ranks.get()
        if ranks.size == 1:
            self._credit(segments)
            return
        part = FlowStatistics(self.mesh, self.flow.shape[1], self.discount)
        part._credit(segments.select(slice(ranks.rank, None, ranks.size)))
        self.flow += ranks.reduce(part.flow, "SUM")
        self.ends += ranks.reduce(part.ends, "SUM")

    def _credit(self, segments: Segments) -> None:
        endings = segments.terminated.nonzero()[:, 0]
        if len(endings):
            last = segments.select(endings)
            self._credit_ends(last)
            if not last.durations.all():
                segments = segments.select(segments.durations > 0)
        if len(segments.durations):
            amounts = torch.stack([segments.durations, segments.rewards, *segments.moves.T])
            self.mesh.credit(self.flow, segments.middles, segments.columns, amounts)

    def _credit_ends(self, last: Segments) -> None:
        moved = last.durations > 0
        exits = last.leave_the_box(self.mesh)
        paid = last.terminal_rewards
        counts = torch.stack([~exits, ~exits * paid, exits, exits * paid]).double()
        columns = last.columns.where(moved | exits, self.flow.shape[1])
        self.mesh.credit(self.ends, last.starts + last.moves, columns, counts)
        self.mesh.credit(self.ends, last.middles, columns, counts * _TRACE * (moved & ~exits))

    @property
    def times(self) -> Tensor:
        return self.flow[..., 0]

    def means(self) -> Tensor:
        """`[N, m, 1 + d]`: the reward rate and the velocity, zero where nothing was seen."""
        return _ratio(self.flow[..., 1:], self.flow[..., :1])

    def endings(self) -> Endings:
        ends = self.ends[:, :-1]
        times = self.times
        # A vertex counts as terminal if states near it were, and no trajectory ever ran near it.
        terminal = (self.ends[:, -1, 0] > 0) & (times.sum(1) == 0)
        counts, paid = torch.where(terminal[:, None, None], self.ends[:, -1:, :2], ends[..., :2]).unbind(2)
        hazards = (counts / times).nan_to_num_(nan=0, posinf=math.inf)
        exits = ends[..., 2] > 0
        known = ((times > 0) | (hazards > 0) | exits).any(1)
        return Endings(hazards, _ratio(paid, counts), exits, _ratio(ends[..., 3], ends[..., 2]), known)

    def visited(self, endings: Endings) -> Tensor:
        return (self.times > 0) | (endings.hazards > 0) | endings.exits

    def lowest_return(self) -> Tensor:
        """Every return is an average of terminal rewards and of rates held for ever, so none is below this.

        It is taken from the means, since one row of almost no duration can have any rate at all.
        """
        amounts = torch.cat([self.flow[..., 1] / self.discount.rate, self.ends[..., 1], self.ends[..., 3]], 1)
        weights = torch.cat([self.times, self.ends[..., 0], self.ends[..., 2]], 1)
        returns = _ratio(amounts, weights)
        size = returns.abs().max()
        return returns.where(weights > 0, size).min() - _MARGIN * size.where(size > 0, _MARGIN)

    def refined(self, mesh: KuhnMesh) -> "FlowStatistics":
        """The same sums spread over another mesh, which keeps their ratios."""
        finer = FlowStatistics(mesh, self.flow.shape[1], self.discount)
        states = mesh.states()
        share = math.prod(self.mesh.cells) / math.prod(mesh.cells)
        finer.flow = share * self.mesh.interpolate(self.flow, states)
        finer.ends = share * self.mesh.interpolate(self.ends, states)
        low, high = (mesh.domain.pushes_on("exit", states, torch.full_like(states, way)) for way in (-1, 1))
        finer.ends[..., 2:] *= (low | high).any(1)[:, None, None]
        return finer


def _ratio(amounts: Tensor, weights: Tensor) -> Tensor:
    return amounts / weights.where(weights > 0, 1)
