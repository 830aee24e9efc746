"""What a mesh can see of the terminal set. One that misses a target would give a plausible, wrong value."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torchrl_fe.bellman.table import Table, on_any_rank
from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.graph.control import highest, when
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.trees import Vector, vector, where
from torchrl_fe.methods.hjb.goals import Goals, usual_action
from torchrl_fe.methods.on_mesh.binding import touches
from torchrl_fe.methods.on_mesh.mesh_choice import Unseen
from torchrl_fe.methods.on_mesh.scheme import Scheme
from torchrl_fe.models.base import Barrier, ModelWrapper, Outcomes, every_pair
from torchrl_fe.models.ode import EquationModel
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem
from torchrl_fe.support.progress import chunks

_PROBES = 1 << 18
_FEW_PROBES = 1 << 11
_FEW_PEAKS = 64
_POINTS_PER_CELL = 4
_LEAST_WIDTH = 0.4  # cells
_NARROW = 0.1  # of the box
_MET = "terminal rewards met"  # a note [B, 2]: minus the lowest, and the highest


@dataclass(frozen=True)
class LineOfSight(ModelWrapper):
    """A model that gives no weight to corners beyond an obstacle thinner than a cell, or values would leak.

    It also notes the terminal rewards that it meets.
    """

    model: EquationModel
    mesh: Mesh
    near_ends: Tensor | None = None  # as `cells_near_ends` gives it; elsewhere nothing is hidden

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        outcomes = self.model.outcomes(states, actions, t, barrier)
        later = t + self.model.time_step.dt
        weights = self._visible_weights(
            outcomes.arrivals.flatten(0, 2), outcomes.weights.flatten() > 0, later
        )
        notes = {**outcomes.notes, _MET: self._rewards_met(outcomes, later)}
        return outcomes._replace(corner_weights=weights.unflatten(0, outcomes.weights.shape), notes=notes)

    def _visible_weights(self, points: Tensor, goes_on: Tensor, t: float) -> Tensor:
        vertices, weights = self.mesh.corners(points)
        if self.near_ends is None:
            return self._without_hidden(points, vertices, weights, t)
        rows = (self.near_ends[vertices[:, 0]] & goes_on).nonzero()[:, 0]
        near = [field.index_select(0, rows) for field in (points, vertices, weights)]
        return weights.index_copy_(0, rows, self._without_hidden(*near, t))  # type: ignore[call-arg, arg-type]

    def _without_hidden(self, points: Tensor, vertices: Tensor, weights: Tensor, t: float) -> Tensor:
        problem = self.model.problem
        kernel = problem.compilation.kernel(LineOfSight, partial(_visible_weights, problem))
        return kernel(points, self.mesh.states(vertices), weights, float(t))

    def _rewards_met(self, outcomes: Outcomes, t: float) -> Tensor:
        problem = self.model.problem
        assert outcomes.ended is not None
        ends = outcomes.ended.nonzero()
        arrivals = outcomes.arrivals[ends.unbind(1)]
        inside = problem.is_terminal(arrivals, t=t)
        paid = problem.terminal_reward(arrivals[inside], t=t)
        met = paid.new_full((len(outcomes.ended), 2), -math.inf)
        return met.scatter_reduce_(0, ends[inside, :1].expand(-1, 2), torch.stack([-paid, paid], 1), "amax")


def _visible_weights(problem: Problem, point: Vector, corners: Vector, weights: Vector, t: Node) -> Vector:
    """Those of one point's corners, without any that is free but lies beyond some of the terminal set."""
    domain = problem.domain
    stops = math.ceil(2 * math.sqrt(domain.dimension))  # half a cell apart, along a diagonal

    def is_hidden(corner: Vector) -> Node:
        way = domain.displacement(point, corner)

        def is_blocked(number: Node) -> Node:
            return problem.is_terminal(domain.confined(point + way * ((number + 1) / stops)), t=t).double()

        is_behind = highest(t.graph, stops - 1, is_blocked)[0] > 0
        return when(is_behind, lambda _: ~problem.is_terminal(corner, t=t), is_behind)

    visible = vector(
        weight.where(~is_hidden(corner), 0.0) for corner, weight in zip(corners, weights, strict=True)
    )
    return where(visible.sum() > 0, visible / visible.sum(), weights)


def meets_the_terminal_set(equation: Problem, scheme: Scheme) -> bool:
    """Whether any vertex lies in it, or any step from a vertex runs into it."""
    return touches(
        scheme, lambda t: equation.is_terminal(scheme.states, t=t), lambda rows: rows.notes[_MET] > -math.inf
    )


def cells_near_ends(equation: Problem, mesh: Mesh) -> Tensor | None:
    """`[vertices]`: whether the terminal set may reach into the cell above each. None where that would not pay.

    From three axes up a cell has so many neighbours that a few random points in each find even a thin wall.
    """
    if (
        not isinstance(mesh, KuhnMesh)
        or len(mesh.domain.continuous) < 3
        or equation.is_timed
        or mesh.device.type != "cpu"
    ):
        return None
    generator = torch.Generator().manual_seed(0)
    found = torch.zeros(mesh.size, dtype=torch.bool)
    for part in chunks("Looking for obstacles", mesh.size, _PROBES // 16):
        corners = mesh.states(part)
        shares = torch.rand(_POINTS_PER_CELL, *corners.shape, generator=generator) - 0.5
        points = equation.domain.confined(
            torch.addcmul(corners, shares, mesh.widths_at(corners)).flatten(0, 1)
        )
        found[part] = equation.is_terminal(points).view(_POINTS_PER_CELL, -1).any(0)
    return mesh.greatest_nearby(found, 1)


def require_visible_targets(model: EquationModel, mesh: Mesh, table: Table, has_final_reward: bool) -> None:
    """Compare what the rows of `table` met with what many more random states show."""
    equation = model.problem
    pays = has_final_reward or any(rows.rewards.any() for _, rows in table.parts())
    pays = on_any_rank(pays)
    if pays and not equation.has_terminal_set:
        return
    probes = _probes(equation).to(mesh.device)
    fault = None
    if equation.has_terminal_set:
        met = table.per_node(lambda rows: rows.notes[_MET].amax(1)).amax(0).tolist()
        fault = _missed_target(equation, probes, -met[0], met[1], pays)
        if fault is None and met[1] == -math.inf and not _has_another_aim(equation, probes, has_final_reward):
            fault = "the target: is_terminal is false on every vertex and step"
    if fault is None and not pays:
        fault = _missed_reward(model, probes)
    if fault is not None:
        raise Unseen(f"the mesh cannot see {fault}; raise cells above {mesh.cells}, or make it a cell wide")


def require_visible_rewards(equation: Problem, goals: Goals) -> None:
    """Refuse a peak of the running reward that lies between the vertices, since no step could stay on it."""
    lowest, highest = goals.rates.tolist()
    if not equation.running_reward.is_given or not lowest <= highest:
        return
    if goals.peaks is not None and goals.is_thin:
        _require_width(equation, goals.grid.states(goals.peaks.flatten().nonzero()[:_FEW_PEAKS, 0]), goals)
    # Where every vertex earns the same, a goal is likely, and worth a long search.
    probes = _probes(equation, _PROBES if lowest == highest else _FEW_PROBES).to(goals.grid.device)
    probes = probes[~equation.is_terminal(probes)]
    rates = equation.running_reward(probes, usual_action(equation, len(probes), probes.device))
    excess = rates - highest
    if not len(rates) or excess.max() <= (highest - lowest) / 2 + 1e-6 * abs(highest):
        return
    # On a very coarse mesh any smooth reward peaks between the vertices, but then over much of the box.
    if (excess > excess.max() / 2).double().mean() < _NARROW:
        raise Unseen(
            f"the mesh cannot see the goal near {_place(probes[rates.argmax()])}, where running_reward is "
            f"{float(rates.max()):g}; raise cells above {goals.grid.cells}, or make it a cell wide"
        )


def _require_width(equation: Problem, peaks: Tensor, goals: Goals) -> None:
    """A vertex may happen to lie on a goal that the states around it cannot be steered into."""
    shares = _LEAST_WIDTH * torch.linspace(-1, 1, 9, device=peaks.device)
    offsets = shares[:, None, None] * goals.grid.widths_at(peaks).diag_embed()[:, None]
    around = equation.domain.confined(peaks[:, None, None] + offsets).flatten(0, 2)
    rates = equation.running_reward(around, usual_action(equation, len(around), around.device))
    inside = (rates > goals.rates.mean()).view(offsets.shape[:3]).double().mean(1)
    if inside.amin(1).max() < 0.5:
        raise Unseen(
            f"the mesh cannot see the goal near {_place(peaks[0])}, which is far narrower than a cell; "
            f"raise cells above {goals.grid.cells}, or make it a cell wide"
        )


def _probes(equation: Problem, count: int = _PROBES) -> Tensor:
    """Random states, and the two places where a target too small for those is most often put."""
    domain = equation.domain
    likely = domain.confined(torch.stack([0 * domain.low, (domain.low + domain.high) / 2]))
    return torch.cat([Survey(equation, torch.device("cpu")).states(count), likely])


def _missed_target(
    equation: Problem, probes: Tensor, lowest: float, highest: float, pays: bool
) -> str | None:
    inside = probes[equation.is_terminal(probes)]
    if len(inside):
        paid = equation.terminal_reward(inside)
        best = float(paid.max())
        # Half of all the rewards' range, so that an R that merely varies between vertices does not count.
        if best - highest > (max(best, 0) - min(lowest, 0)) / 2:
            return f"the target near {_place(inside[paid.argmax()])}, where is_terminal pays {best:g}"
    if not pays and equation.terminal_reward.is_given:
        return "a target: every end that it finds pays 0"
    return None


def _has_another_aim(equation: Problem, probes: Tensor, has_final_reward: bool) -> bool:
    """If so, a terminal set that nothing finds is a guard that never fires, and not a target that is too small."""
    if has_final_reward or equation.domain.has_exits:
        return True
    rates = equation.running_reward(*every_pair(probes[: _PROBES // len(equation.actions)], equation.actions))
    by_state = rates.view(-1, len(equation.actions))
    return bool((by_state != by_state[0]).any())


def _missed_reward(model: EquationModel, probes: Tensor) -> str | None:
    equation = model.problem
    starts, held = every_pair(probes[: _PROBES // len(equation.actions)], equation.actions)
    arrival = model.integrator(None).advance(Inputs(starts, held), model.time_step)[0]
    earned = arrival.rewards + arrival.terminal_rewards
    if earned.max() <= 0:
        return None
    return f"the target near {_place(arrival.states[earned.argmax()])}: no step from a vertex earns anything"


def _place(state: Tensor) -> list[float]:
    return [float(f"{coordinate:.4g}") for coordinate in state.tolist()]
