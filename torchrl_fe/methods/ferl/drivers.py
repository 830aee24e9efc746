"""Drives many trajectories side by side. Each driver's `gather(count)` gives exactly that many segments."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_fe.geometry.kuhn import KuhnMesh
from torchrl_fe.interop.environments import Environments
from torchrl_fe.methods.ferl.crossings import ON_A_FACE, cells_moved
from torchrl_fe.methods.ferl.learner import FERL, LONGEST_CROSSING
from torchrl_fe.models.simulator import Simulator
from torchrl_fe.models.steps import Step, StepFunction, is_sound, take_shared_step
from torchrl_fe.problems.transitions import Transitions

Chooser = Callable[[Tensor], Tensor]  # from states to places in the action set

_SECANT_STEPS = 5


class Driver:
    """`size` trajectories."""

    explores = True  # whether it cannot start anywhere, and so must be steered to what is unseen
    locates_faces = False  # whether each step ends on a face of its simplex

    def __init__(self, learner: FERL, generator: torch.Generator, size: int) -> None:
        self.learner = learner
        self.generator = generator
        self.size = size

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


def step_to_a_face(simulator: Simulator, mesh: KuhnMesh, glance: float) -> StepFunction:
    """Hold each action until the trajectory leaves its simplex, or for the simulator's `dt` if it is too slow.

    The simulator stays a black box: the time is found by secants, after a first step of length `glance`.
    """

    def step(states: Tensor, actions: Tensor) -> Step:
        def move_over(times: Tensor) -> tuple[Step, Tensor]:
            taken = simulator(states, actions, times)
            return taken, mesh.domain.displacement(states, taken.next_states)

        taken, moves = move_over(states.new_full((len(states),), glance))
        nudge = moves * (4 * ON_A_FACE / cells_moved(mesh, moves).clamp(min=1e-300))[:, None]
        for _ in range(_SECANT_STEPS):
            # The nudge picks the simplex ahead, for a state that is on a face.
            _, weights, changes = mesh.simplex_along(states + nudge, moves)
            weights = weights - mesh.simplex_along(states + nudge, nudge)[2]
            to_the_face = (weights / -changes).where((changes < 0) & (weights > ON_A_FACE), math.inf).amin(1)
            assert taken.durations is not None
            times = (taken.durations * to_the_face).nan_to_num(nan=glance).clamp(glance * 1e-3, simulator.dt)
            taken, moves = move_over(times)
        # A path that only grazes a face defeats the secant. It takes a short step, and tries again from there.
        lost = cells_moved(mesh, moves) > LONGEST_CROSSING
        return move_over(times.masked_fill(lost, glance))[0] if lost.any() else taken

    return step
