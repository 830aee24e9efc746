"""Flows: what an integrator needs to know of a system in continuous time."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.models.interval import Interval
from torchrl_fe.models.user_functions import UserFunction
from torchrl_fe.support.discounting import Discount

_SAMPLES = 32
_TURN = 0.2  # of an interval
_SAME = 0.01  # which allows 3.14 for pi


class Flow:
    """dx/dt and a reward rate over a box, and the places where trajectories end."""

    domain: Box
    is_partial = False  # whether it is unknown in places, where its velocities are NaN
    is_timed = False

    def at(self, t: float) -> Self:
        """The flow as it is at that time, held so."""
        return self

    @property
    def has_terminal_set(self) -> bool:
        return False

    @property
    def has_running_reward(self) -> bool:
        return True

    @property
    def unchecked(self) -> Self:
        """The same flow, but not looking whether its answers are finite, since that waits for a GPU."""
        return self

    @property
    def can_end(self) -> bool:
        return self.has_terminal_set or self.domain.has_exits

    def velocities(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.rates(states, actions)[0]

    def rates(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The velocities `[B, d]` and the reward rates `[B]`."""
        raise NotImplementedError

    def in_terminal_set(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def terminal_rewards(self, states: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Equation(Flow):
    """A `ControlProblem` as the models see it: the user's functions, each behind its checks."""

    domain: Box
    actions: Tensor
    discount: Discount
    dynamics: UserFunction
    running_reward: UserFunction
    terminal_reward: UserFunction
    is_terminal: UserFunction
    noise: UserFunction
    clearance: UserFunction
    switch: UserFunction  # [B, d + 1]: the state at once after an action, and what that pays
    jumps: UserFunction  # [B, J, d + 1]: where each kind of jump lands, and its rate
    interval: Interval | None = None  # of which `actions` are then only the levels
    is_timed: bool = False
    is_disturbed: bool = False  # if so, this is the flow under the calmest disturbance

    @property
    def _functions(self) -> dict[str, UserFunction]:
        return {name: field for name, field in vars(self).items() if isinstance(field, UserFunction)}

    @property
    def timed_functions(self) -> list[str]:
        return [name for name, function in self._functions.items() if function.takes_time]

    def at(self, t: float) -> Self:
        if not self.timed_functions:
            return self
        functions: dict[str, Any] = {name: function.at(t) for name, function in self._functions.items()}
        return dataclasses.replace(self, is_timed=False, **functions)

    @cached_property
    def unchecked(self) -> Self:  # type: ignore[override]
        functions: dict[str, Any] = {name: function.unchecked() for name, function in self._functions.items()}
        return dataclasses.replace(self, **functions)

    @property
    def has_running_reward(self) -> bool:
        return self.running_reward.function is not None

    @property
    def has_limits(self) -> bool:
        return self.domain.has_limits or self.clearance.function is not None

    @property
    def has_modes(self) -> bool:
        return bool(self.domain.integer or self.switch.function or self.jumps.function)

    def switched(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The states from which the actions then act, and what the switch pays. Nothing switches after an end."""
        if self.switch.function is None:
            return states, states.new_zeros(len(states))
        found = self.switch(states, actions)
        ended = self.in_terminal_set(states)
        return states.where(ended[:, None], self.domain.held(found[:, :-1])), found[:, -1] * ~ended

    def jumps_from(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The rates `[B, J]` and the landings `[B, J, d]`."""
        found = self.jumps(states, actions)
        if (found[..., -1] < 0).any():
            raise ValueError("jumps returned a negative rate; give only the rates of leaving each state")
        landings = self.domain.held(found[..., :-1].flatten(0, 1)).view(*found.shape[:2], states.shape[1])
        return found[..., -1] * ~self.in_terminal_set(states)[:, None], landings

    @property
    def has_terminal_set(self) -> bool:
        return self.is_terminal.function is not None

    @property
    def has_noise(self) -> bool:
        return self.noise.function is not None

    def velocities(self, states: Tensor, actions: Tensor) -> Tensor:
        return self.dynamics(states, actions)

    def rates(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return self.dynamics(states, actions), self.running_reward(states, actions)

    def in_terminal_set(self, states: Tensor) -> Tensor:
        return self.is_terminal(states)

    def terminal_rewards(self, states: Tensor) -> Tensor:
        return self.terminal_reward(states)

    def action_periods(self, device: torch.device) -> Tensor:
        """`[c]`: the width of the interval for each number that is an angle, and otherwise 0."""
        assert self.interval is not None
        generator = torch.Generator().manual_seed(0)
        states = self.domain.sample(_SAMPLES, generator).to(device)
        states = states[~self.in_terminal_set(states)]
        drawn = self.interval.sample(len(states), generator).to(device)
        periods = []
        for number, (low, high) in enumerate(self.interval.limits.T.tolist()):
            moves = []
            for share in (0, 1, _TURN, 1 - _TURN):
                drawn.view(len(states), len(self.interval.spacing))[:, number] = low + share * (high - low)
                moves.append(self.velocities(states, drawn))
            # An even function has equal ends too, but it is no angle.
            wraps = (moves[0] - moves[1]).norm() < _SAME * (moves[2] - moves[3]).norm()
            periods.append((high - low) * bool(wraps))
        return states.new_tensor(periods)

    def require_payable_terminal_reward(self) -> None:
        if self.terminal_reward.function is not None and not self.can_end:
            raise ValueError(
                "terminal_reward is never paid, because there is no exit face and no is_terminal; "
                "for a reward at the horizon, give solve_hjb final_reward= in its place"
            )

    def require_no_noise(self, method: str, remedy: str) -> None:
        if self.has_noise:
            raise ValueError(f"{method} cannot honour the problem's noise; {remedy}")

    def require_plain(self, method: str, remedy: str) -> None:
        """With no time, no hard limits, no modes and no disturbance."""
        found = {
            "dependence on t": self.timed_functions,
            "limits": self.has_limits,
            "modes": self.has_modes,
            "disturbances": self.is_disturbed,
        }
        for feature in (feature for feature, is_there in found.items() if is_there):
            raise ValueError(f"{method} cannot honour the problem's {feature}; {remedy}")


class StraightLines(Flow):
    """Straight motion among the ends of another flow. An "action" `[d + 1]` is a velocity and a reward rate."""

    def __init__(self, ends: Flow) -> None:
        self.domain = ends.domain
        self._ends = ends

    @property
    def has_terminal_set(self) -> bool:
        return self._ends.has_terminal_set

    def rates(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return actions[:, :-1], actions[:, -1]

    def in_terminal_set(self, states: Tensor) -> Tensor:
        return self._ends.in_terminal_set(states)

    def terminal_rewards(self, states: Tensor) -> Tensor:
        return self._ends.terminal_rewards(states)
