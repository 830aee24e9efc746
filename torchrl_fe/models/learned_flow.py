"""Replay: the mean flow that was observed, as a model. In the paper's terms, indirect learning."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.models.base import Barrier, Model, Outcomes, OwnActions, every_pair
from torchrl_fe.models.flows import Flow
from torchrl_fe.models.integration import Integrator
from torchrl_fe.models.interval import Interval
from torchrl_fe.models.learned_crossing import Crossing, LearnedCrossing, as_pairs
from torchrl_fe.models.runge_kutta import MIDPOINT
from torchrl_fe.models.scales import Scales, is_steady
from torchrl_fe.models.time_steps import LONG_AND_SHORT, TimeStep, longer_steps

_TOP_SPEED = 0.99  # as a quantile; a bounce or a jump in the log would set the very top


class LearnedFlow(Flow):
    """The mean flow between the vertices. It is known where it was mostly seen and nothing ends nearby.

    Its actions are places in the action set, or else numbers of the `interval` that those are the levels of.
    """

    is_partial = True

    def __init__(self, at_vertices: LearnedCrossing, interval: Interval | None = None) -> None:
        self._interval = interval
        self.mesh = at_vertices.statistics.mesh
        self.domain = self.mesh.domain
        self._seen = at_vertices.statistics.times > 0
        self._means = at_vertices.means
        ends = (at_vertices.endings.hazards > 0) | at_vertices.endings.exits
        self._fields = torch.cat([self._seen[..., None], ends[..., None], self._means], 2).flatten(0, 1)

    @property
    def can_end(self) -> bool:
        return False  # near an end it is unknown instead

    def rates(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        if self._interval is None or not actions.is_floating_point():
            means = self._means_at(states, actions)
        else:
            levels, weights = self._interval.between_levels(actions)
            each = self._means_at(states.repeat_interleave(levels.shape[1], 0), levels.flatten())
            means = (each.unflatten(0, levels.shape) * weights[..., None]).sum(1)
        return means[:, 1:], means[:, 0]

    def _means_at(self, states: Tensor, actions: Tensor) -> Tensor:
        corners, weights = self.mesh.corners(torch.nan_to_num(states, out=states.new_empty(states.shape)))
        pairs = corners.mul_(self._seen.shape[1]).add_(actions[:, None])
        mixed = torch.nn.functional.embedding_bag(pairs, self._fields, per_sample_weights=weights, mode="sum")
        known = (mixed[:, 0] > 0.5) & (mixed[:, 1] < 1e-9) & ~states[:, 0].isnan()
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
        arrival = Integrator(self.flow, MIDPOINT, discount, barrier).advance(starts, columns, *self.time_step)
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
