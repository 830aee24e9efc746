"""What code that may be traced into a graph needs to know of that."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from torch import Tensor


class Tracer(Protocol):
    """Follows a function of a batch, to learn what it does to one row."""

    keeps_loops: bool  # as an export does. Any other unrolls them

    def is_traced(self, value: Any) -> bool:
        """Whether it is a tensor that depends on the function's arguments."""

    def may_be_set(self, mask: Tensor, is_an_error: bool) -> bool:
        """Whether to take a branch for the rows in which `mask` `[B, ...]` has an entry set."""

    def kept_whole(self, meaning: Any, work: Callable[[Tensor], Any], argument: Tensor) -> Any:
        """The tensors that `work` gives. An emitter may know it by its `meaning`, and have its own code for it."""

    def as_tensor(self, value: Any) -> Any:
        """The tensor that a traced NumPy array, or a list that holds some, stands for. Anything else is kept."""


class Inert:
    """Marks objects that a tracer need not search for a user's changing variables."""


current_tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def seldom_any(mask: Tensor, is_an_error: bool = True) -> bool:
    """`mask.any()`, for a branch that raises or that few rows take. Its code must be right for the other rows too."""
    tracer = current_tracer.get()
    return (
        bool(mask.any())
        if tracer is None or not tracer.is_traced(mask)
        else tracer.may_be_set(mask, is_an_error)
    )
