"""Replay: the mean flow that was observed, as a model. In the paper's terms, indirect learning."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.operations import INTEGER
from torchrl_fe.graph.trees import Vector, leaves
from torchrl_fe.models.base import Barrier, Model, Outcomes, OwnActions, every_pair
from torchrl_fe.models.learned_crossing import Crossing, LearnedCrossing, as_pairs
from torchrl_fe.simulation.integrator import Integrator
from torchrl_fe.simulation.runge_kutta import MIDPOINT
from torchrl_fe.simulation.survey import Scales, is_steady
from torchrl_fe.simulation.time_steps import LONG_AND_SHORT, TimeStep, longer_steps
from torchrl_fe.statement.compilation import Compilation
from torchrl_fe.statement.inputs import Inputs, cycled
from torchrl_fe.statement.interval import Interval

_TOP_SPEED = 0.99  # as a quantile; a bounce or a jump in the log would set the very top
_TRIED_STATES = 256


class LearnedFlow:
    """The mean flow between the vertices. It is known where it was mostly seen and nothing ends nearby.

    Its actions are places in the action set, or else numbers of the `interval` that those are the levels of.
    """

    is_partial = True
    can_end = False  # near an end it is unknown instead
    has_running_reward = True
    is_terminal = terminal_reward = None

    def __init__(self, at_vertices: LearnedCrossing, interval: Interval | None = None) -> None:
        self._interval = interval
        self.mesh = at_vertices.statistics.mesh
        self.domain = self.mesh.domain
        self._seen = at_vertices.statistics.times > 0
        self._means = at_vertices.means
        ends = (at_vertices.endings.hazards > 0) | at_vertices.endings.exits
        self._fields = torch.cat([self._seen[..., None], ends[..., None], self._means], 2).flatten(0, 1)
        self.compilation = Compilation(self.domain, Inputs(None), self.mesh.backend)
        self._last: tuple[Any, Any] = (None, None)

    def dynamics(self, x: Vector, u: Any, *others: Any) -> Vector:
        return self._means_on_nodes(x, u)[1:]

    def running_reward(self, x: Vector, u: Any, *others: Any) -> Node:
        return self._means_on_nodes(x, u)[0]

    def _means_on_nodes(self, x: Vector, u: Any) -> Vector:
        """Both functions ask for the same point in turn, which takes one reading."""
        if self._last[0] is not x:
            is_a_place = self._interval is None or leaves(u)[0].kind is INTEGER
            read = self._at_places if is_a_place else self._between_levels
            self._last = x, read(x, u)[0]
        return self._last[1]

    def _function(self, means_of: Callable[[Tensor, Tensor], Tensor], actions: Tensor) -> RowFunction:
        states = self.domain.sample(_TRIED_STATES, torch.Generator().manual_seed(0)).to(self.mesh.device)
        return RowFunction(
            "the learned flow",
            lambda *batches: [means_of(*batches)],
            lambda: [states, cycled(actions, states)],
        )

    @cached_property
    def _at_places(self) -> RowFunction:
        return self._function(self._means_at, torch.arange(self._seen.shape[1]))

    @cached_property
    def _between_levels(self) -> RowFunction:
        assert self._interval is not None
        return self._function(
            self._means_between, self._interval.sample(_TRIED_STATES, torch.Generator().manual_seed(1))
        )

    def _means_between(self, states: Tensor, actions: Tensor) -> Tensor:
        assert self._interval is not None
        levels, weights = self._interval.between_levels(actions)
        each = self._means_at(states.repeat_interleave(levels.shape[1], 0), levels.flatten())
        return (each.unflatten(0, levels.shape) * weights[..., None]).sum(1)

    def _means_at(self, states: Tensor, places: Tensor) -> Tensor:
        """`[B, 1 + d]`: the reward rate and the velocity."""
        corners, weights = self.mesh.corners(states)
        pairs = corners.mul_(self._seen.shape[1]).add_(places[:, None])
        mixed = torch.nn.functional.embedding_bag(pairs, self._fields, per_sample_weights=weights, mode="sum")
        known = (mixed[:, 0] > 0.5) & (mixed[:, 1] < 1e-9)
        return mixed[:, 2:] / mixed[:, :1].where(known[:, None], math.nan)

    def time_steps(self, rate: float) -> list[TimeStep]:
        """A long and a short one, in substeps of about a cell."""
        cells = self.mesh.cells
        speeds = (self._means[self._seen][:, 1:] / self.mesh.widths).abs()
        speeds = speeds if len(speeds) else speeds.new_zeros(1, self.mesh.dimension)
        top = speeds.T.sort().values[:, math.ceil(_TOP_SPEED * len(speeds)) - 1]
        scales = Scales(top.cpu() / torch.tensor(cells), is_steady(speeds, top))
        durations = longer_steps(scales, cells, rate, LONG_AND_SHORT)
        return [TimeStep(dt, max(1, math.ceil(dt * float(top.max()) - 1e-6))) for dt in durations]


@dataclass(frozen=True)
class LearnedStep(Model):
    """The longer step, for as long as the flow is known. Where it is not known at all, one simplex."""

    flow: LearnedFlow
    time_step: TimeStep
    otherwise: LearnedCrossing

    @property
    def actions(self) -> Tensor:  # type: ignore[override]
        return self.otherwise.actions

    @property
    def work_per_state(self) -> int:
        return self.otherwise.work_per_state

    def outcomes(
        self, states: Tensor, actions: Tensor, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        discount = self.otherwise.statistics.discount
        starts, columns = every_pair(states, actions)
        integrator = Integrator(self.flow, MIDPOINT, discount)
        arrival, _ = integrator.advance(Inputs(starts, columns), self.time_step)
        discounts = discount.after(arrival.durations)
        if isinstance(actions, OwnActions):  # only the levels know the ends
            rewards = arrival.rewards.masked_fill(arrival.durations == 0, -math.inf)
            return as_pairs(rewards, discounts * (arrival.durations > 0), arrival.states, None, len(actions))
        stuck = (arrival.durations == 0).nonzero()[:, 0]
        if not len(stuck):
            return as_pairs(arrival.rewards, discounts, arrival.states, None, len(actions))
        followed = Crossing(
            arrival.rewards, discounts, arrival.states, *self.flow.mesh.corners(arrival.states)
        )
        for field, short in zip(
            followed, self.otherwise.crossing(starts[stuck], columns[stuck]), strict=True
        ):
            field[stuck] = short
        return followed.as_outcomes(len(actions))


def replay_models(at_vertices: LearnedCrossing, interval: Interval | None = None) -> list[Model]:
    """The longer step through the learned flow, for each of its time steps."""
    flow = LearnedFlow(at_vertices, interval)
    time_steps = flow.time_steps(at_vertices.statistics.discount.rate)
    return [LearnedStep(flow, time_step, at_vertices) for time_step in time_steps]
