"""`rollout`: trajectories from a batch of initial states."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.evaluation.controllers import as_sequence, feedback_of, is_a_sequence, require_controller
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.trajectories import Trajectories
from torchrl_fe.problems.system import System
from torchrl_fe.simulation.bare_step import BareStep
from torchrl_fe.simulation.closed_loop import ClosedLoop, Observer, Trajectory
from torchrl_fe.simulation.plants import Plant
from torchrl_fe.simulation.simulator import Simulator
from torchrl_fe.simulation.stepper import Stepper
from torchrl_fe.statement.steps import StepFunction
from torchrl_fe.statement.user_functions import UserFunction
from torchrl_fe.support.checks import as_floats, as_states
from torchrl_fe.support.discounting import NO_DISCOUNT, Discount
from torchrl_fe.support.monitoring import entry_point
from torchrl_fe.support.options import as_count, as_switch, refuse_options
from torchrl_fe.support.ranks import current_ranks

_ALMOST = 1 - 1e-3  # of a step; one that ends just at the horizon still fits


@entry_point
def rollout(
    policy: Any,
    step: StepFunction | System,
    x0: Any,
    steps: int | None = None,
    gamma: float | Discount | None = None,
    *,
    record: bool = True,
    final_reward: Callable[[Tensor], Tensor] | None = None,
    allowed: Allowed | None = None,
    seed: int | None = None,
    group: Any = None,
) -> Trajectories:
    """Follow `policy` from each of `x0` `[..., d]` for `steps` steps, or until the system terminates.

    Args:
        policy: a `fe.Policy`; a pure function of a batch of states; an object with `act`, which may keep state and
            is called once a step with the whole batch; or actions `[..., T]` or `[..., T, c]` to take in open loop.
        step: `problem.simulator(dt)`, or a `fe.System`, which stands for its `simulator(seed)`. Both are compiled.
            Any other function `(x [B, d], u) -> (next x, reward, terminated)`, or a `fe.Step`, is called once a step
            with the whole batch; what it says of a trajectory that has ended is ignored. A parameter named `t`, of a
            step or a controller, gets the time.
        steps: in open loop, by default all the actions.
        gamma: returns are discounted only if it is given.
        record: if False, `states`, `actions` and `rewards` are None, and memory does not grow with the steps.
        final_reward: `x -> [B]`, paid to trajectories that are still running after the last step. By default
            those that reach the policy's horizon are paid the final reward that it was solved with, as its mesh
            interpolates it.
        group: a process group, each of whose ranks follows its share of the states. All get the whole result.
    """
    hidden = getattr(step.step if isinstance(step, System) else step, "hidden_variables", 0)
    if isinstance(step, System):
        step = step.simulator(0 if seed is None else seed)
    else:
        refuse_options("applies only to a fe.System; give it to the simulator", seed=seed)
    policy = obeying(policy, allowed, may_be_listed=True)
    starts, batch = _as_starts(x0, policy, step, hidden)
    steps = None if steps is None and is_a_sequence(policy) else as_count("steps", steps)
    if is_a_sequence(policy):
        policy = as_sequence(policy, batch, steps, starts.device)
    count = steps or policy.shape[1]
    record = as_switch("record", record)
    discount = NO_DISCOUNT if gamma is None else Discount.of(gamma)
    final = UserFunction("final_reward", final_reward)
    untraced = {}

    def follow(own: Tensor, *own_actions: Tensor) -> list[Tensor | None]:
        controller = own_actions[0] if own_actions else policy
        plant = plant_of(step, own, controller)
        loop = closed_loop(controller, plant, own, discount)
        trajectory, records = loop.run(own, count, len(own) if record else 0)
        untraced.update(loop.untraced)
        returns = trajectory.total
        if (paid := final_rewards(trajectory, controller, final)) is not None:
            returns = returns + trajectory.decay * paid
            if records is not None:
                records.rewards[:, -1] += paid
        paths = records if record and records else (None, None, None)
        return [*paths, returns, trajectory.length, trajectory.ended, trajectory.x.to(plant.state_type)]

    has_own_actions = isinstance(policy, Tensor) and len(policy) == len(starts)
    batches = [starts, policy] if has_own_actions else [starts]
    fields = current_ranks.get().divided(follow, *batches)
    shaped: list[Any] = [
        None if field is None else field.reshape(batch + field.shape[1:]) for field in fields
    ]
    return Trajectories(*shaped, untraced)  # type: ignore[call-arg]


def obeying(controller: Any, allowed: Allowed | None, may_be_listed: bool = False) -> Any:
    """A controller that has been checked, under the constraints if it is a policy."""
    if isinstance(controller, Policy):
        return controller.obeying(allowed)
    if not (may_be_listed and is_a_sequence(controller)):
        require_controller(controller)
    refuse_options("applies only to a fe.Policy, which can rank the other actions", allowed=allowed)
    return controller


def plant_of(step: StepFunction, starts: Tensor, controller: Any) -> Plant:
    """Only a problem's own simulator is traced. A policy on the reference kernels takes the loop there too."""
    backend = "torch" if isinstance(controller, Policy) and controller.backend == "torch" else "auto"
    if isinstance(step, Simulator | Stepper):
        return step.plant(starts, backend)
    return BareStep(step, starts, backend)


def closed_loop(
    controller: Any, plant: Plant, starts: Tensor, discount: Discount, observer: Observer | None = None
) -> ClosedLoop:
    """Of any kind of controller, for runs from these states."""
    return ClosedLoop(feedback_of(controller, starts, plant), plant, discount, observer)


def final_rewards(trajectory: Trajectory, controller: Any, final: UserFunction) -> Tensor | None:
    """What the trajectories that are still running get after their last step, if there is such a reward."""
    if final.is_given:
        rows = (~trajectory.ended).nonzero()[:, 0]
        return torch.zeros_like(trajectory.t).index_copy_(
            0, rows, final(trajectory.x[rows], t=trajectory.t[rows])
        )
    if not isinstance(controller, Policy) or controller.horizon is None:
        return None
    no_step_fits = controller.expired(trajectory.t + _ALMOST * trajectory.lasted)
    return controller.law.final_values(trajectory.x).where(no_step_fits & ~trajectory.ended, 0)


def _as_starts(x0: Any, controller: Any, step: StepFunction, hidden: int) -> tuple[Tensor, torch.Size]:
    """The model of a log may have `hidden` variables after those that a policy from that log observes."""
    starts = as_floats("x0", x0)
    if isinstance(controller, Policy):
        has_hidden = starts.shape[-1:] == (controller.observed + hidden,)
        return as_states("x0", starts, controller.observed + hidden * has_hidden, controller.device)
    is_stated = isinstance(step, Simulator | Stepper)
    dimension = step.problem.domain.dimension if is_stated else torch.atleast_1d(starts).shape[-1]  # type: ignore[attr-defined]
    return as_states("x0", starts, dimension, None)
