"""A clone of the logged controller: the simplest function of the state that predicts its actions about as well."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchrl_fe.identification.coding import AT_A_STOP
from torchrl_fe.identification.features import Features
from torchrl_fe.identification.optimisers import descend, minimise
from torchrl_fe.identification.regression import share_explained
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.study import Study
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.laws.clone import Imitation
from torchrl_fe.laws.network import Network, through_layers
from torchrl_fe.models.trend import raw_features
from torchrl_fe.support.least_squares import ridge

_MOST_ROWS = 30_000
_ROWS_FOR_A_POLYNOMIAL = 10_000
_MOST_QUADRATIC_FEATURES = 12
_SAME_LIKELIHOOD = 0.01  # nats
_SAME_ERROR = 0.7  # a clone must cut the error to this share to be worth its curves, which extrapolate worse
_NO_ERROR = 0.01  # of the actions' spread
_WAVES = 60
_PATTERN = 0.01  # of the misses, that curves of the state must explain
_HIDDEN = (64, 64)
_TRAINING_STEPS = 1500
_BATCH = 256


def fit_clone(study: Study) -> tuple[Imitation, Callable[[], Imitation]]:
    """A linear one, and what tries a quadratic and a small network too, and keeps the first that is about as good."""
    states = study.data.states
    linear = linear_shape(states, study.axes.metric.periods)
    objective = objective_for(study)
    judged = some_of(study.held_out, _ROWS_FOR_A_POLYNOMIAL)
    rows = some_of(~study.held_out, _ROWS_FOR_A_POLYNOMIAL)

    def judge(shape: Network, layers: tuple[Tensor, ...]) -> tuple[Network, float]:
        network = dataclasses.replace(shape, layers=tuple(layer.double() for layer in layers))
        return network, float(objective.loss(network(states[judged]), judged))

    def polynomial(shape: Network) -> tuple[Network, float]:
        return judge(shape, (objective.fit_layer(shape.inputs(states[rows]), rows),))

    def leaves_a_pattern(network: Network, loss: float) -> bool:
        """Random actions and dither leave none, and then a richer function would only take time."""
        if objective.is_perfect(loss):
            return False
        some = study.sample
        design = Features(states[some], None, study.axes.metric, _WAVES)(states[some])
        misses = objective.misses(network(states[some]), some)
        explained = share_explained(torch.ones_like(design[:, :1]), design, misses, study.held_out[some])
        return bool(explained.max() > _PATTERN)

    def imitation(network: Network) -> Imitation:
        return Imitation(
            objective.in_the_logs_units(network, network.layers), study.coding.levels, objective.limits
        )

    def richer() -> Imitation:
        best = first
        if not leaves_a_pattern(*best):
            return imitation(best[0])
        if linear.frame.shape[1] <= _MOST_QUADRATIC_FEATURES:
            curved = polynomial(dataclasses.replace(linear, is_quadratic=True))
            best = curved if objective.is_better(curved[1], best[1]) else best
        if not objective.is_perfect(best[1]):
            many = some_of(~study.held_out, _MOST_ROWS)
            trained = judge(linear, _train(linear.inputs(states[many]), many, objective))
            best = trained if objective.is_better(trained[1], best[1]) else best
        return imitation(best[0])

    first = polynomial(linear)
    return imitation(first[0]), richer


def linear_shape(states: Tensor, periods: Sequence[float]) -> Network:
    """A network that standardises these states, and has no layers yet. The `periods` are of their first axes."""
    dimension = states.shape[1]
    metric = Metric((1.0,) * dimension, (*periods, *[math.inf] * (dimension - len(periods))))
    raw = raw_features(states, metric)[:, :-1]
    spread = raw.std(0, correction=0)
    scale = spread.reciprocal().where(spread > 1e-12 * raw.abs().amax(0), 0)
    return Network(metric, torch.stack([scale, -raw.mean(0) * scale]), False, ())


def objective_for(study: Study) -> "Objective":
    """Listed actions are classes, and others are numbers."""
    return _Classification(study) if study.coding.is_categorical else _Regression(study)


class _Classification:
    """p(a | x) = (1 - eps) softmax(scores) + eps / m. Without eps, random actions would blur every boundary."""

    limits = None

    def __init__(self, study: Study) -> None:
        self.columns = study.columns
        self.width = len(study.coding.levels)
        self.random_share = 0.1

    def loss(self, scores: Tensor, rows: Tensor) -> Tensor:
        return -self._chances(scores, rows, self.random_share).log().mean()

    def _chances(self, scores: Tensor, rows: Tensor, random_share: Tensor | float) -> Tensor:
        chosen = scores.softmax(1).gather(1, self.columns[rows, None])
        return (1 - random_share) * chosen + random_share / self.width

    def misses(self, scores: Tensor, rows: Tensor) -> Tensor:
        chances = (1 - self.random_share) * scores.softmax(1) + self.random_share / self.width
        return chances - torch.nn.functional.one_hot(self.columns[rows], self.width)

    def in_the_logs_units(self, shape: Network, layers: tuple[Tensor, ...]) -> Network:
        return dataclasses.replace(shape, layers=layers)

    def is_at_a_stop(self, rows: Tensor) -> Tensor:
        return torch.zeros_like(rows, dtype=torch.bool)

    def refit_randomness(self, scores: Tensor, rows: Tensor) -> None:
        options = torch.logspace(-3, math.log10(0.9), 40, device=scores.device)
        self.random_share = float(options[self._chances(scores, rows, options).log().mean(0).argmax()])

    def fit_layer(self, inputs: Tensor, rows: Tensor) -> Tensor:
        layer = inputs.new_zeros(inputs.shape[1] + 1, self.width)
        self.random_share = 0.1
        for _ in range(3):
            layer = minimise(
                layer, lambda w: self.loss(through_layers(inputs, (w,)), rows) + 1e-8 * w.square().sum()
            )
            self.refit_randomness(through_layers(inputs, (layer,)), rows)
        return layer

    def is_better(self, loss: float, than: float) -> bool:
        return loss < than - _SAME_LIKELIHOOD

    def is_perfect(self, loss: float) -> bool:
        """Errors cannot be told from random actions until a richer function has tried to explain them."""
        return loss < 2 * _SAME_LIKELIHOOD


class _Regression:
    """An action at its limit says only that the controller asked for at least so much."""

    def __init__(self, study: Study) -> None:
        self._coding = study.coding
        self.targets = study.coding.standardised(study.data.actions)
        self.width = self.targets.shape[1]
        self.limits = torch.stack(study.data.actions.reshape(len(self.targets), -1).double().aminmax(dim=0))
        ends = torch.stack(self.targets.aminmax(dim=0))[:, None]
        at_ends = self.targets == ends
        self._at_limits = at_ends & (at_ends.sum(1, keepdim=True) >= AT_A_STOP)

    def in_the_logs_units(self, shape: Network, layers: tuple[Tensor, ...]) -> Network:
        """From layers that give standardised actions."""
        last = layers[-1] * self._coding.spread
        last[-1] += self._coding.centre
        return dataclasses.replace(shape, layers=(*layers[:-1], last))

    def is_at_a_stop(self, rows: Tensor) -> Tensor:
        return self._at_limits[:, rows].any(2).any(0)

    def misses(self, outputs: Tensor, rows: Tensor) -> Tensor:
        misses = outputs - self.targets[rows].to(outputs.dtype)
        at_low, at_high = self._at_limits[:, rows]
        return misses * ~((at_low & (misses < 0)) | (at_high & (misses > 0)))

    def loss(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Nearly the mean absolute error, so that random actions among the controller's own pull little."""
        return (self.misses(outputs, rows).square() + _NO_ERROR**2).sqrt().mean() - _NO_ERROR

    def refit_randomness(self, outputs: Tensor, rows: Tensor) -> None:
        pass

    def fit_layer(self, inputs: Tensor, rows: Tensor) -> Tensor:
        start = ridge(torch.nn.functional.pad(inputs, (0, 1), value=1.0), self.targets[rows], 1e-6)
        return minimise(
            start, lambda w: self.loss(through_layers(inputs, (w,)), rows) + 1e-8 * w.square().sum()
        )

    def is_better(self, loss: float, than: float) -> bool:
        return loss < _SAME_ERROR * than

    def is_perfect(self, loss: float) -> bool:
        return loss < _NO_ERROR


Objective = _Classification | _Regression


def _train(inputs: Tensor, rows: Tensor, objective: Objective) -> tuple[Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    inputs = inputs.float()
    start = [
        torch.randn(fan_in + 1, fan_out, generator=generator, dtype=torch.float32).to(inputs.device)
        / math.sqrt(fan_in + 1)
        for fan_in, fan_out in itertools.pairwise((inputs.shape[1], *_HIDDEN, objective.width))
    ]
    batches = torch.randint(len(rows), (_TRAINING_STEPS, _BATCH), generator=generator).to(inputs.device)
    layers = descend(
        start, lambda own, batch: objective.loss(through_layers(inputs[batch], own), rows[batch]), batches
    )
    objective.refit_randomness(through_layers(inputs, layers), rows)
    return layers
