"""A Dubins car: constant speed, and a bounded rate of turn."""

import math

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.problems.control import ControlProblem

_TARGET = (1.3, 1.3, 0.3)  # x, y and radius
_OBSTACLES = [(0.0, 0.0, 0.5), (-1.0, 1.0, 0.35), (1.1, -0.6, 0.4)]


def _inside(states: Tensor, x: float, y: float, radius: float) -> Tensor:
    return (states[:, 0] - x) ** 2 + (states[:, 1] - y) ** 2 <= radius**2


def _is_terminal(states: Tensor) -> Tensor:
    inside = _inside(states, *_TARGET)
    for obstacle in _OBSTACLES:
        inside |= _inside(states, *obstacle)
    return inside


def dubins_car() -> ControlProblem:
    """Obstacles: the target pays 1; three discs and the edge of the field cost 1."""
    return ControlProblem(
        dynamics=lambda x, u: torch.stack([x[:, 2].cos(), x[:, 2].sin(), u], 1),
        actions=[-2.5, 0.0, 2.5],
        domain=Box([-2, -2, -math.pi], [2, 2, math.pi], boundary=["exit", "exit", "periodic"]),
        gamma=0.8,
        terminal_reward=lambda x: 2 * _inside(x, *_TARGET).to(x.dtype) - 1,
        is_terminal=_is_terminal,
        state_names=["x", "y", "heading"],
    )
