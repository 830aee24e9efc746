"""The policies that the default chooses among, besides the planner on the log itself."""

import math

import torch
from torch import Tensor

from torchrl_fe.identification.dynamics import FittedDynamics
from torchrl_fe.identification.sequences import some_of
from torchrl_fe.identification.trials import spread_over
from torchrl_fe.laws.clone import Imitation
from torchrl_fe.methods.vrl.planner import plan
from torchrl_fe.methods.vrl.settings import VoronoiSettings
from torchrl_fe.methods.vrl.task import Task
from torchrl_fe.models.constraints import permitted
from torchrl_fe.policies.clone import ClonePolicy
from torchrl_fe.policies.voronoi import VoronoiPolicy
from torchrl_fe.problems.transitions import Transitions
from torchrl_fe.support.discounting import usual_duration

_ROWS_FOR_VALUES = 10_000
_MODELLED_PAIRS = 36_000
_WANDERING_STEPS = 3
_SMOOTH_NEIGHBOURS = 64
_CAUTION = 0.4  # of the sensors' noise


def clone(task: Task, settings: VoronoiSettings, imitation: Imitation) -> ClonePolicy:
    """The imitation, with the values of following it in a model of the log."""
    count = len(task.actions)

    def its_choice(states: Tensor) -> Tensor:
        allowed = torch.ones(len(states), count, dtype=torch.bool, device=states.device)
        allowed = allowed if task.allowed is None else permitted(task.allowed, states, count)
        best = imitation.preferences(states).where(allowed, -math.inf).argmax(1)
        return allowed & torch.nn.functional.one_hot(best, count).bool()

    part = task.part(some_of(torch.ones_like(task.data.terminated), _ROWS_FOR_VALUES))
    critic = plan(
        part._replace(allowed=its_choice), settings.replace(scale="std", penalty=0.0, support=math.inf)
    )
    critic.settings["constrained"] = task.allowed is not None
    if task.allowed is None:
        del critic.report["dead_ends"]
    return ClonePolicy.from_critic(critic, imitation)


def smooth_planner(task: Task, settings: VoronoiSettings) -> VoronoiPolicy:
    """Wide, even averages, for systems in which chance moves the state further than the log's spacing."""
    wide = {"neighbours": _SMOOTH_NEIGHBOURS, "weighting": "uniform", "penalty": 0.0, "displacement": False}
    # Merged, the many rows at a wall would count as one, and those beside it would speak for them.
    return plan(task, settings.replace(**wide, support=math.inf, merge_repeats=False))


def planner_in_the_model(
    task: Task, settings: VoronoiSettings, model: FittedDynamics, hold: int
) -> VoronoiPolicy:
    """Voronoi RL on a log that the model makes: every action at each state, held for `hold` steps.

    That log is free of the sensors' noise and of the logged controller's choices.
    """
    data = model.study.data
    actions = task.actions
    generator = torch.Generator(data.device).manual_seed(0)
    count = min(_MODELLED_PAIRS // len(actions), 2 * len(data))
    states = data.states[spread_over(torch.arange(len(data), device=data.device), count)].double()
    states = model.confine(states)

    def draws() -> Tensor:
        return torch.rand(count, generator=generator, dtype=torch.float64, device=data.device)

    for _ in range(_WANDERING_STEPS):  # to states that the system can reach, around those that it did
        step = model.step(states, actions[(draws() * len(actions)).long()], draws())
        states = states.where((step.terminated | step.outside | (draws() < 0.5))[:, None], step.next_states)

    columns = torch.arange(len(actions), device=data.device).repeat(count)
    starts = arrivals = states.repeat_interleave(len(actions), 0)
    rewards = torch.zeros_like(starts[:, 0])
    lasted = torch.zeros_like(rewards)
    ended = torch.zeros_like(rewards, dtype=torch.bool)
    modelled_on = []
    for _ in range(hold):
        step = model.step(arrivals, actions[columns], draws().repeat_interleave(len(actions)))
        modelled_on.append(step.rows)
        rewards += step.rewards.where(~ended, 0)
        lasted += ~ended
        arrivals = arrivals.where(ended[:, None], step.next_states)
        ended |= step.terminated
    # A plan for exact readings would cut things finer than the sensors can.
    jitter = torch.randn(states.shape, generator=generator, dtype=torch.float64, device=data.device)
    jitter = (_CAUTION * model.sensor_noise * jitter).repeat_interleave(len(actions), 0)
    arrivals = model.confine(arrivals + jitter)
    duration = usual_duration(data.durations, data.terminated)
    made = Transitions(
        starts.to(data.states.dtype),
        actions[columns],
        rewards,
        arrivals.to(data.states.dtype),
        ended,
        durations=None if duration is None and hold == 1 else lasted * (duration or 1.0),
        state_names=data.state_names,
        action_names=data.action_names,
    )
    log_rows = task.numbers_of(model.study.rows_in_the_whole(modelled_on[0]))
    modelled = task._replace(data=made, columns=columns, log_rows=log_rows, reward=None)
    policy = plan(modelled, settings.replace(periods=model.axes.metric.periods))
    policy.settings["site_copies"] = len(actions)
    return policy
