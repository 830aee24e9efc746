"""A clone of the logged controller: the simplest function of the state that predicts its actions about as well."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.identification.regression import ridge
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.study import Study
from torchrl_fe.laws.clone import Imitation
from torchrl_fe.laws.network import Network, through_layers
from torchrl_fe.models.trend import raw_features

Loss = Callable[[Tensor, Tensor], Tensor]  # from a network's outputs and the rows that they are for

_MOST_ROWS = 30_000
_ROWS_FOR_A_POLYNOMIAL = 10_000
_MOST_QUADRATIC_FEATURES = 12
_SAME_LIKELIHOOD = 0.01  # nats
_SAME_ERROR = 0.7  # a clone must cut the error to this share to be worth its curves, which extrapolate worse
_NO_ERROR = 0.01  # of the actions' spread
_SATURATED = 0.01  # of the rows at the very end of an action's range make that a limit
_HIDDEN = (64, 64)
_TRAINING_STEPS = 1500
_BATCH = 256


class Clone(NamedTuple):
    """An imitation of a log's controller."""

    imitation: Imitation
    random_share: float  # of the logged actions, if they are discrete
    loss: float


def fit_clone(study: Study, is_constrained: bool) -> Clone:
    """Try a linear function, a quadratic and a small network, and keep the first that is about as good."""
    coding = study.coding
    data = study.data
    metric = study.axes.metric
    raw = raw_features(data.states, metric)[:, :-1]
    scale = raw.std(0, correction=0).reciprocal().nan_to_num(posinf=0)
    scale = scale.where(raw.std(0) > 1e-12 * raw.abs().amax(0), 0)
    linear = Network(metric, torch.stack([scale, -raw.mean(0) * scale]), False, ())
    objective = _Classification(study) if coding.is_categorical else _Regression(study)
    judged = some_of(study.held_out, _ROWS_FOR_A_POLYNOMIAL)

    def clone(shape: Network, layers: tuple[Tensor, ...]) -> Clone:
        network = dataclasses.replace(shape, layers=tuple(layer.detach().double() for layer in layers))
        loss = float(objective.loss(network(data.states[judged]), judged))
        if not coding.is_categorical:  # from standardised actions back to the log's units
            last = network.layers[-1] * coding.spread
            last[-1] += coding.centre
            network = dataclasses.replace(network, layers=(*network.layers[:-1], last))
        is_continuous = coding.is_continuous and not is_constrained
        return Clone(
            Imitation(network, coding.levels, objective.limits, is_continuous), objective.random_share, loss
        )

    rows = some_of(~study.held_out, _ROWS_FOR_A_POLYNOMIAL)
    best = clone(linear, (objective.fit_layer(linear.inputs(data.states[rows]), rows),))
    if raw.shape[1] <= _MOST_QUADRATIC_FEATURES and not objective.is_perfect(best.loss):
        quadratic = dataclasses.replace(linear, is_quadratic=True)
        curved = clone(quadratic, (objective.fit_layer(quadratic.inputs(data.states[rows]), rows),))
        best = curved if objective.is_better(curved.loss, best.loss) else best
    if not objective.is_perfect(best.loss):
        rows = some_of(~study.held_out, _MOST_ROWS)
        trained = clone(linear, _train(linear.inputs(data.states[rows]), rows, objective))
        best = trained if objective.is_better(trained.loss, best.loss) else best
    return best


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

    def refit_randomness(self, scores: Tensor, rows: Tensor) -> None:
        options = torch.logspace(-3, math.log10(0.9), 40, device=scores.device)
        self.random_share = float(options[self._chances(scores, rows, options).log().mean(0).argmax()])

    def fit_layer(self, inputs: Tensor, rows: Tensor) -> Tensor:
        layer = inputs.new_zeros(inputs.shape[1] + 1, self.width)
        self.random_share = 0.1
        for _ in range(3):
            layer = _minimise(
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

    random_share = 0.0

    def __init__(self, study: Study) -> None:
        self.targets = study.coding.standardised(study.data.actions)
        self.width = self.targets.shape[1]
        self.limits = torch.stack(study.data.actions.reshape(len(self.targets), -1).double().aminmax(dim=0))
        ends = torch.stack(self.targets.aminmax(dim=0))[:, None]
        at_ends = self.targets == ends
        self._at_limits = at_ends & (at_ends.double().mean(1, keepdim=True) >= _SATURATED)

    def _misses(self, outputs: Tensor, rows: Tensor) -> Tensor:
        misses = outputs - self.targets[rows].to(outputs.dtype)
        at_low, at_high = self._at_limits[:, rows]
        return misses * ~((at_low & (misses < 0)) | (at_high & (misses > 0)))

    def loss(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Nearly the mean absolute error, so that random actions among the controller's own pull little."""
        return (self._misses(outputs, rows).square() + _NO_ERROR**2).sqrt().mean() - _NO_ERROR

    def refit_randomness(self, outputs: Tensor, rows: Tensor) -> None:
        pass

    def fit_layer(self, inputs: Tensor, rows: Tensor) -> Tensor:
        start = ridge(torch.nn.functional.pad(inputs, (0, 1), value=1.0), self.targets[rows], 1e-6)
        return _minimise(
            start, lambda w: self.loss(through_layers(inputs, (w,)), rows) + 1e-8 * w.square().sum()
        )

    def is_better(self, loss: float, than: float) -> bool:
        return loss < _SAME_ERROR * than

    def is_perfect(self, loss: float) -> bool:
        return loss < _NO_ERROR


@torch.inference_mode(False)
@torch.enable_grad()
def _minimise(start: Tensor, loss: Callable[[Tensor], Tensor], steps: int = 40) -> Tensor:
    """By limited-memory BFGS with backtracking. torch.optim would take seconds to import its compiler."""

    def at(point: Tensor) -> tuple[float, Tensor]:
        weights = point.view(start.shape).clone().requires_grad_()
        value = loss(weights)
        return value.item(), torch.autograd.grad(value, weights)[0].flatten()

    point = start.flatten()
    value, slope = at(point)
    memory: list[tuple[Tensor, Tensor]] = []
    for _ in range(steps):
        move = -_newton_direction(slope, memory)
        for _ in range(20):
            new_value, new_slope = at(point + move)
            if new_value <= value + 1e-4 * float(slope @ move):
                break
            move = move / 2
        if not new_value < value - 1e-7:
            break
        if (new_slope - slope) @ move > 0:
            memory = [*memory[-9:], (move, new_slope - slope)]
        point = point + move
        value = new_value
        slope = new_slope
    return point.view(start.shape)


def _newton_direction(slope: Tensor, memory: list[tuple[Tensor, Tensor]]) -> Tensor:
    direction = slope
    shares = []
    for move, change in reversed(memory):
        shares.append((move @ direction) / (move @ change))
        direction = direction - shares[-1] * change
    if memory:
        move, change = memory[-1]
        direction = direction * (move @ change) / (change @ change)
    for (move, change), share in zip(memory, reversed(shares), strict=True):
        direction = direction + move * (share - (change @ direction) / (move @ change))
    return direction


@torch.inference_mode(False)
@torch.enable_grad()
def _train(inputs: Tensor, rows: Tensor, objective: _Classification | _Regression) -> tuple[Tensor, ...]:
    """By Adam, with a rate that falls to zero."""
    generator = torch.Generator().manual_seed(0)
    inputs = inputs.float()
    shapes = [
        (fan_in + 1, fan_out)
        for fan_in, fan_out in itertools.pairwise((inputs.shape[1], *_HIDDEN, objective.width))
    ]
    draws = [
        torch.randn(shape, generator=generator, dtype=torch.float32).flatten() / math.sqrt(shape[0])
        for shape in shapes
    ]
    weights = torch.cat(draws).to(inputs.device).requires_grad_()

    def layers() -> tuple[Tensor, ...]:
        return tuple(
            part.view(shape)
            for part, shape in zip(weights.split([len(d) for d in draws]), shapes, strict=True)
        )

    mean = torch.zeros_like(weights)
    square = torch.zeros_like(weights)
    batches = torch.randint(len(rows), (_TRAINING_STEPS, _BATCH), generator=generator).to(inputs.device)
    for step, batch in enumerate(batches, 1):
        slope = torch.autograd.grad(
            objective.loss(through_layers(inputs[batch], layers()), rows[batch]), weights
        )[0]
        with torch.no_grad():
            mean.lerp_(slope, 0.1)
            square.lerp_(slope.square(), 0.01)
            rate = 0.01 * (1 - step / _TRAINING_STEPS) * math.sqrt(1 - 0.99**step) / (1 - 0.9**step)
            weights.addcdiv_(mean, square.sqrt().add_(1e-8), value=-rate)
    with torch.no_grad():
        objective.refit_randomness(through_layers(inputs, layers()), rows)
        return layers()
