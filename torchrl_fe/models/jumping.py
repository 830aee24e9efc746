"""Rare jumps of the state. A log holds too few near any one place for its neighbours to show their risk."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from torchrl_fe.models.base import Barrier, Model, Outcomes


class RareJumps(NamedTuple):
    """The first is none at all."""

    offsets: Tensor  # [K, d]
    chances: Tensor  # [K]


@dataclass(frozen=True)
class WithRareJumps(Model):
    """A model with one arrival for each action, from which a jump may then carry the state on."""

    model: Model
    jumps: RareJumps

    @property
    def actions(self) -> Tensor:  # type: ignore[override]
        return self.model.actions

    @property
    def work_per_state(self) -> int:
        return self.model.work_per_state * len(self.jumps.chances)

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        rewards, weights, arrivals, *_ = self.model.outcomes(states, actions, t, barrier)
        return Outcomes(
            rewards, weights * self.jumps.chances, arrivals + self.jumps.offsets.to(arrivals.dtype)
        )
