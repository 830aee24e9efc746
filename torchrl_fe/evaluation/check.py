"""`check`: what a policy promises, against what it earns in the simulator."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.evaluation.adversary import Opposed
from torchrl_fe.evaluation.attack import check_safety
from torchrl_fe.evaluation.check_results import PATHS_KEPT, Check
from torchrl_fe.evaluation.rollout import rollout
from torchrl_fe.evaluation.violations import Inspector
from torchrl_fe.models.scales import time_to_cross_a_cell
from torchrl_fe.models.steps import StepFunction, take_step
from torchrl_fe.models.time_steps import steps_in
from torchrl_fe.policies.base import Policy, require_policy
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.problems.control import ControlProblem, equation_of
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.problems.system import System
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.discounting import Discount
from torchrl_fe.support.options import as_count, as_number, refuse_options

_STARTS = 64
_RANDOM_PATHS = 2048  # in all, where there is noise
_USUAL_CELLS = 64  # for a policy that has no mesh
_PERIODS_PER_STEP = 4  # of the solver, at least
_USUAL_STEPS = 500  # in a horizon, which are enough unless the solver took more
_BLOCK = 50  # steps, after which it is judged whether the rest of a trajectory can be foreseen
_MOST_BLOCKS = 60
_FORESEEN = 2e-4  # of the returns' size
_FORESEEN_IN_NOISE = 2e-3
_STILL_PAYING = 0.01  # of the returns' size in a block, under no discount


@ignoring_the_default_device
def check(
    policy: Policy,
    problem: ControlProblem | System | SafetyProblem,
    *,
    starts: Any = None,
    dt: float | None = None,
    final_reward: Callable[[Tensor], Tensor] | None = None,
    final_clearance: Callable[[Tensor], Tensor] | None = None,
    seconds: float | None = None,
    seed: int = 0,
) -> Check:
    """Run a policy in the problem's simulator, and compare what it earns with its own value.

    A trajectory runs to the horizon, to its end, or until what it will still earn can be foreseen from its rate.
    Any disturbance is the worst by the policy's values. For a `SafetyProblem`, pass a guarded policy or the safe
    set: it promises the set's value, and earns the least clearance that it keeps. The defaults are then 512 starts that
    the set contains, and the guard's period.

    Args:
        starts: `[B, d]`; by default the problem's, or else 64 drawn from the box.
        dt: the control period; by default a cell at top speed, and at most a quarter of the solver's step.
            Under limits it is the solver's step.
        final_reward: as in `rollout`.
        final_clearance: as in the solver.
        seconds: with no horizon, trajectories are cut off after about this long, or else after 3,000 steps.
        seed: of the starts and the noise.
    """
    require_policy(policy)
    seed = as_count("seed", seed, least=0)
    if isinstance(problem, SafetyProblem):
        refuse_options(
            "does not apply to a SafetyProblem",
            final_reward=final_reward,
            final_clearance=final_clearance,
            seconds=seconds,
        )
        return check_safety(policy, problem, starts, dt, seed)
    if not isinstance(problem, ControlProblem | System) or problem.domain.dimension != policy.dimension:
        raise ValueError("problem must be the fe.ControlProblem or fe.System that the policy is for")
    policy = policy.obeying(getattr(problem, "allowed", None) if policy.mask is None else None)
    states = _starts(problem, starts, seed, policy.device)
    step, dt = _stepping(policy, problem, dt, states, seed)
    step = step if problem.adversary is None else Opposed(policy, problem, dt, seed)
    repeats = max(1, _RANDOM_PATHS // len(states)) if problem.is_random else 1
    run = _Run(
        policy,
        problem,
        step,
        dt,
        states.repeat(repeats, 1),
        Inspector.of(policy, problem, dt, final_clearance),
    )
    if policy.horizon is None:
        refuse_options(
            "needs a policy with a horizon", final_reward=final_reward, final_clearance=final_clearance
        )
        seconds = math.inf if seconds is None else as_number("seconds", seconds)
        run.for_ever(_FORESEEN_IN_NOISE if repeats > 1 else _FORESEEN, time.perf_counter() + seconds)
    else:
        refuse_options("applies only to a policy with no horizon", seconds=seconds)
        run.advance(round(policy.horizon / dt), final_reward)
    earned = run.foreseen.view(repeats, -1)

    def mean(field: Tensor) -> Tensor:
        return field.double().view(repeats, -1).mean(0)

    return Check(
        starts=states,
        promised=policy.value(states),
        earned=earned.mean(0),
        ended=mean(~run.running) > 0.5,
        unfinished=mean(run.unfinished) > 0.5,
        violated=mean(run.violated | (run.foreseen == -math.inf)) > 0,
        on_a_wall=mean(run.pushing / run.steps.clamp(min=1)),
        standard_error=float(earned.nan_to_num(neginf=0).mean(1).std()) / math.sqrt(repeats)
        if repeats > 1
        else 0.0,
        dt=dt,
        paths=torch.cat(run.paths, 1),
    )


def _starts(problem: ControlProblem | System, given: Any, seed: int, device: torch.device) -> Tensor:
    given = problem.starts if given is None else given
    if given is not None:
        return as_states("starts", given, problem.domain.dimension, device)[0].double()
    drawn = problem.domain.sample(16 * _STARTS, torch.Generator().manual_seed(seed)).to(device)
    if isinstance(problem, ControlProblem):
        free = ~equation_of(problem).in_terminal_set(drawn)
        drawn = drawn[free] if free.any() else drawn
    return drawn[:_STARTS]


def _stepping(
    policy: Policy, problem: ControlProblem | System, dt: float | None, states: Tensor, seed: int
) -> tuple[StepFunction, float]:
    """A step function, and how long its steps last."""
    if isinstance(problem, System):
        refuse_options("does not apply to a System, which has its own step", dt=dt)
        # A policy from samples knows the step alone, and not what the faces of the box do.
        has_faces = problem.shocks is not None or policy.report.get("algorithm") == "dp"
        step = problem.simulator(seed) if has_faces else problem.step
        durations = take_step(step, states, policy.act(states)).durations
        return step, 1.0 if durations is None else float(durations.max())
    dt = policy.report.get("control_period") if dt is None else dt
    if dt is None:
        cells = policy.report.get("cells", [_USUAL_CELLS] * policy.dimension)
        cell = time_to_cross_a_cell(equation_of(problem), cells, states.device)
        own = policy.report.get("dt") or math.inf
        # A top speed that is seldom reached, or noise, must not make the run endless.
        dt = (
            min(max(cell, own / (5 * _PERIODS_PER_STEP)), own / _PERIODS_PER_STEP) if own < math.inf else cell
        )
        dt = dt if policy.horizon is None else max(dt, min(own, policy.horizon / _USUAL_STEPS))
    dt = as_number("dt", dt)
    dt = dt if policy.horizon is None else policy.horizon / steps_in(policy.horizon, dt)
    return problem.simulator(dt, seed=seed), dt


class _Run:
    """Trajectories that are followed a block of steps at a time."""

    def __init__(
        self,
        policy: Policy,
        problem: ControlProblem | System,
        step: StepFunction,
        dt: float,
        starts: Tensor,
        inspector: Inspector | None,
    ) -> None:
        self._policy = policy
        self._step = step
        self._dt = dt
        self._discount: Discount = problem.discount
        self._equation = equation_of(problem) if isinstance(problem, ControlProblem) else None
        self._states = starts.clone()
        self._decay = 1.0
        self._returns, self.foreseen, self.pushing, self.steps = starts.new_zeros(4, len(starts))
        self.running = torch.ones_like(self._returns, dtype=torch.bool)
        self.unfinished = ~self.running
        self._inspector = inspector
        self.violated = ~self.running
        self.paths = [starts[:PATHS_KEPT, None]]

    def for_ever(self, tolerance: float, deadline: float) -> None:
        """Until neither what is earned nor what is still promised changes, among the starts that had a promise."""
        law = self._policy.law
        hopeful = law.values(self._states, 0.0).isfinite()
        hopeful |= ~hopeful.any()
        is_random = tolerance > _FORESEEN
        values = law.finite_values(self._states, 0.0)
        calm_blocks = 0
        for _ in range(_MOST_BLOCKS):
            before = torch.stack([self.foreseen, values])
            self.advance(_BLOCK)
            values = law.finite_values(self._states, 0.0)
            changes = torch.stack(
                [
                    self.foreseen - before[0],
                    self._decay * (values - before[1]).nan_to_num(0, 0, 0) * self.running,
                ]
            )
            sizes = self.foreseen[hopeful].abs()
            size = float(sizes.mean().minimum(sizes.median() * 4))
            earning, promising = (changes if is_random else changes.abs())[:, hopeful].mean(1).abs().tolist()
            # Nothing earned so far says nothing of a reward that is still to come.
            is_calm = max(earning * bool(self._discount.rate), promising) < tolerance * size
            calm_blocks = calm_blocks + 1 if is_calm and self._returns[self.running & hopeful].all() else 0
            is_over = calm_blocks == 2 or self._decay < tolerance or not (self.running & hopeful).any()
            if is_over or time.perf_counter() > deadline:
                break
        unsettled = changes.abs().amax(0) > tolerance * size
        if is_over:
            unsettled = (changes[0].abs() > _STILL_PAYING * size) & (not self._discount.rate)
        self.unfinished = self.running & hopeful & unsettled
        credited = self._returns + self._decay * values
        self.foreseen.copy_(credited.where(self.unfinished & credited.isfinite(), self.foreseen))

    def advance(self, steps: int, final_reward: Any = None) -> None:
        rows = self.running.nonzero()[:, 0]
        run = rollout(
            self._policy, self._step, self._states[rows], steps, self._discount, final_reward=final_reward
        )
        self._returns[rows] += self._decay * run.returns
        self._states[rows] = run.states[:, -1]
        self.running[rows] = ~run.terminated
        if self._inspector is not None:
            self.violated[rows] |= self._inspector.finds_a_violation(run)
        self.steps[rows] += run.lengths
        self.pushing[rows] += self._steps_on_a_wall(run)
        self.paths.append(self._states[:PATHS_KEPT, None].repeat(1, steps, 1))
        kept = rows < PATHS_KEPT
        self.paths[-1][rows[kept]] = run.states[kept, 1:]
        over_the_block = math.exp(-self._discount.rate * steps * self._dt)
        self.foreseen.copy_(self._returns)
        if (
            self._policy.horizon is None and over_the_block < 1
        ):  # as if every later block earned what this one did
            self.foreseen[rows] += (
                self._decay * over_the_block / (1 - over_the_block) * run.returns * ~run.terminated
            )
        self._decay *= over_the_block

    def _steps_on_a_wall(self, run: Trajectories) -> Tensor:
        equation = self._equation
        taken = torch.arange(run.actions.shape[1], device=run.lengths.device) < run.lengths[:, None]
        if equation is not None:
            states = run.states[:, 1:]
            outwards = torch.ones_like(states.flatten(0, 1))
            on_one = [
                equation.domain.pushes_on("wall", states.flatten(0, 1), way * outwards) for way in (-1, 1)
            ]
            taken &= (on_one[0] | on_one[1]).any(1).view_as(taken)
            velocities = equation.velocities(states[taken], run.actions[taken])
            taken[taken.clone()] = equation.domain.pushes_on("wall", states[taken], velocities).any(1)
        return taken.sum(1) * (equation is not None)
