"""Runs a policy in closed loop on a batch of initial states."""

from typing import Any

import torch
from torch import Tensor

from torchrl_fe.checks import as_count, as_number, as_states
from torchrl_fe.discounting import step_worth
from torchrl_fe.inputs.constraints import Allowed
from torchrl_fe.inputs.steps import StepFunction, is_sound, take_step
from torchrl_fe.policies.base import Policy
from torchrl_fe.policies.trajectories import Recorder, Trajectories
from torchrl_fe.progress import stage
from torchrl_fe.team import cooperative, current_team

_STEPS_BETWEEN_WAITS = 32  # on a GPU, where looking at a result stalls the queue


@cooperative
def rollout(
    policy: Policy,
    step: StepFunction,
    x0: Any,
    steps: int,
    gamma: float | None = None,
    *,
    allowed: Allowed | None = None,
    group: Any = None,
) -> Trajectories:
    """Follow `policy` from each of `x0` `[..., d]` for `steps` steps, or until the system terminates.

    `step(x [B, d], u)` returns `(next x, reward, terminated)` or a `fe.Step`. It always gets the whole
    batch; what it says of a trajectory that has ended is ignored. Returns are discounted only if `gamma`
    is given. With a process `group`, each rank follows its share of the states and all get the whole result.
    """
    policy = policy.obeying(allowed)
    starts, batch = as_states("x0", x0, policy.dimension, policy.device)
    steps = as_count("steps", steps)
    gamma = 1.0 if gamma is None else as_number("gamma", gamma, high=1, ends="(]")
    team = current_team()
    fields = team.divided(lambda own: list(vars(_follow(policy, step, own, steps, gamma)).values()), starts)
    return Trajectories(*(field.reshape(batch + field.shape[1:]) for field in fields))


def _follow(policy: Policy, step: StepFunction, starts: Tensor, steps: int, gamma: float) -> Trajectories:
    recorder = Recorder(starts, policy.actions, steps)
    times = starts.new_zeros(len(starts), dtype=torch.float64)
    broken, late = torch.zeros_like(recorder.running), torch.zeros_like(recorder.running)
    with stage("Rolling out") as reached:
        for number in range(steps):
            states = recorder.current
            late |= recorder.running & policy.expired(times)
            actions = policy.decide(states, times, recorder.running)
            outcome = take_step(step, states, actions)
            broken |= recorder.running & ~is_sound(outcome)
            recorder.running &= ~broken  # which leaves it at the state where the fault arose
            arrivals, rewards, ends, durations, prizes = outcome
            paid = rewards if prizes is None else rewards + prizes.where(ends, 0)
            recorder.add(actions, arrivals, paid, *step_worth(rewards, ends, durations, prizes, gamma), ends)
            times += 1 if durations is None else durations.where(recorder.running, 0)
            reached(number / steps)
            looks = starts.is_cpu or number % _STEPS_BETWEEN_WAITS == 0
            if looks and ((broken | late).any() or not recorder.running.any()):
                break
    if broken.any():
        state = recorder.current[broken][0].tolist()
        raise ValueError(f"step returned NaN, infinity or a negative duration from the state {state}")
    if late.any():
        raise ValueError(
            f"steps = {steps} goes past the policy's horizon, {policy.horizon:g}; take fewer steps"
        )
    return recorder.finish(starts.shape[:1])
