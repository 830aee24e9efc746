"""From a scheme on a mesh to a table, and from its values to Q. Both methods go through these."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.bellman.fixed_point import WORKING_VECTORS
from torchrl_fe.bellman.induction import require_sweeps, solve_backwards
from torchrl_fe.bellman.rows import Rows
from torchrl_fe.bellman.search import ActionSearch
from torchrl_fe.bellman.solution import Solution
from torchrl_fe.bellman.table import Table, bytes_held_here, on_any_rank
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.methods.hjb.goals import Goals
from torchrl_fe.methods.hjb.rest import Rest
from torchrl_fe.methods.hjb.settings import HjbSettings
from torchrl_fe.methods.hjb.visibility import (
    Sighted,
    cells_near_ends,
    require_visible_rewards,
    require_visible_targets,
)
from torchrl_fe.models.base import Model
from torchrl_fe.models.constraints import PERMITTED, UNCONSTRAINED_REWARDS, Allowed, Constrained
from torchrl_fe.models.ode import EquationModel
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import UserFunction
from torchrl_fe.support.memory import TooLarge, require_memory
from torchrl_fe.support.progress import chunks

_MOST_KEPT = 4


class Task(NamedTuple):
    """What `solve_hjb` is asked to solve."""

    equation: Problem
    final_reward: UserFunction
    final_clearance: UserFunction
    allowed: Allowed | None
    is_mask_timed: bool
    starts: Tensor | None
    rest: Rest | None = None
    usual_actions: Tensor | None = None  # of an interval that is far wider than what is used of it

    @property
    def timed_functions(self) -> list[str]:
        return self.equation.timed_functions + ["allowed"] * self.is_mask_timed

    @property
    def is_stepwise(self) -> bool:
        """Whether it depends on the time or has hard limits or a disturbance."""
        equation = self.equation
        is_constrained = equation.has_limits or self.final_clearance.is_given
        return bool(self.timed_functions) or is_constrained or equation.disturbances.are_given

    @property
    def may_keep_best_rows(self) -> bool:
        """Whether a discounted fixed point is all that its table is needed for."""
        equation = self.equation
        needs_all = (
            equation.interval
            or equation.has_terminal_set
            or equation.has_modes
            or self.allowed
            or self.is_stepwise
        )
        return bool(equation.discount.rate) and not needs_all

    def final_values(self, mesh: Mesh, horizon: float) -> Tensor:
        """At each vertex."""
        equation = self.equation
        states = mesh.states()
        final = self.final_reward(states, t=horizon).clone()
        ended = equation.is_terminal(states, t=horizon)
        final[ended] = equation.terminal_reward(states[ended], t=horizon)
        return final


class Scheme(NamedTuple):
    """A discrete problem: a mesh, and a model for each time step that an action may be held for."""

    mesh: Mesh
    models: Sequence[EquationModel]
    steps: int = 0  # in the horizon, which needs every row to last exactly dt
    goals: Goals | None = None
    one_cell: EquationModel | None = None  # the short step beside a goal

    def first(self, count: int) -> "Scheme":
        return self._replace(models=self.models[:count])


class Solved(NamedTuple):
    """A law, and what the report says of how it was found."""

    law: MeshLaw
    report: dict[str, Any]


def wrapped_models(task: Task, scheme: Scheme) -> list[Model]:
    """The scheme's models, with the obstacles and the constraints of the task."""
    models: list[Model] = list(scheme.models)
    if task.equation.has_terminal_set:
        near_ends = cells_near_ends(task.equation, scheme.mesh)
        models = [Sighted(model, scheme.mesh, near_ends) for model in scheme.models]
    if task.allowed is not None:
        # The shortest step is never stopped on the way, so that an allowed action always has a row.
        models = [Constrained(model, task.allowed, on_the_way=model is not models[-1]) for model in models]
    return models


def build_table(task: Task, scheme: Scheme, whole: bool = False) -> Table:
    """A table that is ready to solve."""
    table = Table.build(
        wrapped_models(task, scheme), scheme.mesh, scheme.mesh, scheme.mesh.backend, whole=whole
    )
    if task.allowed is not None:
        table.close_dead_ends(scheme.steps)
    if not scheme.steps:
        let_rest(task, scheme.mesh, table.rows, table.shard)
    return table


def _nearest_vertices(states: Tensor, mesh: Mesh) -> Tensor:
    vertices, weights = mesh.corners(states)
    return vertices.gather(1, weights.argmax(1, keepdim=True))[:, 0]


def let_rest(task: Task, mesh: Mesh, rows: Rows, nodes: slice) -> None:
    """A set point's vertex can stay where it is. One row says so exactly, and ends with all that it will earn."""
    rest = task.rest
    if rest is None:
        return
    vertices = _nearest_vertices(rest.states, mesh)
    # The vertex nearest to a point on the edge of a goal may lie outside it.
    counts = task.equation.running_reward(mesh.states(vertices), rest.actions) >= rest.rate - rest.leeway
    counts[0] = True
    levels = task.equation.actions.to(mesh.device)
    gaps = rest.actions[:, None].double() - levels
    columns = gaps.reshape(len(vertices), len(levels), -1).norm(dim=2).argmin(1)
    vertices = vertices - nodes.start
    counts &= (vertices >= 0) & (vertices < len(rows))
    vertices = vertices[counts]
    columns = columns[counts]
    is_allowed = rows.rewards[vertices, -1, columns] > -math.inf
    resting = vertices[is_allowed], slice(None), columns[is_allowed]
    rows.rewards[resting] = rest.rate / (task.equation.discount.rate or 1.0)
    rows.weights[resting] = 0


def search_for(task: Task, scheme: Scheme) -> ActionSearch | None:
    """None unless the actions are an interval."""
    interval = task.equation.interval
    return None if interval is None else ActionSearch(wrapped_models(task, scheme), scheme.mesh, interval)


def build_checked_table(task: Task, scheme: Scheme) -> Table:
    """The same, unless it cannot fit in memory, or the mesh misses a target."""
    mesh = scheme.mesh
    _require_room_for_the_table(task, scheme)
    if scheme.goals is not None:
        require_visible_rewards(task.equation, scheme.goals)
    table = build_table(task, scheme)
    require_visible_targets(scheme.models[0], mesh, table, task.final_reward.is_given)
    return table


def _bytes_per_row(scheme: Scheme) -> int:
    return 8 + scheme.models[0].outcome_count * scheme.mesh.bytes_per_point


def _require_room_for_the_table(task: Task, scheme: Scheme) -> None:
    choices = len(scheme.models) * (len(task.equation.actions) + 5 * bool(task.equation.interval))
    require_room(
        task,
        scheme.mesh.size,
        bytes_held_here(choices * _bytes_per_row(scheme)),
        scheme.mesh.device,
        scheme.steps,
    )


def rows_to_keep(task: Task, scheme: Scheme) -> int | None:
    """None if the whole table fits. Otherwise how many of its best rows each vertex can keep, beside Q."""
    if not task.may_keep_best_rows or scheme.one_cell is not None:
        return None
    count = len(task.equation.actions)
    most = min(_MOST_KEPT, max(1, len(scheme.models) * count // _MOST_KEPT))
    for kept in (None, *range(most, 0, -1)):
        try:
            if kept is None:
                _require_room_for_the_table(task, scheme)
            else:  # Q and the solver's vectors are never held together
                row_bytes = 8 * max(0, count + 2 - WORKING_VECTORS) + bytes_held_here(
                    kept * _bytes_per_row(scheme)
                )
                require_room(task, scheme.mesh.size, row_bytes, scheme.mesh.device)
        except TooLarge:
            if kept == 1:
                raise
            on_any_rank(True)
        else:
            if not on_any_rank(False):
                return kept
    return 1


def require_room(task: Task, vertices: int, row_bytes: float, device: torch.device, steps: int = 0) -> None:
    """`row_bytes` are those that this process holds for each vertex."""
    copies = 1.5 if task.equation.has_terminal_set or task.allowed else 1
    vectors = (steps + 1) * (len(task.equation.actions) + 1) if steps else WORKING_VECTORS
    require_memory(
        vertices * (copies * row_bytes + 8 * vectors),
        device,
        f"a mesh of {vertices:,} vertices" + (f" over {steps:,} steps" if steps else ""),
        "use fewer" + (", shorten the horizon or raise dt" if steps else ""),
    )


def solve_over_time(task: Task, scheme: Scheme, settings: HjbSettings) -> Solved:
    """Backward induction from the final reward."""
    equation = task.equation
    table = build_checked_table(task, scheme)
    assert settings.horizon is not None
    final = task.final_values(scheme.mesh, settings.horizon)
    search = search_for(task, scheme)
    if search is not None:
        return _searched_over_time(task, scheme, search, search.widened(table), final, settings)
    solution = solve_backwards(table.operator(), scheme.steps + 1, final, settings.max_sweeps)

    def layers(free: Table) -> Tensor:
        q = final.new_empty(scheme.steps + 1, len(final), len(equation.actions))
        q[0] = final[:, None]
        for layer in range(scheme.steps):
            q[layer + 1] = free.q_values(solution.values[layer])
        return q

    return _solved(scheme, table, solution, layers, settings.horizon)


def _searched_over_time(
    task: Task, scheme: Scheme, search: ActionSearch, table: Table, final: Tensor, settings: HjbSettings
) -> Solved:
    """Each layer's search goes on from that of the layer after it."""
    require_sweeps(scheme.steps, settings.max_sweeps)
    q = final.new_empty(scheme.steps + 1, len(final), len(search.interval.levels) + 1)
    commands = final.new_empty(scheme.steps + 1, len(final), len(search.interval.spacing))
    q[0] = final[:, None]
    for part in chunks("Backward induction", scheme.steps, 1):
        values = q[part.start].amax(1)
        search.improve_in_time(table, values, is_first=part.start == 0)
        q[part.stop] = table.q_values(values)
        commands[part.stop] = search.commands(table, values)
    commands[0] = commands[1]
    solved = _solved(scheme, table, Solution(final[None], scheme.steps, 0.0), lambda _: q, settings.horizon)
    return _steered(task, solved, commands)


def stationary(
    task: Task, scheme: Scheme, table: Table, solution: Solution, search: ActionSearch | None = None
) -> Solved:
    """The law of a fixed point. It uses up the table."""
    values = solution.values[0]
    if search is not None and (task.rest is not None or not task.equation.has_terminal_set):
        usual = (
            None if task.usual_actions is None else task.usual_actions.reshape(len(task.usual_actions), -1)
        )
        search.smooth(table, values, None if usual is None else usual.amax(0) - usual.amin(0))
    commands = None if search is None else search.commands(table, values)
    solved = _solved(scheme, table, solution, lambda free: free.q_values(values, last_use=True)[None])
    if search is None or commands is None:
        return solved
    if task.rest is not None:
        commands[_nearest_vertices(task.rest.state[None], scheme.mesh)] = task.rest.actions[0]
    return _steered(task, solved, commands[None])


def _steered(task: Task, solved: Solved, commands: Tensor) -> Solved:
    equation = task.equation
    assert equation.interval is not None
    mesh = solved.law.mesh
    ended = equation.is_terminal(mesh.states()) if equation.has_terminal_set else None
    periods = Survey(equation, mesh.device).action_periods()
    return solved._replace(law=solved.law.steered(commands, equation.interval, periods, ended))


def _solved(
    scheme: Scheme,
    table: Table,
    solution: Solution,
    q_values: Callable[[Table], Tensor],
    horizon: float | None = None,
) -> Solved:
    time_step = scheme.models[0].time_step
    report: dict[str, Any] = {
        "dt": time_step.dt,
        "time_steps": len(scheme.models),
        "substeps": time_step.finest().substeps,
        "coverage": 1.0,
    }
    counted = None
    if PERMITTED in table.rows.notes:
        permitted = table.per_node(lambda rows: rows.notes[PERMITTED][:, 0])
        dead = ~permitted.any(1, keepdim=True)
        counted = permitted | dead
        report["dead_ends"] = int(dead.sum())
        table = table.changed(_with_forbidden_pairs)
    report |= {**table.footprint(), "sweeps": solution.sweeps, "error_bound": solution.error_bound}
    return Solved(MeshLaw(scheme.mesh, q_values(table), horizon, counted), report)


def _with_forbidden_pairs(rows: Rows, nodes: slice) -> Rows:
    """They get their Q back, because the states between vertices may allow them."""
    alive = rows.notes[PERMITTED].any(2, keepdim=True)
    return dataclasses.replace(rows, rewards=rows.notes[UNCONSTRAINED_REWARDS].where(alive, rows.rewards))
