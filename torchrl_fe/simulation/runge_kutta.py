"""One substep of an explicit rule, on the nodes of one row. A rule of two stages also takes tensors, as a law does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchrl_fe.graph.control import repeat_or_unroll, unroll
from torchrl_fe.graph.nodes import Node, Operand
from torchrl_fe.graph.trees import Vector, vector, where
from torchrl_fe.simulation.flows import Rates
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.support.discounting import Column, Discount

_MOST_UNROLLED = 2  # stages; a loop over more compiles in half the time, and runs a tenth slower


class RungeKutta(NamedTuple):
    """An explicit rule in which each stage is reached along the slope of the one before it."""

    order: int
    times: tuple[float, ...]  # of the stages, as shares of the step
    weights: tuple[float, ...]


MIDPOINT = RungeKutta(order=2, times=(0.0, 0.5), weights=(0.0, 1.0))
RUNGE_KUTTA_4 = RungeKutta(order=4, times=(0.0, 0.5, 0.5, 1.0), weights=(1 / 6, 1 / 3, 1 / 3, 1 / 6))


class Substep(NamedTuple):
    """The parabola that leaves `start` along `tangent`, and meets `end`. No face holds it back."""

    start: Vector
    tangent: Vector  # the first slope, times the length
    end: Vector
    reward: Operand = 0.0  # discounted to the start

    def at(self, share: Node) -> Vector:
        on_the_way = self.start + (self.tangent + (self.end - self.start - self.tangent) * share) * share
        return where(share == 1, self.end, on_the_way)


def take_substep(flow: Rates, rule: RungeKutta, discount: Discount, at: Inputs, length: Column) -> Substep:
    """From `at.x`. The functions are read in the box, and all at the time `at.t`."""
    worths = _worths(rule, discount, length)
    offsets = (*rule.times[1:], 1.0)

    def stage(number: Any, state: tuple[Vector, Substep]) -> tuple[Vector, Substep]:
        point, substep = state
        here = at._replace(x=_in_the_box(flow, point))
        move = flow.dynamics(*here) * length
        tangent = _of_stage(number, [move, *[substep.tangent] * (len(offsets) - 1)])
        end = substep.end
        reward = substep.reward
        if isinstance(number, Node) or rule.weights[number]:
            end = end + move * _of_stage(number, rule.weights)
            reward = reward + flow.running_reward(*here) * _of_stage(number, worths)
        return at.x + move * _of_stage(number, offsets), Substep(at.x, tangent, end, reward)

    run = repeat_or_unroll if len(offsets) > _MOST_UNROLLED else unroll
    return run(len(offsets), stage, (at.x, Substep(at.x, at.x, at.x)))[1]


def _in_the_box(flow: Rates, point: Vector) -> Vector:
    """A function that is called as it is must not get the NaN of an earlier stage, which is reported later."""
    if not isinstance(point, Tensor) and (flow.is_partial or point[0].graph.has_calls):
        point = vector(column.where(~column.isnan(), 0.0) for column in point)
    return flow.domain.confined(point)


def _of_stage(number: int | Node, options: Sequence[Any]) -> Any:
    if not isinstance(number, Node):
        return options[number]
    chosen = options[-1]
    for place in reversed(range(len(options) - 1)):
        chosen = where(number == place, options[place], chosen)
    return chosen


def _worths(rule: RungeKutta, discount: Discount, length: Node) -> list[Node]:
    """What a reward rate of 1 adds at each stage. They add up so that a constant rate is integrated exactly."""
    if not discount.rate or 1 in rule.weights:
        return [weight * discount.during(length) for weight in rule.weights]
    decayed = [
        weight * discount.after(time * length) for time, weight in zip(rule.times, rule.weights, strict=True)
    ]
    return [own * discount.during(length) / sum(decayed) for own in decayed]
