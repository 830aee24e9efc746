"""The midpoint rule and the user's functions as one loop from `torch.compile`, for work that repays the compiler."""

import math
import os
import shutil
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.models.base import Barrier, Outcomes, every_pair
from torchrl_fe.models.flows import Equation
from torchrl_fe.models.integration import Arrival
from torchrl_fe.models.ode import OdeModel, as_outcomes

WORTH_COMPILING = 5e8  # rows times substeps: it takes about 15 s, and saves about 30 ns on each
_LEAST_ROWS = 1 << 12
_SAME = 1e-9


def may_compile(equation: Equation, device: torch.device) -> bool:
    """Whether nothing ends or depends on the time, and there is a C++ compiler."""
    is_plain = not (equation.can_end or equation.is_timed or equation.domain.integer)
    return is_plain and device.type == "cpu" and shutil.which(os.environ.get("CXX", "g++")) is not None


@dataclass(frozen=True)
class CompiledOde(OdeModel):
    """Its first batch must agree with the plain model, which it falls back to for good if anything goes wrong."""

    _state: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def is_compiled(self) -> bool:
        return self._state.get("substep") is not None

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        if barrier is not None or len(states) * len(actions) < _LEAST_ROWS:
            return super().outcomes(states, actions, t, barrier)
        if "substep" not in self._state:
            plain = super().outcomes(states, actions, t)
            self._state["substep"] = self._tried(states, actions, plain)
            return plain
        if self.is_compiled:
            found = self._attempted(self._state["substep"], states, actions)
            if found is None:
                self._state["substep"] = None
            elif math.isfinite(found.rewards.sum() + found.arrivals.sum()):
                return found
        return super().outcomes(states, actions, t)

    def _attempted(self, substep: Any, states: Tensor, actions: Tensor) -> Outcomes | None:
        """Any batch may be compiled anew, and so may fail."""
        with warnings.catch_warnings(action="ignore"):
            try:
                return self._followed(substep, states, actions)
            except Exception:  # whatever the user's code does that cannot be traced
                return None

    def _tried(self, states: Tensor, actions: Tensor, plain: Outcomes) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                substep = torch.compile(self._substep(), fullgraph=True, dynamic=False)
        except RuntimeError:  # torch cannot compile under this Python
            return None
        found = self._attempted(substep, states, actions)
        if found is None:
            return None
        gaps = self.equation.domain.displacement(found.arrivals, plain.arrivals).abs().amax((0, 1, 2))
        widths = self.equation.domain.high - self.equation.domain.low
        earns_alike = (found.rewards - plain.rewards).abs().max() <= _SAME * plain.rewards.abs().max()
        return substep if earns_alike and (gaps <= _SAME * widths).all() else None

    def _substep(self) -> Any:
        """On `[d, B]`, so that each variable is read and written as whole vectors."""
        domain = self.equation.domain
        dynamics: Any = self.equation.dynamics.function
        reward = self.equation.running_reward.function
        faces = list(zip(domain.low.tolist(), domain.high.tolist(), domain.periodic, strict=True))
        step = self.time_step.dt / self.time_step.substeps

        def moved(x: Tensor, slopes: Tensor, length: float) -> Tensor:
            rows = []
            for axis, (low, high, wraps) in enumerate(faces):
                row = x[axis] + length * slopes[:, axis]
                rows.append(
                    row - (high - low) * ((row - low) / (high - low)).floor()
                    if wraps
                    else row.clamp(low, high)
                )
            return torch.stack(rows)

        def substep(x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
            u = u.movedim(0, -1)
            middle = moved(x, dynamics(x.T, u), step / 2).T
            slopes = dynamics(middle, u)
            rates = 0 if reward is None else reward(middle, u)
            return moved(x, slopes, step), rates + (slopes - slopes).sum(1)

        return substep

    def _followed(self, substep: Any, states: Tensor, actions: Tensor) -> Outcomes:
        discount = self.equation.discount
        dt, substeps = self.time_step
        starts, held = every_pair(states, actions)
        x = torch.stack(starts.unbind(1))
        u = held.double().movedim(-1, 0).contiguous()
        rewards = torch.zeros_like(x[0])
        worth = float(discount.during(x.new_tensor(dt / substeps)))
        for number in range(substeps):
            torch._dynamo.maybe_mark_dynamic(x, 1)
            torch._dynamo.maybe_mark_dynamic(u, u.ndim - 1)
            x, rates = substep(x, u)
            rewards.add_(rates, alpha=worth * math.exp(-discount.rate * number * dt / substeps))
        nothing = torch.zeros_like(rewards)
        arrival = Arrival(torch.stack(x.unbind(0), 1), rewards, nothing + dt, nothing.bool(), nothing)
        return as_outcomes([(1.0, arrival)], len(actions), discount)
