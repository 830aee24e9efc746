"""Small problems whose values are known in closed form."""

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.support.devices import ignoring_the_default_device


def line(right_prize: float = 2.0, gamma: float = 0.3) -> ControlProblem:
    """Walk off either end of [0, 1]. V = max(gamma^x, right_prize gamma^(1 - x))."""
    return ControlProblem(
        dynamics=lambda x, u: u[:, None],
        actions=[-1.0, 1.0],
        domain=Box([0], [1], boundary="exit"),
        gamma=gamma,
        terminal_reward=lambda x: 1 + (right_prize - 1) * x[:, 0].round(),
        state_names=["position"],
    )


def least_time(states: Tensor) -> Tensor:
    """How soon a double integrator with |u| <= 1 can stop at the origin (Athans and Falb)."""
    position, speed = states.unbind(-1)
    side = torch.where(position > -speed * speed.abs() / 2, 1, -1)
    return side * speed + (4 * side * position + 2 * speed**2).clamp(min=0).sqrt()


@ignoring_the_default_device
def double_integrator(radius: float = 0.25) -> ControlProblem:
    """A target: stop at the origin soonest. On [-1, 1]^2, V = 0.5^(least time).

    A mesh cannot see a point, so a disc around it pays that value.
    """
    return ControlProblem(
        dynamics=lambda x, u: torch.stack([x[:, 1], u], 1),
        actions=[-1.0, 1.0],
        domain=Box([-2, -2], [2, 2], boundary="exit"),
        gamma=0.5,
        terminal_reward=lambda x: 0.5 ** least_time(x) * (x.abs().amax(1) < 2),
        is_terminal=lambda x: x[:, 0] ** 2 + x[:, 1] ** 2 <= radius**2,
        starts=torch.cartesian_prod(*[torch.linspace(-1, 1, 10, dtype=torch.float64)] * 2),
        state_names=["position", "speed"],
    )
