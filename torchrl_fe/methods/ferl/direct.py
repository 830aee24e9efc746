"""Direct learning: Q-values that each batch of segments updates at once, with no table."""

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.kernels.rows import LEAST_WEIGHT
from torchrl_fe.models.flow_statistics import FlowStatistics
from torchrl_fe.models.learned_crossing import cross_simplex
from torchrl_fe.models.segments import Segments


class DirectValues:
    """Q-values on a mesh.

    Attributes:
        q: `[N, m]`.
        updated: which pairs ever were.
        fixed: which pairs rule (5) has set for good.
    """

    def __init__(self, mesh: KuhnMesh, actions: int) -> None:
        self.mesh = mesh
        self.q = mesh.widths.new_zeros(mesh.size, actions)
        self.updated = torch.zeros_like(self.q, dtype=torch.bool)
        self.fixed = torch.zeros_like(self.updated)

    def filled(self, unvisited_value: Tensor) -> Tensor:
        return self.q.where(self.updated, unvisited_value)

    def blend(
        self, vertices: Tensor, columns: Tensor, targets: Tensor, weights: Tensor, step_size: float
    ) -> None:
        """Move pairs a `step_size` of the way to their targets.

        Updates of one pair merge by their weighted mean: a maximum is biased and a sum diverges.
        """
        sums = self.q.new_zeros(*self.q.shape, 2)
        sums.index_put_((vertices, columns), torch.stack([weights, weights * targets], 1), accumulate=True)
        touched = sums[..., 0] > 0
        means = sums[..., 1] / sums[..., 0]
        self.q = torch.lerp(self.q, means, step_size).where(self.updated, means).where(touched, self.q)
        self.updated |= touched

    def refined(self, mesh: KuhnMesh) -> "DirectValues":
        finer = DirectValues(mesh, self.q.shape[1])
        states = mesh.states()
        known = self.mesh.interpolate(self.updated.double(), states)
        finer.updated = known > LEAST_WEIGHT
        finer.q = (self.mesh.interpolate(self.q, states) / known).where(finer.updated, 0)
        finer.fixed = self.mesh.interpolate(self.fixed.double(), states) > 1 - LEAST_WEIGHT
        return finer


def apply_general_rule(
    direct: DirectValues, segments: Segments, statistics: FlowStatistics, step_size: float
) -> None:
    """Back up every corner of the simplex at each midpoint, along that segment's own velocity."""
    endings = statistics.endings()
    values = direct.filled(statistics.lowest_return()).amax(1)
    segments = segments.where(segments.durations > 0)
    corners, weights = direct.mesh.corners(segments.middles)
    row, corner = (weights > LEAST_WEIGHT).nonzero().T
    vertices = corners[row, corner]
    columns = segments.columns[row]
    durations = segments.durations[row]
    reward_rates = segments.rewards[row] / durations
    velocities = segments.moves[row] / durations[:, None]
    targets = cross_simplex(statistics, endings, vertices, columns, reward_rates, velocities).q_values(values)
    direct.blend(vertices, columns, targets, weights[row, corner] * durations, step_size)
    # Pairs where only ends were seen get no segment of their own.
    only_ends = (statistics.times == 0) & statistics.visited(endings)
    direct.q = direct.q.where(~only_ends, endings.exit_rewards.where(endings.exits, endings.terminal_rewards))
    direct.updated |= only_ends
