"""Running sums of what was seen near each vertex under each action. Their size never grows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.methods.ferl.segments import Segments
from torchrl_fe.team import current_team

_TRACE = 1e-6  # of an end: marks a pair as leading to one, without adding to its rate of ending
_MARGIN = 1e-3  # by which an unvisited pair is worse than the worst return, so that it loses ties too


class Endings(NamedTuple):
    """What the ledger says of ends, for each pair `[N, m]`."""

    hazards: Tensor  # ends inside the box per unit of time; infinite if nothing else was seen
    prizes: Tensor
    exits: Tensor  # whether trajectories were seen leaving the box here
    exit_prizes: Tensor
    known: Tensor  # [N]: whether anything at all was seen


class Ledger:
    """Each segment is shared among the corners of a simplex by barycentric coordinate.

    Attributes:
        flow: `[N, m, d + 2]` time, reward and displacement, credited at midpoints.
        ends: `[N, m + 1, 4]` ends inside the box and their prizes, then exits and theirs, credited on arrival.
            The last column counts states that were already terminal, whatever the action.
    """

    TENSORS = ("flow", "ends")

    def __init__(self, mesh: KuhnMesh, actions: int, gamma: float) -> None:
        self.mesh, self.gamma = mesh, gamma
        self.flow = mesh.widths.new_zeros(mesh.size, actions, mesh.dimension + 2)
        self.ends = mesh.widths.new_zeros(mesh.size, actions + 1, 4)

    def add(self, segments: Segments) -> None:
        """Each rank credits its share of the segments, and the sums are added up."""
        team = current_team()
        if team.size == 1:
            self._credit(segments)
            return
        part = Ledger(self.mesh, self.flow.shape[1], self.gamma)
        part._credit(segments.select(slice(team.rank, None, team.size)))
        self.flow += team.reduce(part.flow, "SUM")
        self.ends += team.reduce(part.ends, "SUM")

    def _credit(self, segments: Segments) -> None:
        mesh, endings = self.mesh, segments.terminated.nonzero()[:, 0]
        if len(endings):
            last = segments.select(endings)
            self._add_ends(last)
            if not last.durations.all():
                segments = segments.select(segments.durations > 0)
        if len(segments.durations):
            amounts = torch.stack([segments.durations, segments.rewards, *segments.moves.T])
            mesh.credit(self.flow, segments.middles, segments.columns, amounts)

    def _add_ends(self, last: Segments) -> None:
        mesh, moved, exits = self.mesh, last.durations > 0, left_the_box(self.mesh, last)
        counts = torch.stack([~exits, ~exits * last.prizes, exits, exits * last.prizes]).double()
        columns = last.columns.where(moved | exits, self.flow.shape[1])
        mesh.credit(self.ends, last.starts + last.moves, columns, counts)
        mesh.credit(self.ends, last.middles, columns, counts * _TRACE * (moved & ~exits))

    @property
    def times(self) -> Tensor:
        return self.flow[..., 0]

    def means(self) -> Tensor:
        """`[N, m, 1 + d]`: the reward rate and the velocity, zero where nothing was seen."""
        return _ratio(self.flow[..., 1:], self.flow[..., :1])

    def endings(self) -> Endings:
        ends, times = self.ends[:, :-1], self.times
        # A vertex counts as terminal if states near it were, and no trajectory ever ran near it.
        terminal = (self.ends[:, -1, 0] > 0) & (times.sum(1) == 0)
        counts, paid = torch.where(terminal[:, None, None], self.ends[:, -1:, :2], ends[..., :2]).unbind(2)
        hazards, exits = (counts / times).nan_to_num_(nan=0, posinf=math.inf), ends[..., 2] > 0
        known = ((times > 0) | (hazards > 0) | exits).any(1)
        return Endings(hazards, _ratio(paid, counts), exits, _ratio(ends[..., 3], ends[..., 2]), known)

    def visited(self, endings: Endings) -> Tensor:
        return (self.times > 0) | (endings.hazards > 0) | endings.exits

    def lowest_return(self) -> Tensor:
        """Every return is an average of prizes and of rates held for ever, so none is below this.

        It is taken from the means, since one row of almost no duration can have any rate at all.
        """
        amounts = torch.cat(
            [self.flow[..., 1] / -math.log(self.gamma), self.ends[..., 1], self.ends[..., 3]], 1
        )
        weights = torch.cat([self.times, self.ends[..., 0], self.ends[..., 2]], 1)
        returns = _ratio(amounts, weights)
        size = returns.abs().max()
        return returns.where(weights > 0, size).min() - _MARGIN * size.where(size > 0, _MARGIN)

    def refined(self, mesh: KuhnMesh) -> "Ledger":
        """The same sums spread over another mesh, which keeps their ratios."""
        ledger, states = Ledger(mesh, self.flow.shape[1], self.gamma), mesh.states()
        share = math.prod(self.mesh.cells) / math.prod(mesh.cells)
        ledger.flow, ledger.ends = (
            share * self.mesh.interpolate(sums, states) for sums in (self.flow, self.ends)
        )
        on_a_face = sum(
            mesh.domain.pushes_on("exit", states, torch.full_like(states, way)) for way in (-1, 1)
        )
        ledger.ends[..., 2:] *= on_a_face.any(1)[:, None, None]  # type: ignore[union-attr]
        return ledger


def left_the_box(mesh: KuhnMesh, last: Segments) -> Tensor:
    """Which of these terminated segments end on or past an exit face."""
    arrivals, slack = last.starts + last.moves, 1e-4 * mesh.widths
    low, high = (
        mesh.domain.pushes_on("exit", arrivals + way * slack, torch.full_like(arrivals, way))
        for way in (-1, 1)
    )
    return (low | high).any(1)


def _ratio(amounts: Tensor, weights: Tensor) -> Tensor:
    return amounts / weights.where(weights > 0, 1)
