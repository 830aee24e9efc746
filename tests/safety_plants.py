"""Plants for the tests of safe sets, with what is truly safe found by simulation."""

import math

import torch

import torchrl_fe as fe

BRAKING = fe.systems.braking()


def drawn(problem, count):
    return problem.domain.sample(count, torch.Generator().manual_seed(0))


def hardest(safe, states, count):
    """Of those that the set contains, the nearest to its edge."""
    states = states[safe.contains(states)]
    return states[safe.value(states).argsort()[:count]]


def reactor(x, u, d):
    rate = 7.2e10 * torch.exp(-8750 / x[:, 1]) * x[:, 0]
    warming = 350 + d - x[:, 1] + 5e4 / 239 * (rate + (u - x[:, 1]) / 100)
    return torch.stack([1 - x[:, 0] - rate, warming], 1) / 60


def reactor_problem():
    box = fe.Box([0, 290], [1, 410], "open")
    return fe.SafetyProblem(
        reactor, fe.points_in_box(280, 320), box, lambda x: 400 - x[:, 1], fe.points_in_box(-3, 3)
    )


def cooling_saves(x):
    for _ in range(600):
        x = x.where(x[:, 1:] > 400, x + 0.1 * reactor(x + 0.05 * reactor(x, 280, 3), 280, 3))
    return x[:, 1] <= 400


def pendulum():
    """Upright, and a function that tells where full torque brings it back from either side."""

    def dynamics(x, u, d):
        return torch.stack([x[:, 1], 9.81 * x[:, 0].sin() + u + d], 1)

    def can_recover(states):
        recovers = states[:, 0].abs() < 1
        for side in (1, -1):
            x = side * states
            for _ in range(600):
                moved = x + 0.005 * dynamics(x + 0.0025 * dynamics(x, -4, 0.5), -4, 0.5)
                x = moved.where(x[:, :1].abs() < 1.5, x)
                recovers &= x[:, 0] < 1
        return recovers

    box = fe.Box([-1.2, -4], [1.2, 4], "open")
    pushes = fe.points_in_box(-0.5, 0.5)
    problem = fe.SafetyProblem(dynamics, fe.points_in_box(-4, 4), box, lambda x: 1 - x[:, 0].abs(), pushes)
    return problem, can_recover


def robot():
    """It chooses its velocity beside a disc."""
    box = fe.Box([-2, -2], [2, 2], "open")
    return fe.SafetyProblem(
        lambda x, u: u, fe.points_in_box([-1, -1], [1, 1]), box, lambda x: x.norm(dim=1) - 0.2
    )


def car():
    """Its place, speed and heading, beside a disc and in a wind."""

    def dynamics(x, u, d):
        speed, heading = x[:, 2], x[:, 3]
        return torch.stack([speed * heading.cos() + d, speed * heading.sin(), u[:, 0], speed * u[:, 1]], 1)

    box = fe.Box([-4, -4, -1, -math.pi], [4, 4, 1, math.pi], ["open", "open", "wall", "periodic"])
    actions = fe.points_in_box([-1, -1], [1, 1])
    return fe.SafetyProblem(dynamics, actions, box, lambda x: x[:, :2].norm(dim=1) - 1, [-0.2, 0, 0.2])
