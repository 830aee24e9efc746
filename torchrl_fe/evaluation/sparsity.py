"""Cell radii and sparsity: Definitions 4.2 and 4.3 of Fonteneau and Ernst (2010)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.metrics import choose_metric
from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.statement.actions import infer_actions
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.memory import require_memory
from torchrl_fe.support.options import as_count
from torchrl_fe.support.threads import yielding_the_cores


@dataclass(frozen=True)
class Sparsity:
    """How thin a log is, and where to sample next."""

    radius_estimates: Tensor  # [n], from below; 0 for a cell that holds no probe
    estimate: float  # the largest of them
    upper_bound: float  # proven: the sparsity lies between the two
    suggested_states: Tensor  # where new samples would help most, the most useful first
    suggested_actions: Tensor


@ignoring_the_default_device
@yielding_the_cores()
def sparsity(
    data: Transitions,
    domain: Box,
    *,
    norm: float | str = 2,
    scale: Any = 1.0,
    probes: int = 1 << 18,
    suggestions: int = 10,
) -> Sparsity:
    """How far a state of `domain` can be from the nearest transition of an action, on a grid of about `probes`."""
    if not isinstance(domain, Box) or domain.dimension != data.dimension:
        raise ValueError(f"domain must be a fe.Box with the log's {data.dimension} axes, got {domain!r:.80}")
    widths = (domain.high - domain.low).tolist()
    periods = [width if wraps else None for width, wraps in zip(widths, domain.periodic, strict=True)]
    metric = choose_metric(data.states, scale, periods, norm)
    (actions, columns) = infer_actions(data.actions)
    mesh = KuhnMesh(
        domain, max(1, round(as_count("probes", probes) ** (1 / data.dimension)) - 1), data.device
    )
    require_memory(
        mesh.size * (32 * len(actions) + 40 * data.dimension), data.device, "probing", "lower probes"
    )
    points = mesh.states()
    found, separations = (
        field[..., 0] for field in Neighbours(data.states, columns, metric).search(points, 1)
    )
    distances = metric.distance(separations)
    radii = distances.new_zeros(len(data)).scatter_reduce_(
        0, found.flatten().long(), distances.flatten(), "amax"
    )
    # Distance changes no faster than position, and every state is within half a cell of a probe.
    slack = float(metric.distance(metric.separation(mesh.widths / 2, 0 * mesh.widths)))
    wrapped = metric.wrap(points)
    chosen = []
    for _ in range(as_count("suggestions", suggestions)):
        probe, column = divmod(int(distances.argmax()), len(actions))
        chosen.append((probe, column))
        distances[:, column].clamp_(max=metric.distance(metric.separation(wrapped, wrapped[probe])))
    places, picks = (list(field) for field in zip(*chosen, strict=True))
    return Sparsity(radii, float(radii.max()), float(radii.max()) + slack, points[places], actions[picks])
