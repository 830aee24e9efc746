"""The controllers that are logged and scored.

Each is a function of no arguments that starts afresh, and returns `act(y, z, rng) -> u`. It acts on the measurement y;
the true state z is for the optimum, and for taking over a loop that is already running.
"""

import numpy as np


def at_random(plant, keep=0.0):
    def start():
        last = None

        def act(y, z, rng):
            nonlocal last
            shape = len(y), plant.inputs
            new = rng.uniform(-1, 1, shape) if plant.levels is None else rng.choice(plant.levels, shape)
            last = new if last is None else np.where(rng.random((len(y), 1)) < keep, last, new)
            return last

        return act

    return start


def feedback(gain, dither=0.0):
    return lambda: lambda y, z, rng: -y @ gain.T + dither * rng.standard_normal((len(y), len(gain)))


def proportional_integral(gain, reset):
    def start():
        total = 0.0

        def act(y, z, rng):
            nonlocal total
            error = y[:, -1:] - y[:, -2:-1]
            total = np.clip(total + gain / reset * error, -1, 1)
            return gain * error + total

        return act

    return start


def holding_against_a_load(gain, reset):
    """PI on the second state. It is already running when a trial starts, so its integrator matches the load."""

    def start():
        total = None

        def act(y, z, rng):
            nonlocal total
            error = -y[:, 1:2]
            total = np.clip((-z[:, 2:3] if total is None else total) + gain / reset * error, -1, 1)
            return gain * error + total

        return act

    return start


def relay(band):
    def start():
        last = 1.0

        def act(y, z, rng):
            nonlocal last
            last = np.where(np.abs(y[:, :1]) > band, -np.sign(y[:, :1]), last)
            return last

        return act

    return start


def from_policy(plant, policy):
    def start():
        runner, takes_over = policy.runner(), plant.holding is not None

        def act(y, z, rng):
            nonlocal takes_over
            applied = plant.actions(plant.holding(z)) if takes_over else None
            takes_over = False
            return plant.inputs_of(runner.act(plant.readings(y), applied=applied))

        return act

    return start
