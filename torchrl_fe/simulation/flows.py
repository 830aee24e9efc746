"""Flows: what the integrator needs to know of a system in continuous time. A `Problem` is one."""

from dataclasses import dataclass
from typing import Any, Protocol

from torchrl_fe.geometry.box import Box
from torchrl_fe.statement.compilation import Compilation
from torchrl_fe.statement.problem import Problem


class Rates(Protocol):
    """dx/dt and a reward rate over a box. Each function takes `Inputs`."""

    @property
    def domain(self) -> Box: ...

    @property
    def is_partial(self) -> bool:
        """Whether it is unknown in places, where its velocities are NaN."""

    @property
    def dynamics(self) -> Any: ...

    @property
    def running_reward(self) -> Any: ...


class Flow(Rates, Protocol):
    """The same, with the places where trajectories end."""

    @property
    def compilation(self) -> Compilation: ...

    @property
    def can_end(self) -> bool: ...

    @property
    def has_running_reward(self) -> bool: ...

    @property
    def is_terminal(self) -> Any: ...

    @property
    def terminal_reward(self) -> Any: ...


@dataclass(frozen=True)
class StraightLines:
    """Straight motion among the ends of a problem. An "action" `[d + 1]` is a velocity and a reward rate."""

    ends: Problem
    is_partial = False
    has_running_reward = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ends, name)

    def dynamics(self, x: Any, u: Any, *others: Any) -> Any:
        return u[:-1]

    def running_reward(self, x: Any, u: Any, *others: Any) -> Any:
        return u[-1]
