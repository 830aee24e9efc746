"""What time does to rewards. `gamma` is per unit of time everywhere."""

import math

import torch
from torch import Tensor

DEFAULT_GAMMA = 0.99


def discounted_time(durations: Tensor, gamma: float) -> Tensor:
    """The integral of gamma**t over each duration: what a reward rate of 1 is worth."""
    rate = math.log(gamma)
    return durations if rate == 0 else torch.expm1(rate * durations) / rate


def step_worth(
    rewards: Tensor, terminated: Tensor, durations: Tensor | None, prizes: Tensor | None, gamma: float
) -> tuple[Tensor, Tensor]:
    """What each step is worth at its start, and the discount on what follows it, which is 0 at an end."""
    worth = rewards.double()
    if durations is None:
        decay = torch.full_like(worth, gamma)
    else:
        durations = durations.double()
        decay = gamma**durations
        worth = worth * (discounted_time(durations, gamma) / durations).where(durations > 0, 1)
    if prizes is not None:
        worth = worth + (decay * prizes).where(terminated, 0)
    return worth, decay.masked_fill_(terminated, 0)
