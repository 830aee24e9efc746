"""The policy that the finite-element methods give: Q-values on the vertices of a mesh."""

from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.policies.base import Policy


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
    def from_law(
        cls,
        law: MeshLaw,
        actions: Tensor,
        settings: dict[str, Any],
        report: dict[str, Any],
        visited: Tensor | None = None,
    ) -> Self:
        mesh = law.mesh
        domain = mesh.domain
        # The keys are the names in a file.
        tensors = {
            "actions": actions.to(mesh.device, copy=True),
            "bounds": torch.stack([domain.low, (domain.low + domain.high) / 2, domain.high]).to(mesh.device),
            "values": law.q,
            "tree": mesh.children if isinstance(mesh, TreeMesh) else None,
            "permitted": law.permitted,
            "visited": visited,
        }
        roots = mesh.roots if isinstance(mesh, TreeMesh) else mesh
        settings = {**settings, "cells": roots.cells, "boundary": [list(faces) for faces in domain.faces]}
        policy = cls(
            {name: tensor for name, tensor in tensors.items() if tensor is not None}, settings, report
        )
        policy.backend = mesh.backend
        policy._remember(law)
        return policy

    def _derive(self) -> MeshLaw:
        domain = Box(self.bounds[0], self.bounds[2], self.settings["boundary"])
        roots = KuhnMesh(domain, self.settings["cells"], self.device, self.backend)
        tree = self._buffers.get("tree")
        mesh = roots if tree is None else TreeMesh(roots, tree)
        return MeshLaw(mesh, self.values, self.horizon, self._buffers.get("permitted"))

    @property
    def mesh(self) -> Mesh:
        """The mesh that the values live on."""
        return self._derived().mesh

    @property
    def steps(self) -> int:
        return len(self.values) - 1
