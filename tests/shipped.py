"""Policies of every kind, for the tests of each export, and inputs that reach each of their branches."""

import math
from functools import cache
from pathlib import Path

import numpy as np
import torch

import torchrl_fe as fe

SAVED = Path(__file__).with_name("saved")


def log(dtype, ties):
    random = np.random.default_rng(0)
    states, next_states = random.integers(-4, 5, (2, 400, 2)) / 2 if ties else random.normal(size=(2, 400, 2))
    actions = np.where(np.arange(400) < 3, 7, random.choice([-4, 4], 400))  # one is rare
    ended = random.random(400) < 0.1
    return fe.Transitions(
        states.astype(dtype), actions, random.normal(size=400), next_states.astype(dtype), ended
    )


def continuous_log(reward):
    x, u = np.random.default_rng(0).uniform(-2, 2, (2, 1500))
    return fe.Transitions(x, u, reward(x + u / 4) - u**2 / 100, x + u / 4)


def pi_log():
    """Against a load that wanders, so that only a clone is offered."""
    x, u = np.zeros((2, 2001))
    for t, load in enumerate(np.random.default_rng(0).normal(0, 0.02, 2000).cumsum()):
        x[t + 1] = 0.8 * x[t] + 0.2 * (u[t] + load)
        u[t + 1] = u[t] - 1.2 * x[t + 1] + x[t]
    return fe.Transitions(x[:-1], u[:-1], -(x[:-1] ** 2), x[1:])


def steered_pendulum(**options):
    return fe.solve_hjb(fe.systems.pendulum().replace(actions=fe.Interval(-1, 1)), 14, **options)


def bounded(low, high, **options):
    """More is always better, so the best action is the high end."""
    system = fe.System(
        lambda x, u: (0.5 * x, u, False), fe.Interval(low, high), fe.Box([0], [1], "wall"), 0.9
    )
    return fe.solve_dp(system, 7, **options)


def curved_bound(x):
    x = x[:, 0]
    waves = x.tanh() + torch.atan2(x - 0.5, 0.3 - x) / 9 + x.erf() * (3 * x).cos() + (7 * x % 1.3).sqrt()
    return (
        3
        + x // 0.3
        - (x - 0.4).asinh()
        + waves
        - x.expm1() * x.log1p()
        + (5 * x).ceil() * (x + 1) ** -1.7
        - (-4 * x).trunc() / 9
    )


def scheduled_bound(x, t):
    return torch.tensor([1.0, 3.0, 2.0], dtype=torch.float64)[t.long()] + x[:, 0]


@cache
def brakes():
    return fe.solve_safety(fe.systems.braking(), 24)


FRESH = {
    "default": lambda: fe.fit_vrl(log(np.float32, False), gamma=0.9, neighbours=16),
    "repeats": lambda: fe.fit_vrl(log(np.float64, True), gamma=0.9, periods={0: 4.5}),
    "paper": lambda: fe.fit_vrl(log(np.float32, True), horizon=3, method="paper", norm=1),
    "uniform": lambda: fe.fit_vrl(log(np.float32, True), horizon=3, weighting="uniform", norm=math.inf),
    "periodic trend": lambda: fe.fit_vrl(
        log(np.float64, False), gamma=0.9, displacement=True, periods={1: 4}
    ),
    "deep tree": lambda: fe.fit_vrl(fe.systems.car_on_the_hill().sample(9000), gamma=0.9, neighbours=5),
    "between levels": lambda: fe.fit_vrl(continuous_log(lambda x: -((x**2 - 1) ** 2)), gamma=0.5),
    "riccati": lambda: fe.fit_vrl(continuous_log(lambda x: -(x**2)), gamma=0.5),
    "integrator": lambda: fe.fit_vrl(pi_log()),
    "mesh": lambda: fe.solve_hjb(fe.systems.pendulum(), [15, 12]),
    "tree": lambda: fe.solve_hjb(fe.systems.pendulum(), [4, 3], max_vertices=300),
    "vector actions": lambda: fe.solve_hjb(fe.systems.pendulum(2), 5),
    "mesh with a horizon": lambda: fe.solve_hjb(fe.systems.line(), 10, horizon=3),
    "continuous with a horizon": lambda: steered_pendulum(horizon=1),
    "ruled out": lambda: fe.solve_dp(fe.systems.savings(3), 30),
    "limits": lambda: fe.solve_dp(fe.systems.battery(), 20, horizon=6),
    "bound with a jump": lambda: bounded(0, lambda x: 0.3 + (x[:, 0] > 0.513).double()),
    "curved bound": lambda: bounded(lambda x: -x[:, 0], curved_bound),
    "scheduled bound": lambda: bounded(0, scheduled_bound, horizon=3),
    "safe set": brakes,
    "guarded": lambda: brakes().guard(steered_pendulum(), 2 * brakes().report["dt"]),
    "guarded log": lambda: brakes().guard(fe.fit_vrl(log(np.float32, False), gamma=0.9, displacement=True)),
}
FILES = {
    f"{version}/{path.stem}": path
    for version, folder in (("version 1", SAVED), ("version 2", SAVED / "version_2"))
    for path in sorted(folder.glob("*.safetensors"))
    if not path.stem.startswith("learner")
}
KINDS = [*FRESH, *FILES]


@cache
def made(name):
    return FRESH[name]() if name in FRESH else fe.load(FILES[name])


def inputs_for(policy, count=1500, dtype=np.float32):
    """In the order of the C's parameters. States lie beyond the box, and on its faces and round numbers, too."""
    random = np.random.default_rng(1)
    low, _, high = policy.bounds.numpy()[:, : policy.observed]
    shares = random.uniform(-0.1, 1.1, (count, len(low)))
    shares[::10] = np.where(random.random(shares[::10].shape) < 0.5, shares[::10].round(), shares[::10])
    states = low + (high - low) * shares
    states[1::10] = states[1::10].round()
    inputs = {"state": states.astype(dtype)}
    is_timed = policy.is_timed if isinstance(policy, fe.SafeSet) else policy.horizon is not None
    if is_timed:
        inputs["t"] = random.uniform(0, 0.99 * policy.horizon, count).astype(dtype)
    if policy.constrained:
        inputs["allowed"] = random.random((count, len(policy.actions))) < 0.5
        inputs["allowed"][np.arange(count), random.integers(len(policy.actions), size=count)] = True
    return inputs


def asked(method, inputs, states=None):
    """What a policy's method gives for those inputs."""
    mask = {"allowed": lambda x: torch.from_numpy(inputs["allowed"])} if "allowed" in inputs else {}
    return method(inputs["state"] if states is None else states, inputs.get("t", 0), **mask)


def states_with_a_history(policy, inputs, actions):
    """The rows as one episode in which those actions were taken."""
    memory = policy.memory
    if memory is None:
        return inputs["state"]
    remembered, states = torch.zeros(1, memory.size, dtype=torch.float64), []
    for observation, action in zip(
        torch.from_numpy(inputs["state"])[:, None], torch.as_tensor(actions), strict=True
    ):
        states.append(memory.state(observation, remembered))
        remembered = memory.after(observation, action[None], remembered)
    return torch.cat(states)


def agree(found, expected, tolerance=1e-4):
    expected = np.reshape(np.asarray(expected, float), (len(found), -1))
    return np.isclose(np.reshape(found, expected.shape), expected, rtol=tolerance, atol=tolerance).all(1)
