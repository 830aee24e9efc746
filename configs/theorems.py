"""The problems of the theorem_*.toml configs, each with its optimum."""

import itertools
import math

import torch

import torchrl_fe as fe

HORIZON = 7


def lipschitz_step(x, u):
    """It keeps [-1, 1]^2."""
    y = torch.stack([x[:, 0] + 0.3 * x[:, 1], 0.8 * x[:, 1] + 0.3 * (3 * x[:, 0]).sin() + 0.3 * u], 1)
    return y.clamp(-1, 1), (4 * x[:, 0]).cos() * x[:, 1] - 0.1 * u.abs(), False


def lipschitz():
    """With 100 starts."""
    box = fe.Box([-1, -1], [1, 1], "wall")
    starts = box.sample(100, torch.Generator().manual_seed(99))
    return fe.System(lipschitz_step, [-1.0, 0.0, 1.0], box, gamma=1, starts=starts)


def best_of_all_sequences(starts):
    """The optimum, by enumeration."""
    sequences = starts.new_tensor(list(itertools.product([-1, 0, 1], repeat=HORIZON)))
    x, total = starts.repeat_interleave(len(sequences), 0), 0
    for u in sequences.repeat(len(starts), 1).T:
        x, reward, _ = lipschitz_step(x, u)
        total = total + reward
    return total.view(len(starts), -1).amax(1)


def square():
    """Leave the unit square soonest. Every action crosses the mesh's edges, as the published rule needs."""
    box = fe.Box([0, 0], [1, 1], "exit")
    starts = box.sample(2000, torch.Generator().manual_seed(0))
    actions = [[1, 0.5], [-1, -0.5], [-0.5, 1], [0.5, -1]]
    return fe.ControlProblem(lambda x, u: u, actions, box, 0.3, None, lambda x: 1, starts=starts)


def value_of_the_square(x):
    """The nearest side is left at a speed of 1."""
    return 0.3 ** x.minimum(1 - x).amin(1)


def pendulum():
    """With starts at the speeds that a swing-up passes through."""
    starts = fe.Box([-math.pi, -2.5], [math.pi, 2.5], "wall").sample(2000, torch.Generator().manual_seed(0))
    return fe.systems.pendulum().replace(starts=starts)


def value_of_the_pendulum(x):
    """On a mesh 16 times as fine as the learners'."""
    return fe.solve_hjb(fe.systems.pendulum(), 512, device=x.device).value(x)
