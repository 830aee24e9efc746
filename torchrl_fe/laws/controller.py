"""All that an export needs of a policy."""

from typing import Any, NamedTuple

from torch import Tensor

from torchrl_fe.laws.base import Law
from torchrl_fe.laws.memory import Memory


class Controller(NamedTuple):
    """A law, with the actions that it chooses among and the region that it knows."""

    law: Law
    actions: Tensor
    bounds: Tensor  # [3, d]: the low corner, the middle and the high corner
    horizon: float | None
    takes_mask: bool  # whether the caller must say which actions are allowed
    labels: dict[str, Any]  # for people: names, gamma and the horizon
    memory: Memory | None = None
