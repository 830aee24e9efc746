"""Where a log's steps arrive, and which of them ended there. Beyond those, a model of it only guesses."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.simulators import Prediction
from torchrl_fe.identification.study import Study

_MOST_ROWS = 40_000
_PROBES = 512
_NEAREST = 8
_FAR = 2.0  # times the distance within which 99% of the logged states have their neighbours
_BEYOND = 0.25  # of the logged range, that a state may go beyond it
# A controller that spends this share of its time in this outer share of a range may be keeping a limit there.
_PRESSED = 0.2
_EDGE = 0.1
_BEYOND_A_KEPT_LIMIT = 1e-3


class LogCoverage:
    """A step is outside the log beyond its range; and, if the model is curved, far from every logged arrival.

    It ends where the nearest logged arrival did, and pays what that did, since an end often differs from any step.

    Args:
        believed: gives the arrivals of rows that terminated. A log may hold anything as their next state.
    """

    def __init__(
        self, study: Study, believed: Callable[[Tensor], Tensor], is_linear: bool, backend: str
    ) -> None:
        data = study.data
        self._study = study
        metric = study.axes.metric
        weights = study.relevance.matters * study.axes.low.new_tensor(metric.weights)
        metric = dataclasses.replace(metric, weights=tuple(weights.tolist()))
        low, high = torch.cat([data.states, data.next_states[~data.terminated]]).double().aminmax(dim=0)
        edge = _EDGE * (high - low)
        shares = torch.stack([data.states < low + edge, data.states > high - edge]).double().mean(1)
        is_kept = (shares > _PRESSED) & study.is_steered
        slack = torch.where(is_kept, _BEYOND_A_KEPT_LIMIT, _BEYOND) * (high - low)
        slack = slack.masked_fill((weights == 0) | weights.new_tensor(metric.periods).isfinite(), math.inf)
        self._range = (low - slack[0], high + slack[1])
        self._arrivals = self._stops = None
        self._can_end = bool(data.terminated.any())
        if is_linear and not self._can_end:
            return

        count = len(study.coding.levels)
        going_on, taken = (
            each.bincount(minlength=count) for each in (study.columns[~data.terminated], study.columns)
        )
        self._always_ends = (going_on == 0) & (taken > 0)
        stops = self._always_ends[study.columns].nonzero()[:, 0]
        if len(stops):
            groups = study.columns[stops].unique(return_inverse=True)[1]
            self._stops = Neighbours(data.states[stops], groups, metric, backend), data.total_rewards()[stops]
        rows = some_of(~self._always_ends[study.columns], _MOST_ROWS)
        self._ends = data.terminated[rows]
        self._paid = data.total_rewards()[rows]
        points = data.next_states[rows].clone()
        if self._ends.any():
            points[self._ends] = believed(rows[self._ends]).to(points.dtype)
        self._arrivals = Neighbours(points, None, metric, backend)
        probes = points[some_of(torch.ones_like(self._ends), _PROBES)]
        separations = self._arrivals.search(probes, min(_NEAREST + 1, len(points)))[1][:, 0, -1]
        self._reach = _FAR**2 * float(separations.quantile(0.99))

    def judge(self, observations: Tensor, actions: Tensor, arrivals: Tensor, rewards: Tensor) -> Prediction:
        """Of steps between observations."""
        outside = (arrivals.clamp(*self._range) != arrivals).any(1)
        terminated = torch.zeros_like(outside)
        if self._arrivals is None:
            return Prediction(arrivals, rewards, terminated, outside)
        dtype = self._arrivals.points.dtype
        nearest, separations = (field[:, 0, 0] for field in self._arrivals.search(arrivals.to(dtype), 1))
        if self._can_end:
            terminated = self._ends[nearest]
            rewards = self._paid[nearest].where(terminated, rewards)
        if self._stops is not None:
            index, paid = self._stops
            columns = self._study.coding.columns(actions)
            groups = (self._always_ends.cumsum(0) - 1).clamp(min=0)[columns]
            nearest = index.search(observations.to(dtype), 1)[0][..., 0].gather(1, groups[:, None])[:, 0]
            terminated = terminated | self._always_ends[columns]
            rewards = paid[nearest].where(self._always_ends[columns], rewards)
        return Prediction(arrivals, rewards, terminated, outside | (separations > self._reach))
