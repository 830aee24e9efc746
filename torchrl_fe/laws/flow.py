"""The dynamics of a safe set, as data, by which its filter follows a proposal."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.stored import StoredFunction
from torchrl_fe.simulation.runge_kutta import MIDPOINT, take_substep
from torchrl_fe.statement.inputs import Inputs, cycled
from torchrl_fe.support.discounting import NO_DISCOUNT

_ROUNDING = 1e-6


@dataclass(frozen=True)
class StoredFlow:
    """Beyond an open face it is that of the nearest state in the box.

    Attributes:
        rates: of the state, the action, the disturbance and the time.
        actions, disturbances: the lists, `[m, c]` and `[k, q]`.
        substep: the longest in which it may be integrated.
    """

    mesh: KuhnMesh
    rates: StoredFunction
    actions: Tensor
    disturbances: Tensor
    substep: float

    is_partial = False

    @property
    def domain(self) -> Box:
        return self.mesh.domain

    def dynamics(self, x: Tensor, u: Tensor, d: Tensor, w: None, t: Tensor) -> Tensor:
        return self.rates(torch.cat([x, u, d, t], 1))

    def running_reward(self, *inputs: Tensor | None) -> float:
        return 0.0

    def path(self, x: Tensor, u: Tensor, d: Tensor, t: Tensor, period: float) -> tuple[Tensor, Tensor]:
        """The states `[B, n, d]` and times `[B, n]` at each half of a substep, from inputs `[B, ...]`."""
        substeps = math.ceil(period / self.substep - _ROUNDING) or 1
        length = torch.full_like(t, period / substeps)
        points, times = [], []
        for number in range(substeps):
            now = t + (number + 0.5) * length
            middle, x = self._compiled_step.as_a_subroutine(x, u, d, now, length)
            points += [middle, x]
            times += [now, now + length / 2]
        return torch.stack(points, 1), torch.cat(times, 1)

    @cached_property
    def switching_disturbances(self) -> Tensor:
        """The list, and the mean of each two neighbours in it, which is much what a change between them does."""
        points = self.disturbances
        if len(points) == 1:
            return points
        low, high = points.aminmax(dim=0)
        scaled = points / (high - low).where(high > low, 1)
        distances = torch.cdist(scaled, scaled)
        reach = distances.kthvalue(min(3, len(points)), dim=1, keepdim=True).values
        one, other = (distances <= reach * (1 + _ROUNDING)).nonzero().T
        return ((points[one] + points[other]) / 2).unique(dim=0)

    def _midpoint_step(self, x: Tensor, u: Tensor, d: Tensor, now: Tensor, length: Tensor) -> list[Tensor]:
        substep = take_substep(self, MIDPOINT, NO_DISCOUNT, Inputs(x, u, d, t=now), length)
        return [self.domain.held(x + substep.tangent / 2), self.domain.held(substep.end)]

    @cached_property
    def _compiled_step(self) -> RowFunction:
        def examples() -> list[Tensor]:
            states = self.mesh.some_states()
            times = torch.zeros_like(states[:, :1])
            inputs = [cycled(each, states) for each in (self.actions, self.disturbances)]
            return [states, *inputs, times, times + self.substep]

        return RowFunction("midpoint step", self._midpoint_step, examples)
