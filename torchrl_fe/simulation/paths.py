"""What the integrator keeps of a path, and the ways in which others join in."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.trees import Vector
from torchrl_fe.statement.inputs import Inputs


class Path(NamedTuple):
    """One row, up to the start of the substep in which it stops, if it does."""

    x: Vector
    reward: Any = 0.0  # the running reward, discounted to the start
    decay: Any = 1.0
    substeps: Any = 0.0  # how many it has taken
    stops: Any = False
    lead: Any = -1.0  # if the flow ends it, the share of that substep left at the first look that showed so
    leap: Any = None  # a straight move on which noise or a jump has ended it; 0 if none has
    touched_a_wall: Any = False
    notes: Any = ()


class Arrival(NamedTuple):
    """Where trajectories are after one time step, or where they ended: tensors, or the nodes of one row."""

    states: Any
    rewards: Any  # the running reward, discounted to the start
    durations: Any
    ended: Any
    terminal_rewards: Any  # 0 where it has not ended

    def unless(self, mask: Tensor, other: "Arrival") -> "Arrival":
        """`other` in the rows of the mask."""
        pairs = zip(other, self, strict=True)
        return Arrival(*(torch.where(mask.view(-1, *[1] * (one.ndim - 1)), one, own) for one, own in pairs))


class Watch(Protocol):
    """Keeps notes along a path, such as its least clearance. They are a nest of nodes."""

    def begin(self, at: Inputs) -> Any:
        """At the start, before the box holds it."""

    def update(self, notes: Any, end: Vector, t: Node) -> Any:
        """At the end of a substep, likewise."""
