"""Safety problems whose sets are known exactly, each with a function that is at least 0 on its set."""

import math

import numpy as np
import torch

import torchrl_fe as fe


def braking():
    def exact(x):
        position, speed = x.T
        return 1 - position.abs().maximum((position + speed * speed.abs() / 1.4).abs())

    return fe.systems.braking(), None, exact


def rotation():
    problem = fe.SafetyProblem(
        lambda x, u: torch.stack([x[:, 1], -x[:, 0]], 1),
        [0],
        fe.Box([-1.5, -1.4], [1.6, 1.5], "open"),
        lambda x: 1 - x[:, 0].abs(),
    )
    return problem, None, lambda x: 1 - x.norm(dim=1)


def chauffeur():
    from matplotlib.path import Path

    def dynamics(x, u, d):
        return torch.stack([-x[:, 1] * d, x[:, 0] * d - 1], 1) + u

    box = fe.Box([-0.3, -0.2], [0.3, 0.45], "open")
    problem = fe.SafetyProblem(
        dynamics, fe.points_in_ball(0.5), box, lambda x: x.norm(dim=1) - 0.1, fe.points_in_box(-1, 1)
    )
    s = np.linspace(0, 0.6, 4000)
    side = (0.1 - s / 2) * np.sin(math.pi / 3 + s) + 1 - np.cos(s)
    barrier = np.stack([side, (0.1 - s / 2) * np.cos(math.pi / 3 + s) + np.sin(s)], 1)[: np.argmax(side < 0)]
    caught = Path(np.concatenate([barrier, barrier[::-1] * [-1, 1]]))
    return (
        problem,
        None,
        lambda x: (x.norm(dim=1) - 0.1).where(~torch.from_numpy(caught.contains_points(x)), -1),
    )


def reach_avoid():
    goal = torch.tensor([1.2, 0.0], dtype=torch.float64)
    problem = fe.SafetyProblem(
        lambda x, u, d: u + d,
        fe.points_in_ball(1, count=32),
        fe.Box([-2, -2], [3.4, 2.2], "open"),
        clearance=lambda x: x.norm(dim=1) - 0.5,
        disturbances=fe.points_in_ball(0.3, enclosing=True),
        target=lambda x: 0.3 - (x - goal.to(x.device)).norm(dim=1),
    )

    def exact(x):
        radii = x.norm(dim=1).clamp(min=0.5)
        arc = x[:, 1].atan2(x[:, 0]).abs() - (0.5 / radii).acos() - math.acos(0.5 / 1.2)
        around = (radii**2 - 0.25).sqrt() + math.sqrt(1.2**2 - 0.25) + 0.5 * arc
        way = around.where(arc > 0, (x - goal).norm(dim=1)) - 0.3
        return (0.7 * 3 - way).minimum(x.norm(dim=1) - 0.5)

    return problem, 3, exact
