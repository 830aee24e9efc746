"""The problem of Munos (1996), section 2."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torchrl_fe.checks import as_number, as_states, as_tensor, require_choice
from torchrl_fe.inputs.actions import as_action_set
from torchrl_fe.inputs.box import Box
from torchrl_fe.inputs.constraints import Allowed, permitted

if TYPE_CHECKING:
    from torchrl_fe.equations.simulator import Simulator


class ControlProblem:
    """Maximise the integral of gamma**t r(x, u), plus gamma**t R(x) if the trajectory ends.

    The functions take batches, `x` `[B, d]` and `u` `[B]` or `[B, c]`, always with `x` inside the box.

    Args:
        dynamics: `(x, u) -> dx/dt [B, d]`.
        actions: `[m]` or `[m, c]`.
        domain: the box, and what its faces do.
        gamma: the discount per unit of time. 1 needs a horizon when solving.
        running_reward: r, `(x, u) -> [B]`, per unit of time; 0 if not given.
        terminal_reward: R, `x -> [B]`, paid at an exit or in the terminal set; 0 if not given.
        is_terminal: `x -> bool [B]`, true inside targets and obstacles.
        noise: sigma, `(x, u) -> [B, d, q]`, for dx = f dt + sigma dW.
        allowed: `x -> bool [B, m]`, the actions that may be taken. Acting then needs it too.
        dtype: the float type that the functions get.
        starts: `[B, d]` initial states to score a policy from.
    """

    def __init__(
        self,
        dynamics: Callable[[Tensor, Tensor], Tensor],
        actions: Any,
        domain: Box,
        gamma: float,
        running_reward: Callable[[Tensor, Tensor], Tensor] | None = None,
        terminal_reward: Callable[[Tensor], Tensor] | None = None,
        is_terminal: Callable[[Tensor], Tensor] | None = None,
        *,
        noise: Callable[[Tensor, Tensor], Tensor] | None = None,
        allowed: Allowed | None = None,
        dtype: torch.dtype = torch.float64,
        starts: Any = None,
        state_names: Sequence[str] | None = None,
    ) -> None:
        if not isinstance(domain, Box):
            raise ValueError(f"domain must be a fe.Box(low, high, boundary), got {domain!r:.80}")
        require_choice("dtype", dtype, (torch.float32, torch.float64))
        self.dynamics, self.running_reward, self.noise = dynamics, running_reward, noise
        self.terminal_reward, self.is_terminal, self.allowed = terminal_reward, is_terminal, allowed
        for name, function in vars(self).items():
            if not callable(function) and (function is not None or name == "dynamics"):
                raise ValueError(f"{name} must be a function of a batch of states, got {function!r:.80}")
        self.actions, self.domain, self.dtype = as_action_set(actions, "cpu"), domain, dtype
        self.gamma = as_number("gamma", gamma, high=1, ends="(]")
        self.starts = None if starts is None else as_states("starts", starts, domain.dimension, "cpu")[0]
        self.state_names = None if state_names is None else [str(name) for name in state_names]
        if self.state_names is not None and len(self.state_names) != domain.dimension:
            raise ValueError(f"state_names needs {domain.dimension} name(s), got {self.state_names}")

    def replace(self, **changes: Any) -> "ControlProblem":
        """A copy with some constructor arguments changed."""
        return ControlProblem(**{**vars(self), **changes})

    def simulator(self, dt: float, substeps: int | None = None, seed: int = 0) -> "Simulator":
        """A step function for `fe.rollout` that holds each action for `dt`, or until the trajectory ends."""
        from torchrl_fe.equations.simulator import Simulator

        return Simulator(self, dt, substeps, seed)

    @property
    def can_end(self) -> bool:
        return self.is_terminal is not None or self.domain.has_exits

    def velocities(self, states: Tensor, actions: Tensor) -> Tensor:
        return checked_call("dynamics", self.dynamics, states.shape, self.dtype, states, actions)

    def diffusions(self, states: Tensor, actions: Tensor) -> Tensor:
        return checked_call("noise", self.noise, (*states.shape, None), self.dtype, states, actions)

    def require_no_noise(self, method: str, remedy: str) -> None:
        if self.noise is not None:
            raise ValueError(f"{method} cannot honour the problem's noise; {remedy}")

    def reward_rates(self, states: Tensor, actions: Tensor) -> Tensor:
        return checked_call(
            "running_reward", self.running_reward, states.shape[:1], self.dtype, states, actions
        )

    def prizes(self, states: Tensor) -> Tensor:
        return checked_call("terminal_reward", self.terminal_reward, states.shape[:1], self.dtype, states)

    def permitted(self, states: Tensor) -> Tensor:
        assert self.allowed is not None
        return permitted(self.allowed, states.to(self.dtype), len(self.actions))

    def in_terminal_set(self, states: Tensor) -> Tensor:
        return checked_call("is_terminal", self.is_terminal, states.shape[:1], self.dtype, states, flags=True)


def checked_call(
    name: str,
    function: Callable[..., Any] | None,
    shape: tuple[int | None, ...],
    dtype: torch.dtype,
    *arguments: Tensor,
    flags: bool = False,
) -> Tensor:
    """A user's function of states (and actions), as float64 or as flags. One that was not given is zero.

    A size of None in `shape` is the function's to choose.
    """
    states = arguments[0]
    if function is None or not states.shape[0]:
        return states.new_zeros(
            [1 if size is None else size for size in shape], dtype=torch.bool if flags else torch.float64
        )
    given = [_own_copy(argument).to(dtype) for argument in arguments]
    answer = as_tensor(f"the result of {name}", function(*given), states.device)
    fits = answer.ndim == len(shape) and all(
        size == found or (size is None and found) for size, found in zip(shape, answer.shape, strict=True)
    )
    if not fits:
        if answer.ndim or len(shape) > 1:
            raise ValueError(
                f"{name} returned shape {list(answer.shape)} for {len(states)} states such as "
                f"{states[0].tolist()}; it must return {str(list(shape)).replace('None', 'q')}"
            )
        answer = answer.expand(len(states))
    if flags:
        if answer.dtype != torch.bool:
            raise ValueError(
                f"{name} returned {answer.dtype} at {states[0].tolist()}; it must return booleans"
            )
        return answer
    answer = answer.double()
    if not answer.sum().isfinite():
        row = int((~answer.isfinite()).reshape(len(states), -1).any(1).int().argmax())
        action = f" under the action {arguments[1][row].tolist()}" if len(arguments) > 1 else ""
        raise ValueError(
            f"{name} returned {answer[row].tolist()} at the state {states[row].tolist()}{action}; "
            "it must be finite throughout the box"
        )
    return answer


def _own_copy(batch: Tensor) -> Tensor:
    """A contiguous copy, which the function may change or view as it likes. Stacking is the quickest."""
    return batch.clone() if batch.is_contiguous() or batch.ndim == 1 else torch.stack(batch.unbind(1), 1)
