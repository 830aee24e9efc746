"""The ends of an interval, where one or both depend on the state or the time."""

from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.statement.compilation import spread_rows
from torchrl_fe.statement.inputs import cycled
from torchrl_fe.statement.user_functions import call_on_batch, takes_time, with_time
from torchrl_fe.support.checks import as_floats
from torchrl_fe.support.tracing import seldom_any

_TRIED_TIMES = 97


class Bounds:
    """Each end is a function of a batch of states, or is fixed."""

    def __init__(self, low: Any, high: Any) -> None:
        given = {"low": low, "high": high}
        self._ends = {
            name: end if callable(end) else as_floats(name, end, "cpu") for name, end in given.items()
        }
        self.takes_time = any(callable(end) and takes_time(end, 1) for end in given.values())

    def at(self, states: Tensor, t: float | Tensor) -> tuple[Tensor, Tensor]:
        """Each `[B]` or `[B, c]`, of float64."""
        low, high = (self._end(name, states, t) for name in self._ends)
        if low.ndim != high.ndim:
            low, high = (end.reshape(len(states), -1) for end in (low, high))
        if low.shape != high.shape and 1 not in (low.shape[-1], high.shape[-1]):
            raise ValueError(f"low has {low.shape[-1]} numbers for each state, but high has {high.shape[-1]}")
        low, high = torch.broadcast_tensors(low, high)
        if seldom_any(low > high):
            row = int((low > high).nonzero()[0, 0])
            raise ValueError(
                f"at the state {states[row].tolist()} low is {low[row].tolist()}, above high, {high[row].tolist()}; "
                "clamp one to the other"
            )
        return low, high

    def _end(self, name: str, states: Tensor, t: float | Tensor) -> Tensor:
        end = self._ends[name]
        if not callable(end):
            return end.to(states.device).double().expand(len(states), *end.shape)
        returned = call_on_batch(name, with_time(end, 1, t), states.clone())
        found = as_floats(f"the result of {name}", returned, states.device).double()
        found = found if found.ndim else found.expand(len(states))
        if found.ndim > 2 or len(found) != len(states):
            raise ValueError(
                f"{name} returned shape {list(found.shape)} for {len(states)} states, and not [B] or [B, c]"
            )
        return found

    def clipped(self, states: Tensor, actions: Tensor, t: float | Tensor) -> Tensor:
        return actions.clamp(*self.at(states, t)).to(actions.dtype)

    def traced(self, states: Tensor, horizon: float | None) -> RowFunction:
        """From the state and the time to the low end and the high one. A policy must be able to keep it."""
        examples = spread_rows(states)
        times = cycled(
            torch.arange(_TRIED_TIMES, dtype=torch.float64) * (horizon or 0) / _TRIED_TIMES, examples
        )
        function = RowFunction(
            "an end of the Interval", self.at, lambda: [examples, times], device=states.device
        )
        if function.trace is None:
            raise ValueError(
                f"{function.name} {function.untraced[function.name]}, but a policy must keep it as a trace; "
                "write it in torch, or in a System state it by a reward of -inf"
            )
        return function
