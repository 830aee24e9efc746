"""NumPy arrays that stand for traced tensors."""

from typing import Any

from torchrl_fe.graph.tracing.hooks import QuietTensor
from torchrl_fe.graph.tracing.refusals import no_rule


class TracedTensor(QuietTensor):
    """A tensor that depends on the arguments."""


def holds_traced(value: Any) -> bool:
    """Whether it is a traced array."""
    return False


def as_tensor(value: Any) -> Any:
    """The tensor that it stands for."""
    raise no_rule("NumPy")


TracedArray = entries_of = as_tensor
