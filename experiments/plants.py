"""Batched NumPy systems with the faults of real rigs, and the means to log and to score a controller on them.

A controller is called with a batch of readings at every step of the same episodes, so it may keep a state.
`make_controller(plant, rng)` gives a fresh one.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import torchrl_fe as fe


class Plant:
    """`start` sets `self.x`, the true states of a batch. `move` advances them and gives rewards and ends."""

    gamma = 0.99
    steps = 200

    def read(self, rng):
        return self.x.copy()


def play(plant, make_controller, count, rng):
    """The fields of `fe.Transitions`, each `[steps, count, ...]`, and which of those steps took place."""
    plant.start(rng, count)
    controller = make_controller(plant, rng)
    reading = plant.read(rng)
    running = np.ones(count, bool)
    steps = []
    while len(steps) < plant.steps and running.any():
        actions = np.asarray(controller(reading))
        rewards, ends = plant.move(rng, actions)
        arrival = plant.read(rng)
        steps.append((reading, actions, rewards, arrival, running & ends, running))
        reading = arrival
        running = running & ~np.broadcast_to(ends, count)
    return [np.stack(field) for field in zip(*steps, strict=True)]


def log_of(plant, make_controller, size, seed):
    """The first `size` transitions of one episode after another."""
    rng = np.random.default_rng(seed)
    count = max(4, size // plant.steps)
    parts = []
    while sum(map(len, parts)) < size:
        *fields, real = (field.swapaxes(0, 1) for field in play(plant, make_controller, count, rng))
        parts.append(fe.Transitions(*(field[real] for field in fields), episodes=real.nonzero()[0]))
    return fe.Transitions.concat(parts)[:size]


def mean_return(plant, make_controller, seed, count=100):
    _, _, rewards, _, _, real = play(plant, make_controller, count, np.random.default_rng([1, seed]))
    return float(np.where(real, rewards, 0).sum(0).mean())


def following(policy):
    return lambda plant, rng: policy.runner()


def at_random(epsilon=1.0, otherwise=None, keep=0.0):
    """A random action with the chance `epsilon`. Each draw is kept for another step with the chance `keep`."""

    def make(plant, rng):
        own = otherwise and otherwise(plant, rng)
        drawn = rng.choice(plant.actions, len(plant.x))

        def act(reading):
            fresh = rng.random(len(drawn)) >= keep
            drawn[fresh] = rng.choice(plant.actions, fresh.sum())
            return np.where(rng.random(len(drawn)) < epsilon, drawn, own(reading)) if own else drawn.copy()

        return act

    return make


@dataclass
class Pendulum(Plant):
    """Gymnasium's, with three torques. It is read as the cosine, the sine and the speed."""

    noise: tuple = (0.0, 0.0)  # on the angle and the speed
    junk: int = 0  # columns of pure noise
    is_delayed: bool = False  # a torque acts one step late
    shows_speed: bool = True
    oversampling: int = 1
    actions = np.array([-2.0, 0.0, 2.0])

    def __post_init__(self):
        self.steps = 200 * self.oversampling
        self.gamma = 0.99 ** (1 / self.oversampling)

    def start(self, rng, count):
        self.x = rng.uniform(-1, 1, (count, 2)) * [np.pi, 1]
        self.pending = np.zeros(count)

    def move(self, rng, actions):
        torque = self.pending if self.is_delayed else actions
        self.pending = actions
        dt = 0.05 / self.oversampling
        angle, speed = self.x.T
        cost = np.angle(np.exp(1j * angle)) ** 2 + speed**2 / 10 + torque**2 / 1000
        speed = (speed + dt * (15 * np.sin(angle) + 3 * torque)).clip(-8, 8)
        self.x = np.stack([angle + dt * speed, speed], 1)
        return -cost / self.oversampling, False

    def read(self, rng):
        angle, speed = rng.normal(self.x, self.noise).T
        junk = rng.normal(size=(self.junk, len(angle)))
        return np.stack([np.cos(angle), np.sin(angle), *[speed] * self.shows_speed, *junk], 1)


@dataclass
class Heater(Plant):
    """The TCLab's element warms a sensor with a coarse scale. The return is minus the mean error in kelvin."""

    shows_element: bool = False
    actions = np.linspace(0, 100, 5)
    steps = 120

    def start(self, rng, count):
        warmth = rng.uniform(21, 55, count)
        self.x = np.stack(
            [warmth, rng.uniform(30, 55, count), warmth], 1
        )  # the sensor, its goal, the element

    def move(self, rng, actions):
        sensor, goal, element = self.x.T
        for _ in range(10):  # seconds
            lag = element - sensor
            element += actions / 28.6 + (21 - element) / 17.1
            sensor += lag / 140
        return -abs(goal - sensor) / self.steps, False

    def read(self, rng):
        reading = self.x[:, : 2 + self.shows_element].copy()
        reading[:, 0] = 0.3223 * np.rint(rng.normal(reading[:, 0], 0.043) / 0.3223)
        return reading


def pi_controller(plant, rng):
    integral = np.zeros(len(plant.x))

    def act(reading):
        error = reading[:, 1] - reading[:, 0]
        wanted = 30 + 6 * error + 0.4 * integral
        integral[:] += error * (abs(wanted - 50) < 50)
        return wanted.clip(0, 100)

    return act


class Inventory(Plant):
    """A shop with room for 100 and a random demand of mean 20, whose unmet part is lost."""

    actions = 20.0 * np.arange(5)
    gamma = 0.95
    steps = 100

    def start(self, rng, count):
        self.x = 100 * rng.random((count, 1))

    def move(self, rng, actions):
        stocked = (self.x[:, 0] + actions).clip(max=100)
        left = (stocked - rng.gamma(2, 10, len(stocked))).clip(min=0)
        self.x = left[:, None]
        return 5 * (stocked - left) - 0.3 * left - np.where(actions > 0, 30 + 2 * actions, 0), False


def base_stock(plant, rng):
    return lambda reading: 20.0 * (reading[:, 0] < 30)


class HotWater(Plant):
    """A tank that loses 12 degrees to a draw in one step of a hundred. Heat costs 1, and a step below 45 costs 10."""

    actions = np.arange(2)
    steps = 500

    def start(self, rng, count):
        self.x = np.full((count, 1), 58.0)

    def move(self, rng, actions):
        warmth = self.x[:, 0]
        drawn = rng.random(len(warmth)) < 0.01
        self.x = rng.normal(warmth + 0.5 * actions - 0.004 * (warmth - 20) - 12 * drawn, 0.01)[:, None]
        return -actions - 10.0 * (warmth < 45), False


def fickle_thermostat(plant, rng):
    return lambda reading: rng.binomial(
        1, np.select([reading[:, 0] < 50, reading[:, 0] < 70], [0.9, 0.5], 0.2)
    )


class Puddles(Plant):
    """The puddle world of Sutton (1996)."""

    actions = np.arange(4)

    def start(self, rng, count):
        self.x = 0.95 * rng.random((count, 2))

    def move(self, rng, actions):
        heading = np.stack([np.cos(actions * np.pi / 2), np.sin(actions * np.pi / 2)], 1)
        self.x = rng.normal(self.x + 0.05 * heading, 0.01).clip(0, 1)
        axes = [((0.1, 0.75), (0.45, 0.75)), ((0.45, 0.4), (0.45, 0.8))]
        distance = np.min([np.linalg.norm(self.x - self.x.clip(*ends), axis=1) for ends in axes], 0)
        return -1 - 400 * np.maximum(0.1 - distance, 0), self.x.sum(1) >= 1.9


class Ward(Plant):
    """Treatment always helps, but it is given on bad days, which the log does not show."""

    actions = np.arange(2)
    gamma = 0.9
    steps = 50

    def start(self, rng, count):
        self.x = rng.normal(size=(count, 1))
        self.bad_day = rng.random(count) < 0.3

    def move(self, rng, actions):
        health = rng.normal(0.8 * self.x[:, 0] + 0.3 * actions - self.bad_day, 0.1)
        self.x = health[:, None]
        self.bad_day = rng.random(len(health)) < 0.3
        return health, False


def staff(plant, rng):
    return lambda reading: rng.binomial(1, np.where(plant.bad_day, 0.9, 0.1))


class Environment(Plant):
    """Copies of a Gymnasium environment with discrete actions."""

    def __init__(self, name, steps):
        self.name = name
        self.steps = steps

    def make(self):
        import gymnasium

        return gymnasium.make(self.name).unwrapped

    @cached_property
    def copies(self):
        return [self.make()]

    @cached_property
    def actions(self):
        return np.arange(self.copies[0].action_space.n)

    def start(self, rng, count):
        self.copies += [self.make() for _ in range(len(self.copies), count)]
        seeds = rng.integers(2**31, size=count).tolist()
        first = [env.reset(seed=seed)[0] for env, seed in zip(self.copies, seeds, strict=False)]
        self.x = np.array(first, float).reshape(count, -1)
        self.ended = np.zeros(count, bool)

    def move(self, rng, actions):
        rewards = np.zeros(len(self.x))
        for copy in np.flatnonzero(~self.ended):
            self.x[copy], rewards[copy], self.ended[copy], *_ = self.copies[copy].step(int(actions[copy]))
        return rewards, self.ended.copy()


def balancer(plant, rng):
    return lambda reading: (reading @ [0.1, 0.3, 3.0, 0.8] > 0).astype(int)


def landing_heuristic(plant, rng):
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return lambda reading: np.array([heuristic(plant.copies[0], row) for row in reading])


def best_of_the_table(plant, rng):
    """By value iteration on the table that a toy-text environment publishes."""
    table = plant.copies[0].P
    entries = [(x, u, *outcome) for x in table for u in table[x] for outcome in table[x][u]]
    x, u, chance, y, reward, ends = map(np.array, zip(*entries, strict=True))
    q = np.zeros((len(table), len(plant.actions)))
    for _ in range(1500):
        gains = chance * (reward + plant.gamma * q.max(1)[y] * ~ends)
        q = np.bincount(x * q.shape[1] + u, gains).reshape(q.shape)
    return lambda reading: q.argmax(1)[reading[:, 0].astype(int)]
