"""Drives many trajectories side by side. Each driver's `gather(count)` gives exactly that many segments."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.graph.control import repeat
from torchrl_fe.graph.functions import RowFunction
from torchrl_fe.graph.kernel import Kernel
from torchrl_fe.graph.nodes import Node
from torchrl_fe.graph.trees import Vector, where
from torchrl_fe.interop.environments import Environments
from torchrl_fe.methods.ferl.crossings import ON_A_FACE, cells_moved
from torchrl_fe.methods.ferl.learner import FERL, LONGEST_CROSSING
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.simulation.simulator import EquationPlant
from torchrl_fe.statement.inputs import Inputs
from torchrl_fe.statement.steps import Step, StepFunction, is_sound, take_shared_step
from torchrl_fe.support.memory import require_memory

Chooser = Callable[[Tensor], Tensor]  # from states to places in the action set

_SECANT_STEPS = 5
_BYTES_FOR_EACH_AXIS = 48  # of one trajectory, with the copies that a step makes


class Driver:
    """`size` trajectories."""

    explores = True  # whether it cannot start anywhere, and so must be steered to what is unseen
    locates_faces = False  # whether each step ends on a face of its simplex

    def __init__(self, learner: FERL, generator: torch.Generator, size: int) -> None:
        needed = size * _BYTES_FOR_EACH_AXIS * (learner.mesh.dimension + 4)
        require_memory(
            needed, learner.device, f"running {size:,} trajectories side by side", "lower trajectories"
        )
        self.learner = learner
        self.generator = generator
        self.size = size
        self.untraced: dict[str, str] = {}

    def random_actions(self, states: Tensor) -> Tensor:
        return torch.randint(
            len(self.learner.actions), (len(states),), generator=self.generator, device=states.device
        )

    def gather(self, count: int, choose: Chooser) -> Transitions:
        taken = []
        total = 0
        while total < count:
            taken.append(self._advance(choose, count - total))
            total += len(taken[-1]["states"])
        columns: dict[str, Any] = {
            name: torch.cat([step[name] for step in taken])[:count] for name in taken[0]
        }
        return Transitions(**columns)

    def _advance(self, choose: Chooser, wanted: int) -> dict[str, Tensor]:
        """The columns of one step of the trajectories, of which only `wanted` are needed."""
        raise NotImplementedError


class StepDriver(Driver):
    """Trajectories of a step function, from uniform states or else from `starts`."""

    def __init__(
        self,
        learner: FERL,
        generator: torch.Generator,
        size: int,
        step: StepFunction,
        starts: Tensor | None,
        length: int,
    ) -> None:
        super().__init__(learner, generator, size)
        self.step = step
        self.starts = starts
        self.length = length
        self.explores = starts is not None
        self.states = self._draw()
        # Staggered, so that not all restart at once.
        self.ages = torch.randint(length, (size,), generator=generator, device=learner.device)

    def _draw(self) -> Tensor:
        if self.starts is None:
            return self.learner.domain.sample(self.size, self.generator)
        return self.starts[
            torch.randint(len(self.starts), (self.size,), generator=self.generator, device=self.starts.device)
        ]

    def _advance(self, choose: Chooser, wanted: int) -> dict[str, Tensor]:
        states = self.states[:wanted].clone()
        mesh = self.learner.mesh
        actions = self.learner.actions[choose(states)]
        step = take_shared_step(self.step, states, actions)
        if not (sound := is_sound(step)).all():
            raise ValueError(
                f"step returned NaN, infinity or a negative duration from the state {states[~sound][0].tolist()}"
            )
        self.states[:wanted] = step.next_states
        self.ages += 1
        self.ages[:wanted] += self.length * (
            step.terminated | ~mesh.domain.holds(step.next_states, mesh.widths / 2)
        )
        over = self.ages >= self.length
        self.states = self._draw().where(over[:, None], self.states)
        self.ages = self.ages.masked_fill(over, 0)
        if step.terminal_rewards is not None:
            step = step._replace(terminal_rewards=step.terminal_rewards.where(step.terminated, 0))
        columns = {name: field for name, field in step._asdict().items() if field is not None}
        trajectories = torch.arange(len(states), device=states.device)
        return {"states": states, "actions": actions, "episodes": trajectories, **columns}


class EnvironmentDriver(Driver):
    """Trajectories of Gymnasium environments, which start where they will."""

    def __init__(self, learner: FERL, generator: torch.Generator, envs: Environments) -> None:
        super().__init__(learner, generator, envs.size)
        self.envs = envs
        self.commands = envs.cast(learner.actions.cpu().numpy())
        envs.reset(generator.initial_seed() % 2**31)

    def _advance(self, choose: Chooser, wanted: int) -> dict[str, Tensor]:
        device = self.learner.device
        states = torch.tensor(self.envs.states, device=device).double()
        choices = choose(states)
        outcome = self.envs.step(self.commands[choices.cpu().numpy()], np.arange(self.size) < wanted)
        columns: dict[str, Any] = {
            "states": states,
            "actions": self.learner.actions[choices],
            "episodes": torch.arange(self.size),
            **{name: getattr(outcome, name) for name in ("rewards", "next_states", "terminated")},
        }
        real = torch.as_tensor(outcome.real, device=device)
        return {name: torch.as_tensor(column, device=device)[real] for name, column in columns.items()}


def holding_within_simplices(choose: Chooser, mesh: KuhnMesh) -> Chooser:
    """Choose anew only for trajectories that have left their simplex."""
    held: list[Tensor] = []

    def hold(states: Tensor) -> Tensor:
        simplices = mesh.corners(states)[0]
        choices = choose(states)
        if held and len(held[0]) >= len(states):
            choices = held[1][: len(states)].where((held[0][: len(states)] == simplices).all(1), choices)
        held[:] = simplices, choices
        return choices

    return hold


def step_to_a_face(plant: EquationPlant, mesh: KuhnMesh, glance: float) -> StepFunction:
    """Hold each action until the trajectory leaves its simplex, or for the plant's time step if it is too slow.

    The plant stays a black box: the time is found by secants, after a first step of length `glance`.
    """
    longest = plant.time_step.dt

    def shares_to_a_face(states: Tensor, first: Tensor, latest: Tensor) -> list[Tensor]:
        """Of the latest move, at which the state would leave the simplex that the first one enters."""
        nudge = first * (4 * ON_A_FACE / cells_moved(mesh, first).clamp(min=1e-300))[:, None]
        _, weights, changes = mesh.simplex_along(states + nudge, latest)
        weights = weights - mesh.simplex_along(states + nudge, nudge)[2]
        shares = (weights / -changes).where((changes < 0) & (weights > ON_A_FACE), math.inf).amin(1)
        return [shares, cells_moved(mesh, latest)]

    def examples() -> list[Tensor]:
        states = plant.problem.compilation.examples("x")[0].to(mesh.device)
        return [states, *(mesh.domain.displacement(states, states.roll(shift, 0)) / 16 for shift in (1, 2))]

    secant = RowFunction("the mesh", shares_to_a_face, examples)

    def step_of_a_row(x: Vector, u: Any) -> tuple[Any, ...]:
        def improved(number: Node, search: _Search) -> _Search:
            step = plant.time_step._replace(dt=search.time)
            move = plant.finish(plant.begin(Inputs(x, u), None, step), step)._replace(notes=())
            latest = mesh.domain.displacement(x, move.next_state)
            first = where(number == 0, latest, search.first)
            share, cells = secant(x, first, latest)
            time = move.duration * share
            time = time.where(~time.isnan(), glance).clamp(glance * 1e-3, longest)
            # A path that only grazes a face defeats the secant. It takes a short step, and tries again from there.
            is_last = number >= _SECANT_STEPS
            return _Search(where(is_last, glance, time), first, ~is_last | (cells > LONGEST_CROSSING), move)

        found = repeat(_SECANT_STEPS + 2, improved, _Search(glance, x), lambda search: search.goes_on)
        return tuple(found.move[:5])

    kernel = Kernel(step_of_a_row, plant.backend)
    return lambda states, actions: Step(*kernel(states, actions))


class _Search(NamedTuple):
    time: Any  # to try next
    first: Vector  # the move over a glance
    goes_on: Any = True
    move: Any = None
