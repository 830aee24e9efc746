"""The one integrator: it follows a held action through a flow, and stops at the moment that a trajectory ends."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchrl_fe.graph.control import highest, repeat, when
from torchrl_fe.graph.nodes import Node, Operand
from torchrl_fe.graph.randomness import Stream
from torchrl_fe.graph.trees import Vector, all_finite, graph_of, vector, where
from torchrl_fe.simulation.chance import with_chance
from torchrl_fe.simulation.flows import Flow
from torchrl_fe.simulation.paths import Arrival, Path, Watch
from torchrl_fe.simulation.runge_kutta import MIDPOINT, RungeKutta, Substep, take_substep
from torchrl_fe.simulation.time_steps import TimeStep
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem
from torchrl_fe.statement.user_functions import NotFinite
from torchrl_fe.support.discounting import NO_DISCOUNT, Discount

# Takes states on the way `[B, d]` and the actions being held, and says which of them may not go on.
Barrier = Callable[[Tensor, Tensor], Tensor]

_BITS = 44  # to which an end is located within a substep
_FIRST_BITS = 16  # where a second fit follows
_OVERRUN = 0.1  # of a look, by which the second fit may find the end later than the first
_PARTS_FOR_FEW_CALLS = 16  # a function costs no more at 15 points than at one, if it is called on few rows


@dataclass(frozen=True)
class Integrator:
    """Ends are looked for along a parabola through each substep, and then located on it.

    `advance` takes tensors. The other methods take the nodes of one row, and a `TimeStep` of numbers or nodes.
    Each substep sees the functions as they are halfway through it, which is exact for a schedule that it lies within.

    Attributes:
        flow: where a partial one is unknown, a trajectory halts before that substep, without ending.
        barrier: a trajectory that it stops gets a reward of -inf.
        bits: to which a second-order rule locates an end between two looks.
        passes_faces: whether the state goes on beyond an open face or a limit, in the flow of the nearest one inside.
    """

    flow: Flow
    rule: RungeKutta = MIDPOINT
    discount: Discount = NO_DISCOUNT
    barrier: Barrier | None = None
    watch: Watch | None = None
    bits: int = _BITS
    passes_faces: bool = False

    def advance(self, at: Inputs, step: TimeStep) -> tuple[Arrival, Any]:
        """Hold each action for the step, whose length may be a tensor. Gives the watch's notes too."""
        compilation = self.flow.compilation
        compilation.offer(at.x, at.t)
        kernel = compilation.kernel(self, self._advance_row)
        dt = step.dt if isinstance(step.dt, Tensor) else float(step.dt)
        t = at.t if isinstance(at.t, Tensor) else float(at.t)
        try:
            return kernel(at.x, at.u, at.d, t, dt, step.substeps, step.looks)
        except NotFinite:
            if step.looks == 1:
                raise
        return self.advance(at, step.finest())  # perhaps a long substep only reached far into an obstacle

    def _advance_row(self, x: Vector, u: Any, d: Any, t: Node, *numbers: Any) -> tuple[Arrival, Any]:
        at = Inputs(x, u, d, t=t)
        step = TimeStep(*numbers)
        path = self.follow(at, step)
        return self.finish(at, step, path), path.notes

    def follow(self, at: Inputs, step: TimeStep, stream: Stream | None = None) -> Path:
        """As far as it goes without locating an end. With `stream`, noise and jumps act too."""
        flow = self.flow
        domain = flow.domain
        length = graph_of(at).operand(step.dt) / step.substeps
        decay = self.discount.after(length) if self.discount.rate else 1.0
        start = Path(self._kept(at.x), notes=() if self.watch is None else self.watch.begin(at))
        if flow.can_end:
            start = start._replace(stops=self._has_ended(at.x, at.t + 0.5 * length))
        if stream is not None:
            start = start._replace(leap=vector([0.0] * domain.dimension))

        def advanced(number: Node, path: Path) -> Path:
            here = at._replace(x=path.x, t=at.t + (number + 0.5) * length)
            if self.barrier is not None:
                path = path._replace(
                    reward=where((number > 0) & self._is_barred(here), -math.inf, path.reward)
                )
            substep = take_substep(flow, self.rule, self.discount, here, length)
            if self.watch is not None:
                path = path._replace(
                    notes=self.watch.update(path.notes, substep.end, at.t + (number + 1) * length)
                )
            moved = path._replace(
                x=self._kept(substep.end),
                reward=path.reward + path.decay * substep.reward
                if self.discount.rate
                else path.reward + substep.reward,
                decay=path.decay * decay,
                substeps=path.substeps + 1,
                touched_a_wall=path.touched_a_wall | domain.passes("wall", substep.end),
            )
            if stream is not None:
                assert isinstance(flow, Problem)
                moved = with_chance(flow, here, length, path, moved, stream.within(number))
            if flow.is_partial:
                return where(all_finite(substep), moved, path._replace(stops=True))
            if not flow.can_end:
                return moved
            lead = self._lead(substep, here.t, 1.0, 1 / length.graph.operand(step.looks), step.looks)
            return where(lead < 0, moved, path._replace(stops=True, lead=lead))

        can_stop = flow.can_end or flow.is_partial
        return repeat(step.substeps, advanced, start, (lambda path: ~path.stops) if can_stop else None)

    def finish(self, at: Inputs, step: TimeStep, path: Path) -> Arrival:
        """With the end located, on its terminal side, and paid for."""
        graph = graph_of(at)
        length = graph.operand(step.dt) / step.substeps
        if not self.flow.can_end:
            duration = (path.substeps if self.flow.is_partial else step.substeps) * length
            return Arrival(path.x, path.reward, duration, False, 0.0)
        here = at._replace(x=path.x, t=at.t + (path.substeps.floor() + 0.5) * length)

        def by_the_flow(arrival: Arrival) -> Arrival:
            x, reward, time = self._located(here, length, path.lead, graph.operand(step.looks))
            return arrival._replace(
                states=x, rewards=arrival.rewards + path.decay * reward, durations=arrival.durations + time
            )

        def by_chance(arrival: Arrival) -> Arrival:
            line = Substep(path.x, path.leap, path.x + path.leap)
            share = self._earliest(line, here.t, 1.0, 1.0, _BITS)
            return arrival._replace(states=self.flow.domain.confined(line.at(share)))

        def paid(arrival: Arrival) -> Arrival:
            return arrival._replace(terminal_rewards=self.flow.terminal_reward(arrival.states, t=here.t))

        arrival = Arrival(path.x, path.reward, path.substeps * length, path.stops, 0.0)
        arrival = when(path.lead >= 0, by_the_flow, arrival)
        if path.leap is not None:
            arrival = when(sum(column.abs() for column in path.leap) > 0, by_chance, arrival)
        return when(path.stops, paid, arrival)

    def _kept(self, point: Vector) -> Vector:
        return self.flow.domain.held(point) if self.passes_faces else self.flow.domain.confined(point)

    def _has_ended(self, point: Vector, t: Node) -> Node:
        domain = self.flow.domain
        return domain.has_left(point) | self.flow.is_terminal(domain.confined(point), t=t)

    def _is_barred(self, at: Inputs) -> Node:
        return self.flow.compilation.on_nodes("allowed", self._barrier_of_batches, "xu")(at.x, at.u)[0]

    def _barrier_of_batches(self, states: Tensor, held: Tensor) -> tuple[Tensor]:
        assert self.barrier is not None
        return (self.barrier(states, held),)

    def _lead(self, substep: Substep, t: Node, share: Operand, spacing: Operand, count: Operand) -> Node:
        """Of `count` looks at and before that share of the substep, how far back is the earliest end; or -1."""

        def lead_at(number: Node) -> Node:
            back = number * spacing
            return back.where(self._has_ended(substep.at(share - back), t), -1.0)

        return highest(graph_of(substep), count, lead_at)[0]

    def _earliest(self, substep: Substep, t: Node, share: Operand, width: Operand, bits: int) -> Node:
        """Narrows down where the trajectory ends, within `width` before that share of the substep."""
        graph = graph_of(substep)
        parts = _PARTS_FOR_FEW_CALLS if graph.has_calls and graph.has_few_rows else 2

        def narrowed(_: Node, bracket: tuple[Node, Node]) -> tuple[Node, Node]:
            latest, part = bracket[0], bracket[1] * (1 / parts)
            lead = self._lead(substep, t, latest - part, part, parts - 1)
            return latest.where(lead < 0, latest - part - lead), part

        rounds = graph.setting(math.ceil(bits / math.log2(parts)))
        return repeat(rounds, narrowed, (share, width))[0]

    def _located(self, at: Inputs, length: Node, lead: Node, looks: Node) -> tuple[Vector, Node, Node]:
        """The point, reward and time at which a trajectory ends, given that it does within one substep."""
        refits = self.rule.order > 2
        substep = take_substep(self.flow, self.rule, self.discount, at, length)
        share = self._earliest(substep, at.t, 1 - lead, 1 / looks, _FIRST_BITS if refits else self.bits)
        point = substep.at(share)
        time = share * length
        if refits:  # stages past the end blurred that fit, so fit again up to it
            substep = take_substep(self.flow, self.rule, self.discount, at, time)
            latest = 1 + _OVERRUN / looks
            is_found = self._has_ended(substep.at(latest), at.t)
            share = self._earliest(substep, at.t, latest, latest.minimum(2 / looks), _BITS - 4)
            point = where(is_found, substep.at(share), point)
            time = time * share.where(is_found, 1.0)
        reward: Any = 0.0
        if self.flow.has_running_reward:
            reward = take_substep(self.flow, self.rule, self.discount, at, time).reward
        return self.flow.domain.confined(point), reward, time
