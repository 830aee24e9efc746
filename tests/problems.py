"""Problems with exact values, for the tests of the finite-element methods."""

import itertools
import math

import numpy as np
import torch

import torchrl_fe as fe
from torchrl_fe.systems.simple import least_time


def uniform(low, high, count=4000):
    return torch.from_numpy(np.random.default_rng(0).uniform(low, high, (count, len(low))))


def line(right_prize=2.0):
    x = uniform([0], [1])
    return fe.systems.line(right_prize), x, torch.maximum(0.3 ** x[:, 0], right_prize * 0.3 ** (1 - x[:, 0]))


def converging_flow(dimension=2):
    """Drive left or right while the other coordinates decay. No action leaves through their faces."""
    problem = fe.ControlProblem(
        dynamics=lambda x, u: torch.cat([u[:, None], -x[:, 1:]], 1),
        actions=[-1.0, 1.0],
        domain=fe.Box([0] * dimension, [1] * dimension, "exit"),
        gamma=0.3,
        terminal_reward=lambda x: (1 + x[:, 0]) * (1 + (x[:, 1:] ** 2).sum(1)),
    )
    x = uniform([0] * dimension, [1] * dimension)
    left, right = (0.3**t * (1 + (x[:, 1:] ** 2).sum(1) * (-2 * t).exp()) for t in (x[:, 0], 1 - x[:, 0]))
    return problem, x, torch.maximum(left, 2 * right)


def leaving_a_cube(dimension=2):
    """Axis-parallel actions only, which slide along the edges of the mesh."""
    directions = torch.cat([torch.eye(dimension), -torch.eye(dimension)])
    domain = fe.Box([0] * dimension, [1] * dimension, "exit")
    problem = fe.ControlProblem(lambda x, u: u, directions, domain, 0.3, terminal_reward=lambda x: 1.0)
    x = uniform([0] * dimension, [1] * dimension)
    return problem, x, 0.3 ** x.minimum(1 - x).amin(1)


def double_integrator():
    x = uniform([-1, -1], [1, 1])
    x = x[x.norm(dim=1) > 0.25]
    return fe.systems.double_integrator(), x, 0.5 ** least_time(x)


def manufactured(dimension):
    """With r = ln(1 / gamma) V - grad V . f - c, where c >= 0 is 0 for some action, V is the exact value."""

    def value(x):
        return (x + 0.5 * x.roll(1, 1).sin()).sin().sum(1)

    def dynamics(x, u):
        return 0.5 * x.roll(-1, 1).cos() + u

    def reward(x, u):
        rise = (x + 0.5 * x.roll(1, 1).sin()).cos()
        gradient = rise + 0.5 * rise.roll(-1, 1) * x.cos()
        return math.log(2) * value(x) - (gradient * dynamics(x, u)).sum(1) - (u[:, 0] * x[:, 0].sin()).relu()

    actions = [list(itertools.islice(itertools.cycle(push), dimension)) for push in ([1, -0.4], [-1, 0.7])]
    domain = fe.Box([0] * dimension, [math.tau] * dimension, "periodic")
    x = uniform([0] * dimension, [math.tau] * dimension)
    return fe.ControlProblem(dynamics, actions, domain, 0.5, reward), x, value(x)


def fitted_order(cells, errors):
    return -np.polyfit(np.log(cells), np.log(errors), 1)[0]
