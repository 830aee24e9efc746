"""Nests of nodes: tuples, records and arrays of objects, with None for what is absent."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from torchrl_fe.graph.nodes import Graph, Node, Operand

Tree = TypeVar("Tree")
Vector = Any  # a NumPy array of nodes, on which arithmetic works entry by entry


def vector(entries: Iterable[Operand], shape: tuple[int, ...] | None = None) -> Vector:
    """An array of those entries. With an empty shape it is the one entry itself."""
    array = np.fromiter(entries, object)
    return array if shape is None else array.reshape(shape)[()]


def leaves(tree: Any) -> list[Any]:
    """The entries of a nest, in order."""
    if isinstance(tree, np.ndarray):
        return list(tree.flat)
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def map_parts(change: Callable[[Any], Any], tree: Any) -> Any:
    """The same nest of tuples, with each array or lone entry changed."""
    if not isinstance(tree, tuple | list):
        return None if tree is None else change(tree)
    branches = [map_parts(change, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)


def with_leaves(tree: Tree, entries: Iterable[Any]) -> Tree:
    """The same nest, with other entries."""
    remaining = iter(entries)
    return map_parts(lambda part: vector([next(remaining) for _ in leaves(part)], shape_of(part)), tree)


def shape_of(part: Any) -> tuple[int, ...]:
    """That of an array, or the empty one of a lone entry."""
    return part.shape if isinstance(part, np.ndarray) else ()


def graph_of(tree: Any) -> Graph:
    """The graph of the first node in a nest."""
    return next(leaf.graph for leaf in leaves(tree) if isinstance(leaf, Node))


def where(condition: Node, chosen: Any, otherwise: Any) -> Any:
    """One of two nests of the same form. Either may hold numbers in place of nodes."""
    pairs = zip(leaves(chosen), leaves(otherwise), strict=True)
    return with_leaves(chosen, [condition.graph.operand(one).where(condition, other) for one, other in pairs])


def entry_of(listed: Tensor, number: Node) -> Any:
    """Of a tensor `[n]` or `[n, c]`, as reals."""
    table = number.graph.table(listed.double().contiguous())
    width = listed[0].numel()
    return vector((table[number * width + place] for place in range(width)), tuple(listed.shape[1:]))


def all_finite(tree: Any) -> Node:
    """Whether no entry is NaN or infinite."""
    total: Operand = 0.0
    for leaf in leaves(tree):
        total = leaf.fma(0.0, total)
    return total == 0
