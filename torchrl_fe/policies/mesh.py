"""The policy that the finite-element methods give: Q-values on the vertices of a mesh."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.tree import TreeMesh
from torchrl_fe.graph.stored import StoredFunction
from torchrl_fe.laws.base import Time
from torchrl_fe.laws.coverage import InTheBox
from torchrl_fe.laws.linear import Handover, LinearLaw
from torchrl_fe.laws.mesh import Gain, Guard, MeshLaw, Steering
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.files import mesh_settings, stored_mesh
from torchrl_fe.support.settings import given

_STEERING_NAMES = (
    "commands",
    "command_values",
    "command_limits",
    "command_periods",
    "command_ended",
)  # in a file
_LINEAR_FIELDS = ("centre", "action", "gain", "limits", "slope", "curvature")
_HANDOVER_NUMBERS = ("level", "period", "patience")
_BOUND_TABLE = "bound_table_"
_GUARD_NAMES = ("action_clearance", "guarded_values", "retreat")


class MeshPolicy(Policy):
    """`q_values` interpolates Q and `value` interpolates V = max Q, linearly in each simplex and in time.

    A state outside the box counts as the nearest one inside, after periodic axes are wrapped. With an
    `Interval`, `act` is continuous, and `actions` are the few levels that `q_values` speaks of.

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
            "clearance": law.clearance,
            **dict(zip(_STEERING_NAMES, law.steering or (), strict=False)),
        }
        roots = mesh.roots if isinstance(mesh, TreeMesh) else mesh
        assert isinstance(roots, KuhnMesh)
        settings = {**settings, **mesh_settings(roots)}
        if law.is_sampled:
            settings["stepwise"] = True
        if law.has_dead_ends:
            settings["has_dead_ends"] = True
        if law.guard is not None:
            tensors |= zip(_GUARD_NAMES, law.guard[:3], strict=True)  # type: ignore[arg-type]
            settings["margin"] = law.guard.margin
        if law.bounds is not None:
            tensors |= {f"{_BOUND_TABLE}{number}": table for number, table in enumerate(law.bounds.tables)}
            settings["action_bounds"] = law.bounds.settings()
        if law.handover is not None:
            linear = law.handover.linear
            tensors |= {f"linear_{name}": getattr(linear, name) for name in _LINEAR_FIELDS}
            tensors["linear_findings"] = law.handover.findings
            numbers = {name: getattr(law.handover, name) for name in _HANDOVER_NUMBERS}
            settings["linear"] = {"value": linear.value, **numbers}
        settings |= given(dt=law.dt, control_period=law.control_period, gain=law.gain and list(law.gain))
        policy = cls(
            {name: tensor for name, tensor in tensors.items() if tensor is not None}, settings, report
        )
        policy.backend = mesh.backend
        policy._remember(law)
        return policy

    def _derive(self) -> MeshLaw:
        roots = stored_mesh(self.bounds, self.settings, self.backend)
        tree = self._buffers.get("tree")
        mesh = roots if tree is None else TreeMesh(roots, tree)
        stored = self._buffers
        steering = None
        if "commands" in stored:
            steering = Steering(*(self.get_buffer(name) for name in _STEERING_NAMES if name in stored))
        guard = bounds = None
        if "margin" in self.settings:
            guard = Guard(*map(stored.get, _GUARD_NAMES), self.settings["margin"])  # type: ignore[arg-type, call-arg]
        if "action_bounds" in self.settings:
            count = sum(name.startswith(_BOUND_TABLE) for name in stored)
            tables = [self.get_buffer(f"{_BOUND_TABLE}{number}") for number in range(count)]
            bounds = StoredFunction.from_settings(self.settings["action_bounds"], tables, self.device)
        return MeshLaw(
            mesh,
            self.values,
            self.horizon,
            stored.get("permitted"),
            steering,
            stored.get("clearance"),
            is_sampled="stepwise" in self.settings,
            has_dead_ends="has_dead_ends" in self.settings,
            guard=guard,
            levels=None if steering is None else self.actions.view(len(self.actions), -1),
            bounds=bounds,
            dt=self.settings.get("dt"),
            control_period=self.settings.get("control_period"),
            handover=self._stored_handover(mesh.domain) if "linear" in self.settings else None,
            gain=Gain(*self.settings["gain"]) if "gain" in self.settings else None,
        )

    def _stored_handover(self, domain: Box) -> Handover:
        numbers = self.settings["linear"]
        fields = {name: self.get_buffer(f"linear_{name}") for name in _LINEAR_FIELDS}
        findings = self.get_buffer("linear_findings")
        linear = LinearLaw(domain, **fields, value=numbers["value"])
        return Handover(linear, findings=findings, **{name: numbers[name] for name in _HANDOVER_NUMBERS})

    def with_law(self, law: MeshLaw) -> Self:
        """Another policy for the same problem and mesh."""
        return self.from_law(law, self.actions, self.settings, self.report)

    @property
    def mesh_law(self) -> MeshLaw:
        return self._derived()

    def after_work(self, work: float) -> Self:
        return self.with_law(dataclasses.replace(self.mesh_law, work=work))

    @property
    def is_traceable(self) -> bool:
        return self.memory is None

    @property
    def is_continuous(self) -> bool:
        return "commands" in self._buffers and self._allowed is None

    @property
    def period(self) -> float | None:
        law = self._derived()
        return law.control_period or (1.0 if law.is_sampled and law.dt is None else None)

    @property
    def action_limits(self) -> Tensor | None:
        return self._buffers.get("command_limits")

    def _derive_coverage(self) -> InTheBox:
        return InTheBox(self.mesh.domain)

    def decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        return self._derived().within_bounds(super().decide(states, t, running), states, t)

    def _decide(self, states: Tensor, t: Time, running: Tensor | None = None) -> Tensor:
        if self.is_continuous:
            return self._derived().commands(states, t).view(-1, *self.actions.shape[1:])
        return super()._decide(states, t, running)

    def is_feasible(self, x: Any, t: Any = 0) -> Tensor:
        """Whether the task can be done from each state. Where it cannot, `value` is -inf."""
        law = self._derived()
        if law.has_dead_ends:
            raise ValueError(
                "is_feasible cannot tell which states lead to one where allowed leaves no action; "
                "state that limit as the problem's clearance"
            )
        return self._answer(law.is_feasible, x, t)

    def gradient(self, x: Any, t: Any = 0) -> Tensor:
        """`[..., d]`: of the value, by differences over a cell on either side, or on one side at a face.

        On a whole-number axis that is the difference to the next values.
        """
        return self._answer(self._gradient, x, t)

    def _gradient(self, states: Tensor, t: Time) -> Tensor:
        domain = self.mesh.domain
        states = domain.confined(states.double())
        slopes = []
        for axis, step in enumerate(self.mesh.widths_at(states).diag_embed().unbind(1)):
            ahead, behind = (domain.confined(states + sign * step) for sign in (1, -1))
            run = 2 * step[:, axis] if domain.periodic[axis] else (ahead - behind)[:, axis]
            slopes.append(
                (self.free_law.finite_values(ahead, t) - self.free_law.finite_values(behind, t)) / run
            )
        return torch.stack(slopes, 1)

    @property
    def mesh(self) -> Mesh:
        """The mesh that the values live on."""
        return self._derived().mesh

    @property
    def steps(self) -> int:
        return len(self.values) - 1
