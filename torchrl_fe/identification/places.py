"""Which steps of a log are near each other, and whether near ones are missed alike."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.metrics import choose_metric
from torchrl_fe.geometry.neighbours import Neighbours
from torchrl_fe.identification.grouping import are_like_their_neighbours, around_the_held_out
from torchrl_fe.identification.regression import ordinary_size
from torchrl_fe.identification.study import Study
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.support.least_squares import size_of

_APART = 10.0  # standard deviations, between two listed actions
_SHARED = 0.4  # a correlation; the traces that an unlogged load leaves in the state give less
_NEGLIGIBLE = 0.01  # of the spread of an output


class Dependence(NamedTuple):
    """Masks of the outputs whose misses are like their neighbours'."""

    in_mean: Tensor  # so they are the fit's own error
    in_size: Tensor  # or a little in mean


class Places:
    """A place is a state and an action.

    Attributes:
        metric: of the states, in their standard deviations. It ignores the axes that do not matter.
    """

    def __init__(self, study: Study, states: Tensor, matters: Tensor, backend: str) -> None:
        """`states` are those of the study's sample."""
        self._study = study
        self._states = states
        self._backend = backend
        self._dtype = study.data.states.dtype  # of every search, so that one compiled kernel serves them all
        periods = [*study.axes.metric.periods, *[None] * (states.shape[1] - study.data.dimension)]
        metric = choose_metric(states.to(self._dtype), "std", periods, 2)
        self.metric = Metric(tuple((states.new_tensor(metric.weights) * matters).tolist()), metric.periods)

    def of(self, states: Tensor, actions: Tensor) -> Tensor:
        coding = self._study.coding
        codes = (
            _APART * coding.columns(actions)[:, None]
            if coding.is_categorical
            else coding.standardised(actions)
        )
        return torch.cat([states, codes], 1).to(self._dtype)

    def index(self, states: Tensor, actions: Tensor) -> Neighbours:
        """To search with what `of` gives."""
        places = self.of(states, actions)
        added = Metric.euclidean(places.shape[1] - states.shape[1])
        metric = Metric(self.metric.weights + added.weights, self.metric.periods + added.periods)
        return Neighbours(places, None, metric, self._backend)

    def dependence(self, misses: Tensor, outputs: Tensor, least_jumps: Tensor | float = 0.0) -> Dependence:
        """Of the rows of the study's sample."""
        matters = size_of(misses) > _NEGLIGIBLE * outputs.std(0)
        limit = ordinary_size(misses, least_jumps)  # or a few jumps would decide
        misses = misses.clamp(-limit, limit)
        probes = self._study.held_out[self._study.sample]
        around = self._around_the_held_out
        in_size = are_like_their_neighbours(torch.stack([misses, misses.abs()], 2).flatten(1), probes, around)
        in_mean = are_like_their_neighbours(misses, probes, around, _SHARED)
        return Dependence(matters & in_mean, matters & in_size.view(-1, 2).any(1))

    @cached_property
    def _around_the_held_out(self) -> Tensor:
        rows = self._study.sample
        places = self.of(self._states, self._study.data.actions[rows]).double()
        states, codes = places.split([self._states.shape[1], places.shape[1] - self._states.shape[1]], 1)
        weights, periods = (states.new_tensor(each) for each in (self.metric.weights, self.metric.periods))
        wraps = periods.isfinite()
        radii = (weights * periods / math.tau)[wraps]
        angles = (states * math.tau / periods)[:, wraps]
        points = torch.cat(
            [(states * weights)[:, ~wraps], radii * angles.cos(), radii * angles.sin(), codes], 1
        )
        return around_the_held_out(points, self._study.held_out[rows])
