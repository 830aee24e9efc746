"""A log's reward as a function of the step. A planner seeks out its errors, so it gets more care than the motion."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.features import Features
from torchrl_fe.identification.regression import fit_ensemble, fit_nested
from torchrl_fe.identification.structure import WAVES
from torchrl_fe.identification.study import Study
from torchrl_fe.support.least_squares import size_of

_KNOTS = 16  # on each variable, at its quantiles, where a controller keeps it
_MOST_VARIABLES = 12
_ROWS_PER_FEATURE = 8
_ABOUT_AS_WELL = 1.1
_LEAST_VARIANCE = 1e-4
_NEAR = 0.2  # of their mean deviation
_EXACT = 1e-4  # of the rewards' spread

Design = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # so many features of states, actions and arrivals


class _Form(NamedTuple):
    design: Design
    sizes: list[int]
    is_a_formula: bool = False
    is_a_distance: bool = False  # whether it gives the square of the shortfall from the best reward


class FittedReward:
    """The first of these that does about as well as any: a quadratic, its root, or curves with broken lines."""

    def __init__(self, study: Study, seed: int) -> None:
        data = study.data
        rows = study.sample[study.sequences.positions[study.sample].argsort()]  # in order of time
        steps = data.states[rows].double(), data.actions[rows], data.next_states[rows].double()
        rewards = data.rewards[rows, None].double()
        held_out = study.held_out[rows]
        self.best = float(data.rewards[~data.terminated].max())
        shortfalls = self.best - rewards
        least_error = torch.inf
        for form in _forms(study, *steps):
            design = form.design(*steps, form.sizes[-1])
            # The root's error is that of its square, divided by the root.
            target = shortfalls.square() if form.is_a_distance else shortfalls
            trust = (
                size_of(shortfalls) / (shortfalls + size_of(shortfalls) / 4) if form.is_a_distance else 1.0
            )
            fit = fit_nested(design, target, form.sizes, held_out, trust=trust)
            error = float((_shortfalls(form, design @ fit.weights) - shortfalls)[held_out].abs().mean())
            if _ABOUT_AS_WELL * error < least_error:
                least_error = error
                self._form, self._size = form, fit.sizes[0]
                shares = fit.shares if form.is_a_distance or error <= _EXACT * rewards.std() else 1.0
                self._weights = fit_ensemble(design[:, : self._size] * shares, (target * shares)[:, 0], seed)
            if least_error <= _EXACT * rewards.std():
                break
        usual = float((rewards - rewards.mean()).abs().mean())
        self.holds_beyond_the_log = self._form.is_a_formula and least_error <= _NEAR * usual + 1e-9 * abs(
            self.best
        )
        self.ceiling = torch.inf if self.holds_beyond_the_log else float(data.rewards.max())

    def of_every_member(self, states: Tensor, actions: Tensor, arrivals: Tensor) -> Tensor:
        """`[B, members]`, from observations."""
        design = self._form.design(states, actions, arrivals, self._size)
        shortfalls = _shortfalls(self._form, design @ self._weights.T)
        return self.best - (shortfalls if self.holds_beyond_the_log else shortfalls.clamp(min=0))


def _shortfalls(form: _Form, predicted: Tensor) -> Tensor:
    return predicted.clamp(min=0).sqrt() if form.is_a_distance else predicted


def _forms(study: Study, states: Tensor, actions: Tensor, arrivals: Tensor) -> Iterator[_Form]:
    features = Features(states, study.shapes, study.axes.metric, WAVES, study.relevance.matters.double())
    move_sizes = size_of(features.standardised(arrivals) - features.standardised(states))
    present = features.sizes[0]
    count = present + len(move_sizes)
    second, first = torch.tril_indices(count, count, device=states.device)

    def inputs(x: Tensor, u: Tensor, y: Tensor, with_moves: bool) -> Tensor:
        own = features(x, u, present)
        if not with_moves:
            return own
        return torch.cat([own, (features.standardised(y) - own[:, : len(move_sizes)]) / move_sizes], 1)

    # The square of a small error between two large signals would be lost in the ridge, so they are whitened.
    logged = inputs(states, actions, arrivals, True)
    moments = logged.T @ logged / len(logged) + _LEAST_VARIANCE * torch.eye(count, device=states.device)
    whitening = torch.linalg.cholesky(moments).inverse()

    def quadratic(x: Tensor, u: Tensor, y: Tensor, size: int) -> Tensor:
        own = inputs(x, u, y, size > present * (present + 1) // 2)
        own = whitening[: own.shape[1], : own.shape[1]] @ own.T
        return (own.index_select(0, first[:size]) * own.index_select(0, second[:size])).T

    sizes = [each * (each + 1) // 2 for each in (present, count)]
    sizes = [
        size for size in sizes if size * _ROWS_PER_FEATURE <= len(states) and present <= 2 * _MOST_VARIABLES
    ]
    yield _Form(lambda x, u, y, size: features(x, u, size), features.sizes[:1], True)
    for size, is_a_distance in itertools.product(sizes, (False, True)):
        yield _Form(quadratic, [size], True, is_a_distance)
    yield _Form(lambda x, u, y, size: features(x, u, size), features.sizes)
    yield _with_kinks(features, states, actions, arrivals)


def _with_kinks(features: Features, *steps: Tensor) -> _Form:
    """A quadratic, and a broken line in each variable."""

    def inputs(x: Tensor, u: Tensor, y: Tensor) -> Tensor:
        """The arrival comes first, since that alone is often enough."""
        parts = (y, x, u.reshape(len(u), -1).double())
        return torch.cat([part[:, :_MOST_VARIABLES] for part in parts], 1)

    logged = inputs(*steps)
    count = min(_KNOTS, len(logged) // (_ROWS_PER_FEATURE * logged.shape[1]))
    shares = torch.linspace(0, 1, count + 2, dtype=torch.float64, device=logged.device)[:-1]
    knots = logged.quantile(shares, dim=0).T
    high = logged.amax(0)
    scale = logged.std(0).reciprocal().nan_to_num(posinf=0)[:, None]
    smooth = features.quadratic_size

    def design(x: Tensor, u: Tensor, y: Tensor, size: int) -> Tensor:
        hinges = ((inputs(x, u, y).minimum(high)[..., None] - knots).relu_() * scale).flatten(1)
        return torch.cat([features(x, u, smooth), hinges[:, : size - smooth]], 1)

    return _Form(design, [smooth + knots[: steps[0].shape[1]].numel(), smooth + knots.numel()])
