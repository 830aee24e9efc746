"""What code that may be traced into a graph needs to know of that."""

from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor


class Tracer(Protocol):
    """Follows a function of a batch, to learn what it does to one row."""

    def is_traced(self, value: Any) -> bool:
        """Whether it is a tensor that depends on the function's arguments."""

    def exclude(self, mask: Tensor) -> None:
        """Note that the graph does not hold for the rows in which `mask` `[B, ...]` has an entry set."""

    def as_tensor(self, value: Any) -> Any:
        """The tensor that a traced NumPy array, or a list that holds some, stands for. Anything else is kept."""


class Inert:
    """Marks objects that a tracer need not search for a user's changing variables."""


current_tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def seldom_any(mask: Tensor) -> bool:
    """`mask.any()`, for a branch that raises or that few rows take. A trace leaves it out, and excludes those rows."""
    tracer = current_tracer.get()
    if tracer is None:
        return bool(mask.any())
    tracer.exclude(mask)
    return False
