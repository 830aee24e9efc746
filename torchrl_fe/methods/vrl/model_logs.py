"""A log that the model makes, with every action at each state. A plan on it has a way back from anywhere."""

import torch
from torch import Tensor

from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.grouping import representatives
from torchrl_fe.identification.history import state_names, states_at
from torchrl_fe.identification.simulators import Luck, Prediction
from torchrl_fe.identification.trials import spread_over
from torchrl_fe.laws.memory import Memory
from torchrl_fe.methods.vrl.task import LogTask
from torchrl_fe.models.constraints import on_observations
from torchrl_fe.models.jumping import RareJumps
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.support.discounting import usual_duration

_WANDERING_STEPS = 3
_JUMPS_MATTER = 0.3  # of the variance of the misses
_KINDS_OF_JUMP = 3
_CAUTION = 0.4  # of the sensors' noise


def log_of_the_model(
    task: LogTask,
    model: FittedDynamics,
    memory: Memory | None,
    pairs: int,
    seed: int,
    hold: int = 1,
    explores: bool = False,
) -> LogTask:
    """About so many steps in the states of a memory, each of which holds its action for `hold` of the log's.

    Args:
        explores: whether it also starts where a few random actions lead from the log.
    """
    study = model.study
    data = study.data
    observed = data.dimension
    actions = task.actions
    generator = torch.Generator(data.device).manual_seed(seed)
    count = min(pairs // len(actions) + 1, (1 + explores) * len(data))
    rows = spread_over(torch.arange(len(data), device=data.device), count)
    # The model's own state, and the policy's after it.
    both = [states_at(study.sequences, rows, each) for each in (model.memory, memory)]
    split = both[0].shape[1]
    states = torch.cat(both, 1)

    def draws() -> Tensor:
        return torch.rand(count, generator=generator, dtype=torch.float64, device=data.device)

    def step(starts: Tensor, taken: Tensor) -> Prediction:
        shared = draws().repeat_interleave(len(starts) // count)
        luck = Luck(
            torch.zeros_like(shared, dtype=torch.long), shared, model.misses.fresh(shared, with_jumps=False)
        )
        prediction = model.step(starts[:, :split], taken, luck)
        own = prediction.next_states[:, :observed]
        own = own if memory is None else memory.next_states(starts[:, split:], taken.double(), own)
        return prediction._replace(next_states=torch.cat([prediction.next_states, own], 1))

    for _ in range(_WANDERING_STEPS * explores):
        wandered = step(states, actions[(draws() * len(actions)).long()])
        stays = wandered.terminated | wandered.outside | (draws() < 0.5)
        states = states.where(stays[:, None], wandered.next_states)

    columns = torch.arange(len(actions), device=data.device).repeat(count)
    starts = arrivals = states.repeat_interleave(len(actions), 0)
    rewards = torch.zeros_like(starts[:, 0])
    lasted = torch.zeros_like(rewards)
    ended = torch.zeros_like(rewards, dtype=torch.bool)
    for _ in range(hold):
        prediction = step(arrivals, actions[columns])
        rewards += prediction.rewards.where(~ended, 0)
        lasted += ~ended
        arrivals = arrivals.where(ended[:, None], prediction.next_states)
        ended |= prediction.terminated
    starts, arrivals = starts[:, split:], arrivals[:, split:]
    # A plan for exact readings would cut things finer than the sensors can.
    jitter = torch.randn(count, observed, generator=generator, dtype=torch.float64, device=data.device)
    jitter = (_CAUTION * model.sensor_noise * jitter).repeat_interleave(len(actions), 0)
    arrivals[:, :observed] = model.confine(arrivals[:, :observed] + jitter)
    duration = usual_duration(data.durations, data.terminated)
    made = Transitions(
        starts.to(data.states.dtype),
        actions[columns],
        rewards,
        arrivals.to(data.states.dtype),
        ended,
        durations=None if duration is None and hold == 1 else lasted * (duration or 1.0),
        state_names=state_names(data, memory),
        action_names=data.action_names,
    )
    return task._replace(
        data=made,
        columns=columns,
        log_rows=task.numbers_of(study.rows_in_the_whole(rows)).repeat_interleave(len(actions)),
        reward=None,
        allowed=on_observations(task.allowed, observed),
        memory=memory,
        has_copies=True,
        jumps=_rare_jumps(model, hold, starts.shape[1]),
    )


def _rare_jumps(model: FittedDynamics, hold: int, dimension: int) -> RareJumps | None:
    """Of the variables that the action can move. Nothing is to be done about a set point's next step."""
    jumps = model.misses.jumps * (model.moved_weights > 0)
    for first, second, _ in model.study.axes.circles:  # an offset would lead off the circle
        jumps[:, [first, second]] = 0
    seen = jumps[jumps.any(1)]
    if (seen.square().sum(0) <= _JUMPS_MATTER * len(jumps) * model.misses.real[:, :-1].var(0)).all():
        return None
    offsets, shares = representatives(seen, _KINDS_OF_JUMP)
    chance = 1 - (1 - len(seen) / len(jumps)) ** hold
    offsets = torch.nn.functional.pad(offsets, (0, dimension - offsets.shape[1], 1, 0))
    return RareJumps(offsets, torch.cat([shares.new_tensor([1 - chance]), chance * shares]))
