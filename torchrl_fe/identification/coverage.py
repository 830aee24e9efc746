"""Which steps a log shows something like. Beyond those, a model of it only guesses."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.study import Study

_PROBES = 512
_NEAREST = 8
_FAR = 2.0  # times the distance within which 99% of the logged states have their neighbours
# Times the leverage of nearly all logged steps. Only an exact fit to free actions can be trusted far beyond them.
_UNUSUAL = 3.0
_UNUSUAL_IF_EXACT = 30.0


class Coverage:
    """A step is outside the log if it arrives far from every logged one, or has a high leverage in the regression.

    The leverage shows where a controller tied its action to the state, so that the effect of any other is unknown. A
    controller may also have kept its range for a reason, so under one that range is an edge too.

    Args:
        design: the quadratic features of the study's sample.
    """

    def __init__(self, study: Study, arrivals: Neighbours, design: Tensor, is_exact: bool) -> None:
        points = arrivals.points
        probes = points[some_of(torch.ones_like(points[:, 0], dtype=torch.bool), _PROBES)]
        separations = arrivals.search(probes, min(_NEAREST + 1, len(points)))[1][:, 0, -1]
        self._reach = _FAR**2 * float(separations.quantile(0.99))
        spectrum, directions = torch.linalg.eigh(design.T @ design / len(design))
        whitening = directions / (spectrum.clamp(min=0) + 1e-5).sqrt()
        usual = (design @ whitening).square().sum(1).quantile(0.999)
        is_steered = study.feedback is not None and study.feedback.is_strong
        allowance = _UNUSUAL_IF_EXACT if is_exact and not is_steered else _UNUSUAL
        self._whitening = whitening / (allowance * usual).sqrt()
        self._range = None
        if is_steered:
            data = study.data
            low, high = torch.cat([data.states, data.next_states[~data.terminated]]).double().aminmax(dim=0)
            metric = arrivals.metric
            pairs = zip(metric.weights, metric.periods, strict=True)
            is_free = low.new_tensor([not weight or math.isfinite(period) for weight, period in pairs]) > 0
            slack = (1e-3 * (high - low)).masked_fill(is_free, math.inf)
            self._range = (low - slack, high + slack)

    @property
    def size(self) -> int:
        """How many features it reads."""
        return len(self._whitening)

    def excludes(self, design: Tensor, arrivals: Tensor, separations: Tensor) -> Tensor:
        """`separations` are those of `arrivals` from the nearest logged one."""
        leverage = (design[:, : self.size] @ self._whitening).square().sum(1)
        outside = (separations > self._reach) | (leverage > 1)
        return outside if self._range is None else outside | (arrivals.clamp(*self._range) != arrivals).any(1)
