"""The policy that copies a log's own controller."""

import dataclasses
from typing import Self

from torch import Tensor

from torchrl_fe.kernels.metric import Metric
from torchrl_fe.laws.base import Time
from torchrl_fe.laws.clone import CloneLaw, Imitation
from torchrl_fe.laws.network import Network
from torchrl_fe.policies.voronoi import VoronoiPolicy


class ClonePolicy(VoronoiPolicy):
    """It acts by a small function of the state. `value`, `plan` and `explain` use a model of the log.

    `q_values` gives the value for the action that it takes, and ranks the others by how much the controller would
    favour them. A continuous action lies anywhere in the logged range; under constraints it is one of `actions`.
    """

    kind = "clone"

    @classmethod
    def from_critic(cls, critic: VoronoiPolicy, imitation: Imitation) -> Self:
        """`critic` holds the values of following `imitation`."""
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
        policy = cls(tensors, critic.settings | {"clone": shape}, critic.report)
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
    def _limits(self) -> Tensor | None:
        return self._buffers.get("clone_limits") if self.settings["clone"]["is_continuous"] else None

    def _decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        if self._allowed is not None:
            return super()._decide(states, t, running)
        return self._derived().imitation.actions(states)
