"""Features of a state and an action, from linear ones to random waves."""

import itertools
import math

import torch
from torch import Tensor

from torchrl_fe.identification.coding import ActionCoding
from torchrl_fe.kernels.metric import Metric
from torchrl_fe.models.trend import raw_features

_MOST_CUBIC_AXES = 4
_MOST_QUADRATIC_AXES = 16
_KNOTS = 6  # of each number of an action, enough for a dead band
_ROWS_PER_FEATURE = 12  # at least


class ActionShapes:
    """What an action does beyond its amount: an effect for each of a few levels, or else a broken line."""

    def __init__(self, coding: ActionCoding, taken: Tensor) -> None:
        self.coding = coding
        self.width = len(coding.centre)
        self.are_categories = coding.is_categorical and len(coding.levels) > 2
        amounts = coding.standardised(taken)
        shares = torch.linspace(0, 1, _KNOTS + 2, dtype=amounts.dtype, device=amounts.device)[1:-1]
        self._knots = amounts.quantile(shares, dim=0).T[:, : 0 if coding.is_categorical else _KNOTS]
        self.count = len(coding.levels) - 1 if self.are_categories else self._knots.numel()

    def __call__(self, amounts: Tensor) -> Tensor:
        """From standardised actions."""
        if self.are_categories:
            return self.coding.indicators(self.coding.nearest(amounts))
        return (amounts[..., None] - self._knots).relu_().flatten(1)


class Features:
    """Nested sets: linear, shapes of the action, quadratic, cubic, and waves.

    Only the first two go on growing beyond the log.

    Attributes:
        sizes: how many features each set has, the earlier ones included.
    """

    def __init__(
        self,
        states: Tensor,
        shapes: ActionShapes | None,
        metric: Metric,
        waves: int = 0,
        relevance: Tensor | None = None,
    ) -> None:
        """An axis whose `relevance` is 0 has only a linear feature."""
        self._shapes = shapes
        self._metric = metric
        raw = raw_features(states, metric)[:, :-1]
        spread = raw.std(0, correction=0)
        self._scale = spread.reciprocal().where(spread > 1e-12 * raw.abs().amax(0), 0)
        self._offset = -raw.mean(0) * self._scale
        self._low, self._high = torch.addcmul(self._offset, raw, self._scale).aminmax(dim=0)
        weights = (
            torch.ones_like(spread)
            if relevance is None
            else relevance[_axis_of_each_raw_feature(metric, raw.device)]
        )
        used = ((weights > 0) & (self._scale > 0)).nonzero()[:, 0].tolist()
        amounts = list(range(raw.shape[1], raw.shape[1] + (shapes.width if shapes else 0)))
        one = raw.shape[1] + len(amounts)  # the place of a constant 1
        bends = list(range(one + 1, one + 1 + (shapes.count if shapes else 0)))
        actions = bends if shapes and shapes.are_categories else amounts

        quadratic = [(i, j, one) for i in used for j in actions]
        if len(used) <= _MOST_QUADRATIC_AXES:
            quadratic += [(*pair, one) for pair in itertools.combinations_with_replacement(used, 2)]
        if shapes and shapes.coding.is_continuous:
            quadratic += [(*pair, one) for pair in itertools.combinations_with_replacement(amounts, 2)]
        cubic = []
        if len(used) <= _MOST_CUBIC_AXES:
            cubic = list(itertools.combinations_with_replacement(used, 3))
            cubic += [
                (*pair, j) for pair in itertools.combinations_with_replacement(used, 2) for j in actions
            ]
        counts = [one + 1, len(bends), len(quadratic), len(cubic), waves // 3, waves - waves // 3]
        sizes = list(itertools.accumulate(counts))
        self.sizes = sorted(
            {size for size in sizes if size == one + 1 or size * _ROWS_PER_FEATURE <= len(raw)}
        )
        self.quadratic_size = max(size for size in self.sizes if size <= sizes[2])
        self._growing = sizes[1]
        self._axes = _axis_of_each_raw_feature(metric, raw.device)
        self._factors = torch.tensor(quadratic + cubic, dtype=torch.long, device=raw.device).view(-1, 3).T
        self._waves = _random_waves(weights, len(amounts), len(bends), waves)

    def standardised(self, states: Tensor) -> Tensor:
        return torch.addcmul(self._offset, raw_features(states, self._metric)[:, :-1], self._scale)

    def linear_in(self, axes: Tensor) -> Tensor:
        """A mask of the features of the state that belong to those in a mask of axes."""
        return axes[self._axes]

    def __call__(self, states: Tensor, actions: Tensor | None = None, size: int | None = None) -> Tensor:
        """The first `size` features, by default all."""
        size = size or self.sizes[-1]
        z = self.standardised(states)
        parts = [torch.ones_like(z[:, :1])]
        if self._shapes is not None:
            assert actions is not None
            amounts = self._shapes.coding.standardised(actions)
            parts = [amounts, *parts, *([self._shapes(amounts)] if size > self.sizes[0] else [])]
        if size > self._growing:
            bounded = torch.cat([z.clamp(self._low, self._high), *parts], 1)
            factors = self._factors[:, : size - self._growing]
            # Whole rows are far quicker to pick than columns.
            first, second, third = (
                bounded.T.contiguous().index_select(0, factors.flatten()).view(3, -1, len(z))
            )
            parts.append((first * second).mul_(third).T)
            if waves := size - self._growing - factors.shape[1]:
                parts.append((bounded @ self._waves[:, :waves]).cos_())
        return torch.cat([z, *parts], 1)


def _axis_of_each_raw_feature(metric: Metric, device: torch.device) -> Tensor:
    axes = range(len(metric.periods))
    angles = [axis for axis in axes if math.isfinite(metric.periods[axis])]
    return torch.tensor([*(axis for axis in axes if axis not in angles), *angles, *angles], device=device)


def _random_waves(weights: Tensor, amounts: int, bends: int, count: int) -> Tensor:
    """Frequencies `[inputs, count]`, slow ones first. The constant input gives the phase."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.cat([weights, weights.new_full((amounts,), 0.5)])
    draws = torch.randn(len(weights), count, generator=generator, dtype=torch.float64).to(weights.device)
    speeds = torch.linspace(0.7, 2.5, count, dtype=torch.float64, device=weights.device)
    phases = math.tau * torch.rand(1, count, generator=generator, dtype=torch.float64).to(weights.device)
    frequencies = draws * speeds * (weights / weights.norm().clamp(min=1))[:, None]
    return torch.cat([frequencies, phases, phases.new_zeros(bends, count)])
