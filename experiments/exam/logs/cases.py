"""Draws a plant, a controller and their log from a seed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .controllers import at_random, feedback, holding_against_a_load, proportional_integral, relay
from .plants import Plant, lag_plant, linear_plant, nonlinear_plant
from .references import optimum_by_grid, optimum_by_riccati, true_gain
from .simulator import Run, run_episodes, transitions

TRIALS = 100


@dataclass
class Case:
    """A plant with its log. It is scored from the log's starts or, after one long run, from states along that."""

    about: str
    plant: Plant
    controller: Callable
    optimum: Callable
    run: Run
    lags: int = 0

    def __post_init__(self):
        self.data = transitions(self.plant, self.run)
        count, length = self.run.costs.shape
        self.steps = length if count > 1 else 300
        pool = self.run.states[:, 0] if count > 1 else self.run.states[0, :: length // TRIALS]
        self.starts = pool[np.arange(TRIALS) % len(pool)]
        sensors = f"sensor {np.max(self.plant.sensor):g}, quantum {self.plant.quantum:g}"
        self.about += f", {len(self.plant.weights)} states, {count} x {length} rows, {sensors}"

    def costs(self, controller):
        return run_episodes(self.plant, controller, self.starts, self.steps, seed=999).costs.sum(1)


def logged_case(about, plant, controller, optimum, rng, long_run, lags=0):
    rows, length = int(2000 * 15 ** rng.random()), int(rng.choice([50, 100]))
    count, steps = (1, rows) if long_run else (rows // length, length)
    run = run_episodes(plant, controller, plant.starts(count, rng), steps, seed=rng.integers(10**6, 10**9))
    return Case(about, plant, controller, optimum, run, lags)


def random_case(seed):
    rng = np.random.default_rng([1, seed])
    plant, keep = linear_plant(rng, 2 + seed % 5, rng.choice([1, 1, 2])), rng.choice([0, 0.8])
    about = f"{plant.inputs} random inputs, kept with chance {keep:g}"
    return logged_case(
        about, plant, at_random(plant, keep), optimum_by_riccati(plant), rng, long_run=rng.random() < 0.4
    )


def detuned_case(seed):
    rng = np.random.default_rng([2, seed])
    plant = linear_plant(rng, 2 + seed % 5, rng.choice([1, 1, 2]))
    share, dither = rng.uniform(0.05, 0.2), rng.choice([0.03, 0.1, 0.2])
    controller = feedback(share * true_gain(plant), dither)
    about = f"{plant.inputs} inputs, {share:.2f} of the LQR gain, dither {dither:g}"
    return logged_case(about, plant, controller, optimum_by_riccati(plant), rng, long_run=rng.random() < 0.4)


def well_tuned_case(seed):
    rng = np.random.default_rng([3, seed])
    unstable = rng.random() < 0.5
    plant = linear_plant(rng, 2 + seed % 5, rng.choice([1, 1, 2]), unstable)
    caution, dither = 3 ** rng.uniform(-1, 1), rng.choice([0, 0, 0.02])
    controller = feedback(true_gain(plant, caution), dither)
    about = f"{'unstable' if unstable else 'stable'}, {plant.inputs} inputs, LQR, dither {dither:g}"
    return logged_case(about, plant, controller, optimum_by_riccati(plant), rng, long_run=rng.random() < 0.4)


def set_point_case(seed):
    rng = np.random.default_rng([4, seed])
    delay = int(rng.integers(1, 4)) if seed % 2 else 0
    plant, gain, lag = lag_plant(rng, int(rng.integers(1, 4)), delay)
    controller = proportional_integral(rng.uniform(0.4, 1.2) / gain, lag * rng.uniform(0.7, 1.3))
    return logged_case(
        f"PI, dead time {delay}", plant, controller, optimum_by_riccati(plant), rng, long_run=True, lags=delay
    )


def load_case(seed):
    rng = np.random.default_rng([9, seed])
    fast, slow, gain = 1 / rng.uniform(3, 8), 1 / rng.uniform(10, 30), rng.uniform(1.5, 2.5)
    stays, is_logged = 1 - 1 / rng.uniform(200, 600), seed % 2 == 1
    a = np.array([[1 - fast, 0, fast * gain], [slow, 1 - slow, 0], [0, 0, stays]])
    plant = Plant(
        move=lambda z, u: z @ a.T + u * [fast * gain, 0, 0],
        weights=np.diag([0.0, 1, 0][: 2 + is_logged]),
        effort=1e-4,
        noise=np.array([0.005, 0.002, 0.25 * (1 - stays**2) ** 0.5]),
        spread=np.array([0.05, 0.02, 0.05]),
        sensor=rng.choice([0, 0.002]),
        holding=lambda z: -z[:, 2:3],
    ).draw_calibration(rng)
    controller = holding_against_a_load(rng.uniform(1, 3) / gain, 1 / slow)
    about = f"PI, load {'logged' if is_logged else 'not logged'}"
    return logged_case(about, plant, controller, optimum_by_riccati(plant), rng, long_run=True)


def on_off_case(seed):
    rng = np.random.default_rng([5, seed])
    slow, fast, load = 1 / rng.uniform(15, 40), 1 / rng.uniform(3, 10), rng.uniform(-0.4, 0.4)

    def move(z, u):
        return z + np.stack([slow * (z[:, 1] - z[:, 0]), fast * (1.2 * (u[:, 0] + load) - z[:, 1])], 1)

    noise = rng.choice([0.005, 0.015]) * np.ones(2)
    plant = Plant(
        move, np.diag([1.0, 0]), 0.0, noise, np.full(2, 0.2), levels=np.array([-1.0, 1])
    ).draw_sensors(rng)
    band = rng.uniform(0.05, 0.2)
    return logged_case(
        f"hysteresis {band:.2f}", plant, relay(band), optimum_by_grid(plant), rng, long_run=rng.random() < 0.6
    )


def nonlinear_case(seed, stream=6, levels=None):
    rng = np.random.default_rng([stream, seed])
    plant, kind = nonlinear_plant(rng)
    plant.levels = levels
    share, dither = rng.uniform(0.15, 0.35), rng.choice([0.05, 0.15]) if levels is None else 0.4
    controller = feedback(share * true_gain(plant), dither)
    about = f"{kind}, {share:.2f} of the LQR gain, dither {dither:g}"
    return logged_case(about, plant, controller, optimum_by_grid(plant), rng, long_run=rng.random() < 0.3)
