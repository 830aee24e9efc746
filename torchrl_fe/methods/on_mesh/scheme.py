"""A problem made finite: a mesh, and a model of one step for each time that an action may be held."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.assembly import assemble
from torchrl_fe.bellman.commands import rows_in_own_time_steps
from torchrl_fe.bellman.fixed_point import MOST_EXTRAPOLATED_NODES, WORKING_VECTORS
from torchrl_fe.bellman.judging import Following, Judge
from torchrl_fe.bellman.policy_iteration import MANY_CHOICES
from torchrl_fe.bellman.remade import RemadeTable
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.search import SCANNED_POINTS, IntervalSearch
from torchrl_fe.bellman.table import Scored, Table, bytes_held_here, gathered, on_any_rank, own_nodes
from torchrl_fe.geometry.curved import Curved
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.models.base import Model
from torchrl_fe.models.chain import Chain
from torchrl_fe.simulation.limits import LEAST_CLEARANCE, TOUCHING, Limits
from torchrl_fe.statement.interval import Interval
from torchrl_fe.support.checkpoints import over_time
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.memory import TooLarge, require_memory

_LARGE_TABLE_BYTES = 1 << 29  # beyond which a compiled model makes rows about as fast as memory gives them
_MOST_DOUBLES_OF_Q = 1 << 28  # a larger Q is kept in float32, which still resolves the default tolerance
_FEWEST_VECTORS = 7  # that a solver needs without extrapolation
_COPIES_OF_A_TABLE = 1.5  # its masks and notes come on top
_BYTES_OF_NOTES = 16


class Settled(NamedTuple):
    """C with no horizon, and the steps that it took to stop falling."""

    clearance: Curved
    steps: int
    was_searched: bool  # in each of them, if there is an interval


class Caution(NamedTuple):
    """What a repair asks of the next solve, and what that need not find again."""

    factor: float | Tensor = 1.0  # on the doubts about a clearance: for all the vertices, or `[vertices]`
    settled: Settled | None = None


NO_CAUTION = Caution()


class Rests(NamedTuple):
    """Vertices whose whole future is known. One row of each ends with all that it will earn."""

    vertices: Tensor
    actions: Tensor  # that they begin with
    values: Tensor
    stays: bool = True  # whether they are set points; if not, a linear law leads from them to one


@dataclass(frozen=True, eq=False)
class Scheme:
    """All that the engine needs to know. Whatever a problem lacks is left at its default, and changes nothing.

    Attributes:
        models: one for each time step, the shortest last. Under a horizon or limits there is only one.
        dt: the first one's duration.
        steps: in the horizon, or 0 for none.
        is_sampled: whether the controller acts once in each step, and at no other time.
        is_average: whether the aim is the reward for each unit of time. There is then one model, and no discount.
        is_timed: whether the models depend on the time.
        margin: the clearance to keep if possible, in cells.
        substeps: of the first model, if it integrates.
        nudged: the states that the vertices stand for, if some are not quite their own.
    """

    mesh: Mesh
    models: Sequence[Model]
    discount: Discount
    interval: Interval | None = None
    dt: float = 1.0
    steps: int = 0
    is_sampled: bool = False
    is_timed: bool = False
    limits: Limits | None = None
    margin: float = TOUCHING
    caution: Caution = NO_CAUTION
    rests: Rests | None = None
    chain: Chain | None = None
    nudged: Tensor | None = None
    judges: Sequence[Judge] = ()
    substeps: int = 0
    is_average: bool = False

    def __post_init__(self) -> None:
        if not self.judges:  # a copy with other settings keeps them, and so their kernels
            some = self.mesh.some_states()
            object.__setattr__(self, "judges", [Judge(model, self.mesh, some) for model in self.models])

    def with_the_longest_step(self) -> "Scheme":
        """And no other."""
        return dataclasses.replace(self, models=self.models[:1], judges=self.judges[:1])

    @property
    def is_untraced(self) -> bool:
        """Whether any of the user's functions is called as it is."""
        bare: Any = self.models[0]
        while hasattr(bare, "model") and not hasattr(bare, "problem"):
            bare = bare.model
        problem = getattr(bare, "problem", None)
        return problem is not None and bool(problem.compilation.untraced)

    @property
    def horizon(self) -> float | None:
        return self.steps * self.dt if self.steps else None

    @property
    def levels(self) -> Tensor:
        """The listed actions, or the levels of the interval, `[m, c]` on the mesh's device."""
        actions = self.models[0].actions if self.interval is None else self.interval.levels
        return actions.to(self.mesh.device).reshape(len(actions), -1)

    @property
    def is_finite(self) -> bool:
        """Whether the mesh is the problem's own states."""
        return not self.mesh.domain.continuous

    @cached_property
    def states(self) -> Tensor:
        return self.mesh.states() if self.nudged is None else self.nudged

    @cached_property
    def shard(self) -> slice:
        return own_nodes(self.mesh.size)

    def gathered(self, own: Tensor) -> Tensor:
        """For all the vertices, from what each rank has for its own."""
        return gathered(own, self.mesh.size)

    @cached_property
    def bounds(self) -> RowFunction | None:
        """The ends of the interval, if they are functions."""
        if self.interval is None or self.interval.bounds is None:
            return None
        return self.interval.bounds.traced(self.states, self.horizon)

    @cached_property
    def searches(self) -> list[IntervalSearch]:
        assert self.interval is not None
        return [IntervalSearch(judge, self.interval, self.is_sampled, self.bounds) for judge in self.judges]

    @property
    def q_type(self) -> torch.dtype:
        return q_type(self.mesh.size, len(self.levels))

    def table(self, t: float = 0.0, actions: Tensor | None = None, whole: bool = False) -> Table:
        """The rows of the models' actions, or of others. They are stored unless they are too many."""
        if not whole and not self._should_store(len(self.levels if actions is None else actions)):
            return self.remade_table(t, actions)
        table = Table.build(
            self.models, self.mesh, self._nodes, self.mesh.backend, whole=whole, t=t, actions=actions
        )
        return dataclasses.replace(table, chain=self.chain)

    def remade_table(self, t: float = 0.0, actions: Tensor | None = None) -> Table:
        is_scored = actions is None and not t and all(judge.is_compiled for judge in self.judges)
        return RemadeTable(
            rows=self._rows(t, actions, slice(0, 1)),
            node_count=self.mesh.size,
            backend=self.mesh.backend,
            chain=self.chain,
            make=partial(self._rows, t, actions),
            score=self._scored if is_scored else None,
            largest_discount=self.models[-1].largest_discount,
        )

    @property
    def _nodes(self) -> Mesh | Tensor:
        return self.mesh if self.nudged is None else self.nudged

    def _rows(self, t: float, actions: Tensor | None, nodes: slice) -> Rows:
        return assemble(self.models, self.mesh, self._nodes, nodes, t, actions)

    def _scored(self, nodes: slice, values: Tensor, wanted: Tensor | None) -> Scored:
        states = self.mesh.states(nodes) if self.nudged is None else self.nudged[nodes]
        actions = self.models[0].actions.to(states.device)
        some = slice(None) if wanted is None else wanted.nonzero()[:, 0]
        found = [judge.of_levels(states[some], Following(values)).q for judge in self.judges]
        q = torch.stack(found, 1)
        if len(q) < len(states):
            q = q.new_full((len(states), *q.shape[1:]), -math.inf).index_copy_(0, some, q)  # type: ignore[arg-type]

        def rows_of(places: Tensor, choices: Tensor) -> Rows:
            time_steps, columns = choices // len(actions), choices % len(actions)
            return rows_in_own_time_steps(
                self.models, self.mesh, states[places], time_steps, actions[columns]
            )

        return Scored(nodes, q, rows_of)

    def _should_store(self, action_count: int) -> bool:
        model = self.models[0]
        choices = len(self.models) * action_count
        of_a_row = 8 + model.outcome_count * self.mesh.bytes_per_point + _BYTES_OF_NOTES * self.is_sampled
        of_a_vertex = model.disturbance_count * choices * of_a_row
        is_read_seldom = (
            choices >= MANY_CHOICES and not self.steps and bool(self.discount.rate) and not self.is_sampled
        )
        if (
            is_read_seldom
            and self.mesh.size * of_a_vertex > _LARGE_TABLE_BYTES
            and self.judges[0].is_compiled
        ):
            return False
        try:
            self.require_room(_COPIES_OF_A_TABLE * of_a_vertex)
        except TooLarge:
            return not on_any_rank(True)
        return not on_any_rank(False)

    def require_room(self, table_bytes: float = 0.0) -> None:
        """Raise unless a solve fits in memory, with a table of so many bytes for each vertex."""
        model = self.models[0]
        one_choice = model.disturbance_count * (8 + model.outcome_count * self.mesh.bytes_per_point)
        columns = len(self.levels) * (1 + (self.limits is not None))
        require_room(self.mesh.size, columns, one_choice + table_bytes, self.mesh.device, self.steps)

    @property
    def times(self) -> list[float]:
        """Those at which the rows may differ."""
        return [step * self.dt for step in range(self.steps)] if self.is_timed else [0.0]

    @property
    def action_sets(self) -> list[Tensor | None]:
        """None for the models' own actions, and then any scan of the interval."""
        return [None] if self.interval is None else [None, self.interval.scanned(SCANNED_POINTS)]

    def signature(self) -> Tensor:
        """Of the rows at every time, and for an interval of those of a scan too."""
        columns = [
            over_time(_signature_of(self.remade_table(t, actions)) for t in self.times)
            for actions in self.action_sets
        ]
        return torch.cat([*columns, (torch.ones_like(columns[0][:, 0]) * self.caution.factor)[:, None]], 1)

    def with_rests(self, table: Table, levels: Tensor) -> Table:
        """The table of those levels, with the rows of the set points."""
        rests = self.rests
        if rests is None:
            return table
        gaps = rests.actions.reshape(len(rests.actions), 1, -1).double() - levels
        columns = gaps.norm(dim=2).argmin(1)

        def amended(rows: Rows, nodes: slice) -> Rows:
            is_here = (rests.vertices >= nodes.start) & (rests.vertices < nodes.stop)
            if not is_here.any():
                return rows
            rows = dataclasses.replace(rows, rewards=rows.rewards.clone(), weights=rows.weights.clone())
            for answer in range(rows.disturbances):
                own = (
                    rests.vertices[is_here] - nodes.start,
                    slice(None),
                    columns[is_here] * rows.disturbances + answer,
                )
                rows.rewards[own] = rests.values[is_here, None]
                rows.weights[own] = 0
            return rows

        return table.changed(amended, only_at=rests.vertices)


def _signature_of(table: Table) -> Tensor:
    def clearances(rows: Rows) -> Tensor:
        least = rows.notes.get(LEAST_CLEARANCE, rows.rewards[:, :, :0])
        return least.nan_to_num(posinf=0).flatten(1).sum(1, keepdim=True)

    return torch.cat([table.operator().signature(), table.per_node(clearances)], 1)


def q_type(vertices: int, action_count: int) -> torch.dtype:
    """That in which a law keeps Q."""
    return torch.float64 if vertices * action_count <= _MOST_DOUBLES_OF_Q else torch.float32


def require_room(vertices: int, columns: int, row_bytes: float, device: torch.device, steps: int = 0) -> None:
    """For a law with so many numbers at each vertex, and so many bytes of rows for each."""
    of_the_law = columns * q_type(vertices, columns).itemsize
    if steps:
        needed = 8 * (steps + 4) * (columns + 2) + bytes_held_here(row_bytes)
    else:  # Q and the solver's vectors are never held together
        vectors = WORKING_VECTORS if vertices <= MOST_EXTRAPOLATED_NODES else _FEWEST_VECTORS
        needed = max(of_the_law + 8, 8 * vectors + bytes_held_here(row_bytes))
    work = f"a mesh of {vertices:,} vertices" + (f" over {steps:,} steps" if steps else "")
    remedy = "use fewer cells or actions" + (", shorten the horizon or raise dt" if steps else "")
    require_memory(math.ceil(vertices * needed), device, work, remedy)
