"""Runs a policy in closed loop on a batch of initial states."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrl_fe.laws.base import Time
from torchrl_fe.models.constraints import Allowed
from torchrl_fe.models.simulator import Simulator
from torchrl_fe.models.steps import Step, StepFunction, is_sound, take_step
from torchrl_fe.models.user_functions import UserFunction, takes_time
from torchrl_fe.policies.base import Policy, require_policy
from torchrl_fe.policies.trajectories import Recorder, Trajectories
from torchrl_fe.problems.system import System
from torchrl_fe.support.checks import as_states
from torchrl_fe.support.discounting import NO_DISCOUNT, Discount, step_worth
from torchrl_fe.support.monitoring import entry_point
from torchrl_fe.support.options import as_count, refuse_options
from torchrl_fe.support.progress import stage
from torchrl_fe.support.ranks import current_ranks

_ALMOST = 1 - 1e-3  # of a step; one that ends just at the horizon still fits


@entry_point
def rollout(
    policy: Policy,
    step: StepFunction | System,
    x0: Any,
    steps: int,
    gamma: float | Discount | None = None,
    *,
    final_reward: Callable[[Tensor], Tensor] | None = None,
    allowed: Allowed | None = None,
    seed: int | None = None,
    group: Any = None,
) -> Trajectories:
    """Follow `policy` from each of `x0` `[..., d]` for `steps` steps, or until the system terminates.

    Args:
        step: `(x [B, d], u) -> (next x, reward, terminated)`, or a `fe.Step`. It always gets the whole batch;
            what it says of a trajectory that has ended is ignored. A parameter named `t` gets the time. A
            `fe.System` stands for its `simulator(seed)`.
        gamma: returns are discounted only if it is given.
        final_reward: `x -> [B]`, paid to trajectories that are still running after the last step. By default
            those that reach the policy's horizon are paid the final reward that it was solved with, as its mesh
            interpolates it.
        group: a process group, each of whose ranks follows its share of the states. All get the whole result.
    """
    require_policy(policy)
    policy = policy.obeying(allowed)
    if isinstance(step, System):
        step = step.simulator(0 if seed is None else seed)
    else:
        refuse_options("applies only to a fe.System; give it to the simulator", seed=seed)
    starts, batch = as_states("x0", x0, policy.observed, policy.device)
    steps = as_count("steps", steps)
    discount = NO_DISCOUNT if gamma is None else Discount.of(gamma)
    final = None if final_reward is None else UserFunction("final_reward", final_reward, (), torch.float64)

    def follow(own: Tensor) -> list[Tensor]:
        return list(vars(_follow(policy, step, own, steps, discount, final, own.is_cpu)).values())

    fields = current_ranks.get().divided(follow, starts)
    return Trajectories(*(field.reshape(batch + field.shape[1:]) for field in fields))


def _follow(
    policy: Policy,
    step: StepFunction,
    starts: Tensor,
    steps: int,
    discount: Discount,
    final: UserFunction | None,
    may_wait: bool,
) -> Trajectories:
    recorder = Recorder(starts, policy.actions, steps)
    times = starts.new_zeros(len(starts), dtype=torch.float64)
    late = torch.zeros_like(recorder.running)
    is_timed = takes_time(step, 2)
    needs_times = is_timed or policy.horizon is not None or (final is not None and final.takes_time)
    memory = policy.memory
    remembered = times.new_zeros(len(starts), 0 if memory is None else memory.size)
    with stage("Rolling out") as reached:
        for number in range(steps):
            # On a GPU a fault is seen only with its block, and until then the policy must get numbers.
            states = recorder.current if starts.is_cpu else recorder.current.nan_to_num(0, 0, 0)
            if policy.horizon is not None:
                late |= recorder.running & policy.expired(times)
            if memory is None:
                actions = policy.decide(states, times, recorder.running)
            else:
                actions = policy.decide(memory.state(states, remembered), times, recorder.running)
                remembered = memory.after(states, actions, remembered)
            outcome = _outcome(
                step,
                states,
                actions,
                times.where(recorder.running, times.max()) if is_timed else 0.0,
                may_wait,
            )
            recorder.add(actions, outcome.next_states, outcome.terminated, outcome.rewards, *outcome[3:])
            if needs_times:
                lasted = 1 if outcome.durations is None else outcome.durations.where(recorder.running, 0)
                times = times + lasted
            is_over = starts.is_cpu and not (recorder.running.any() and math.isfinite(recorder.current.sum()))
            is_over = is_over or (starts.is_cpu and policy.horizon is not None and bool(late.any()))
            if is_over or recorder.is_block_full:
                faults = _settle(recorder, discount)
                is_broken, is_late, goes_on = torch.stack(
                    [faults.any(), late.any(), recorder.running.any()]
                ).tolist()
                if is_broken and not may_wait and isinstance(step, Simulator):
                    # With its checks it names the function at fault, or finds that shorter substeps avoid it.
                    return _follow(policy, step, starts, steps, discount, final, may_wait=True)
                if is_broken:
                    when, row = faults.nonzero()[0].tolist()
                    state = recorder.states[recorder.taken - len(faults) + when, row].tolist()
                    raise ValueError(
                        f"step returned NaN, infinity or a negative duration from the state {state}"
                    )
                if is_late:
                    raise ValueError(
                        f"steps = {steps} goes past the policy's horizon, {policy.horizon:g}; take fewer steps"
                    )
                if not goes_on:
                    break
                reached(number / steps)
    if final is not None:
        running = recorder.running
        recorder.pay_at_the_end(
            torch.zeros_like(times).index_put_(
                (running,), final.at(float(times.max()))(recorder.current[running])
            )
        )
    elif policy.horizon is not None:
        no_step_fits = policy.expired(times + _ALMOST * lasted)
        recorder.pay_at_the_end(policy.law.final_values(recorder.current).where(no_step_fits, 0))
    return recorder.finish(starts.shape[:1])


def _outcome(step: StepFunction, states: Tensor, actions: Tensor, t: Time, may_wait: bool) -> Step:
    if isinstance(step, Simulator):
        return step.of_sound_input(states, actions, t, may_wait)
    # Copies, since the function may write its next answer into the same tensors.
    arrivals, *others = take_step(step, states, actions.clone(), t)
    return Step(arrivals, *(None if field is None else field.clone() for field in others))  # type: ignore[arg-type]


def _settle(recorder: Recorder, discount: Discount) -> Tensor:
    """Credit a block of steps, and give `[steps, B]`: which of them were unsound."""
    was_running, ends, rewards, durations, terminal_rewards = recorder.block()
    arrivals = recorder.states[recorder.taken - len(was_running) + 1 : recorder.taken + 1]
    block = Step(arrivals, rewards, ends, durations, terminal_rewards)
    paid = rewards if terminal_rewards is None else rewards + terminal_rewards.where(ends, 0)
    recorder.credit(was_running, paid, *step_worth(*block[1:], discount))
    is_ruled_out = ends & (block.rewards == -torch.inf)
    return was_running & ~(is_sound(block) | is_ruled_out)
