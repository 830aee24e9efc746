"""Closed loops from many states, each followed until it is near the set point."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.trees import Vector
from torchrl_fe.laws.linear import LinearLaw
from torchrl_fe.simulation.closed_loop import ClosedLoop, Feedback, Observer
from torchrl_fe.simulation.limits import FAR, Clearances, Limits
from torchrl_fe.simulation.plants import Move, Plant
from torchrl_fe.simulation.simulator import EquationPlant
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.progress import stage

BLOCKS = 24  # in a run, after each of which those that have arrived are left out
MOST_STEPS = 20_000  # of the linear law
_MOST_LONGER = 8
_NEARER = 0.5  # times its lowest level so far


class RegulatorRuns(NamedTuple):
    """One entry for each start."""

    returns: Tensor  # with the linear law's value of the rest, if it came near
    arrives: Tensor  # near the set point, or at an end
    room: Tensor  # the least clearance on the way, in cells of the limits
    states: Tensor  # where it stopped
    decays: Tensor  # the discount on what would follow, if it did not arrive
    steps: Tensor


@dataclass(frozen=True)
class _LeastClearance(Observer):
    """An equation's simulator holds the state at a limit, so what it holds back is added up."""

    limits: Limits | None

    def begin(self, x: Vector, t: Node) -> Clearances:
        return Clearances(FAR if self.limits is None else self.limits.at(x, t), 0.0)

    def update(self, notes: Clearances, at: Inputs, move: Move) -> Clearances:
        if self.limits is None:
            return notes
        if self.limits.problem.step.is_given:
            return notes._replace(least=notes.least.minimum(self.limits.at(move.next_state, at.t)))
        least, overshoot = EquationPlant.watched(move)
        return Clearances(notes.least.minimum(least), notes.overshoot + overshoot)


@dataclass(frozen=True)
class RegulatorCourse:
    """A plant, and for how long a controller is tried on it."""

    plant: Plant
    discount: Discount
    limits: Limits | None
    linear: LinearLaw
    block_steps: int


class RegulatorRunner:
    """Of one controller on a course. It is compiled once.

    Args:
        persists: whether a run that keeps coming nearer gets more time, as one does that saturates for long.
    """

    def __init__(self, course: RegulatorCourse, feedback: Feedback, persists: bool = False) -> None:
        self._most_blocks = BLOCKS
        if persists:
            self._most_blocks = max(BLOCKS, min(_MOST_LONGER * BLOCKS, MOST_STEPS // course.block_steps))
        self.course = course
        self._loop = ClosedLoop(feedback, course.plant, course.discount, _LeastClearance(course.limits))

    def runs(
        self, starts: Tensor, levels: Tensor | float, visits: list[Tensor] | None = None
    ) -> RegulatorRuns:
        """Each until it is within its level of the linear law.

        `visits` gets the states before each block, or the start of a run that is over.
        """
        linear = self.course.linear
        states = starts.clone()
        returns = torch.zeros_like(starts[:, 0])
        levels = returns + levels
        decays = torch.ones_like(returns)
        steps, overshoot = returns.new_zeros(2, len(starts))
        room = torch.full_like(returns, FAR)
        arrives = torch.zeros_like(returns, dtype=torch.bool)
        lowest = linear.levels(starts)
        deadlines = torch.full_like(returns, BLOCKS)
        rows = torch.arange(len(starts), device=starts.device)
        with stage("Trying the linear law") as reached:
            for block in range(self._most_blocks):
                if not len(rows):
                    break
                if visits is not None:
                    visits.append(starts.index_copy(0, rows, states[rows]))
                path, _ = self._loop.run(states[rows], self.course.block_steps)
                returns[rows] += decays[rows] * path.total
                decays[rows] *= path.decay
                states[rows] = path.x
                steps[rows] += path.length
                overshoot[rows] += path.notes.overshoot
                least = path.notes.least.where(
                    overshoot[rows] == 0, overshoot[rows].minimum(path.notes.least)
                )
                room[rows] = room[rows].minimum(least).where(path.total > -math.inf, -FAR)
                reached_levels = linear.levels(path.x)
                arrives[rows] = path.ended | (reached_levels <= levels[rows])
                is_nearer = reached_levels < _NEARER * lowest[rows]
                lowest[rows] = reached_levels.where(is_nearer, lowest[rows])
                deadlines[rows] = deadlines[rows].masked_fill(is_nearer, block + BLOCKS)
                rows = rows[~arrives[rows] & (room[rows] > -FAR) & (block + 1 < deadlines[rows])]
                reached(min(block / BLOCKS, 1))
        returns += (decays * linear.values(states)).where(arrives, 0)
        return RegulatorRuns(returns, arrives, room.clamp(min=-FAR), states, decays * ~arrives, steps)
