"""Direct learning: Q-values that each batch of segments updates at once, with no table."""

import math

import torch
from torch import Tensor

from torchrl_fe.discounting import discounted_time
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.kernels.reference import q_values
from torchrl_fe.kernels.rows import LEAST_WEIGHT
from torchrl_fe.methods.ferl.crossings import ON_A_FACE, find_crossings
from torchrl_fe.methods.ferl.ledger import Ledger, left_the_box
from torchrl_fe.methods.ferl.projection import project
from torchrl_fe.methods.ferl.segments import Segments


class DirectValues:
    """Attributes: `q` `[N, m]`; which pairs were ever `updated`; and which rule (5) has `fixed`."""

    TENSORS = ("q", "updated", "fixed")

    def __init__(
        self, mesh: KuhnMesh, actions: int, gamma: float, step_size: float, least_coordinate: float
    ) -> None:
        self.mesh, self.gamma, self.step_size, self.least_coordinate = (
            mesh,
            gamma,
            step_size,
            least_coordinate,
        )
        self.q = mesh.widths.new_zeros(mesh.size, actions)
        self.updated, self.fixed = (torch.zeros_like(self.q, dtype=torch.bool) for _ in range(2))

    def filled(self, unvisited_value: Tensor) -> Tensor:
        return self.q.where(self.updated, unvisited_value)

    def apply_general_rule(self, segments: Segments, ledger: Ledger) -> None:
        """Back up every corner of the simplex at each midpoint, along that segment's own velocity."""
        mesh, endings, values = self.mesh, ledger.endings(), self.filled(ledger.lowest_return()).amax(1)
        segments = segments.select(segments.durations > 0)
        corners, weights = mesh.corners(segments.middles)
        row, corner = (weights > LEAST_WEIGHT).nonzero().T
        vertices, columns, durations = corners[row, corner], segments.columns[row], segments.durations[row]
        rates, velocities = segments.rewards[row] / durations, segments.moves[row] / durations[:, None]
        targets = q_values(project(mesh, endings, self.gamma, vertices, columns, rates, velocities), values)
        self._blend(vertices, columns, targets, weights[row, corner] * durations, self.step_size)
        # Pairs where only ends were seen get no segment of their own.
        only_ends = (ledger.times == 0) & ledger.visited(endings)
        self.q = self.q.where(~only_ends, endings.exit_prizes.where(endings.exits, endings.prizes))
        self.updated |= only_ends

    def apply_published_rules(self, segments: Segments, ledger: Ledger) -> None:
        """Rules (6) and (7) on each crossing, and rule (5) at each end. All read the values from before."""
        values, moving = self.filled(ledger.lowest_return()).amax(1), segments.select(segments.durations > 0)
        if len(moving.durations):
            self._cross(moving, values)
        self._end(segments.select(segments.terminated))

    def _cross(self, segments: Segments, values: Tensor) -> None:
        vertices, entries, exits, columns, durations, rewards = find_crossings(self.mesh, segments)
        gains = exits - entries
        # xi is opposite the exit face: its coordinate is the first to run out.
        xi = (gains / entries.clamp(min=ON_A_FACE)).argmin(1, keepdim=True)
        share, vertex = entries.gather(1, xi)[:, 0], vertices.gather(1, xi)[:, 0]
        # Hypothesis 6 is about the vertices that both faces have, which leaves out the one opposite the entry.
        opposite = exits.where(entries < ON_A_FACE, -1).argmax(1, keepdim=True)
        exempt = torch.zeros_like(gains, dtype=torch.bool).scatter_(1, opposite, True) & (entries < ON_A_FACE)
        hypothesis_6 = ((gains > self.least_coordinate) | exempt).scatter_(1, xi, True).all(1)
        accepted = (share >= self.least_coordinate) & hypothesis_6 & ~self.fixed[vertex, columns]
        tau = durations / share
        reached = (gains * values[vertices]).sum(1) / share + values[vertex]
        # The discount is integrated exactly, as in the scheme.
        targets = (
            torch.exp(math.log(self.gamma) * tau) * reached
            + discounted_time(tau, self.gamma) * rewards / durations
        )
        self._blend(vertex[accepted], columns[accepted], targets[accepted], share[accepted], self.step_size)

    def _end(self, last: Segments) -> None:
        """Rule (5), for the action taken. Inside the box, "outside" can only mean ahead of the trajectory."""
        mesh = self.mesh
        arrivals = mesh.domain.confine_(last.starts + last.moves)
        vertices, weights, changes = mesh.simplex_along(arrivals, last.moves)
        outside = torch.where(left_the_box(mesh, last)[:, None], weights > ON_A_FACE, changes >= 0)
        offsets = mesh.domain.displacement(arrivals[:, None], mesh.states(vertices)) / mesh.widths
        nearest = offsets.square().sum(2).where(outside, math.inf).argmin(1, keepdim=True)
        vertex = vertices.gather(1, nearest)[:, 0]
        # The prize is reached a step after its start, which may itself be that vertex.
        last = last._replace(prizes=last.prizes * self.gamma ** (last.durations * ~last.moves.any(1)))
        # A state that began inside the terminal set speaks only for a vertex that nothing else has reached.
        wanted = (last.durations > 0) | ~self.updated[vertex].any(1)
        vertex, columns, prizes = vertex[wanted], last.columns[wanted], last.prizes[wanted]
        self._blend(vertex, columns, prizes, torch.ones_like(prizes), 1.0)
        moved = last.durations[wanted] > 0
        self.fixed[vertex[moved], columns[moved]] = True

    def _blend(
        self, vertices: Tensor, columns: Tensor, targets: Tensor, weights: Tensor, step_size: float
    ) -> None:
        """Rule (7). Updates of one pair merge by their weighted mean: a maximum is biased and a sum diverges."""
        sums = self.q.new_zeros(*self.q.shape, 2)
        sums.index_put_((vertices, columns), torch.stack([weights, weights * targets], 1), accumulate=True)
        touched, means = sums[..., 0] > 0, sums[..., 1] / sums[..., 0]
        self.q = torch.lerp(self.q, means, step_size).where(self.updated, means).where(touched, self.q)
        self.updated |= touched

    def refined(self, mesh: KuhnMesh) -> "DirectValues":
        finer = DirectValues(mesh, self.q.shape[1], self.gamma, self.step_size, self.least_coordinate)
        states = mesh.states()
        known, totals = (self.mesh.interpolate(field, states) for field in (self.updated.double(), self.q))
        finer.updated = known > LEAST_WEIGHT
        finer.q = (totals / known).where(finer.updated, 0)
        return finer
