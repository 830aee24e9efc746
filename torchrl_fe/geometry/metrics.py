"""Voronoi cells (Fonteneau and Ernst 2010, equations 15-17): the metric that draws them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.checks import per_axis
from torchrl_fe.support.options import as_count, as_number, require_choice


def choose_metric(states: Tensor, scale: Any, periods: Any, norm: Any) -> Metric:
    """The metric that `fit_vrl` documents, from its options."""
    norm = math.inf if norm == "inf" else norm
    require_choice("norm", norm, (1, 2, math.inf))
    dimension = states.shape[1]
    unscaled = Metric((1.0,) * dimension, as_periods(periods, dimension), float(norm))
    if isinstance(scale, str):
        require_choice("scale", scale, ("learned", "std"))
        scales = _spreads(states, unscaled)
    else:
        scales = per_axis("scale", scale, dimension)
        if not (scales > 0).all():
            raise ValueError(f"scale must be positive on every axis, got {scales.tolist()}")
    return Metric(tuple((1 / scales).tolist()), unscaled.periods, unscaled.norm)


def as_periods(periods: Any, dimension: int) -> tuple[float, ...]:
    """The period of each axis, which is infinite where it does not wrap."""
    if periods is None:
        periods = {}
    if isinstance(periods, Mapping):
        periods = {
            int(axis) if str(axis).isdecimal() else axis: p for axis, p in periods.items()
        }  # from TOML
        if any(as_count("an axis in periods", axis, least=0) >= dimension for axis in periods):
            raise ValueError(f"periods names the axes {list(periods)}, but they go from 0 to {dimension - 1}")
        periods = [periods.get(axis) for axis in range(dimension)]
    if not hasattr(periods, "__len__") or len(periods) != dimension:
        raise ValueError(
            f"periods needs {dimension} entries, None where an axis does not wrap; got {periods}"
        )
    return tuple(math.inf if p is None else as_number("each period", p, ends="(]") for p in periods)


def circular_mean(values: Tensor, period: float) -> Tensor:
    """Of `[n]` values on a circle. It lies within half a period of 0."""
    angles = values * (math.tau / period)
    return torch.atan2(angles.sin().sum(), angles.cos().sum()) * (period / math.tau)


def _spreads(states: Tensor, metric: Metric) -> Tensor:
    """Standard deviations. A constant axis tells no states apart, so it gets an infinite one."""
    rounding = 4 * torch.finfo(states.dtype).eps
    states = states.double()
    offsets = states - states[0]
    for axis, period in enumerate(metric.periods):
        if math.isfinite(period):  # measure from the circular mean, or the seam would inflate the spread
            offsets[:, axis] -= circular_mean(offsets[:, axis], period)
    spreads = metric.wrap(offsets).std(0, correction=0)
    # Differences that are only rounding must not be blown up to the size of the real axes.
    return spreads.where(spreads > rounding * states[0].abs(), math.inf).cpu()
