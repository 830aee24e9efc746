"""Scattered points: exact nearest neighbours, and averages over them."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.geometry.reading import Reading
from torchrl_fe.kernels.averaging import Averaging
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.tracing import current_tracer


@dataclass(frozen=True)
class Neighbours:
    """Exact k nearest neighbours among `points` `[n, d]`, separately in each of their groups 0 .. m - 1."""

    points: Tensor
    groups: Tensor | None
    metric: Metric
    backend: str = "auto"

    def members(self) -> list[Tensor]:
        """The rows of each group."""
        if self.groups is None:
            return [torch.arange(len(self.points), device=self.points.device)]
        return [(self.groups == group).nonzero()[:, 0] for group in range(int(self.groups.max()) + 1)]

    @cached_property
    def index(self) -> Any:
        """The backend's search structure."""
        wrapped = self.metric.wrap(self.points).contiguous()
        backend = kernels.select(self.backend, self.points.device, outlives_a_trace=True)
        return backend.Index(wrapped, self.members(), self.metric)

    def search(self, queries: Tensor, k: int, ordered: bool = False) -> tuple[Tensor, Tensor]:
        """Rows (int32) and separations, both `[B, m, k]`, nearest first.

        A group with fewer than k points is padded with row -1 at infinity. `ordered` promises that the
        queries come in `spatial_order`, which only affects speed.
        """
        queries = self.metric.wrap(queries.to(torch.promote_types(queries.dtype, self.points.dtype)))
        tracer = current_tracer.get()
        if tracer is None:
            return self.index.search(queries.contiguous(), k, ordered)
        return tracer.kept_whole(
            Search(self, k, (self.points.data_ptr(), len(self.points))),
            lambda own: self.index.search(own, k, ordered),
            queries.contiguous(),
        )


@dataclass(frozen=True)
class Search:
    """`Neighbours.search` of wrapped queries, as an export knows it. Those among the same points are equal."""

    among: Neighbours = dataclasses.field(compare=False)
    count: int
    points: tuple[int, int]  # their address and their number


@dataclass(frozen=True)
class NeighbourAverage:
    """A weighted average over the nearest points of each group. With one group it is a geometry."""

    neighbours: Neighbours
    averaging: Averaging

    @property
    def points(self) -> Tensor:
        return self.neighbours.points

    @property
    def metric(self) -> Metric:
        return self.neighbours.metric

    def changed(self, **settings: Any) -> "NeighbourAverage":
        """The same points and search structure, averaged in another way."""
        return dataclasses.replace(self, averaging=self.averaging._replace(**settings))

    def search(self, queries: Tensor, ordered: bool = False) -> tuple[Tensor, Tensor]:
        return self.neighbours.search(queries, self.averaging.neighbours, ordered)

    def weigh(self, found: Tensor, separations: Tensor) -> tuple[Tensor, Tensor]:
        """The weights `[B, m, k]` and costs `[B, m]` of a search. Its padding becomes row 0."""
        backend = kernels.select(self.neighbours.backend, found.device)
        return backend.weigh(found, separations, self.metric, self.averaging)

    def read(self, points: Tensor, corner_weights: Tensor | None = None) -> Reading:
        found, separations = self.search(points)
        weights, costs = self.weigh(found, separations)
        return Reading(found[:, 0], weights[:, 0], costs[:, 0])

    def with_spacing_of(self, queries: Tensor, ordered: bool = False) -> "NeighbourAverage":
        """Measure the mean distance to a neighbour. Unsupported groups are left out, or one would inflate it."""
        plain_mean = self.changed(uniform=True, penalty=1.0, spacing=1.0)
        means = plain_mean.weigh(*self.search(queries, ordered))[1]
        return self.changed(spacing=float(means[means.isfinite()].mean()) or 1.0)
