"""An equation or a system, as a regulator sees it."""

import math

import torch
from torch import Tensor

from torchrl_fe.methods.regulation.set_point import Local
from torchrl_fe.simulation.limits import Limits
from torchrl_fe.simulation.plants import Plant, Seeding
from torchrl_fe.simulation.simulator import EquationPlant, Simulator
from torchrl_fe.simulation.stepper import SystemPlant
from torchrl_fe.simulation.survey import Survey
from torchrl_fe.simulation.time_steps import TimeStep
from torchrl_fe.statement.inputs import cycled
from torchrl_fe.statement.problem import Problem
from torchrl_fe.support.discounting import step_worth

_TRIED_STATES = 1024


def suits_a_regulator(problem: Problem, device: torch.device) -> bool:
    """Whether its actions are continuous, and the same action from the same state always does the same."""
    pays = problem.step.is_given or problem.has_running_reward
    if problem.interval is None or not pays or problem.domain.integer or problem.is_timed:
        return False
    return Survey(problem, device).is_certain()


def plant_for(problem: Problem, period: float, device: torch.device, limits: Limits | None = None) -> Plant:
    """Its simulator, with the traces that the solver has made."""
    some = problem.domain.sample(_TRIED_STATES, torch.Generator().manual_seed(0)).to(device)
    problem.compilation.offer(some)
    if problem.step.is_given:
        return SystemPlant(problem, Seeding(0))
    time_step = Simulator(lambda *_: problem, period).plant(some).time_step
    # A simulator allows for the top speeds of the box, which these runs seldom reach.
    halved = TimeStep(period, math.ceil(time_step.substeps / 2), 2 * time_step.looks)
    return EquationPlant(
        problem, halved if problem.has_terminal_set else halved._replace(looks=1), Seeding(0), limits
    )


def local_form(problem: Problem, device: torch.device, dtype: torch.dtype, dt: float | None) -> Local:
    """Of an equation with a `dt`, that of a step so long."""
    assert problem.interval is not None
    shocks = problem.shocks
    held = None if dt is None else plant_for(problem, dt, device)

    def of_a_step(states: Tensor, actions: Tensor) -> Tensor:
        is_held = isinstance(held, EquationPlant)
        if isinstance(held, EquationPlant):
            step = held.step(states, actions)
        else:
            step = problem.step(states, actions, w=shocks and cycled(shocks.values[:1], states))
        worth = step_worth(step.rewards, step.terminated, step.durations, None, problem.discount)[0]
        is_plain = ~step.terminated
        if step.durations is not None and not is_held:
            is_plain &= step.durations == 1
        moves = problem.domain.displacement(states, step.next_states.double())
        return torch.column_stack([moves, worth]).where(is_plain[:, None], math.nan)

    def of_the_flow(states: Tensor, actions: Tensor) -> Tensor:
        return torch.column_stack(
            [problem.dynamics(states, actions), problem.running_reward(states, actions)]
        )

    is_discrete = problem.step.is_given or dt is not None

    def changes(states: Tensor, actions: Tensor) -> Tensor:
        states, actions = states.to(device), actions.to(device).view(-1, *problem.actions.shape[1:])
        free = ~problem.is_terminal(states)
        found = states.new_full((len(states), states.shape[1] + 1), math.nan)
        if free.any():
            found[free] = (of_a_step if is_discrete else of_the_flow)(states[free], actions[free])
        return found

    rate = problem.discount.rate * (dt or 1.0)
    return Local(changes, problem.domain, problem.interval.limits, rate, is_discrete, dtype)
