"""Families whose oracle is Riccati's equation."""

from dataclasses import dataclass

import numpy as np
import scipy.integrate
import scipy.linalg

import torchrl_fe as fe

from ..marking import require
from ..numerics import quadratic
from ..units import Units
from .marks import mark_policy, mean_error
from .simulator import simulate


@dataclass
class LinearPlant:
    """dz/ds = a z + b v, at the cost z'qz + r v^2, with the Riccati solution p and the law v = -k z."""

    a: np.ndarray
    b: np.ndarray
    q: np.ndarray
    r: float
    p: np.ndarray
    k: np.ndarray

    @classmethod
    def draw(cls, rng, d, rate=0.0):
        """A plant that is stable or not, but well controllable, and with closed-loop poles within a decade.

        To stand still costs more than to regulate, or else leaning on a wall would beat Riccati's law.
        """
        while True:
            a, b, root = rng.normal(size=(d, d)), rng.normal(size=d), rng.normal(size=(d, d))
            q, r = root @ root.T / d + 0.3 * np.eye(d), 10 ** rng.uniform(-1, 0.5)
            p = scipy.linalg.solve_continuous_are(a - rate / 2 * np.eye(d), b[:, None], q, r)
            plant = cls(a, b, q, r, p, b @ p / r)
            poles = np.linalg.eigvals(plant.closed)
            is_tame = np.linalg.cond(p) < 30 and poles.real.max() < -0.5 and np.abs(poles).max() < 5
            if is_tame and np.linalg.eigvalsh(q - rate * p).min() > 0:
                return plant

    @property
    def closed(self):
        return self.a - np.outer(self.b, self.k)

    def flow(self, z, v):
        return z @ self.a.T + v[:, None] * self.b

    def cost(self, z, v, s=None):
        return quadratic(z, self.q) + self.r * v**2


def lqr(seed):
    """A regulator in 1 to 4 dimensions, against Riccati's equation. Half have no discount.

    The set point is off the middle of the box, and no optimal path meets a wall or saturates.
    Passes if the cost is within 3% of the best in 1-D and 2-D, or 10% beyond, and `mark_policy` accepts the value.
    """
    rng = np.random.default_rng([1, seed])
    d = 1 + seed % 4
    rate = rng.choice([0.0, rng.uniform(0.02, 0.3)])
    plant, units = LinearPlant.draw(rng, d, rate), Units.draw(rng, d)
    starts = rng.normal(size=(16, d))
    starts /= np.sqrt(quadratic(starts, plant.p))[:, None]
    paths = np.concatenate([starts @ scipy.linalg.expm(plant.closed.T * s) for s in np.linspace(0, 8, 80)])
    reach, push = np.abs(paths).max(0), np.abs(paths @ plant.k).max()
    exact = quadratic(starts, plant.p)

    def run(law):
        return simulate(plant.flow, plant.cost, law, starts, 15, 3000, rate).costs

    require(mean_error(run(lambda z, s: -z @ plant.k), exact) < 0.003, "Riccati")
    problem = fe.ControlProblem(
        units.dynamics(plant.flow),
        units.interval(-push * rng.uniform(1.5, 4), push * rng.uniform(1.5, 4)),
        units.box(-reach * rng.uniform(1.4, 2.2, d), reach * rng.uniform(1.4, 2.2, d), "wall"),
        discount_rate=rate / units.second,
        running_reward=units.reward(plant.cost),
        starts=units.x(starts),
    )
    policy = fe.solve_hjb(problem)
    excess = run(units.law(policy)).mean() / exact.mean() - 1
    value_error = mean_error(units.cost_to_go(policy, starts), exact)
    passed, detail = mark_policy(policy, excess, 0.03 if d <= 2 else 0.10, value_error)
    return passed, f"{d}-D, rate {rate:.2f}: {detail}"


def lqg(seed):
    """A discounted regulator in 2-D or 1-D, under correlated noise from one to three sources.

    The best cost is z'pz + trace(noise' p noise) / rate. The policy and Riccati's law meet the same noise, so their
    difference needs few paths. Walls are at least 4.5 standard deviations away.
    Passes if the cost is within 3% of the best, and `mark_policy` accepts the value.
    """
    rng = np.random.default_rng([2, seed])
    d = 1 if seed % 3 == 2 else 2
    rate = rng.uniform(0.2, 0.6)
    plant, units = LinearPlant.draw(rng, d, rate), Units.draw(rng, d)
    noise = rng.normal(size=(d, rng.integers(1, 4)))
    spread = scipy.linalg.solve_continuous_lyapunov(plant.closed, -noise @ noise.T)
    reach, push = np.sqrt(spread.diagonal()), np.sqrt(plant.k @ spread @ plant.k)
    starts = rng.multivariate_normal(np.zeros(d), spread, 8)
    starts /= np.maximum(1, np.abs(starts / reach).max(1, keepdims=True) / 1.5)
    low, high = -reach * rng.uniform(4.5, 6, d), reach * rng.uniform(4.5, 6, d)
    exact = quadratic(starts, plant.p) + np.trace(noise.T @ plant.p @ noise) / rate

    def best(z, s):
        return -z @ plant.k

    def run(law, repeats, h=0.01):
        z, total, draws = np.tile(starts, (repeats, 1)), 0.0, np.random.default_rng(seed)
        for s in np.arange(0, 6 / rate, h):
            v = law(z, s)
            total += h * np.exp(-rate * (s + h / 2)) * plant.cost(z, v).mean()
            kicks = draws.normal(size=(len(z), noise.shape[1])) @ noise.T * h**0.5
            z = np.clip(z + h * plant.flow(z, v) + kicks, low, high)
        return total

    require(abs(run(best, 250) / exact.mean() - 1) < 0.05, "LQG")
    sigma = units.scale[:, None] * noise / units.second**0.5
    problem = fe.ControlProblem(
        units.dynamics(plant.flow),
        units.interval(-push * rng.uniform(5, 8), push * rng.uniform(5, 8)),
        units.box(low, high, "wall"),
        discount_rate=rate / units.second,
        running_reward=units.reward(plant.cost),
        noise=lambda x, u: np.tile(sigma, (len(x), 1, 1)),
        starts=units.x(starts),
    )
    policy = fe.solve_hjb(problem)
    excess = run(units.law(policy), 60) / run(best, 60) - 1
    passed, detail = mark_policy(policy, excess, 0.03, mean_error(units.cost_to_go(policy, starts), exact))
    return passed, f"{d}-D, {noise.shape[1]} sources: {detail}"


def tracking(seed):
    """A linear plant in 1-D or 2-D follows a sinusoid over a finite horizon, with a final cost.

    The oracle is Riccati's differential equation for the plant together with the oscillator. The faces are limits
    that no best path meets, since leaning on a wall can beat that oracle.
    Passes if the cost is within 3% of the best, and `mark_policy` accepts the value.
    """
    rng = np.random.default_rng([4, seed])
    d = 1 + seed % 2
    plant, units = LinearPlant.draw(rng, d), Units.draw(rng, d)
    horizon, frequency, final = rng.uniform(2, 6), rng.uniform(0.5, 3), rng.uniform(0, 2)
    shape = 0.7 * rng.normal(size=(d, 2))
    starts = rng.uniform(-1, 1, (8, d))

    def wave(s):
        return np.stack([np.sin(frequency * s), np.cos(frequency * s)], -1)

    def cost(z, v, s):
        return plant.cost(z - wave(s) @ shape.T, v)

    a = scipy.linalg.block_diag(plant.a, [[0, frequency], [-frequency, 0]])
    b, error = np.append(plant.b, [0, 0]), np.hstack([np.eye(d), -shape])

    def slope(s, flat):
        p = flat.reshape(a.shape)
        return -(a.T @ p + p @ a - np.outer(p @ b, p @ b) / plant.r + error.T @ plant.q @ error).ravel()

    last = np.diag([final] * d + [0.0, 0.0]).ravel()
    riccati = scipy.integrate.solve_ivp(
        slope, (horizon, 0), last, dense_output=True, rtol=1e-9, atol=1e-11
    ).sol
    seen = []

    def joined(z, s):
        return np.hstack([z, np.tile(wave(s), (len(z), 1))])

    def best(z, s):
        v = -joined(z, s) @ riccati(s).reshape(a.shape) @ b / plant.r
        seen.append(np.abs(np.column_stack([z, v])).max(0))
        return v

    def run(law):
        total, z, _ = simulate(plant.flow, cost, law, starts, horizon, 1000)
        return total + final * (z**2).sum(1)

    exact = quadratic(joined(starts, 0.0), riccati(0).reshape(a.shape))
    require(mean_error(run(best), exact) < 0.003, "Riccati in time")
    *reach, push = np.max(seen, 0)
    problem = fe.ControlProblem(
        units.dynamics(plant.flow),
        units.interval(-push * rng.uniform(1.5, 3), push * rng.uniform(1.5, 3)),
        units.box(-rng.uniform(1.4, 2, d) * reach, rng.uniform(1.4, 2, d) * reach, "limit"),
        gamma=1,
        running_reward=lambda x, u, t: (
            -cost(units.z(x), units.v(u), t.numpy() / units.second) * units.worth / units.second
        ),
        starts=units.x(starts),
    )
    policy = fe.solve_hjb(
        problem,
        horizon=horizon * units.second,
        final_reward=lambda x: -final * (units.z(x) ** 2).sum(1) * units.worth,
    )
    excess = run(units.law(policy)).mean() / exact.mean() - 1
    passed, detail = mark_policy(policy, excess, 0.03, mean_error(units.cost_to_go(policy, starts), exact))
    return passed, f"{d}-D: {detail}"
