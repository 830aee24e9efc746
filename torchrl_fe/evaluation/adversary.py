"""The worst disturbance, as a policy's own values show it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.graph.control import highest, repeat
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.randomness import Stream
from torchrl_fe.graph.trees import Vector, entry_of, graph_of, where
from torchrl_fe.models.base import OwnActions
from torchrl_fe.models.discrete import StepModel
from torchrl_fe.policies.base import Policy
from torchrl_fe.simulation.plants import Move, Plant
from torchrl_fe.simulation.simulator import EquationPlant
from torchrl_fe.simulation.stepper import SystemPlant
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.problem import Problem

_INFEASIBLE = -1e30
_MOST_SHOCKS = 16  # that are weighed in each step


def worst_case(problem: Problem, at: Inputs, score: Callable[[Inputs], Node]) -> tuple[Node, Inputs]:
    """For the nodes of one row, the least score under any disturbance, and the inputs with the first that gives it."""
    points = problem.disturbances.points
    if len(points) == 1:
        return score(at), at
    graph = graph_of(at)

    def under(number: Node) -> Inputs:
        return at._replace(d=entry_of(points, number.long()))

    most, number = highest(graph, len(points), lambda number: -score(under(number)))
    return -most, under(number)


class Opposed(Plant):
    """A plant whose disturbance is the one that leaves the least value. It chooses before chance does."""

    def __init__(self, plant: EquationPlant | SystemPlant, policy: Policy, dt: float) -> None:
        super().__init__(plant.untraced, plant.seeding, plant.backend)
        self.action_shape = plant.action_shape
        self._plant = plant
        self._problem = plant.problem
        self._policy = policy
        self._dt = dt

    def begin(self, at: Inputs, stream: Stream) -> Move:
        if isinstance(self._plant, EquationPlant):
            return self._plant.begin(worst_case(self._problem, at, self._foreseen)[1], stream)
        worst = self._problem.compilation.on_nodes("the adversary", self._worst_of_a_system, "xut")
        return self._plant.begin(at._replace(d=worst(at.x, at.u, at.t)[0]), stream)

    def finish(self, move: Move) -> Move:
        return self._plant.finish(move)

    def finer(self) -> bool:
        return self._plant.finer()

    def _foreseen(self, at: Inputs) -> Node:
        plant: Any = self._plant
        move = plant.finish(plant.begin(at, None))
        worth, decay = move.worth(self._problem.discount)
        values = self._problem.compilation.on_nodes("the policy's value", self._values_after, "xt", "all")
        return worth + decay * values(move.next_state, at.t)[0]

    def _worst_of_a_system(self, x: Tensor, u: Tensor, t: Tensor) -> list[Tensor]:
        """By the mean over the shocks."""
        rewards, weights, arrivals = StepModel(self._problem).outcomes(x, OwnActions(u[:, None]), t)[:3]  # type: ignore[arg-type]
        (values,) = self._values_after(arrivals.flatten(0, 2), t.repeat_interleave(weights[0].numel()))
        worst = (rewards + (weights * values.view_as(weights)).sum(2)).argmin(1)
        return [self._problem.disturbances.points.to(x.device)[worst]]

    def _values_after(self, states: Tensor, t: Tensor) -> list[Tensor]:
        """Of the states that steps from those times lead to."""
        law = self._policy.law
        values = law.values(states, t + self._dt).clamp(min=_INFEASIBLE)
        horizon = self._policy.horizon
        return [
            values
            if horizon is None
            else law.final_values(states).where(t + 1.5 * self._dt > horizon, values)
        ]


class OpposedToLimits(Opposed):
    """Its disturbance, and its shock too, is the one that leaves the least clearance, whatever that earns."""

    def begin(self, at: Inputs, stream: Stream) -> Move:
        plant = self._plant
        if isinstance(plant, EquationPlant):
            return self._in_pieces(plant, at, stream)
        draws = _draws_of_each_shock(self._problem)

        def worst_shock(at: Inputs) -> tuple[Node, Node]:
            danger, number = highest(
                graph_of(at),
                len(draws),
                lambda k: -self._room(at, plant.under(at, entry_of(draws, k.long()))),
            )
            return -danger, entry_of(draws, number.long())

        at = worst_case(self._problem, at, lambda at: worst_shock(at)[0])[1]
        return plant.under(at, worst_shock(at)[1])

    def _in_pieces(self, plant: EquationPlant, at: Inputs, stream: Stream) -> Move:
        """The plant's step may be a part of the period. The disturbance then changes at each."""

        def opposed(at: Inputs, stream: Stream | None) -> Move:
            worst = worst_case(
                self._problem, at, lambda at: self._room(at, plant.finish(plant.begin(at, None)))
            )
            return plant.begin(worst[1], stream)

        def advanced(_: Node, so_far: tuple[Vector, Node]) -> tuple[Vector, Node]:
            x, t = so_far
            move = opposed(at._replace(x=x, t=t), None)
            return where(move.ended, so_far, (move.next_state, t + move.duration))

        pieces = round(self._dt / plant.time_step.dt)
        if pieces == 1:
            return opposed(at, stream)
        x, t = repeat(pieces - 1, advanced, (at.x, at.t))
        move = opposed(at._replace(x=x, t=t), stream)
        return move._replace(duration=move.duration + (t - at.t))

    def _room(self, at: Inputs, move: Move) -> Node:
        rooms = self._problem.compilation.on_nodes("the policy's clearance", self._rooms_after, "xt", "all")
        return rooms(move.next_state, at.t)[0]

    def _rooms_after(self, states: Tensor, t: Tensor) -> list[Tensor]:
        law: Any = self._policy.free_law
        to_faces = law.mesh.domain.room_to_limits(states, law.mesh.widest)
        return [law.corners(states, t + self._dt).interpolate(law.clearance).minimum(to_faces)]


def _draws_of_each_shock(problem: Problem) -> Tensor:
    """Uniform draws that reach every shock, or else some from the first to the last."""
    chances = torch.ones(1) if problem.shocks is None else problem.shocks.probabilities
    if not isinstance(chances, Tensor):
        return torch.linspace(1e-9, 1 - 1e-9, _MOST_SHOCKS, dtype=torch.float64)
    chances = chances[chances > 0].double().cpu()
    middles = chances.cumsum(0) - chances / 2
    return middles[torch.linspace(0, len(middles) - 1, min(len(middles), _MOST_SHOCKS)).round().long()]
