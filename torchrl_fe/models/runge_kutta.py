"""One substep of an explicit rule. The user's functions give each slope, and one kernel does all else."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe import kernels
from torchrl_fe.kernels.stages import Stage, Substep
from torchrl_fe.models.flows import Flow
from torchrl_fe.support.devices import constant
from torchrl_fe.support.discounting import Discount


class RungeKutta(NamedTuple):
    """An explicit rule in which each stage is reached along the slope of the one before it."""

    order: int
    times: tuple[float, ...]  # of the stages, as shares of the step
    weights: tuple[float, ...]


MIDPOINT = RungeKutta(order=2, times=(0.0, 0.5), weights=(0.0, 1.0))
RUNGE_KUTTA_4 = RungeKutta(order=4, times=(0.0, 0.5, 0.5, 1.0), weights=(1 / 6, 1 / 3, 1 / 3, 1 / 6))


class Taken(NamedTuple):
    """A whole substep."""

    substep: Substep
    first_slopes: Tensor
    arrivals: Tensor  # its ends, in the box


@dataclass(frozen=True)
class Substepper:
    """For actions that are held, and a length of substep that all share or that each has for itself."""

    flow: Flow
    rule: RungeKutta
    discount: Discount
    actions: Tensor
    length: float | Tensor

    @cached_property
    def kernels(self) -> Any:
        return kernels.select("auto", self.actions.device)

    @cached_property
    def faces(self) -> Tensor:
        return self.flow.domain.faces_on(self.actions.device)

    @cached_property
    def steps(self) -> Tensor:
        """`[B]` or `[1]`."""
        return (
            self.length if isinstance(self.length, Tensor) else constant((self.length,), self.actions.device)
        )

    @cached_property
    def stages(self) -> list[Stage]:
        """Their worths add up so that a constant reward rate is integrated exactly."""
        rule = self.rule
        length = self.length
        rate = self.discount.rate
        device = self.actions.device
        exp: Any = torch.exp if isinstance(length, Tensor) else math.exp
        worths: list[Any] = list(rule.weights)
        if rate:
            expm1: Any = torch.expm1 if isinstance(length, Tensor) else math.expm1
            decayed = [weight * exp(-rate * time * length) for time, weight in zip(*rule[1:], strict=True)]
            whole = expm1(-rate * length) / -rate
            worths = [
                weight * whole if weight in (0, 1) else own * whole / sum(decayed)
                for weight, own in zip(rule.weights, decayed, strict=True)
            ]
        stages = []
        for number, (weight, worth, later) in enumerate(
            zip(rule.weights, worths, (*rule.times[1:], 1.0), strict=True)
        ):
            scale = (
                self.steps if not rate else worth if isinstance(worth, Tensor) else constant((worth,), device)
            )
            shares = constant((weight, later, 1.0 if rate else weight), device)
            stages.append(Stage(shares, scale, number == len(worths) - 1))
        return stages

    def take(self, starts: Tensor, rewards: Tensor) -> Taken:
        """From states in the box. What it earns, discounted to its own start, is added to `rewards`."""
        substep = Substep(starts, self.steps, starts, rewards)
        points = starts
        first_slopes = None
        for weight, stage in zip(self.rule.weights, self.stages, strict=True):
            if weight and self.flow.has_running_reward:
                slopes, rates = self.flow.rates(points, self.actions)
            else:
                slopes, rates = self.flow.velocities(points, self.actions), None
            if first_slopes is None:  # a function may write each answer into the same buffer
                first_slopes = (
                    slopes.clone(memory_format=torch.contiguous_format) if self.flow.can_end else slopes
                )
            points, substep = self.kernels.stage(self.faces, substep, slopes, rates, stage)
        assert first_slopes is not None
        return Taken(substep, first_slopes, points)

    def look(self, taken: Taken, shares: Tensor, ticks: tuple[float, ...]) -> tuple[Tensor, Tensor]:
        """The points `[ticks B, d]` at `shares` of the substep less each tick, and which of them have left the box."""
        return self.kernels.probe(
            self.faces, taken.substep, taken.first_slopes, shares, constant(ticks, shares.device)
        )

    def confined(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """A copy in the box, and `[1, B]`: which of them were past an exit."""
        at_rest = Taken(Substep(states, self.steps, states, self.steps), states, states)
        return self.look(at_rest, constant((1.0,), states.device), (0.0,))
