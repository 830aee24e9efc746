"""Plants in discrete time.

Inside, states are of order 1 and inputs lie in [-1, 1]. Logs and policies see only physical units.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ..numerics import quadratic


class Calibration(NamedTuple):
    reading_offset: np.ndarray
    reading_scale: np.ndarray
    action_offset: np.ndarray
    action_scale: np.ndarray


@dataclass
class Plant:
    move: Callable  # (z [B, n], u [B, c]) -> the next z, without noise
    weights: np.ndarray  # the cost is z' weights z + effort |u|^2, of the measured part of z
    effort: float
    noise: np.ndarray  # the standard deviation of the process noise, [n]
    spread: np.ndarray  # the standard deviation of the starts, [n]
    inputs: int = 1
    levels: np.ndarray | None = None  # the only inputs that the actuator has
    set_point: tuple | None = None  # its axis, and its chance of changing in a step
    sensor: np.ndarray | float = 0.0
    quantum: float = 0.0
    holding: Callable | None = None  # z -> the input in force when a controller takes over, which it is told
    calibration: Calibration = field(init=False)

    def draw_calibration(self, rng):
        count = len(self.weights)
        scale, span = 10 ** rng.uniform(-2, 2, count), 10 ** rng.uniform(0, 2, self.inputs)
        offset = scale * rng.choice([0, 5, 50], count)
        self.calibration = Calibration(offset, scale, span * rng.integers(2, size=self.inputs), span)
        return self

    def draw_sensors(self, rng):
        self.sensor = np.full(len(self.weights), rng.choice([0, 0.005, 0.02]))
        self.quantum = rng.choice([0, 0, 0.02])
        if self.set_point:
            self.sensor[self.set_point[0]] = 0
        return self.draw_calibration(rng)

    def starts(self, count, rng):
        return self.spread * rng.uniform(-1, 1, (count, len(self.spread))) * 3**0.5

    def limit(self, u):
        if self.levels is None:
            return u.clip(-1, 1)
        return self.levels[np.abs(u[..., None] - self.levels).argmin(-1)]

    def step(self, z, u, rng):
        z = self.move(z, u) + self.noise * rng.standard_normal(z.shape)
        if self.set_point:
            axis, chance = self.set_point
            z[:, axis] = np.where(rng.random(len(z)) < chance, self.starts(len(z), rng)[:, axis], z[:, axis])
        return z

    def measure(self, z, rng):
        y = z[:, : len(self.weights)]
        y = y + self.sensor * rng.standard_normal(y.shape)
        return self.quantum * np.round(y / self.quantum) if self.quantum else y

    def cost(self, y, u):
        return quadratic(y, self.weights) + self.effort * (u**2).sum(-1)

    def readings(self, y):
        return self.calibration.reading_offset + self.calibration.reading_scale * y

    def actions(self, u):
        return self.calibration.action_offset + self.calibration.action_scale * u

    def states_of(self, readings):
        return (readings - self.calibration.reading_offset) / self.calibration.reading_scale

    def inputs_of(self, actions):
        actions = np.asarray(actions, float).reshape(-1, self.inputs)
        return (actions - self.calibration.action_offset) / self.calibration.action_scale


def linear_plant(rng, states, inputs=1, unstable=False):
    """Random real and oscillating modes in a random basis, with time constants of 5 to 30 steps."""
    blocks = []
    while (size := sum(map(len, blocks))) < states:
        rate, turn = 1 / rng.uniform(5, 30), rng.uniform(0.05, 0.3)
        rate = -0.3 * rate if unstable and not blocks else rate
        blocks.append(
            [[-rate, turn], [-turn, -rate]] if states - size > 1 and rng.random() < 0.6 else [[-rate]]
        )
    basis = linalg.qr(rng.standard_normal((states, states)))[0]
    a = basis @ linalg.expm(linalg.block_diag(*blocks)) @ basis.T
    b = basis @ (rng.uniform(0.1, 0.25, (states, inputs)) * rng.choice([-1, 1], (states, inputs)))
    plant = Plant(
        move=lambda z, u: z @ a.T + u @ b.T,
        weights=np.diag(rng.uniform(0.2, 1, states)),
        effort=10 ** rng.uniform(-1.3, -0.3),
        noise=np.full(states, rng.choice([0.01, 0.03, 0.05])),
        spread=np.full(states, 0.3 if unstable else 0.5),
        inputs=inputs,
    )
    return plant.draw_sensors(rng)


def lag_plant(rng, lags, delay):
    """First-order lags in series, after a dead time. The state is the lags, the set point and the unseen delay line."""
    rates, gain = 1 / rng.uniform(4, 15, lags), rng.uniform(1.5, 2.5)

    def move(z, u):
        line = np.hstack([u, z[:, lags + 1 :]])
        feeds = np.hstack([gain * line[:, -1:], z[:, : lags - 1]])
        return np.hstack([z[:, :lags] + rates * (feeds - z[:, :lags]), z[:, lags : lags + 1], line[:, :-1]])

    error = np.r_[np.zeros(lags - 1), 1, -1]
    plant = Plant(
        move=move,
        weights=np.outer(error, error),
        effort=0.02,
        noise=np.r_[np.full(lags, rng.choice([0.003, 0.01])), np.zeros(1 + delay)],
        spread=np.r_[np.full(lags + 1, 0.4), np.zeros(delay)],
        set_point=(lags, 1 / rng.uniform(60, 150)),
    )
    return plant.draw_sensors(rng), gain, (1 / rates).sum() + delay


def nonlinear_plant(rng):
    """Two tanks that drain by a square root, a hardening spring with a dead band, or a van der Pol oscillator."""
    kind, k, dt = (
        rng.choice(["tanks", "spring", "van der Pol"]),
        rng.uniform(0.7, 1.4, 3),
        rng.uniform(0.08, 0.2),
    )

    def rate(z, u):
        p, q = z.T
        if kind == "tanks":
            upper, lower = np.sqrt(np.maximum(1 + z.T / 1.5, 0)) - 1
            return [2 * k[0] * (lower - upper), k[1] * u - 2 * k[2] * lower]
        if kind == "spring":
            return [q, 2 * k[0] * (u - u.clip(-0.1, 0.1)) - k[1] * (0.5 * p + p**3) - 0.2 * k[2] * q]
        return [q, 2 * k[0] * u - k[1] * p + 0.4 * k[2] * (1 - 2 * p**2) * q]

    def move(z, u):
        half = z + dt / 2 * np.stack(rate(z, u[:, 0]), 1)
        return z + dt * np.stack(rate(half, u[:, 0]), 1)

    weights = np.diag([1, 0.02 if kind == "tanks" else 0.2])
    noise = np.full(2, rng.choice([0.01, 0.03]))
    return Plant(move, weights, rng.uniform(0.03, 0.2), noise, np.full(2, 0.5)).draw_sensors(rng), kind
