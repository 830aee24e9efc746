"""Q-values on the vertices of a mesh."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.geometry.mesh import Mesh
from torchrl_fe.graph.stored import StoredFunction
from torchrl_fe.laws.base import Law, Time, first_of_the_best
from torchrl_fe.laws.linear import Handover, HandoverFindings
from torchrl_fe.simulation.limits import TOUCHING

_REACH = 0.3  # of the interval
IMPOSSIBLE = -1e300  # finite, so that a weight of 0 leaves it out
_ROUNDING = 1e-9  # a smaller weight counts as 0
_IMPOSSIBLE_IN_FLOAT32 = -1e30
_ROUNDING_IN_FLOAT32 = 1e-6
_NO_SAY = 1e-9  # the weight of a corner that counts only if no other does


class Steering(NamedTuple):
    """The best continuous action at each vertex."""

    commands: Tensor  # [layers, vertices, c]
    values: Tensor  # [layers, vertices]
    limits: Tensor  # [2, c]
    periods: Tensor  # [c]: the width of the interval where its ends are the same action, and otherwise 0
    ended: Tensor | None = None  # [vertices]: in the terminal set, where every action is as good

    @property
    def reach(self) -> Tensor:
        return _REACH * (self.limits[1] - self.limits[0])

    def shorter_way(self, offsets: Tensor) -> Tensor:
        """Round the circle, for the numbers that are angles."""
        return offsets - self.periods * (offsets / (self.limits[1] - self.limits[0])).round()


class Guard(NamedTuple):
    """Clearances, in cells. They are interpolated for each action, since two ways may be safe and their mean not."""

    clearances: Tensor  # [layers, vertices, m]: the least that the best behaviour keeps after each action
    values: Tensor | None  # [layers, vertices]: V over a list of actions, among those that keep clear
    retreat: (
        Tensor | None
    )  # [layers, vertices, c + 2]: the safest command, its clearance, and that of the best one
    margin: float


class Gain(NamedTuple):
    """Of a law for the long run, whose values are the bias. Both are for each unit of time."""

    rate: float
    reward_spread: float  # how far the ordinary rewards lie from it


class Corners(NamedTuple):
    """What each of B states leans on, in space and time."""

    places: Tensor  # [B, k]: layer * vertices + vertex
    weights: Tensor  # [B, k]

    def read(self, field: Tensor) -> Tensor:
        """`[B, k, ...]`, from `[layers, vertices, ...]`."""
        return field.flatten(0, 1)[self.places]

    def mean(self, found: Tensor) -> Tensor:
        """`[B, ...]`, from `[B, k]` or `[B, k, n]`."""
        return (found * (self.weights if found.ndim == 2 else self.weights.unsqueeze(2))).sum(1)

    def interpolate(self, field: Tensor) -> Tensor:
        if field.ndim == 2 or field.dtype != self.weights.dtype:
            return self.mean(self.read(field))
        return torch.nn.functional.embedding_bag(
            self.places, field.flatten(0, 1), per_sample_weights=self.weights, mode="sum"
        )


def corners_in_time(mesh: Mesh, states: Tensor, t: Time, horizon: float | None, steps: int) -> Corners:
    """Those of each state's simplex, in the two layers around its time."""
    vertices, weights = mesh.corners(states)
    if horizon is None:
        return Corners(vertices, weights)
    times = torch.as_tensor(t, dtype=torch.float64, device=states.device).reshape(-1, 1)
    to_go = (steps * (1 - times / horizon)).clamp(0, steps)
    layer = to_go.long().clamp(0, steps - 1)
    fewer = vertices + layer * mesh.size
    more = weights * (to_go - layer)
    return Corners(torch.cat([fewer, fewer + mesh.size], 1), torch.cat([weights - more, more], 1))


@dataclass(frozen=True)
class MeshLaw(Law):
    """Q, and V = max Q, are interpolated linearly in each simplex and in time.

    Attributes:
        q: `[layers, vertices, m]`. With a horizon, layer s has s steps to go; otherwise there is one.
        permitted: `[vertices, m]`, the pairs that count towards V.
        clearance: `[layers, vertices]`, negative where the task cannot be done.
        is_sampled: whether it is acted on once in each of the solver's steps. A layer then holds for a whole step,
            and Q is `IMPOSSIBLE` where the reward was -inf.
        levels: `[m, c]`, of an interval.
        bounds: from the state and the time, to the ends of an interval that are functions.
        dt: the solver's step, of an equation.
        control_period: at which it must be acted on, if there is one.
        handover: to a linear law, round a set point.
        has_dead_ends: whether it avoids some vertices by a penalty alone, so that no feasible set is known.
        work: that finding it took, as `on_mesh/work.py` counts it. A file does not keep it.
    """

    mesh: Mesh
    q: Tensor
    horizon: float | None
    permitted: Tensor | None = None
    steering: Steering | None = None
    clearance: Tensor | None = None
    is_sampled: bool = False
    guard: Guard | None = None
    levels: Tensor | None = None
    bounds: StoredFunction | None = None
    dt: float | None = None
    control_period: float | None = None
    handover: Handover | None = None
    gain: Gain | None = None
    has_dead_ends: bool = False
    work: float = 0.0
    is_strict: bool = True
    impossible: float = IMPOSSIBLE
    clearance_rounding: float = 1e-13  # cells; nearer ones are equal
    clock_rounding: float = 1e-4  # of a step

    @property
    def tainted(self) -> float:
        """A mean of Q below this has an impossible corner in it."""
        return self.impossible * _ROUNDING / 2

    def for_float32(self) -> "MeshLaw":
        """Q is less its best at each vertex, and scaled to 1, which leaves the digits to the differences."""
        is_possible = self.q > self.tainted
        gaps = (self.q - self.q.amax(2, keepdim=True)).where(is_possible, 0)
        advantages = (gaps / (float(gaps.abs().max()) or 1.0)).where(is_possible, _IMPOSSIBLE_IN_FLOAT32)
        clock = self.clock_rounding + 2 * self.steps * torch.finfo(torch.float32).eps
        return dataclasses.replace(
            self,
            q=advantages,
            impossible=_IMPOSSIBLE_IN_FLOAT32,
            clearance_rounding=_ROUNDING_IN_FLOAT32,
            clock_rounding=clock,
        )

    @property
    def steps(self) -> int:
        return len(self.q) - 1

    @property
    def relaxed(self) -> "MeshLaw | None":
        return dataclasses.replace(self, is_strict=False) if self.is_sampled else None

    def corners(self, states: Tensor, t: Time) -> Corners:
        if not self.is_sampled:
            return corners_in_time(self.mesh, states, t, self.horizon, self.steps)
        vertices, weights = self.mesh.corners(states)
        weights = weights * (weights > _ROUNDING)
        weights /= weights.sum(1, keepdim=True)
        if self.horizon is None:
            return Corners(vertices, weights)
        times = torch.as_tensor(t, dtype=torch.float64, device=states.device).reshape(-1, 1)
        done = (times * (self.steps / self.horizon) + self.clock_rounding).long().clamp(0, self.steps - 1)
        return Corners(vertices + (self.steps - done) * self.mesh.size, weights)

    def q_values(self, states: Tensor, t: Time) -> Tensor:
        """An action counts only if it is possible at every corner. If none is, the least impossible ranks first."""
        corners = self.corners(states, t)
        q = corners.interpolate(self.q)
        if not (self.is_sampled and self.is_strict):
            return q
        if self.guard is not None:
            clearances = corners.interpolate(self.guard.clearances)
            least = (clearances.amax(1, keepdim=True) - self.clearance_rounding).clamp(max=self.guard.margin)
            q = q.where(clearances >= least, -math.inf)
        return q.where(q >= q.amax(1, keepdim=True).clamp(max=self.tainted), -math.inf)

    def choose(self, states: Tensor, q: Tensor, running: Tensor | None = None) -> Tensor:
        """Under a guard, which of two equal actions is taken must not hang on rounding. Elsewhere speed counts more."""
        return q.argmax(1) if self.guard is None else first_of_the_best(q)

    def commands(self, states: Tensor, t: Time) -> Tensor:
        """`[B, c]`, of an interval."""
        is_guarded = self.guard is not None and self.guard.retreat is not None
        corners = self.corners(states, t)
        commands = self._guarded_commands(states, t, corners) if is_guarded else self._mean_commands(corners)
        if self.handover is None:
            return commands
        return self.handover.linear.commands(states).where(
            self.hands_over(states, corners)[:, None], commands
        )

    def hands_over(self, states: Tensor, corners: Corners | None = None) -> Tensor:
        """Whether the linear law is the one that acts."""
        assert self.handover is not None
        inside = self.mesh.domain.confined(states.double())
        return self.handover.applies(
            inside, self.findings_at(states, corners), self.keeps_clear(states, 0.0, corners)
        )

    def findings_at(self, states: Tensor, corners: Corners | None = None) -> HandoverFindings:
        assert self.handover is not None
        corners = corners or self.corners(states, 0.0)
        return HandoverFindings(*corners.interpolate(self.handover.findings).unbind(1))

    def within_bounds(self, actions: Tensor, states: Tensor, t: Time) -> Tensor:
        """Clipped to the ends that the interval has at the nearest states in the box."""
        if self.bounds is None:
            return actions
        inside = self.mesh.domain.confined(states.double())
        times = torch.as_tensor(t, dtype=torch.float64, device=states.device).expand(len(states))
        if (
            self.is_sampled and self.horizon is not None
        ):  # a clock that is a sum of steps may be just short of one
            starts = (
                (times * (self.steps / self.horizon) + self.clock_rounding).floor()
                * self.horizon
                / self.steps
            )
            times = times.maximum(starts)
        low, high = self.bounds(torch.column_stack([inside, times])).chunk(2, 1)
        return actions.clamp(low.view_as(actions), high.view_as(actions))

    def _mean_commands(self, corners: Corners) -> Tensor:
        """The mean of the actions at the corners, kept within reach of the nearest corner's.

        Where two ways are equally good, that takes one of them and not the middle.
        """
        steering = self.steering
        assert steering is not None
        places, weights = corners
        if steering.ended is not None:
            weights = weights.where(~steering.ended[places % self.mesh.size], _NO_SAY * weights)
        found = corners.read(steering.commands)
        nearest = found.take_along_dim(weights.argmax(1)[:, None, None], 1)
        offsets = steering.shorter_way(found - nearest)
        offset = (offsets * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)
        middle = steering.limits.mean(0)
        mean = nearest[:, 0] + offset.clamp(-steering.reach, steering.reach)
        return (middle + steering.shorter_way(mean - middle)).clamp(*steering.limits)

    def _guarded_commands(self, states: Tensor, t: Time, corners: Corners) -> Tensor:
        """The best command gives way to the safest as far as it must. Where corners disagree, a level is taken."""
        guard = self.guard
        assert guard is not None
        assert guard.retreat is not None
        assert self.steering is not None
        assert self.levels is not None
        found = corners.read(self.steering.commands)
        best = corners.mean(found)
        safest, most, kept = corners.interpolate(guard.retreat).split([best.shape[1], 1, 1], 1)
        share = ((guard.margin - kept) / (most - kept).clamp(min=1e-300)).clamp(0, 1)
        is_far = ((found - best[:, None]).abs() > self.steering.reach).any(2) & (corners.weights > 0)
        takes_level = is_far.any(1) & (corners.interpolate(guard.clearances).amax(1) >= TOUCHING)
        level = self.levels[self.q_values(states, t).argmax(1)]
        return level.where(takes_level[:, None], torch.lerp(best, safest, share).clamp(*self.steering.limits))

    def is_feasible(self, states: Tensor, t: Time) -> Tensor:
        feasible = self.keeps_clear(states, t)
        if self.handover is None or self.clearance is None:
            return feasible
        is_inside = self.mesh.domain.room_to_limits(states, self.mesh.widths) >= TOUCHING
        return feasible | (is_inside & self.handover.arrives(states, self.findings_at(states)))

    def keeps_clear(self, states: Tensor, t: Time, corners: Corners | None = None) -> Tensor:
        """By the mesh's own commands."""
        if self.clearance is None:
            return torch.ones_like(states[:, 0], dtype=torch.bool)
        corners = corners or self.corners(states, t)
        feasible = corners.interpolate(self.clearance) >= TOUCHING
        if self.guard is None:
            return feasible
        feasible &= self.mesh.domain.room_to_limits(states, self.mesh.widths) >= TOUCHING
        if self.steering is not None:
            return feasible
        return feasible & (corners.interpolate(self.guard.clearances).amax(1) >= TOUCHING)

    def values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        values = self.finite_values(states, t, among)
        return values if self.clearance is None else values.where(self.is_feasible(states, t), -math.inf)

    def finite_values(self, states: Tensor, t: Time, among: Tensor | None = None) -> Tensor:
        corners = self.corners(states, t)
        if self.handover is not None and among is None:
            inside = self.mesh.domain.confined(states.double())
            found = self.findings_at(states, corners)
            is_quadratic = self.handover.arrives(inside, found)
            is_quadratic &= self.handover.linear.is_smooth_within(self.mesh.widest, inside)
            return self.handover.values(inside, found).where(
                is_quadratic, corners.interpolate(self.vertex_values)
            )
        if self.is_sampled or (self.steering is not None and among is None):
            return corners.interpolate(self.vertex_values)
        mask = None if among is None else among[:, None]
        if self.permitted is not None:
            own = self.permitted[corners.places % self.mesh.size]
            both = own if mask is None else own & mask
            # A corner may permit none of the state's actions. Their Q is still the best guess there.
            mask = both if mask is None else both.where(both.any(2, keepdim=True), mask)
        q = corners.read(self.q)
        return corners.mean((q if mask is None else q.where(mask, -math.inf)).amax(2))

    @cached_property
    def vertex_values(self) -> Tensor:
        """V, `[layers, vertices]`. Where no action is possible, it is the least of the others."""
        if self.steering is not None:
            return self.steering.values
        if self.guard is not None and self.guard.values is not None:
            return self.guard.values
        values = self.q.amax(2)
        is_alive = values > IMPOSSIBLE
        return values.where(
            is_alive, values.where(is_alive, math.inf).amin(1, keepdim=True).nan_to_num(posinf=0)
        )

    def final_values(self, states: Tensor) -> Tensor:
        return self.mesh.interpolate(self.q[0, :, 0], states)
