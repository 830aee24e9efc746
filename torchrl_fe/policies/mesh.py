"""The policy that the finite-element methods give: Q-values on the vertices of a mesh."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.inputs.box import Box
from torchrl_fe.policies.base import Policy, Time


class MeshPolicy(Policy):
    """`q_values` interpolates Q and `value` interpolates V = max Q, linearly in each simplex and in time.

    A state outside the box counts as the nearest one inside, after periodic axes are wrapped.

    Attributes:
        values: Q, `[layers, vertices, m]`. With a horizon, layer s has s steps to go; otherwise there is one.
        visited: `[vertices, m]`, the pairs that were seen, if it was learned from trajectories.
        permitted: `[vertices, m]`, the pairs that count towards V, if it was made with constraints.
    """

    kind = "mesh"

    @classmethod
    def from_mesh(
        cls,
        mesh: Mesh,
        q: Tensor,
        actions: Tensor,
        report: dict[str, Any],
        marks: dict[str, Tensor],
        **settings: Any,
    ) -> Self:
        low, high = mesh.domain.low, mesh.domain.high
        bounds = torch.stack([low, (low + high) / 2, high]).to(mesh.device)
        tensors = {"actions": actions.to(mesh.device, copy=True), "bounds": bounds, "values": q}
        cells = mesh.cells
        if isinstance(mesh, TreeMesh):
            tensors["tree"], cells = mesh.children, mesh.roots.cells
        geometry = {"cells": cells, "boundary": [list(faces) for faces in mesh.domain.faces]}
        policy = cls(tensors | marks, {"action_names": None, **geometry, **settings}, report)
        policy.backend, policy._derived["mesh"] = mesh.backend, mesh
        return policy

    @property
    def mesh(self) -> Mesh:
        mesh = self._derived.get("mesh")
        if mesh is None or self.backend not in ("auto", mesh.backend):
            domain = Box(self.bounds[0], self.bounds[2], self.settings["boundary"])
            mesh = KuhnMesh(domain, self.settings["cells"], self.device, self.backend)
            mesh = self._derived["mesh"] = (
                TreeMesh(mesh, self.get_buffer("tree")) if hasattr(self, "tree") else mesh
            )
        return mesh

    @property
    def steps(self) -> int:
        return len(self.values) - 1

    def _q_values(self, states: Tensor, t: Time) -> Tensor:
        return self._interpolate(states, t, lambda q, vertices: q)

    def _value(self, states: Tensor, t: Time) -> Tensor:
        return self._interpolate(states, t, self._vertex_values)[:, 0]

    def _vertex_values(self, q: Tensor, vertices: Tensor) -> Tensor:
        q = q.where(self.get_buffer("permitted")[vertices], -torch.inf) if self.constrained else q
        return q.amax(-1, keepdim=True)

    def _interpolate(self, states: Tensor, t: Time, read: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        vertices, weights = self.mesh.corners(states)
        if self.horizon is None:
            at_corners = read(self.values[0, vertices], vertices)
        else:
            times = torch.as_tensor(t, dtype=torch.float64, device=self.device).reshape(-1, 1)
            to_go = (self.steps * (1 - times / self.horizon)).clamp(0, self.steps)
            layer = to_go.long().clamp(max=self.steps - 1)
            fewer, more = (read(self.values[layer + extra, vertices], vertices) for extra in (0, 1))
            at_corners = torch.lerp(fewer, more, (to_go - layer)[..., None])
        return (at_corners * weights.unsqueeze(2)).sum(1)
