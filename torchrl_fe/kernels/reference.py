"""The plain statement of each kernel, in torch. It runs anywhere; tuned kernels are tested against it."""

import math

import torch
from torch import Tensor

from torchrl_fe.kernels.averaging import FARTHEST, SOFTENING, Averaging, Trend
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.kernels.rows import (
    KEPT_FALL,
    LEAST_WEIGHT,
    MOVE_BITS,
    SLIGHT_WEIGHT,
    FlatRows,
    Grid,
    code_unit,
)

_PAIRS_PER_CHUNK = 1 << 22


class Index:
    """Exact nearest neighbours within each group of sites, by comparing all pairs in bounded chunks."""

    def __init__(self, sites: Tensor, members: list[Tensor], metric: Metric) -> None:
        self.groups = [(rows, sites[rows]) for rows in members]
        self.metric = metric

    def search(self, queries: Tensor, k: int, ordered: bool) -> tuple[Tensor, Tensor]:
        shape = (len(queries), len(self.groups), k)
        found = torch.full(shape, -1, dtype=torch.int32, device=queries.device)
        separations = queries.new_full(shape, math.inf)
        for group, (rows, sites) in enumerate(self.groups):
            count = min(k, len(rows))
            size = max(1, _PAIRS_PER_CHUNK // len(rows))
            for start in range(0, len(queries), size):
                chunk = slice(start, start + size)
                shortlist = _shortlist(queries[chunk], sites, count, self.metric)
                exact = self.metric.separation(queries[chunk, None], sites[shortlist])
                # FlatRows ascend along the shortlist, and both calls keep the first of equals.
                best = exact.argmin(1, keepdim=True) if count == 1 else exact.argsort(stable=True)[:, :count]
                found[chunk, group, :count] = rows[shortlist.expand_as(exact).gather(1, best)].int()
                separations[chunk, group, :count] = exact.gather(1, best)
        return found, separations


def _shortlist(queries: Tensor, sites: Tensor, k: int, metric: Metric) -> Tensor:
    """Ascending site numbers that include the k nearest to each query, however `cdist` rounds."""
    if metric.wraps:
        return torch.arange(len(sites), device=sites.device)[None]
    weights = sites.new_tensor(metric.weights, dtype=torch.float64)
    origin = sites[0].double()
    near = (queries - origin) * weights
    far = (sites - origin) * weights
    rough = torch.cdist(near, far, p=metric.norm)
    kth = rough.amin(1) if k == 1 else rough.topk(k, largest=False).values[:, -1]
    # The matrix product in cdist loses half the digits; the rule itself rounds, underflows and overflows.
    floats = torch.finfo(queries.dtype)
    terms = 4 * (sites.shape[1] + 4)
    size = near.abs().amax(1) + far.abs().max()
    limit = kth * (1 + terms * floats.eps) + terms * (2**-26 * size + floats.tiny**0.5)
    limit = limit.where(limit < floats.max**0.5, math.inf)
    width = len(sites) - int((rough > limit[:, None]).sum(1).min())
    return rough.topk(width, largest=False, sorted=False).indices.sort().values


def spatial_order(points: Tensor, metric: Metric) -> Tensor:
    """The reference gains nothing from locality."""
    return torch.arange(len(points), device=points.device)


def _cells_of(grid: Grid, points: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each point's cell, whether that ends at a seam, its falling fractions and their axes. All are `[B, d]`."""
    (low, density), (cells, vertices, _) = grid
    wraps = cells == vertices
    position = (points - low) * density
    position = (position - cells * (position / cells).floor()).where(wraps, position)
    position = position.clamp(min=0).minimum(cells)
    cell = position.long().clamp(torch.zeros_like(cells), cells - 1)
    # The simplex is the one that takes the axes in order of falling fraction.
    return cell, (cell == cells - 1) & wraps, *(position - cell).sort(descending=True, stable=True)


def locate(grid: Grid, points: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The first corner `[B]` and the codes `[B, d]` of each point's simplex.

    Periodic axes wrap, and on the others a point outside the box counts as the nearest one inside.
    """
    cell, is_at_a_seam, fractions, axes = _cells_of(grid, points)
    moves = axes + cell.shape[1] * is_at_a_seam.gather(1, axes)
    codes = (fractions * code_unit(dtype) + 0.5).long() << MOVE_BITS | moves
    return (cell * grid.counts[2]).sum(1).int(), codes.to(dtype)


def corners_of_points(
    grid: Grid, points: Tensor, moves: Tensor, unit: int | None = None
) -> tuple[Tensor, Tensor]:
    """`corners` of `locate`, without the codes between them, which would double a traced graph.

    With the `unit` of some codes, the coordinates are rounded as those would round them.
    """
    cell, is_at_a_seam, fractions, axes = _cells_of(grid, points)
    fractions = fractions if unit is None else (fractions * unit + 0.5).floor() * (1 / unit)
    strides, over_seams = moves.chunk(2)
    first = (cell * strides).sum(1, keepdim=True)
    vertices = torch.cat([first, over_seams.where(is_at_a_seam, strides).gather(1, axes)], 1).cumsum(1)
    pad = torch.nn.functional.pad
    return vertices, pad(fractions, (1, 0), value=1) - pad(fractions, (0, 1))


def corners(first: Tensor, codes: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
    """The vertices and barycentric coordinates, both `[..., d + 1]`, of located points."""
    steps = moves.take((codes & (1 << MOVE_BITS) - 1).long())
    vertices = torch.cat([first[..., None], steps], -1).cumsum(-1)
    unit = code_unit(codes.dtype)
    fractions = torch.nn.functional.pad(codes >> MOVE_BITS, (1, 1))
    fractions[..., 0] = unit
    return vertices, fractions.diff().double().div_(-unit)


def curved(first: Tensor, codes: Tensor, moves: Tensor, field: Tensor) -> Tensor:
    """The sum of w_j (V_j + G_j . (p - x_j) / 2) over the corners of each located point p, kept within their range.

    `field` `[vertices, 1 + d]` holds V, and its slopes G for each cell.
    """
    vertices, weights = corners(first, codes, moves)
    dimension = codes.shape[1]
    axes = (codes & (1 << MOVE_BITS) - 1).long() % dimension
    fractions = (codes >> MOVE_BITS).double() / code_unit(codes.dtype)
    offsets = fractions[:, None] - fractions.new_ones(dimension + 1, dimension).tril(-1)
    values = field[vertices, 0]
    rises = (field[vertices[..., None], 1 + axes[:, None]] * offsets).sum(2)
    most = values.amax(1)
    most = most + KEPT_FALL * (weights * (weights < SLIGHT_WEIGHT) * (values - most[:, None])).sum(1)
    return (weights * (values + rises / 2)).sum(1).minimum(most).maximum(values.amin(1))


def accumulate(
    first: Tensor, codes: Tensor, moves: Tensor, columns: Tensor, amounts: Tensor, sums: Tensor
) -> None:
    """Share `amounts` `[F, B]` among the corners of located points, into `sums` `[vertices, columns, F]`."""
    vertices, weights = corners(first, codes, moves)
    shares = weights.where(weights > LEAST_WEIGHT, 0)[..., None] * amounts.T[:, None]
    # On CUDA this sorts before it adds, so unlike `index_add_` it repeats to the bit.
    sums.index_put_((vertices, columns[:, None]), shares, accumulate=True)


def q_values(rows: FlatRows, values: Tensor) -> Tensor:
    """Q `[N, choices]`, as `FlatRows` defines it."""
    if rows.codes is None or rows.moves is None:
        entries = values[rows.nodes]
    else:
        vertices, weights = corners(rows.nodes, rows.codes, rows.moves)
        entries = (weights * values[vertices]).sum(-1)
    return rows.rewards + (rows.weights * entries).sum(-1)


def backup(rows: FlatRows, values: Tensor, out: Tensor) -> None:
    """out = the largest Q of each node."""
    size = max(1, _PAIRS_PER_CHUNK // (8 * rows.rewards.shape[1]))
    for start in range(0, len(out), size):
        chunk = slice(start, start + size)
        out[chunk] = q_values(rows.part(chunk), values).amax(1)


def weigh(found: Tensor, separations: Tensor, metric: Metric, averaging: Averaging) -> tuple[Tensor, Tensor]:
    """From a search `[B, m, k]`: weights that add up to 1, and each action's cost `[B, m]` for its distance.

    An infinite cost rules the action out. Padding gets no weight, and becomes row 0 in `found`.
    """
    present = found >= 0
    distances = metric.distance(separations).clamp_(max=FARTHEST).mul_(present)
    exact = (distances == 0) & present
    weights = present.double()
    if not averaging.uniform:
        # A state logged under every action needs nothing from its neighbours: tabular logs stay exact.
        inverse = weights / (distances + SOFTENING * averaging.spacing)
        weights = torch.where(exact[..., :1].all(1, keepdim=True), exact, inverse)
    weights /= weights.sum(-1, keepdim=True)
    costs = (weights * distances).sum(-1) * (averaging.penalty / averaging.spacing)
    found.clamp_(min=0)
    if averaging.support == math.inf:
        return weights, costs
    counts = present.sum(-1)
    means = distances.sum(-1) / counts
    # A rare action has few neighbours, so it must not set the standard and rule out the others.
    standard = means.where(counts == counts.amax(-1, keepdim=True), math.inf).amin(-1, keepdim=True)
    return weights, costs.masked_fill_((means > averaging.support * standard) & ~exact[..., 0], math.inf)


def displace(
    states: Tensor, features: Tensor, trend: Trend, found: Tensor, weights: Tensor, outcomes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean reward and discount `[B, m]`, and where each pair arrives `[B * m, d]`.

    `outcomes` holds each site's reward, its discount, and its move less the trend times that discount.
    """
    means = (weights[..., None] * outcomes[found]).sum(2)
    moves = means[..., 2:] / means[..., 1:2].clamp(min=1e-300) + trend.moves(features).view(
        means[..., 2:].shape
    )
    return means[..., 0], means[..., 1], (states[:, None] + moves).flatten(0, 1)
