"""Q and the clearance of any action at any state. Where the model can be compiled, no row is made for that."""

import math
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.backups import clearance_kept, clearances_of, q_values_of
from torchrl_fe.geometry.box import Box
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.geometry.ticks import Spacing
from torchrl_fe.graph.control import call, repeat, store
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.kernel import Kernel, Whole
from torchrl_fe.graph.nodes import Buffer, Node
from torchrl_fe.graph.operations import REAL
from torchrl_fe.graph.trees import Vector, entry_of
from torchrl_fe.models.base import Model, OwnActions
from torchrl_fe.simulation.limits import FAR
from torchrl_fe.statement.inputs import Inputs

_TRIED_POINTS = 128


class Options(NamedTuple):
    """Q and the clearance of some actions, `[node, k]`; or those of one, as nodes. Unconstrained ones have none."""

    q: Any
    clearance: Any

    def best(self, least: Tensor | None) -> Tensor:
        """`[node, 1]`: the best column with at least that clearance, or else the one with most."""
        if self.clearance is None or least is None:
            return self.q.argmax(1, keepdim=True)
        best, column = self.q.where(self.clearance >= least[:, None], -math.inf).max(1, keepdim=True)
        clearest = self.clearance.where(self.q > -math.inf, -math.inf).argmax(1, keepdim=True)
        return column.where(best > -math.inf, clearest)

    def at(self, columns: Tensor) -> "Options":
        return Options(*(None if field is None else field.gather(1, columns) for field in self))


class Following(NamedTuple):
    """What comes after a step that starts at the time `t`."""

    values: Tensor
    clearance: Curved | None = None
    t: Any = 0.0  # one time, or for `of_pairs` one for each


class Judge:
    """Of one model on a mesh, under the worst disturbance.

    Args:
        states: some that it will be asked about.

    Attributes:
        backend: of its kernels.
    """

    def __init__(self, model: Model, mesh: Mesh, states: Tensor) -> None:
        self.model = model
        self.backend = "torch" if mesh.backend == "torch" else "auto"
        self._mesh = mesh
        self._states = states
        self._following: Following | None = None
        self._of_pairs = Kernel(self.on_nodes, self.backend)
        self._of_levels = Kernel(self._levels_of_a_row, self.backend)

    @cached_property
    def _branches(self) -> Any:
        return None if self.backend == "torch" else self.model.on_nodes(self._states)

    @property
    def is_compiled(self) -> bool:
        return self._branches is not None

    def arguments(self, following: Following) -> tuple[Any, ...]:
        """Those of a kernel that `on_nodes` needs, after the state and the action."""
        before = self._following
        self._following = following
        is_constrained = following.clearance is not None
        if (
            is_constrained
            and self.is_compiled
            and (before is None or before.clearance is not following.clearance)
        ):
            self._clearance[0].field.copy_(following.clearance.field)  # type: ignore[union-attr]
        t = following.t if isinstance(following.t, Tensor) else float(following.t)
        return t, Whole(following.values), 1 if is_constrained else None

    def of_pairs(self, states: Tensor, actions: Tensor, following: Following) -> Options:
        """`[B]`, for an action at each state."""
        return self._of_pairs(states, actions, *self.arguments(following))

    def of_levels(self, states: Tensor, following: Following) -> Options:
        """`[B, m]`, for the model's own actions."""
        count = len(self.model.actions)
        found = states.new_empty(
            count, 1 + (following.clearance is not None), len(states), dtype=torch.float64
        )
        self._of_levels(states, Whole(found), *self.arguments(following))
        q, *clearance = found.permute(1, 2, 0)
        return Options(q, clearance[0] if clearance else None)

    def _levels_of_a_row(self, x: Vector, found: Buffer, t: Node, *others: Any) -> tuple[()]:
        levels = self.model.actions

        def judged(number: Node, _: tuple[()]) -> tuple[()]:
            store(found, number, self.on_nodes(x, entry_of(levels, number), t, *others))
            return ()

        return repeat(t.graph.setting(len(levels)), judged, ())

    def on_nodes(self, x: Vector, u: Any, t: Node, values: Buffer, is_constrained: Any) -> Options:
        """For one row."""
        if not self.is_compiled:
            q, *clearance = call(self._by_rows, [x, u], [(REAL, ())] * (1 + (is_constrained is not None)))
            return Options(q, clearance[0] if clearance else None)
        graph = t.graph
        problem = self.model.problem  # type: ignore[attr-defined]
        clear = None if is_constrained is None else math.inf

        def with_an_outcome(at: Inputs, number: Node, so_far: Options) -> Options:
            reward, weight, arrival, notes = self._branches(at, number)
            vertices, shares = traced_corners(self._mesh)(arrival)
            after = sum(share * values[vertex] for vertex, share in zip(vertices, shares, strict=True))
            q = so_far.q + reward + weight * after
            if is_constrained is None:
                return Options(q, None)
            room = self._clearance[1](arrival)[0].where(weight != 0, FAR)
            return Options(q, so_far.clearance.minimum(clearance_kept(room, graph.operand(reward), notes)))

        def with_a_disturbance(number: Node, so_far: Options) -> Options:
            at = Inputs(x, u, entry_of(problem.disturbances.points, number), t=t)
            count = graph.setting(self.model.outcome_count)
            found = repeat(count, lambda k, own: with_an_outcome(at, k, own), Options(0.0, so_far.clearance))
            return found._replace(q=so_far.q.minimum(found.q))

        return repeat(
            graph.setting(self.model.disturbance_count), with_a_disturbance, Options(math.inf, clear)
        )

    def _by_rows(self, states: Tensor, actions: Tensor) -> list[Tensor]:
        assert self._following is not None
        values, clearance, t = self._following
        rows = assemble([self.model], self._mesh, states, t=t, actions=OwnActions(actions[:, None]))
        q = rows.worst(q_values_of(rows, values, self._mesh.backend))[:, 0, 0]
        return [q] if clearance is None else [q, clearances_of(rows, clearance)[:, 0]]

    @cached_property
    def _clearance(self) -> tuple[Curved, RowFunction]:
        """Where kernels find C, and its reading. It is uneven while that is traced and compared."""
        mesh = self._mesh
        assert isinstance(mesh, KuhnMesh)
        curved = Curved(mesh, torch.arange(mesh.size, dtype=torch.float64, device=mesh.device).sin())
        reading = _of_points(mesh, lambda points: [curved.at(*mesh.locate(points, mesh.code_type))])
        assert reading.trace is not None
        return curved, reading


def _of_points(mesh: Mesh, function: Any) -> RowFunction:
    points = mesh.domain.sample(_TRIED_POINTS, torch.Generator().manual_seed(0)).to(mesh.device)
    return RowFunction("the mesh", function, lambda: [points])


def traced_corners(mesh: Mesh) -> RowFunction:
    """`mesh.corners`, for nodes."""
    if not isinstance(mesh, KuhnMesh):
        return _corners_of_any(mesh)
    return _corners_of_a_grid(tuple(mesh.domain.axes), tuple(mesh.layout))


def _corners_of_any(mesh: Mesh) -> RowFunction:
    if "traced_corners" not in vars(mesh):
        vars(mesh)["traced_corners"] = _of_points(mesh, mesh.corners)
    return vars(mesh)["traced_corners"]


@lru_cache(maxsize=32)
def _corners_of_a_grid(axes: Any, layout: tuple[Spacing, ...]) -> RowFunction:
    """It holds none of the user's code, so it may be kept from one call to the next."""
    low, high, faces, is_whole = zip(*axes, strict=True)
    domain = Box(low, high, faces, [axis for axis, whole in enumerate(is_whole) if whole])
    mesh = KuhnMesh(domain, layout, backend="torch")
    return _of_points(mesh, mesh.corners_in_a_row)
