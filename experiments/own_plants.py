"""Problems that are not built in, written as a user would, for timing."""

import math

import scipy.special
import torch

import torchrl_fe as fe

_ROCKS = torch.tensor([[-1.0, 0.4, 0.5], [0.6, -0.9, 0.45], [0.9, 1.1, 0.3]], dtype=torch.float64)


def crane(actions=(-1.0, 0.0, 1.0), tanh=torch.tanh):
    """A trolley with friction, and a swinging load."""

    def dynamics(x, u):
        speed, angle, rate = x.unbind(1)
        push = u - 0.3 * tanh(4 * speed)
        return torch.stack([push, rate, -3 * torch.sin(angle) - push * torch.cos(angle) - 0.05 * rate], 1)

    return fe.ControlProblem(
        dynamics=dynamics,
        running_reward=lambda x, u: -((x[:, 0] - 0.5) ** 2) - 2 * x[:, 1] ** 2 - 0.05 * u**2,
        domain=fe.Box([-1.5, -1, -2], [1.5, 1, 2], "wall"),
        actions=actions,
        gamma=0.6,
    )


def crane_that_calls_scipy():
    """SciPy's functions cannot be traced."""
    return crane(tanh=lambda x: torch.from_numpy(2 * scipy.special.expit(2 * x.cpu().numpy()) - 1).to(x))


def ferry(hypot=torch.hypot):
    """A boat that crosses a current, among rocks."""

    def dynamics(x, u):
        current = 0.4 * torch.exp(-(x[:, 1] ** 2))
        return torch.stack([torch.cos(x[:, 2]) + current, torch.sin(x[:, 2]), u], 1)

    def has_arrived(x):
        return hypot(x[:, 0] - 2, x[:, 1] - 2) < 0.4

    def is_terminal(x):
        rocks = _ROCKS.to(x)
        gaps = hypot(x[:, :1] - rocks[:, 0], x[:, 1:2] - rocks[:, 1])
        return (gaps < rocks[:, 2]).any(1) | has_arrived(x)

    return fe.ControlProblem(
        dynamics=dynamics,
        terminal_reward=lambda x: torch.where(has_arrived(x), 1.0, -1.0),
        is_terminal=is_terminal,
        domain=fe.Box([-3, -3, -math.pi], [3, 3, math.pi], ["exit", "exit", "periodic"]),
        actions=[-1.5, 0.0, 1.5],
        gamma=0.85,
    )


def ferry_that_calls_scipy():
    def hypot(a, b):
        return torch.from_numpy(scipy.special.cbrt((a * a + b * b).pow(1.5).cpu().numpy())).to(a)

    return ferry(hypot)


def reservoir(actions=(0.0, 0.5, 1.0, 1.5, 2.0)):
    """Water that is sold at a price that wanders, with random inflow."""

    def step(x, u, w):
        level, price = x.unbind(1)
        released = torch.minimum(u, level)
        following = [level - released + torch.exp(0.5 * w[:, 0] - 0.3), 0.2 + 0.8 * price + 0.1 * w[:, 1]]
        return torch.stack(following, 1), price * torch.sqrt(released + 0.1), level < 0

    domain = fe.Box([0, 0.3], [10, 1.7], "wall")
    return fe.System(step, actions, domain, 0.95, shocks=fe.Shocks.gaussian([0, 0], [1, 1], count=3))
