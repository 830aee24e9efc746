"""Policies from a log that act by a small function of the state."""

import dataclasses
from typing import Self

import torch
from torch import Tensor

from torchrl_fe.kernels.metric import Metric
from torchrl_fe.laws.base import Time
from torchrl_fe.laws.clone import CloneLaw, Imitation
from torchrl_fe.laws.memory import Memory
from torchrl_fe.laws.network import Network
from torchrl_fe.policies.voronoi import VoronoiPolicy, bounds_of


class NetworkPolicy(VoronoiPolicy):
    """It acts by a small function of the state. `value`, `plan` and `explain` use a model of the log.

    `q_values` gives the value for the action that it takes, and ranks the others by how much the function favours
    them. A continuous action lies anywhere in its range; under constraints it is one of `actions`.
    """

    @classmethod
    def from_critic(
        cls,
        critic: VoronoiPolicy,
        imitation: Imitation,
        memory: Memory | None = None,
        states: Tensor | None = None,
    ) -> Self:
        """`critic` holds the values of following `imitation`. With a `memory`, some of its `states` give the bounds."""
        network = imitation.network
        # The keys are the names in a file.
        tensors = dict(critic.named_buffers()) | {"clone_frame": network.frame}
        tensors |= {f"clone_layer_{number}": layer for number, layer in enumerate(network.layers)}
        if imitation.limits is not None:
            tensors["clone_limits"] = imitation.limits
        shape = {
            "periods": network.metric.periods,
            "is_quadratic": network.is_quadratic,
            "layers": len(network.layers),
            "is_continuous": imitation.is_continuous,
        }
        settings = critic.settings | {"clone": shape}
        if memory is not None and states is not None:
            tensors["bounds"] = torch.cat([critic.bounds, bounds_of(states[:, memory.observed :])], 1)
            names = memory.names(critic.state_names)
            settings |= memory.settings() | {"state_names": names, "values_by_observation": True}
        policy = cls(tensors, settings, critic.report)
        policy.backend = critic.backend
        policy._remember(CloneLaw(imitation, critic._derived()))
        return policy

    def _derive(self) -> CloneLaw:  # type: ignore[override]
        shape = self.settings["clone"]
        metric = dataclasses.replace(Metric.euclidean(self.dimension), periods=tuple(shape["periods"]))
        layers = tuple(self.get_buffer(f"clone_layer_{number}") for number in range(shape["layers"]))
        network = Network(metric, self.get_buffer("clone_frame"), shape["is_quadratic"], layers)
        imitation = Imitation(
            network, self.actions, self._buffers.get("clone_limits"), shape["is_continuous"]
        )
        return CloneLaw(imitation, super()._derive())

    @property
    def is_continuous(self) -> bool:
        return self.settings["clone"]["is_continuous"] and self._allowed is None

    @property
    def action_limits(self) -> Tensor | None:
        return self._buffers.get("clone_limits") if self.settings["clone"]["is_continuous"] else None

    def _decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        if self._allowed is not None:
            return super()._decide(states, t, running)
        return self._derived().imitation.actions(states)


class ClonePolicy(NetworkPolicy):
    """A copy of the controller that made a log."""

    kind = "clone"


class RiccatiPolicy(NetworkPolicy):
    """The linear-quadratic regulator of a log's model, clipped to the actuator's range."""

    kind = "riccati"
