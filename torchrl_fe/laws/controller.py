"""All that an export needs of a policy."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

from torchrl_fe.laws.action_table import ActionTable
from torchrl_fe.laws.base import Law, Time
from torchrl_fe.laws.coverage import Coverage
from torchrl_fe.laws.filter import Filter
from torchrl_fe.laws.memory import Memory
from torchrl_fe.models.constraints import Allowed


class Acting(Protocol):
    """A policy, as an export traces it."""

    @property
    def law(self) -> Law: ...

    def obeying(self, allowed: Allowed | None) -> Self: ...

    def decide(self, states: Tensor, t: Time) -> Tensor: ...


class Controller(NamedTuple):
    """A policy, with what its caller must know.

    Attributes:
        acting: gives it on torch's own operators; by a compact table, if there is one; and whether for float32.
        law: what a compact table stands for.
        limits: `[2, c]`, if that law gives numbers and not one of `actions`.
        filter: for the caller's own actions.
    """

    acting: Callable[[ActionTable | None, bool], Acting]
    law: Law
    coverage: Coverage
    actions: Tensor
    limits: Tensor | None
    bounds: Tensor  # [3, d]: the low corner, the middle and the high corner
    horizon: float | None
    period: float | None
    takes_mask: bool  # whether the caller must say which actions are allowed
    labels: dict[str, Any]  # for people: names, gamma and the horizon
    memory: Memory | None = None
    filter: Filter | None = None

    @property
    def observed(self) -> int:
        """How many variables the caller gives."""
        return self.bounds.shape[1] if self.memory is None else self.memory.observed
