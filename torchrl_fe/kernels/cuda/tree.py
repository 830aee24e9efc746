"""A balanced k-d tree, built level by level with torch sorts and stored as an implicit heap.

The root is node 1, and node i has the children 2 i and 2 i + 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.kernels.metric import NO_ROW, Metric
from torchrl_fe.support.devices import constant

LEAF = 8  # sites in a leaf, at most
_QUERY_CELL = 256


class Tree(NamedTuple):
    """A binary k-d tree, whose node i has the children 2i and 2i + 1."""

    sites: Tensor  # [leaves, leaf size, d]
    site_rows: Tensor  # [leaves, leaf size]
    boxes: Tensor  # [2 leaves, 2, d]: low and high corner
    box_rows: Tensor  # [2 leaves]: the lowest row in each box, which settles ties without entering it
    cut_axes: Tensor  # [leaves]
    cut_values: Tensor  # [leaves]

    @property
    def height(self) -> int:
        return len(self.sites).bit_length() - 1


def build_tree(sites: Tensor, rows: Tensor, metric: Metric, leaf: int = LEAF) -> Tree:
    """Over `sites`, which the search will know by their `rows`."""
    count, dimension = sites.shape
    height = ((count - 1) // leaf).bit_length()
    leaves = 1 << height
    # Copies of real sites even out the leaves without widening any box.
    places = torch.arange(leaves * -(-count // leaves), device=sites.device)
    sites = sites[places % count]
    rows = rows[places % count].int().masked_fill(places >= count, NO_ROW)
    weights = constant(metric.weights, sites.device, sites.dtype)
    boxes = sites.new_zeros(2 * leaves, 2, dimension)
    box_rows = rows.new_zeros(2 * leaves)
    cut_axes = places.new_zeros(leaves)
    cut_values = sites.new_zeros(leaves)
    for depth in range(height + 1):
        level = slice(1 << depth, 2 << depth)
        sites = sites.view(1 << depth, -1, dimension)
        rows = rows.view(1 << depth, -1)
        low, high = sites.aminmax(dim=1)
        boxes[level, 0] = low
        boxes[level, 1] = high
        box_rows[level] = rows.amin(1)
        if depth < height:
            cut_axes[level] = ((high - low) * weights).argmax(1)
            keys, order = sites.take_along_dim(cut_axes[level, None, None], 2)[..., 0].sort(stable=True)
            cut_values[level] = keys[:, keys.shape[1] // 2 - 1]
            sites = sites.take_along_dim(order[..., None], 1)
            rows = rows.gather(1, order)
    return Tree(sites.contiguous(), rows.contiguous(), boxes, box_rows, cut_axes, cut_values)


def spatial_order(points: Tensor, metric: Metric) -> Tensor:
    """A permutation that brings near points together."""
    numbers = torch.arange(len(points), device=points.device)
    rows = build_tree(points, numbers, metric, _QUERY_CELL).site_rows.flatten()
    return rows[rows != NO_ROW].long()
