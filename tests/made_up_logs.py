"""Small systems with honest jumps, and logs of them that do not mark their episodes."""

import numpy as np
import pandas as pd


def simulate(step, reset, lengths, act=lambda random, x: random.integers(-1, 2)):
    """A log that does not mark its episodes. Nothing is paid."""
    random = np.random.default_rng(0)
    rows = []
    for length in lengths:
        x = np.array(reset(random), float)
        for t in range(length):
            u = act(random, x)
            rows.append([*x, u])
            x = np.array(step(random, x, u, t), float)
    frame = pd.DataFrame(rows, columns=[*(f"obs_{i}" for i in range(len(x))), "action"])
    return frame.assign(reward=0.0)


def pendulum(random, x, u, t):
    speed = np.clip(x[1] + 0.05 * (15 * np.sin(x[0]) + 6 * u), -8, 8)
    return (x[0] + 0.05 * speed + np.pi) % (2 * np.pi) - np.pi, speed


def swinging(lengths):
    return simulate(pendulum, lambda random: random.uniform([-np.pi, -1], [np.pi, 1]), lengths)


def spring(random, x, u, t):
    return x[0] + 0.02 * x[1], x[1] + 0.02 * (u - x[0] - 0.2 * x[1])


def ball(random, x, u, t):
    speed = x[1] + 0.02 * (3 * u - 9.8)
    height = x[0] + 0.02 * speed
    return (height, speed) if height > 0 else (-height, 0.5 - 0.9 * speed)


def heater(random, x, u, t):
    goal = random.uniform(20, 80) if t % 100 == 99 else x[1]
    return x[0] + 0.05 * (x[1] - x[0] + u), goal


def servo_error(random, x, u, t):
    goal = random.uniform(20, 80) if t % 100 == 99 else x[1]
    return 0.95 * x[0] + 0.05 * u + goal - x[1], goal


def epidemic(random, x, u, t):
    infected = (0.3 - 0.1 * u) * x[0] * x[1] * random.gamma(2, 0.5)
    return x[0] - infected + 0.005 * (1 - x[0]), 0.95 * x[1] + infected


HONEST = {
    "an angle that wraps": (pendulum, (3, 0)),
    "a ball that bounces": (ball, (2, 0)),
    "a set point that steps": (heater, (30, 50)),
    "an error that steps with its set point": (servo_error, (0, 50)),
    "noise with a heavy tail": (lambda random, x, u, t: 0.99 * x + random.standard_t(2, 1), (0,)),
    "noise that all variables share": (epidemic, (0.9, 0.01)),
    "a battery beside junk": (
        lambda random, x, u, t: (x[0] - (u + 2) * random.exponential(), random.normal()),
        (1e4, 0),
    ),
    "wear that an action undoes": (
        lambda random, x, u, t: x / 4 + 9 if u else x + random.gamma(4, 1, 2),
        (9, 9),
        lambda random, x: int(random.random() < 0.01),
    ),
}
SENSORS = {
    "exact": lambda states, random: states,
    "noisy": lambda states, random: (
        states + 0.02 * random.normal(size=states.shape) * states.std().to_numpy()
    ),
    "coarse": lambda states, random: (20 * states / states.std()).round() * states.std() / 20,
}


def sensed(system, sensor):
    step, start, *act = system
    frame = simulate(step, lambda random: start, [3000], *act)
    states = frame.filter(like="obs")
    frame[states.columns] = sensor(states, np.random.default_rng(1))
    return frame
