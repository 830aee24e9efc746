"""A linear law round a set point, with its quadratic value; and where it takes over from a mesh."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.support.devices import constant

BORNE_OUT = 0.02  # of the quadratic term, by which a return may differ from the value within the level


@dataclass(frozen=True, eq=False)
class LinearLaw:
    """At the offset e from the `centre`, it takes `action` - `gain` e, within the `limits`.

    Near the centre that is worth `value` + `slope` e - e' `curvature` e. Offsets go the shorter way round an angle.
    """

    domain: Box
    centre: Tensor  # [d]
    action: Tensor  # [c]
    gain: Tensor  # [c, d]
    limits: Tensor  # [2, c]
    slope: Tensor  # [d]
    curvature: Tensor  # [d, d]
    value: float

    def on_the_cpu(self) -> "LinearLaw":
        tensors: dict[str, Any] = {
            name: each.cpu() for name, each in vars(self).items() if isinstance(each, Tensor)
        }
        return dataclasses.replace(self, **tensors)

    def offsets(self, states: Tensor) -> Tensor:
        return self.domain.displacement(self.centre, states.double())

    def is_smooth_within(self, widths: Tensor, states: Tensor) -> Tensor:
        """Opposite the centre on a circle, the offset changes its sign and the quadratic jumps."""
        half_turns = [
            (axis.high - axis.low) / 2 if wraps else math.inf
            for axis, wraps in zip(self.domain.axes, self.domain.periodic, strict=True)
        ]
        return (self.offsets(states).abs() + widths < constant(tuple(half_turns), states.device)).all(1)

    def commands(self, states: Tensor) -> Tensor:
        """`[B, c]`"""
        return (self.action - self.offsets(states) @ self.gain.T).clamp(*self.limits)

    def levels(self, states: Tensor) -> Tensor:
        """The quadratic term, which falls along the law's paths near the centre."""
        offsets = self.offsets(states)
        return ((offsets @ self.curvature) * offsets).sum(1)

    def tangent(self, states: Tensor) -> Tensor:
        """The value without that term."""
        return self.value + self.offsets(states) @ self.slope

    def values(self, states: Tensor) -> Tensor:
        return self.tangent(states) - self.levels(states)


class HandoverFindings(NamedTuple):
    """What simulation has shown at each vertex of a mesh, or their means at some states."""

    advantage: Tensor  # of the linear law over the mesh's commands, from -1 to 1
    room: Tensor  # negative where it breaks a limit, or never arrives
    factor: Tensor  # on the quadratic term, that makes the value true


class Handover(NamedTuple):
    """The linear law is used within a `level`, and elsewhere as far as the `findings` favour it.

    Attributes:
        findings: `[1, vertices, 3]`.
        period: at which it was tried.
        patience: the time that it was given to arrive.
    """

    linear: LinearLaw
    level: float
    period: float
    patience: float
    findings: Tensor

    def is_near(self, states: Tensor) -> Tensor:
        return self.linear.levels(states) <= self.level

    def arrives(self, states: Tensor, found: HandoverFindings) -> Tensor:
        return self.is_near(states) | (found.room >= 0)

    def applies(self, states: Tensor, found: HandoverFindings, mesh_arrives: Tensor) -> Tensor:
        """If only one of the two can do the task, that one."""
        arrives = found.room >= 0
        return self.is_near(states) | torch.where(arrives == mesh_arrives, found.advantage >= 0, arrives)

    def values(self, states: Tensor, found: HandoverFindings) -> Tensor:
        factor = found.factor.clamp(1 - BORNE_OUT, 1 + BORNE_OUT).where(self.is_near(states), found.factor)
        return self.linear.tangent(states) - factor * self.linear.levels(states)
