"""Plants with a set point, and their saturated LQR by SciPy."""

import ctypes
import math
import subprocess
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.linalg import solve_continuous_are

import torchrl_fe as fe


def tensor(numbers):
    return torch.tensor(numbers, dtype=torch.float64)


class Rig(NamedTuple):
    problem: Any
    lqr: Any
    centre: torch.Tensor
    far: torch.Tensor  # from the centre, on each axis
    dt: float
    steps: int

    def starts(self, share, count=100):
        drawn = torch.rand(
            count, len(self.far), generator=torch.Generator().manual_seed(7), dtype=torch.float64
        )
        return self.centre + share * self.far * (2 * drawn - 1)

    def costs(self, controller, starts):
        step = self.problem.simulator(self.dt)
        return -fe.rollout(controller, step, starts, self.steps, self.problem.discount, record=False).returns


def rig(flow, box, actions, weights, prices, centre, holding, rate, far, reward=None):
    """`weights` and `prices` are the diagonals of the quadratic cost, to which any `reward` is tangent."""
    weights, prices, centre, holding = map(tensor, (weights, prices, centre, holding))
    shape = actions.low.shape
    d = len(centre)

    def quadratic(x, u):
        return -((x - centre) ** 2 * weights).sum(1) - ((u.reshape(len(u), -1) - holding) ** 2 * prices).sum(
            1
        )

    jacobian = torch.autograd.functional.jacobian(
        lambda z: flow(z[None, :d], z[d:].view(1, *shape))[0], torch.cat([centre, holding])
    ).numpy()
    a, b = jacobian[:, :d], jacobian[:, d:]
    curvature = solve_continuous_are(a - rate / 2 * np.eye(d), b, np.diag(weights), np.diag(prices))
    gain = b.T @ curvature / prices.numpy()[:, None]
    poles = np.linalg.eigvals(a - b @ gain)
    dt = 0.05 / np.abs(poles).max()

    def lqr(x):
        return (holding - (x - centre) @ torch.from_numpy(gain).T).clamp(*actions.limits).view(-1, *shape)

    problem = fe.ControlProblem(flow, actions, box, discount_rate=rate, running_reward=reward or quadratic)
    return Rig(problem, lqr, centre, tensor(far), dt, int(10 / np.abs(poles.real).min() / dt))


def weak_cart(faces="wall"):
    """Its force is so small that LQR saturates and overshoots."""
    box = fe.Box([-6, -3], [6, 3], faces)
    flow = lambda x, u: torch.stack([x[:, 1], u], 1)  # noqa: E731
    return rig(flow, box, fe.Interval(-0.5, 0.5), [1, 0.01], [0.01], [0, 0], [0], 0, [3, 1])._replace(
        steps=3000
    )


def levitator(faces="wall"):
    """A steel ball 12 mm below a coil: the gap, its rate and the current, under a voltage."""

    def flow(x, u):
        gap, speed, current = x.T
        return torch.stack([speed, 9.81 - 9.81 * (0.012 * current / gap) ** 2, (u - 10 * current) / 0.4], 1)

    box = fe.Box([0.005, -0.4, 0], [0.02, 0.4, 2.4], faces)
    return rig(
        flow, box, fe.Interval(0, 24), [1e5, 10, 0.1], [0.01], [0.012, 0, 1], [10], 0.1, [0.004, 0.1, 0.4]
    )


def cart_pole(faces="wall"):
    def flow(x, u):
        sine, cosine = x[:, 1].sin(), x[:, 1].cos()
        push = (u + 0.1 * sine * (0.5 * x[:, 3] ** 2 - 9.81 * cosine)) / (1 + 0.1 * sine**2)
        return torch.stack([x[:, 2], x[:, 3], push, (9.81 * sine - push * cosine) / 0.5], 1)

    box = fe.Box([-1.5, -0.7, -3, -4], [1.5, 0.7, 3, 4], faces)
    return rig(
        flow, box, fe.Interval(-10, 10), [1, 10, 0.1, 0.1], [0.1], [0] * 4, [0], 0.05, [0.7, 0.3, 0.7, 0.7]
    )


def quadrotor(faces="wall"):
    """In a plane, with two rotors."""
    mass, arm, inertia = 0.486, 0.25, 0.00383
    hover = mass * 9.81 / 2

    def flow(x, u):
        lift = u.sum(1) / mass
        turning = arm * (u[:, 0] - u[:, 1]) / inertia
        return torch.stack([*x[:, 3:].T, -lift * x[:, 2].sin(), lift * x[:, 2].cos() - 9.81, turning], 1)

    high = tensor([2, 2, 1.2, 4, 4, 12])
    actions = fe.Interval([0, 0], [2.2 * hover] * 2)
    weights = [10, 10, 10, 1, 1, 0.04]
    return rig(
        flow,
        fe.Box(-high, high, faces),
        actions,
        weights,
        [1, 1],
        [0] * 6,
        [hover] * 2,
        0.1,
        [1, 1, 0.5, 1, 1, 2],
    )


def qube(faces="wall"):
    """Quanser's rotary pendulum: the arm's angle, the pendulum's from upright, and their rates."""
    arm_mass, arm, mass, length = 0.095, 0.085, 0.024, 0.129
    of_the_arm, of_the_pendulum = (arm_mass / 3 + mass) * arm**2, mass * length**2 / 3
    coupling = mass * length / 2 * arm

    def flow(x, u):
        _, angle, swing, spin = x.T
        sine, cosine = angle.sin(), angle.cos()
        a, b = of_the_arm + of_the_pendulum * sine**2, -coupling * cosine
        motor = 0.042 * (u - 0.042 * swing) / 8.4 - 2.7e-4 * swing
        one = motor - 2 * of_the_pendulum * sine * cosine * swing * spin - coupling * sine * spin**2
        two = -5e-5 * spin + of_the_pendulum * sine * cosine * swing**2 + mass * 9.81 * length / 2 * sine
        determinant = a * of_the_pendulum - b * b
        return torch.stack(
            [swing, spin, (of_the_pendulum * one - b * two) / determinant, (a * two - b * one) / determinant],
            1,
        )

    def reward(x, u):
        return -(
            x[:, 0] ** 2 + 10 * (1 - x[:, 1].cos()) + 0.02 * x[:, 2] ** 2 + 0.005 * x[:, 3] ** 2 + 0.1 * u**2
        )

    box = fe.Box([-2, -math.pi, -20, -30], [2, math.pi, 20, 30], [faces, "periodic", faces, faces])
    found = rig(
        flow, box, fe.Interval(-5, 5), [1, 5, 0.02, 0.005], [0.1], [0] * 4, [0], 0.3, [0.3, 0.2, 1, 1], reward
    )
    starts = [[0, 3.1, 0, 0], [0, 0.1, 0, 0], [0.3, -0.2, 0, 0], [0, -3.0, 0, 0]]
    return found._replace(problem=found.problem.replace(starts=starts), dt=0.002, steps=4000)


def exported_law(path):
    """A controller in C, compiled, as a function of one state."""
    library = path.with_suffix(".so")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", path, "-lm", "-o", library], check=True)
    act = getattr(ctypes.CDLL(library), f"{path.stem}_act")

    def law(state):
        action = (ctypes.c_float * 8)()
        act((ctypes.c_float * len(state))(*state), action)
        return action[0]

    return law


def simulated_by_scipy(plant, law, start, seconds, period=0.005):
    """The cost and the last state, with no walls and no wrapping. The plant has one action."""
    problem = plant.problem

    def rates(t, state, action):
        x, u = tensor(state[None, :-1]), tensor([action])
        cost = -math.exp(-problem.discount.rate * t) * problem.running_reward(x, u)
        return torch.cat([problem.dynamics(x, u)[0], cost]).numpy()

    state = np.array([*start, 0.0])
    for t in np.arange(0, seconds, period):
        state = solve_ivp(
            rates, (t, t + period), state, "RK23", args=(law(state[:-1]),), first_step=0.999 * period
        ).y[:, -1]
    return state[-1], state[:-1]
