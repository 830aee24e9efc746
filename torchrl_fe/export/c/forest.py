"""Trees of boxes over the points of each group, as `pieces/neighbours.c` walks them."""

import math
from typing import NamedTuple

import numpy as np

FAN = 8
LEAF = 16


class Forest(NamedTuple):
    """Node g is the root of group g. All trees have as many levels."""

    rows: np.ndarray  # [leaves, LEAF]: the point in each lane, or -1
    boxes: np.ndarray  # [nodes, d, 2, FAN]
    children: np.ndarray  # [nodes, 2]: the first node or leaf, and how many
    levels: int


def build_forest(points: np.ndarray, weights: np.ndarray, groups: list[np.ndarray]) -> Forest:
    """From `points` `[n, d]`, the weight of each axis, and the rows of each group."""
    levels = 1
    while LEAF * FAN**levels < max(map(len, groups)):
        levels += 1
    scaled = points * weights
    ordered = [_in_tree_order(scaled, rows) for rows in groups]
    boxes = []
    children: list[tuple[int, int]] = []
    nodes = ordered
    for level in range(levels):
        size = LEAF * FAN ** (levels - 1 - level)
        first = len(children) + len(nodes) if level < levels - 1 else 0
        below: list[np.ndarray] = []
        for rows in nodes:
            starts = np.arange(0, len(rows), size)
            corners = np.stack([end.reduceat(points[rows], starts) for end in (np.minimum, np.maximum)])
            boxes.append(corners[:, np.arange(FAN).clip(max=len(starts) - 1)].transpose(2, 0, 1))
            children.append((first + len(below), len(starts)))
            below += [rows[start : start + size] for start in starts]
        nodes = below
    lanes = np.full((len(nodes), LEAF), -1)
    for leaf, rows in zip(lanes, nodes, strict=True):
        leaf[: len(rows)] = rows
    return Forest(lanes, np.stack(boxes), np.array(children), levels)


def _in_tree_order(scaled: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Split along the axis of most spread, so that each aligned run of 2^j leaves is one cell."""
    if len(rows) <= LEAF:
        return rows
    left = LEAF << math.ceil(math.log2(len(rows) / LEAF)) - 1
    own = scaled[rows]
    rows = rows[np.argpartition(own[:, own.var(0).argmax()], left)]
    return np.concatenate([_in_tree_order(scaled, rows[:left]), _in_tree_order(scaled, rows[left:])])
