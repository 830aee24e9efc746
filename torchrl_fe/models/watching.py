"""The least clearance along a step of an equation."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchrl_fe.models.base import Actions, Barrier, Outcomes, every_pair
from torchrl_fe.models.flows import Equation
from torchrl_fe.models.limits import FAR, LEAST_CLEARANCE, OVERSHOOT, TOUCHING, Limits
from torchrl_fe.models.modes import Wrapping
from torchrl_fe.models.time_steps import TimeStep


@dataclass(frozen=True)
class Watched(Wrapping):
    """It follows the flow again, and reads the clearance before a face puts the state back into the box."""

    limits: Limits

    def outcomes(
        self, states: Tensor, actions: Actions, t: float = 0.0, barrier: Barrier | None = None
    ) -> Outcomes:
        outcomes = self.model.outcomes(states, actions, t, barrier)
        found = least_clearance(self.equation, self.limits, *every_pair(states, actions), t, self.time_step)
        least, overshoot = (field.view(len(states), -1) for field in found)
        return outcomes._replace(notes={**outcomes.notes, LEAST_CLEARANCE: least, OVERSHOOT: overshoot})


def least_clearance(
    flow: Equation, limits: Limits, x: Tensor, u: Tensor, t: float, time_step: TimeStep
) -> tuple[Tensor, Tensor]:
    """`[B]`, and the overshoot. What a face holds back adds up, so that pushing harder on a limit counts as worse."""
    domain = flow.domain
    dt, substeps = time_step
    step = dt / substeps
    least = torch.full_like(x[:, 0], FAR)
    beyond = limits.of_faces(x).clamp_(max=0)  # where a switch or a jump has put it
    if flow.has_modes:
        at_the_start = limits.at(x, t)
        least = at_the_start.where(at_the_start < TOUCHING, FAR)
    x = domain.confine_(x.clone())
    running = ~flow.at(t).in_terminal_set(x)
    for number in range(substeps):
        equation = flow.at(t + (number + 0.5) * step)
        end = x.clone()
        starts = x[running]
        middles = domain.confine_(starts + step / 2 * equation.velocities(starts, u[running]))
        end[running] = starts + step * equation.velocities(middles, u[running])
        room = limits.of_faces(end)
        beyond += room.clamp(max=0)
        has_left = domain.has_left(end)
        x = domain.confine_(end)
        room = room.where(beyond == 0, beyond).minimum(limits.of_function(x, t + (number + 1) * step))
        least = least.minimum(room).where(running, least)
        running = running & ~has_left & ~equation.in_terminal_set(x)
    return least, beyond
