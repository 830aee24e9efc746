"""The arguments that every function of a problem is adapted to."""

from typing import Any, NamedTuple

from torch import Tensor

_TIMES = (0.0, 0.13, 0.37, 0.62, 0.88)  # shares of a horizon, which no schedule of round numbers shares


class Inputs(NamedTuple):
    """Tensors with a row each, or the nodes of one row. A function takes those that it has parameters for."""

    x: Any  # the state
    u: Any = None  # the action
    d: Any = None  # the disturbance; None for the one in the middle of the list
    w: Any = None  # the shock
    t: Any = 0.0  # the time, which may be one number for all rows

    def rows(self, rows: Tensor | slice) -> "Inputs":
        return Inputs(*(field[rows] if isinstance(field, Tensor) else field for field in self))

    def repeated(self, count: int) -> "Inputs":
        """With each row so many times in turn."""
        if count == 1:
            return self
        return Inputs(
            *(each.repeat_interleave(count, 0) if isinstance(each, Tensor) else each for each in self)
        )


def cycled(values: Tensor, states: Tensor) -> Tensor:
    """One of a list for each of the states, in turn."""
    return values.to(states.device).repeat(-(-len(states) // len(values)), *[1] * (values.ndim - 1))[
        : len(states)
    ]


def sampled_times(horizon: float | None, is_timed: bool) -> list[float]:
    """Those at which functions are measured."""
    return [share * (horizon or 0) for share in _TIMES] if is_timed else [0.0]
