"""Q and the clearance of trial actions of a system, from one kernel that stores no rows."""

import math
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import rows_of
from torchrl_fe.bellman.clearances import clearances_of
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.zooming import Options
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.graph.control import repeat
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.kernel import Kernel
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.trees import Vector, vector
from torchrl_fe.models.base import OwnActions, every_pair
from torchrl_fe.models.discrete import StepModel
from torchrl_fe.statement.inputs import Inputs, cycled


class CompiledJudge:
    """Traces the making and the reading of the row of one shock, so it gives what a stored table would.

    The kernel reads V and C by their addresses, so `look_at` copies them there.
    """

    def __init__(self, model: StepModel, mesh: KuhnMesh, is_constrained: bool) -> None:
        self._model = model
        self._mesh = mesh
        # Uneven at first, so that comparing the trace with the function shows where each step arrives.
        self._values = torch.arange(mesh.size, dtype=torch.float64, device=mesh.device).sqrt()
        self._following = Curved(mesh, self._values.sin()) if is_constrained else None
        compilation = model.problem.compilation
        compilation.offer(mesh.states())
        self._function = RowFunction("step", self._of_a_shock, self._examples, compilation.untraced)
        self._kernel = Kernel(self._of_a_pair, compilation.backend)
        self.is_compiled = mesh.backend != "torch" and self._function.trace is not None

    def look_at(self, values: Tensor, following: Curved | None) -> None:
        """V and C after the step."""
        self._values.copy_(values)
        if self._following is not None and following is not None:
            self._following.field.copy_(following.field)

    def __call__(self, states: Tensor, tried: Tensor, t: float) -> Options:
        """`[B, k]`, for actions `[B, k, ...]`, under the worst disturbance."""
        at = self._model.problem.under_each_disturbance(Inputs(*every_pair(states, OwnActions(tried))))
        fields = [field.view(*tried.shape[:2], -1) for field in self._kernel(at.x, at.u, at.d, float(t))]
        q, *clearance = (field[..., 0] if field.shape[2] == 1 else field.amin(2) for field in fields)
        return Options(q, *clearance or [None])

    def _of_a_pair(self, x: Vector, u: Any, d: Any, t: Node) -> list[Node]:
        disturbance = self._model.problem.step.calm_nodes if d is None else d

        def with_a_shock(number: Node, so_far: Vector) -> Vector:
            q, *clearance = self._function(x, u, disturbance, t, number)
            return vector([so_far[0] + q, *map(Node.minimum, so_far[1:], clearance)])

        start = [0.0] if self._following is None else [0.0, math.inf]
        return list(repeat(t.graph.setting(self._model.outcome_count), with_a_shock, vector(start)))

    def _of_a_shock(self, x: Tensor, u: Tensor, d: Tensor, t: Tensor, shocks: Tensor) -> list[Tensor]:
        outcomes = self._model.of_one_shock(Inputs(x, u, d, t=t), shocks).map(lambda field: field[:, None])
        rows = Rows(*rows_of(outcomes, self._mesh), notes=outcomes.notes).map(lambda field: field[:, None])
        q = rows.q_values(self._values)[:, 0, 0]
        return [q] if self._following is None else [q, clearances_of(rows, self._following)[:, 0]]

    def _examples(self) -> list[Tensor]:
        examples = [each.to(self._mesh.device) for each in self._model.problem.compilation.examples("xudt")]
        return [*examples, cycled(torch.arange(self._model.outcome_count), examples[0])]
