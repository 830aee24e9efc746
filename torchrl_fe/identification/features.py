"""Features of a state and an action, from linear ones to random waves."""

import itertools
import math

import torch
from torch import Tensor

from torchrl_fe.kernels.metric import Metric
from torchrl_fe.models.trend import raw_features

_MOST_CUBIC_AXES = 4
_MOST_QUADRATIC_AXES = 16
_ROWS_PER_FEATURE = 12  # at least


class Features:
    """Nested sets: linear, quadratic, cubic, and waves. Only the linear ones go on growing beyond the log.

    Attributes:
        sizes: how many features each set has, the earlier ones included.
    """

    def __init__(
        self, states: Tensor, codes: Tensor, metric: Metric, waves: int = 0, relevance: Tensor | None = None
    ) -> None:
        """`codes` `[n, a]` are the actions' features. `relevance` `[d]` shrinks axes that matter little."""
        self._metric = metric
        raw = raw_features(states, metric)[:, :-1]
        spread = raw.std(0, correction=0)
        self._scale = spread.reciprocal().where(spread > 1e-12 * raw.abs().amax(0), 0)
        self._offset = -raw.mean(0) * self._scale
        self._low, self._high = torch.addcmul(self._offset, raw, self._scale).aminmax(dim=0)
        weights = torch.ones_like(spread) if relevance is None else _for_raw_features(relevance, metric)
        used = ((weights > 0) & (self._scale > 0)).nonzero()[:, 0].tolist()
        actions = list(range(raw.shape[1], raw.shape[1] + codes.shape[1]))
        one = raw.shape[1] + codes.shape[1]  # the place of a constant 1
        is_numeric = len(codes[:, :1].unique()) > 2

        quadratic = [(i, j, one) for i in used for j in actions]
        if len(used) <= _MOST_QUADRATIC_AXES:
            quadratic += [(*pair, one) for pair in itertools.combinations_with_replacement(used, 2)]
        if is_numeric:
            quadratic += [(*pair, one) for pair in itertools.combinations_with_replacement(actions, 2)]
        cubic = []
        if len(used) <= _MOST_CUBIC_AXES:
            cubic = list(itertools.combinations_with_replacement(used, 3))
            cubic += [
                (*pair, j) for pair in itertools.combinations_with_replacement(used, 2) for j in actions
            ]
        sizes = itertools.accumulate([one + 1, len(quadratic), len(cubic), waves // 3, waves - waves // 3])
        self.sizes = sorted(
            {size for size in sizes if size == one + 1 or size * _ROWS_PER_FEATURE <= len(raw)}
        )
        self._factors = torch.tensor(quadratic + cubic, dtype=torch.long, device=raw.device).view(-1, 3).T
        self._waves = _random_waves(weights, codes.shape[1], waves)

    def standardised(self, states: Tensor) -> Tensor:
        return torch.addcmul(self._offset, raw_features(states, self._metric)[:, :-1], self._scale)

    def __call__(self, states: Tensor, codes: Tensor, size: int | None = None) -> Tensor:
        """The first `size` features, by default all."""
        size = size or self.sizes[-1]
        z = self.standardised(states)
        ones = torch.ones_like(z[:, :1])
        parts = [z, codes, ones]
        if size > self.sizes[0]:
            bounded = torch.cat([z.clamp(self._low, self._high), codes, ones], 1)
            factors = self._factors[:, : size - self.sizes[0]]
            # Whole rows are far quicker to pick than columns.
            first, second, third = (
                bounded.T.contiguous().index_select(0, factors.flatten()).view(3, -1, len(z))
            )
            parts.append((first * second).mul_(third).T)
            if waves := size - self.sizes[0] - factors.shape[1]:
                parts.append((bounded @ self._waves[:, :waves]).cos_())
        return torch.cat(parts, 1)


def _for_raw_features(relevance: Tensor, metric: Metric) -> Tensor:
    wraps = relevance.new_tensor(metric.periods).isfinite()
    return torch.cat([relevance[~wraps], relevance[wraps], relevance[wraps]])


def _random_waves(weights: Tensor, action_count: int, count: int) -> Tensor:
    """Frequencies `[inputs + 1, count]`, slow ones first, with the phases in the last row."""
    generator = torch.Generator().manual_seed(0)
    weights = torch.cat([weights, weights.new_full((action_count,), 0.5)])
    draws = torch.randn(len(weights), count, generator=generator, dtype=torch.float64).to(weights.device)
    speeds = torch.linspace(0.7, 2.5, count, dtype=torch.float64, device=weights.device)
    phases = math.tau * torch.rand(1, count, generator=generator, dtype=torch.float64).to(weights.device)
    return torch.cat([draws * speeds * (weights / weights.norm().clamp(min=1))[:, None], phases])
