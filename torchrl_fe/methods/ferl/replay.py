"""Replay: a Bellman table from the mean flow in the ledger. In the paper's terms, indirect learning."""

import math

import torch
from torch import Tensor

from torchrl_fe.discounting import discounted_time
from torchrl_fe.equations.schemes import TWO_HOLDS, hold_times
from torchrl_fe.equations.survey import is_steady
from torchrl_fe.kernels.rows import Rows
from torchrl_fe.methods.ferl.ledger import Endings, Ledger
from torchrl_fe.methods.ferl.projection import project
from torchrl_fe.progress import chunks
from torchrl_fe.team import current_team

_PAIRS_PER_CHUNK = {"cpu": 1 << 16}
_PAIRS_PER_DEVICE_CHUNK = 1 << 22


def replay_rows(ledger: Ledger, endings: Endings, unvisited_value: Tensor | float, longer_step: bool) -> Rows:
    """This rank's rows: scheme (3) on the mean flow, or else one longer step through it for each hold."""
    mesh, means, visited = ledger.mesh, ledger.means(), ledger.visited(endings)
    m, flow = visited.shape[1], _LearnedFlow(ledger, endings, means) if longer_step else None
    holds = flow.holds if flow else [(0.0, 0)]
    own_vertices = range(mesh.size)[current_team().share(mesh.size)]
    shape = (len(own_vertices), len(holds), m, mesh.dimension + 1)
    rows = Rows(means.new_empty(shape[:3]), means.new_empty(shape, dtype=torch.int32), means.new_empty(shape))
    size = _PAIRS_PER_CHUNK.get(mesh.device.type, _PAIRS_PER_DEVICE_CHUNK) // m + 1
    for local in chunks("Replaying the flow", len(own_vertices), size):
        part = slice(own_vertices[local].start, own_vertices[local].stop)
        pairs = torch.arange(part.start * m, part.stop * m, device=mesh.device)
        vertices, columns, own, seen = (
            pairs // m,
            pairs % m,
            means[part].flatten(0, 1),
            visited[part].flatten(),
        )
        short = project(mesh, endings, ledger.gamma, vertices, columns, own[:, 0], own[:, 1:])
        short = Rows(short.rewards.where(seen, unvisited_value), short.nodes, short.weights * seen[:, None])
        for number, hold in enumerate(holds):
            filled = flow.follow(vertices, columns, *hold, short) if flow else short
            for field, column in zip(rows[:3], filled[:3], strict=True):
                field[local, number] = column.unflatten(0, (-1, m))
    return Rows(*(field.flatten(1, 2) for field in rows[:3]))


class _LearnedFlow:
    """The mean flow between the vertices. It is trusted where it was mostly seen and nothing ends nearby."""

    def __init__(self, ledger: Ledger, endings: Endings, means: Tensor) -> None:
        self.mesh, self.gamma = ledger.mesh, ledger.gamma
        seen, ends = ledger.times > 0, (endings.hazards > 0) | endings.exits
        self.fields = torch.cat([seen[..., None], ends[..., None], means], 2)
        speeds = (means[seen][:, 1:] / self.mesh.widths).abs()
        # Not the very top, which a bounce or a jump in the log would set.
        speeds = speeds if len(speeds) else speeds.new_zeros(1, self.mesh.dimension)
        top, cells = speeds.kthvalue(math.ceil(0.99 * len(speeds)), 0).values, self.mesh.cells
        steady, pace = is_steady(speeds, top), -math.log(self.gamma)
        times = hold_times(top.cpu() / torch.tensor(cells), steady, cells, pace, TWO_HOLDS)
        self.holds = [(time, max(1, math.ceil(time * float(top.max()) - 1e-6))) for time in times]

    def at(self, points: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Whether the flow is trusted at each point, its reward rate and its velocity."""
        corners, weights = self.mesh.corners(points)
        pairs = corners * self.fields.shape[1] + columns[:, None]
        mixed = torch.nn.functional.embedding_bag(
            pairs, self.fields.flatten(0, 1), per_sample_weights=weights, mode="sum"
        )
        flow = mixed[:, 2:] / mixed[:, :1].clamp(min=1e-9)
        return (mixed[:, 0] > 0.5) & (mixed[:, 1] < 1e-9), flow[:, 0], flow[:, 1:]

    def follow(self, vertices: Tensor, columns: Tensor, dt: float, substeps: int, otherwise: Rows) -> Rows:
        """Midpoint steps of about a cell for as long as the flow is trusted; `otherwise` where it never is."""
        states, step = self.mesh.states(vertices), dt / substeps
        rewards, taken = states.new_zeros(2, len(states))
        running, worth = (
            torch.ones_like(taken, dtype=torch.bool),
            discounted_time(taken.new_tensor(step), self.gamma),
        )
        for number in range(substeps):
            trusted, _, velocities = self.at(states, columns)
            still_trusted, rates, velocities = self.at(torch.add(states, velocities, alpha=step / 2), columns)
            running &= trusted & still_trusted
            states = self.mesh.domain.confine_(
                torch.addcmul(states, velocities, running[:, None], value=step)
            )
            rewards.addcmul_(rates, running * worth, value=self.gamma ** (number * step))
            taken += running
        corners, weights = self.mesh.corners(states)
        moved, decay = taken > 0, self.gamma ** (taken * step)
        return Rows(
            rewards.where(moved, otherwise.rewards),
            corners.int().where(moved[:, None], otherwise.nodes),
            (weights * decay[:, None]).where(moved[:, None], otherwise.weights),
        )
