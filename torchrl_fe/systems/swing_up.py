"""Pendulums that are too weak to lift themselves directly. The angle 0 is upright."""

import itertools
import math

import torch
from torch import Tensor

from torchrl_fe.geometry.box import Box
from torchrl_fe.problems.control import ControlProblem
from torchrl_fe.support.options import as_count, as_number


def pendulum(count: int = 1, gusts: float = 0.0) -> ControlProblem:
    """Optimisation: swing up and stay up. `count` independent pendulums have the sum of their values.

    `gusts` is the strength of a random torque on each.
    """
    count = as_count("count", count)

    def dynamics(x: Tensor, u: Tensor) -> Tensor:
        rates = []
        for angle, speed, torque in zip(x.T[::2], x.T[1::2], u.reshape(len(x), -1).T, strict=True):
            rates += [speed, angle.sin().add_(torque, alpha=0.5).sub_(speed, alpha=0.1)]
        return torch.stack(rates, 1)

    def reward(x: Tensor, u: Tensor) -> Tensor:
        each = [
            angle.cos().addcmul_(speed, speed, value=-0.05)
            for angle, speed in zip(x.T[::2], x.T[1::2], strict=True)
        ]
        return sum(each[1:], each[0])

    def noise(x: Tensor, u: Tensor) -> Tensor:
        return (gusts * torch.eye(2 * count, dtype=x.dtype, device=x.device)[:, 1::2]).expand(len(x), -1, -1)

    torques = [-1.0, 0.0, 1.0]
    suffixes = [f" {number + 1}" for number in range(count)] if count > 1 else [""]
    return ControlProblem(
        dynamics=dynamics,
        actions=torques if count == 1 else list(itertools.product(torques, repeat=count)),
        domain=Box([-math.pi, -4] * count, [math.pi, 4] * count, boundary=["periodic", "wall"] * count),
        gamma=math.exp(-0.25),
        running_reward=reward,
        noise=noise if as_number("gusts", gusts, ends="[)") else None,
        starts=[[angle, 0.0] * count for angle in (-math.pi, -2.0, -1.0, 1.5, 2.5)],
        state_names=[name + suffix for suffix in suffixes for name in ("angle", "speed")],
    )


_CART = 1.0
_POLE = 0.1
_HALF_LENGTH = 0.5
_GRAVITY = 9.8
_TRACK = 2.4


def _cart_pole_rates(x: Tensor, force: Tensor) -> Tensor:
    _, speed, angle, spin = x.unbind(1)
    sin = angle.sin()
    cos = angle.cos()
    mass = _CART + _POLE
    push = (force + _POLE * _HALF_LENGTH * spin**2 * sin) / mass
    turning = (_GRAVITY * sin - cos * push) / (_HALF_LENGTH * (4 / 3 - _POLE / mass * cos**2))
    return torch.stack([speed, push - _POLE * _HALF_LENGTH / mass * turning * cos, spin, turning], 1)


def cart_pole() -> ControlProblem:
    """Viability: swing the pole up without ever leaving the track, which forfeits all later reward.

    The masses and lengths are those of Gymnasium's CartPole.
    """
    return ControlProblem(
        dynamics=_cart_pole_rates,
        actions=[-10.0, 0.0, 10.0],
        domain=Box(
            [-_TRACK, -5, -math.pi, -10], [_TRACK, 5, math.pi, 10], ["exit", "exit", "periodic", "exit"]
        ),
        gamma=0.6,
        running_reward=lambda x, u: (1 + x[:, 2].cos()) / 2 * (1 - 0.5 * (x[:, 0] / _TRACK) ** 2),
        starts=[[position, 0, angle, 0] for position in (-1, 0, 1) for angle in (-math.pi, -2.0, 2.5)],
        state_names=["position", "speed", "angle", "spin"],
    )
