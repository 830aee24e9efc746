"""What a geometry says of a point: the nodes that it leans on."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Reading(NamedTuple):
    """How to read a value at each of P points. `kernels.rows.FlatRows` describes the compact form."""

    nodes: Tensor  # int32 [P, k]
    weights: Tensor | None = None  # [P, k], adding up to 1; None if k is 1
    costs: Tensor | None = None  # [P], taken off the value, for points far from any node
    codes: Tensor | None = None  # [P, k, d]
    moves: Tensor | None = None


class Interpolation(Protocol):
    """Anything that spreads points over nodes."""

    def read(self, points: Tensor, corner_weights: Tensor | None = None) -> Reading:
        """`corner_weights` take the place of a mesh's barycentric coordinates."""


class NodeNumbers:
    """The geometry of a model that only ever arrives on nodes, and gives their numbers as its points."""


Geometry = Interpolation | NodeNumbers
