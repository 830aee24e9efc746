"""`check`: what a policy promises, against what it earns in the simulator."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrl_fe.evaluation.attack import check_safety
from torchrl_fe.evaluation.check_results import PATHS_KEPT, Check
from torchrl_fe.evaluation.controllers import require_controller
from torchrl_fe.evaluation.starts import starts_within
from torchrl_fe.evaluation.trial import Trial
from torchrl_fe.laws.mesh import Gain
from torchrl_fe.policies.base import Policy
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.safety import SafetyProblem
from torchrl_fe.problems.system import System
from torchrl_fe.statement.problem import undiscounted
from torchrl_fe.support.devices import ignoring_the_default_device
from torchrl_fe.support.options import as_count, as_number, refuse_options
from torchrl_fe.support.threads import yielding_the_cores

_STARTS = 64
_RANDOM_PATHS = 2048  # in all, where there is noise


@ignoring_the_default_device
@yielding_the_cores()
def check(
    policy: Any,
    problem: ControlProblem | System | SafetyProblem,
    *,
    starts: Any = None,
    dt: float | None = None,
    horizon: float | None = None,
    final_reward: Callable[[Tensor], Tensor] | None = None,
    final_clearance: Callable[[Tensor], Tensor] | None = None,
    seconds: float | None = None,
    seed: int = 0,
) -> Check:
    """Run a policy in the problem's simulator, and compare what it earns with its own value.

    A trajectory runs to the horizon, to its end, or until what it will still earn can be foreseen from its rate.
    A policy that was solved with `average` promises its gain, and earns a reward for each unit of time.
    Any disturbance is the worst by the policy's values. For a `SafetyProblem`, pass a guarded policy or the safe
    set: it promises the set's value, and earns the least clearance that it keeps. The defaults are then 512 starts that
    the set contains, and the guard's period.

    Args:
        policy: a `fe.Policy`; or, as in `rollout`, a function or an object with `act`, which promises nothing.
        starts: `[B, d]`; by default the problem's, or else 64 drawn from the box.
        dt: the control period; by default a cell at top speed, and at most a quarter of the solver's step.
            Under limits it is the solver's step.
        horizon: for a controller that is not a policy, and so has none of its own.
        final_reward: as in `rollout`.
        final_clearance: as in the solver.
        seconds: with no horizon, trajectories are cut off after about this long, or else after 3,000 steps.
        seed: of the starts and the noise.
    """
    seed = as_count("seed", seed, least=0)
    if isinstance(problem, SafetyProblem):
        refuse_options(
            "does not apply to a SafetyProblem",
            horizon=horizon,
            final_reward=final_reward,
            final_clearance=final_clearance,
            seconds=seconds,
        )
        return check_safety(policy, problem, starts, dt, seed)
    is_a_policy = isinstance(policy, Policy)
    is_stated = isinstance(problem, ControlProblem | System)
    if not is_stated or (is_a_policy and problem.domain.dimension != policy.dimension):
        raise ValueError("problem must be the fe.ControlProblem or fe.System that the policy is for")
    policy = _suited(policy, problem)
    if is_a_policy:
        refuse_options("is the policy's own", horizon=horizon)
        horizon = policy.horizon
    elif horizon is not None:
        horizon = as_number("horizon", horizon)
    if horizon is None:
        refuse_options(
            "needs a policy with a horizon", final_reward=final_reward, final_clearance=final_clearance
        )
    else:
        refuse_options("applies only to a policy with no horizon", seconds=seconds)
    states = _starts(problem, starts, seed, policy.device if is_a_policy else None)
    seconds = math.inf if seconds is None else as_number("seconds", seconds)
    options = _Options(horizon, dt, seconds, seed, PATHS_KEPT)
    return _checks([states], policy, problem, final_reward, final_clearance, options)[0]


class _Options(NamedTuple):
    horizon: float | None
    dt: float | None = None
    seconds: float = math.inf
    seed: int = 0
    paths_kept: int | None = None  # by default one from each start


def checks_from(
    groups: list[Tensor],
    policy: Policy,
    problem: ControlProblem | System,
    final_reward: Any,
    final_clearance: Any,
) -> list[Check]:
    """One for each group of starts, with all their paths."""
    return _checks(
        groups, _suited(policy, problem), problem, final_reward, final_clearance, _Options(policy.horizon)
    )


def _checks(
    groups: list[Tensor],
    controller: Any,
    problem: ControlProblem | System,
    final_reward: Any,
    final_clearance: Any,
    options: _Options,
) -> list[Check]:
    horizon, dt, seconds, seed, paths_kept = options
    states = torch.cat(groups)
    gain = gain_of(controller)
    problem = problem if gain is None else undiscounted(problem)
    # A small group is run as often as if it were alone, so that its mean is as sure.
    repeats = [
        max(1, _RANDOM_PATHS // len(groups) // len(group)) if problem.is_random else 1 for group in groups
    ]
    again = [group.repeat(count - 1, 1) for group, count in zip(groups, repeats, strict=True)]
    starts = torch.cat([states, *again])
    trial = Trial(controller, problem, starts, dt, horizon, final_clearance, seed, paths_kept or len(states))
    if gain is not None:
        trial.run_for_a_rate(gain.reward_spread)
    elif horizon is None:
        trial.run_until_foreseen(max(repeats) > 1, time.perf_counter() + seconds)
    else:
        trial.advance(round(horizon / trial.dt), final_reward)
    numbers = torch.arange(len(starts), device=starts.device).split([len(each) for each in (*groups, *again)])
    return [
        _check_of(
            trial,
            controller,
            group,
            torch.cat(numbers[place :: len(groups)]).view(-1, len(group)),
            slice(None) if paths_kept else numbers[place],
        )
        for place, group in enumerate(groups)
    ]


def _check_of(trial: Trial, controller: Any, states: Tensor, rows: Tensor, paths: Tensor | slice) -> Check:
    """`rows` `[repeats, B]` are the trial's from those states."""

    def mean(field: Tensor) -> Tensor:
        return field.double()[rows].mean(0)

    earned = trial.foreseen[rows]
    spread = float(earned.nan_to_num(neginf=0).var(0).mean().sqrt()) if len(rows) > 1 else 0.0
    promised = (
        controller.value(states) if isinstance(controller, Policy) else torch.full_like(earned[0], math.nan)
    )
    gain = gain_of(controller)
    return Check(
        starts=states,
        promised=promised if gain is None else promised.masked_fill(promised.isfinite(), gain.rate),
        earned=earned.mean(0),
        ended=mean(trial.ended) > 0.5,
        unfinished=mean(trial.unfinished) > 0.5,
        violated=mean(trial.violated | (trial.foreseen == -math.inf)) > 0,
        on_a_wall=mean(trial.steps_on_a_wall / trial.steps.clamp(min=1)),
        standard_error=spread / math.sqrt(rows.numel()),
        dt=trial.dt,
        paths=torch.cat(trial.paths, 1)[paths],
        untraced=trial.untraced,
    )


def gain_of(controller: Any) -> Gain | None:
    """That of a policy for the long run."""
    return getattr(controller.free_law, "gain", None) if isinstance(controller, Policy) else None


def _suited(controller: Any, problem: ControlProblem | System) -> Any:
    """A policy under the problem's constraints. No other controller has the values that they, or an adversary, need."""
    allowed = getattr(problem, "allowed", None)
    if isinstance(controller, Policy):
        return controller.obeying(allowed if controller.mask is None else None)
    require_controller(controller)
    if problem.disturbances is not None:
        raise ValueError(
            "the worst disturbance is known only from a policy's values; state the problem with one "
            "disturbance written into it, or guard the controller with a safe set"
        )
    if allowed is not None:
        raise ValueError("only a fe.Policy can be held to the problem's allowed; leave that out")
    return controller


def _starts(problem: ControlProblem | System, given: Any, seed: int, device: torch.device | None) -> Tensor:
    given = problem.starts if given is None else given
    if given is not None:
        return starts_within(problem.domain, given, device)
    return starts_in_the_box(problem, _STARTS, seed, device)


def starts_in_the_box(
    problem: ControlProblem | System, count: int, seed: int, device: torch.device | None
) -> Tensor:
    """Outside the terminal set, if any are."""
    drawn = problem.domain.sample(16 * count, torch.Generator().manual_seed(seed)).to(device)
    free = ~problem.as_problem().is_terminal(drawn)
    return (drawn[free] if free.any() else drawn)[:count]
