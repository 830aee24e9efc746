"""Tells noise in the readings from noise in the system. Taken for the latter, it would send a model wandering."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.features import Features
from torchrl_fe.identification.regression import Fit, ridge
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.study import FEWEST_ROWS, Study

_NOISELESS = 0.01  # of the spread of the moves
_UNSURE = 8.0  # standard errors; a smaller share of real noise may be only the error of these estimates
_ROWS_IN_NOISE = 30_000
_CORRELATION = -0.15  # of one miss with the next; it is -0.5 if all the noise is the sensor's


class Sensors(NamedTuple):
    """Weights that the readings' noise does not bias, and how that noise divides up."""

    weights: Tensor
    noise: Tensor  # [d]: the standard deviation of a reading
    real_share: Tensor  # [d]: the part of a residual that the system itself makes


class _Pairs:
    """Some steps, each with the one before it."""

    def __init__(self, study: Study, features: Features, size: int, rows: Tensor) -> None:
        states = study.data.states
        before = study.sequences.previous[rows]
        self.earlier_states = states[before]
        self.design, self.earlier = (
            features(states[each], study.codes(each), size) for each in (rows, before)
        )
        self.moves = study.moves(rows)
        self._earlier_moves = study.moves(before)

    def variance_and_covariance(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Of the misses."""
        misses = torch.stack(
            [self.moves - self.design @ weights, self._earlier_moves - self.earlier @ weights]
        )
        cap = 5 * misses.abs().mean((0, 1))
        misses = misses.clamp(-cap, cap)
        misses = misses - misses.mean(1, keepdim=True)
        return misses.square().mean((0, 1)), misses.prod(0).mean(0)


def separate_sensor_noise(study: Study, features: Features, fit: Fit) -> Sensors:
    """A wrong reading makes one step miss upwards and the next downwards, and so shows in their correlation.

    The fit is then made again, with the state that the step before predicts as an instrument.
    """
    data = study.data
    dimension = data.dimension
    nothing = Sensors(fit.weights, fit.weights.new_zeros(dimension), fit.weights.new_ones(dimension))
    rows = study.linked_sample
    if len(rows) < FEWEST_ROWS or (fit.errors[:dimension] <= _NOISELESS * study.moves(rows).std(0)).all():
        return nothing
    size = max(fit.sizes[:dimension])
    weights = fit.weights[:size, :dimension].clone()
    pairs = _Pairs(study, features, size, rows)
    variance, covariance = pairs.variance_and_covariance(weights)
    noisy = (covariance < _CORRELATION * variance) & (variance > _NOISELESS**2 * pairs.moves.var(0))
    if not noisy.any():
        return nothing
    rows = some_of(~data.terminated & (study.sequences.previous >= 0), _ROWS_IN_NOISE)
    pairs = _Pairs(study, features, size, rows)
    instruments = features(pairs.earlier_states + pairs.earlier @ weights, study.codes(rows), size)
    expected = instruments @ ridge(instruments, pairs.design)
    for axis, own in enumerate(fit.sizes[:dimension]):
        weights[:own, axis] = ridge(expected[:, :own], pairs.moves[:, axis, None], 1e-6)[:, 0]
    variance, covariance = pairs.variance_and_covariance(weights)
    reading = (-covariance).clamp(min=0).minimum(variance / 2) * noisy
    real = 1 - 2 * reading / variance
    real = real.where(real > _UNSURE / len(rows) ** 0.5, 0).sqrt().where(noisy, 1)
    unbiased = fit.weights.clone()
    unbiased[:size, :dimension] = weights
    return Sensors(unbiased, reading.sqrt(), real)
