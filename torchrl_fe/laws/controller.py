"""All that an export needs of a policy."""

from typing import Any, NamedTuple

from torch import Tensor

from torchrl_fe.laws.base import Law, Time
from torchrl_fe.laws.clone import CloneLaw
from torchrl_fe.laws.memory import Memory
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.laws.safety import SafetyLaw


class Filter(NamedTuple):
    """A safety filter for one control period."""

    law: SafetyLaw
    is_held: bool  # whether the period is longer than the law's time step

    def apply(self, states: Tensor, proposed: Tensor, t: Time) -> Tensor:
        return self.law.filter(states, proposed, t, self.is_held)


class Controller(NamedTuple):
    """A law, with the actions that it chooses among and the region that it knows."""

    law: Law
    actions: Tensor
    bounds: Tensor  # [3, d]: the low corner, the middle and the high corner
    horizon: float | None
    takes_mask: bool  # whether the caller must say which actions are allowed
    labels: dict[str, Any]  # for people: names, gamma and the horizon
    memory: Memory | None = None
    filter: Filter | None = None
    takes_proposal: bool = False  # whether the filter gets the caller's action, in place of the law's

    @property
    def is_continuous(self) -> bool:
        """Whether the law gives numbers, and not one of `actions`."""
        law = self.law
        steers = isinstance(law, MeshLaw) and law.steering is not None
        return not self.takes_mask and (steers or (isinstance(law, CloneLaw) and law.imitation.is_continuous))
