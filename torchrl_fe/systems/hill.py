"""Car on the hill (Ernst, Geurts and Wehenkel 2005): too weak to climb, it must first back away."""

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.problems.system import System
from torchrl_fe.support.devices import ignoring_the_default_device

_GRAVITY = 9.81
_FORCES = [-4.0, 4.0]
_HOLD = 0.1  # seconds
_GAMMA_PER_HOLD = 0.95
_SUBSTEPS = 10
_NAMES = ["position", "speed"]


def _slope(position: Tensor) -> Tensor:
    """H', where the height H is p^2 + p on the left of 0 and p / sqrt(1 + 5 p^2) on the right."""
    return torch.where(position < 0, 2 * position + 1, (1 + 5 * position**2) ** -1.5)


def _stretch(position: Tensor) -> Tensor:
    """Road length for each unit of horizontal distance."""
    return (1 + _slope(position) ** 2).sqrt()


def _step(states: Tensor, forces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # The speed along the road obeys an equation without H'', which jumps at 0 and would spoil Runge-Kutta.
    def rates(road: Tensor) -> Tensor:
        return torch.stack([road[1], forces - _GRAVITY * _slope(road[0])]) / _stretch(road[0])

    road = torch.stack([states[:, 0], states[:, 1] * _stretch(states[:, 0])])
    h = _HOLD / _SUBSTEPS
    for _ in range(_SUBSTEPS):
        k1 = rates(road)
        k2 = rates(road + h / 2 * k1)
        k3 = rates(road + h / 2 * k2)
        road = road + h / 6 * (k1 + 2 * k2 + 2 * k3 + rates(road + h * k3))
    position = road[0]
    speed = road[1] / _stretch(road[0])
    lost = (position < -1) | (speed.abs() > 3)
    won = (position > 1) & ~lost
    return torch.stack([position, speed], 1), won.double() - lost.double(), won | lost


def _starts() -> Tensor:
    steps = torch.arange(-8, 9, dtype=torch.float64)
    return torch.cartesian_prod(0.125 * steps, 0.375 * steps)


@ignoring_the_default_device
def car_on_the_hill() -> System:
    """Forces of -4 or 4, held for 0.1 s. Passing position 1 pays 1; leaving the box otherwise pays -1."""
    domain = Box([-1, -3], [1, 3], boundary="exit")
    return System(_step, _FORCES, domain, _GAMMA_PER_HOLD, starts=_starts(), state_names=_NAMES)


def _rates(states: Tensor, forces: Tensor) -> Tensor:
    position, speed = states.unbind(1)
    slope = _slope(position)
    bend = torch.where(position < 0, 2, -15 * position * (1 + 5 * position**2) ** -2.5)
    return torch.stack([speed, (forces - _GRAVITY * slope - speed**2 * slope * bend) / (1 + slope**2)], 1)


def continuous_car_on_the_hill() -> ControlProblem:
    """The same car in seconds, free to switch force at any time, and judged the moment it leaves the box."""
    return ControlProblem(
        dynamics=_rates,
        actions=_FORCES,
        domain=Box([-1, -3], [1, 3], boundary="exit"),
        gamma=_GAMMA_PER_HOLD ** (1 / _HOLD),
        terminal_reward=lambda x: 2 * (x[:, 0] >= 1).to(x.dtype) - 1,
        starts=_starts(),
        state_names=_NAMES,
    )
