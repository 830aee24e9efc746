"""Where the flow and the reward are affine in the action, the best action lies at an end of its interval.

That is Pontryagin's principle. A list of those ends is quicker to solve than the interval, and its switches are sharper
than a mean of commands.
"""

import dataclasses

import torch

from torchrl_fe.methods.hjb.task import EquationTask
from torchrl_fe.simulation.survey import Survey

_MOST_NUMBERS = 3


def with_the_ends_listed(task: EquationTask, device: torch.device) -> EquationTask:
    """And no push at all, for coasting. To hold a set point or to slide along a limit takes the actions between."""
    equation = task.equation
    interval = equation.interval
    if interval is None or interval.bounds is not None or interval.low.numel() > _MOST_NUMBERS:
        return task
    is_plain = not (task.has_limits or equation.has_noise or equation.has_modes or equation.is_timed)
    is_a_journey = equation.has_terminal_set and task.rest is None and not equation.disturbances.are_given
    if not (is_plain and is_a_journey and Survey(equation, device).is_affine_in_the_action()):
        return task
    low, high = interval.limits
    # Where 0 is out of reach, as for a pulse width, another action is the one that does not push.
    coasting = Survey(equation, device).stillest_action().to(low).where((low > 0) | (high < 0), 0.0)
    each = torch.stack([low, coasting, high], 1)
    actions = torch.cartesian_prod(*(numbers.unique() for numbers in each)).reshape(-1, *interval.low.shape)
    return task._replace(equation=dataclasses.replace(equation, actions=actions, interval=None))
