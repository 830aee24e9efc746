"""Values on the logged next states, reached through a model of the log."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import rows_of
from torchrl_fe.kernels import reference, resolve_backend
from torchrl_fe.laws.base import Law, Time, first_of_the_best
from torchrl_fe.laws.between_levels import BetweenLevels
from torchrl_fe.models.predictors import Displacement, Predictor


@dataclass(frozen=True)
class VoronoiLaw(Law):
    """Q is one backup from the state itself: its predicted reward, and the values of the nodes it reaches."""

    predictor: Predictor
    node_values: Tensor  # [layers, nodes]: with a horizon, layer s has s steps to go; otherwise there is one
    horizon: float | None
    rounding: float = torch.finfo(torch.float64).eps
    between: BetweenLevels | None = None  # if its actions are continuous

    @property
    def steps(self) -> int:
        return len(self.node_values)

    @property
    def relaxed(self) -> "VoronoiLaw | None":
        predictor = self.predictor.relaxed
        return None if predictor is None else dataclasses.replace(self, predictor=predictor)

    def layer(self, t: Time) -> int | Tensor:
        """How many steps are left after one taken at `t`."""
        if self.horizon is None:
            return 0
        done = t * (self.steps / self.horizon) + 0.5  # the nearest step, since clocks jitter
        last = self.steps - 1
        return last - (done.long().clamp(max=last) if isinstance(done, Tensor) else min(int(done), last))

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        layer = self.layer(t)
        if isinstance(layer, int) and self._low_latency is not None:
            return self._low_latency(layer, states)
        return self.q_values_from(states, *self.predictor.sites.search(states), t)

    def choose(self, states: Tensor, q: Tensor, running: Tensor | None = None) -> Tensor:
        return first_of_the_best(q, self.rounding)

    def for_float32(self) -> "VoronoiLaw":
        """Every value is less a constant, which would only cost digits."""
        steps = self.predictor.steps
        baseline = self.node_values[-1].nan_to_num(0, 0, 0).median()
        steps = steps._replace(rewards=steps.rewards + baseline * (steps.discounts - 1))
        predictor = dataclasses.replace(self.predictor, steps=steps)
        return VoronoiLaw(
            predictor, self.node_values - baseline, self.horizon, torch.finfo(torch.float32).eps, self.between
        )

    def q_values_from(self, states: Tensor, found: Tensor, separations: Tensor, t: Time) -> Tensor:
        """`q_values`, given the search of the sites."""
        rows = rows_of(self.predictor.predict(states, found, separations), self.predictor.geometry)
        layer = self.layer(t)
        if isinstance(layer, int):
            return reference.q_values(rows, self.node_values[layer])
        nodes = rows.nodes + layer[:, None, None] * self.node_values.shape[1]
        return reference.q_values(rows._replace(nodes=nodes), self.node_values.view(-1))

    @cached_property
    def _low_latency(self) -> Callable[[int, Tensor], Tensor] | None:
        backend = resolve_backend(self.predictor.sites.neighbours.backend, self.node_values.device)
        if backend != "numba" or not isinstance(self.predictor, Displacement):
            return None
        from torchrl_fe.laws.low_latency import displaced_q_values  # it loads numba

        return partial(displaced_q_values, self.predictor, self.node_values)
