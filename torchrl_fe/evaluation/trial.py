"""A controller in its problem's simulator, under the worst disturbance: what `check` and the solvers run."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.evaluation.adversary import Opposed, OpposedToLimits
from torchrl_fe.evaluation.check_results import PATHS_KEPT
from torchrl_fe.evaluation.inspection import Inspector
from torchrl_fe.evaluation.rollout import closed_loop, final_rewards, plant_of
from torchrl_fe.laws.base import Law
from torchrl_fe.laws.mesh import MeshLaw
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.mesh import MeshPolicy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.simulation.time_steps import longer_steps, steps_in
from torchrl_fe.statement.inputs import cycled
from torchrl_fe.statement.steps import StepFunction, take_step
from torchrl_fe.statement.user_functions import UserFunction, final_clearance_function
from torchrl_fe.support.options import as_number, refuse_options

_USUAL_CELLS = 64  # for a controller that has no mesh
_PERIODS_PER_STEP = 4  # of the solver, at least
_USUAL_STEPS = 500  # in a horizon, which are enough unless the solver took more
_BLOCK = 50  # steps, after which it is judged whether the rest of a trajectory can be foreseen
_MOST_BLOCKS = 60
_STEPS_FOR_A_RATE = 1500
_MOST_RATES = 4
_FORESEEN = 2e-4  # of the returns' size
_FORESEEN_IN_NOISE = 2e-3
_STATES_FOR_A_SPREAD = 256
_ALIKE = 1e-6
_STILL_PAYING = 0.01  # of the returns' size in a block, under no discount


class Trial:
    """Trajectories that are followed a block of steps at a time.

    Args:
        seeks_violations: whether the adversary is after the constraints of a policy on a mesh, and not its return.

    Attributes:
        foreseen: their returns, with what they will still earn at their present rate.
    """

    def __init__(
        self,
        controller: Any,
        stated: ControlProblem | System,
        starts: Tensor,
        dt: float | None,
        horizon: float | None,
        final_clearance: Any,
        seed: int = 0,
        paths_kept: int = PATHS_KEPT,
        seeks_violations: bool = False,
    ) -> None:
        if isinstance(stated, System):
            refuse_options("does not apply to a System, which has its own step", dt=dt)
            step, self.dt = _own_step(controller, stated, starts, seed)
        else:
            self.dt = (
                _control_period(controller, stated, starts.device, horizon)
                if dt is None
                else as_number("dt", dt)
            )
            self.dt = self.dt if horizon is None else horizon / steps_in(horizon, self.dt)
            pieces = _changes_of_a_disturbance(controller, stated, self.dt) if seeks_violations else 1
            step = stated.simulator(self.dt / pieces, seed=seed)
        plant: Any = plant_of(step, starts, controller)
        problem = getattr(plant, "problem", None)
        if problem is None or problem.step.is_given != isinstance(stated, System):
            problem = stated.as_problem()
            problem.compilation.offer(starts)
        if seeks_violations and (problem.disturbances.are_given or problem.shocks is not None):
            plant = OpposedToLimits(plant, controller, self.dt)
        elif problem.disturbances.are_given:
            plant = Opposed(plant, controller, self.dt)
        final = final_clearance_function(final_clearance, getattr(stated, "dtype", torch.float64))
        self._inspector = Inspector.of(problem, self.dt, horizon, final, starts.device)
        self._loop = closed_loop(controller, plant, starts, stated.discount, self._inspector)
        self._controller = controller
        self._horizon = horizon
        self._domain = stated.domain
        self._rate = stated.discount.rate
        self._states = starts
        self._time = 0.0
        self._decay = 1.0
        self._returns, self.foreseen, self.steps_on_a_wall, self.steps = starts.new_zeros(4, len(starts))
        self.ended, self.unfinished, self.violated = starts.new_zeros(3, len(starts), dtype=torch.bool)
        self.paths = [starts[:paths_kept, None]]

    @property
    def untraced(self) -> dict[str, str]:
        return self._loop.untraced

    def advance(self, steps: int, final_reward: Any = None) -> None:
        """So many more steps of the trajectories that have not ended."""
        course, records = self._loop.run(self._states, steps, len(self.paths[0]), self._time, self.ended)
        assert records is not None
        paid = final_rewards(course, self._controller, UserFunction("final_reward", final_reward))
        returns = course.total if paid is None else course.total + course.decay * paid
        self._returns = self._returns + self._decay * returns
        self._states = course.x
        self._time += steps * self.dt
        self.violated |= self._inspector.finds_a_violation(course) & ~self.ended
        self.ended = course.ended
        self.steps += course.length
        self.steps_on_a_wall += course.notes.steps_on_a_wall
        self.paths.append(records.states[:, 1:].double())
        over_the_block = math.exp(-self._rate * steps * self.dt)
        self._decay *= over_the_block
        self.foreseen = self._returns
        if self._horizon is None and over_the_block < 1:  # as if every later block earned what this one did
            self.foreseen = self._returns + self._decay / (1 - over_the_block) * returns.where(~self.ended, 0)

    def run_for_a_rate(self, reward_spread: float) -> None:
        """Puts the reward for each unit of time in `foreseen`. The bias evens out the ends of a path."""
        bias = self._controller.law.finite_values
        steps = _STEPS_FOR_A_RATE
        after = bias(self._states, 0.0)
        for _ in range(_MOST_RATES):
            returns, before = self._returns, after
            self.advance(steps)
            after = bias(self._states, 0.0)
            owed = (after - before) / (steps * self.dt)
            self.foreseen = (self._returns - returns) / (steps * self.dt) + owed
            if owed.nan_to_num().mean().abs() <= _FORESEEN * reward_spread:  # the start has worn off
                break

    def leave_out(self, are_done: Callable[[Tensor], Tensor]) -> None:
        """Ends the trajectories at whose present states that holds."""
        self.ended = self.ended | are_done(self._states)

    def _spread_of(self, law: Law) -> float:
        """Of its values over the box, unless they are all alike. An offset in the rewards must not end a run early."""
        states = self._domain.sample(_STATES_FOR_A_SPREAD, torch.Generator().manual_seed(0))
        low, high = law.finite_values(states.to(self._states), 0.0).nan_to_num(0, 0, 0).aminmax()
        return float(high - low) if high - low > _ALIKE * high.abs() else math.inf

    def run_until_foreseen(self, is_random: bool, deadline: float) -> None:
        """Until neither what is earned nor what is still promised changes, among the starts that had a promise."""
        tolerance = _FORESEEN_IN_NOISE if is_random else _FORESEEN
        law = self._controller.law if isinstance(self._controller, Policy) else None

        def promised() -> Tensor:
            return torch.zeros_like(self.steps) if law is None else law.finite_values(self._states, 0.0)

        feasible = ~self.ended if law is None else law.values(self._states, 0.0).isfinite()
        feasible |= ~feasible.any()
        values = promised()
        largest_size = math.inf if law is None or is_random else self._spread_of(law)
        calm_blocks = 0
        for _ in range(_MOST_BLOCKS):
            foreseen_before, values_before, ended_before = self.foreseen, values, self.ended
            self.advance(_BLOCK)
            values = promised()
            running = feasible & ~self.ended
            promise_change = self._decay * (values - values_before).nan_to_num(0, 0, 0) * ~self.ended
            changes = torch.stack([self.foreseen - foreseen_before, promise_change])
            sizes = self.foreseen[feasible].abs()
            size = min(float(sizes.mean().minimum(sizes.median() * 4)), largest_size)
            earning, promising = (changes if is_random else changes.abs())[:, feasible].mean(1).abs().tolist()
            # Only a promise can say that nothing new will come.
            is_calm = law is not None and max(earning if self._rate else 0.0, promising) < tolerance * size
            # While chance ends some paths, the others will not go on at their present rate.
            is_calm = is_calm and not (is_random and (self.ended & ~ended_before).any())
            # Nothing earned so far says nothing of a reward that is still to come.
            calm_blocks = calm_blocks + 1 if is_calm and self._returns[running].all() else 0
            is_over = calm_blocks == 2 or self._decay < tolerance or not running.any()
            if is_over or time.perf_counter() > deadline:
                break
        unsettled = changes.abs().amax(0) > tolerance * size
        if is_over:
            unsettled = (changes[0].abs() > _STILL_PAYING * size) & (not self._rate)
        elif is_random or (law is None and self._rate):  # one noisy path may look settled by luck
            unsettled = running
        self.unfinished = running & unsettled
        if law is not None:
            credited = self._returns + self._decay * values
            self.foreseen = credited.where(self.unfinished & credited.isfinite(), self.foreseen)


def _own_step(controller: Any, system: System, starts: Tensor, seed: int) -> tuple[StepFunction, float]:
    """A system's step function, and how long its steps last."""
    is_a_policy = isinstance(controller, Policy)
    # A policy from samples knows the step alone, and not what the faces of the box do.
    is_from_samples = is_a_policy and not (
        isinstance(controller, MeshPolicy) and controller.mesh_law.is_sampled
    )
    is_plain = system.shocks is None and system.disturbances is None
    step = system.step if is_from_samples and is_plain else system.simulator(seed)
    actions = controller.act(starts) if is_a_policy else cycled(system.as_problem().actions, starts)
    durations = take_step(step, starts, actions).durations
    return step, 1.0 if durations is None else float(durations.max())


def _control_period(
    controller: Any, problem: ControlProblem, device: torch.device, horizon: float | None
) -> float:
    law = controller.free_law if isinstance(controller, Policy) else None
    settings = controller.settings if isinstance(controller, Policy) else {}
    if "control_period" in settings:
        return settings["control_period"]
    cells = (
        law.mesh.cells
        if isinstance(law, MeshLaw)
        else settings.get("cells", [_USUAL_CELLS] * problem.domain.dimension)
    )
    dt = Survey(problem.as_problem(), device).time_to_cross_a_cell(cells)
    own = settings.get("dt", math.inf)
    if own < math.inf:  # a top speed that is seldom reached, or noise, must not make the run endless
        dt = min(max(dt, own / (5 * _PERIODS_PER_STEP)), own / _PERIODS_PER_STEP)
    if isinstance(law, MeshLaw) and law.handover is not None:
        return min(dt, law.handover.period / 2)
    return dt if horizon is None else max(dt, min(own, horizon / _USUAL_STEPS))


def _changes_of_a_disturbance(policy: Any, problem: ControlProblem, period: float) -> int:
    """In a control period. It is 1 unless that is longer than a solver would choose."""
    if problem.disturbances is None:
        return 1
    cells = policy.mesh.resolution
    scales = Survey(problem.as_problem(), policy.device).scales(cells)
    (longest,) = longer_steps(scales, cells, scales.variation / 4, (1,))
    return steps_in(period, longest)
