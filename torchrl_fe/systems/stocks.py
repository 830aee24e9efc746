"""Things that are stored from one step to the next: energy, goods and money."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.problems.system import System
from torchrl_fe.statement.interval import Interval
from torchrl_fe.statement.shocks import Shocks
from torchrl_fe.support.devices import ignoring_the_default_device

_MOST_DEMAND = 40


def hourly_price(t: Tensor) -> Tensor:
    """A made-up price with a peak in the morning and a higher one in the evening."""
    angle = 2 * math.pi * t / 24
    return 50 - 14 * torch.cos(angle - 0.8) - 17 * torch.cos(2 * angle - 0.9)


@ignoring_the_default_device
def battery(capacity: float = 10.0, power: float = 3.0, efficiency: float = 0.92) -> System:
    """Buy cheap and sell dear, hour by hour. The action is the change of the charge."""

    def step(x: Tensor, u: Tensor, t: Tensor) -> tuple[Tensor, Tensor, bool]:
        bought = torch.where(u > 0, u / efficiency, u * efficiency)
        return x + u[:, None], -hourly_price(t) * bought, False

    box = Box([0], [capacity], "limit")
    starts = [[share * capacity] for share in (0, 0.25, 0.5, 1)]
    return System(step, Interval(-power, power), box, 1, starts=starts, state_names=["charge"])


@ignoring_the_default_device
def inventory(room: int = 20, largest_order: int = 15, mean_demand: float = 4.0) -> System:
    """An order costs 10, and 2 a unit. A unit costs 0.5 if it is left over, and 8 if it is missed."""
    demands = torch.arange(_MOST_DEMAND + 1, dtype=torch.float64)
    chances = torch.distributions.Poisson(demands.new_tensor(mean_demand)).log_prob(demands).softmax(0)

    def step(x: Tensor, u: Tensor, w: Tensor) -> tuple[Tensor, Tensor, bool]:
        balance = (x[:, 0] + u).clamp(max=room) - w
        left = balance.clamp(min=0)
        return left[:, None], -(10 * (u > 0) + 2 * u + 0.5 * left + 8 * (left - balance)), False

    box = Box([0], [room], "wall", integer=[0])
    return System(
        step, range(largest_order + 1), box, 0.95, shocks=Shocks(demands, chances), state_names=["stock"]
    )


def income_chain(modes: int, persistence: float = 0.9, spread: float = 0.4) -> tuple[Tensor, Tensor]:
    """Incomes whose logarithm has that standard deviation, and their Markov matrix (Rouwenhorst 1995)."""
    stay = (1 + persistence) / 2
    matrix = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(modes - 1):
        corners = [
            torch.nn.functional.pad(matrix, (right, 1 - right, down, 1 - down))
            for down in (0, 1)
            for right in (0, 1)
        ]
        matrix = stay * (corners[0] + corners[3]) + (1 - stay) * (corners[1] + corners[2])
        matrix /= matrix.sum(1, keepdim=True)
    return (spread * math.sqrt(modes - 1) * torch.linspace(-1, 1, modes, dtype=torch.float64)).exp(), matrix


@ignoring_the_default_device
def savings(modes: int = 7, interest: float = 0.02, gamma: float = 0.96, most: float = 30.0) -> System:
    """A household with the utility -1/c and a random income. The action is the share of its cash that it spends."""
    incomes, matrix = income_chain(modes)

    def step(x: Tensor, u: Tensor, w: Tensor) -> tuple[Tensor, Tensor, bool]:
        cash = (1 + interest) * x[:, 0] + incomes.to(x.device)[x[:, 1].long()]
        spent = u * cash
        return torch.stack([cash - spent, w], 1), -1 / spent, False

    box = Box([0, 0], [most, modes - 1], "wall", integer=[1])
    shocks = Shocks.markov(matrix, axis=1)
    return System(step, Interval(0.01, 1), box, gamma, shocks=shocks, state_names=["assets", "income"])
