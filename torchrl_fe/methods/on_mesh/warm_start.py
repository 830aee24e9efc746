"""What a solve takes from the solution of a like problem. A poor one costs time, and changes no answer."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.ticks import Layout, Ticks, ticks_of
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.support.progress import chunks

_VERTICES_PER_CHUNK = 1 << 16


class Start(NamedTuple):
    """At each vertex."""

    values: Tensor
    commands: Tensor | None = None  # [vertices, c]

    @classmethod
    def on(cls, mesh: Mesh, policy: MeshPolicy) -> Self:
        law = policy.mesh_law

        def read(field: Callable[[Tensor, float], Tensor]) -> Tensor:
            return values_on(mesh, lambda states: field(states.to(policy.device), 0.0).to(mesh.device))

        return cls(read(law.finite_values), None if law.steering is None else read(law.commands))


def values_on(mesh: Mesh, read: Callable[[Tensor], Tensor]) -> Tensor:
    """A first guess at its vertices, from a function that reads another mesh's values."""
    parts = chunks("Refining the values", mesh.size, _VERTICES_PER_CHUNK)
    return torch.cat([read(mesh.states(part)) for part in parts])


def require_start(start: Any, domain: Box, horizon: Any) -> None:
    """Raise unless it is None, or a policy that a solve in that box can begin from."""
    if start is None:
        return
    if not isinstance(start, MeshPolicy) or start.dimension != domain.dimension:
        raise ValueError(f"start must be a policy on a mesh with {domain.dimension} axes, got {start!r:.80}")
    if horizon is not None or start.horizon is not None:
        raise ValueError(
            "start applies only with no horizon, since a horizon is solved in one pass; leave it out"
        )


def layout_like(policy: MeshPolicy, domain: Box) -> Layout:
    """That of its mesh, stretched to a box."""
    mesh: Any = policy.mesh
    roots = mesh if isinstance(mesh, KuhnMesh) else mesh.roots
    layout: Layout = []
    for spacing, old, new in zip(roots.layout, roots.domain.axes, domain.axes, strict=True):
        if new.is_whole:
            layout.append(round(new.high - new.low))
        elif isinstance(spacing, int) or (old.low, old.high) == (new.low, new.high):
            layout.append(spacing)
        else:
            inner = new.low + (ticks_of(spacing, old)[1:-1] - old.low) * (
                (new.high - new.low) / (old.high - old.low)
            )
            layout.append(Ticks([new.low, *inner.tolist(), new.high]))
    return layout
