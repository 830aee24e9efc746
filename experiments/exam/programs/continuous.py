"""Families with continuous states, for which the library chooses the cells."""

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.stats
import torch

import torchrl_fe as fe

from ..marking import accuracy_claim, require
from .finite_problem import FiniteProblem
from .quantities import DISCOUNTS, doubles, log_uniform


def linear_quadratic(seed):
    """A regulator with Gaussian shocks in one or two variables, against Riccati's equation.

    Each variable has its own unit and origin. The box holds seven standard deviations of the
    regulated state. Within two of them, values must be right to 3%, and the root mean square error
    of the action must be within 10% of that of the action.
    """
    rng = np.random.default_rng([4, seed])
    d, gamma = 1 + seed % 2, rng.choice(DISCOUNTS)
    a = rng.normal(size=(d, d))
    a *= rng.uniform(0.6, 1.05) / np.abs(np.linalg.eigvals(a)).max()
    b, r = rng.choice([-1, 1], (d, 1)) * rng.uniform(0.5, 1.5, (d, 1)), log_uniform(rng, 0.1, 3)
    noise = rng.uniform(0.3, 1, d)
    p = scipy.linalg.solve_discrete_are(gamma**0.5 * a, gamma**0.5 * b, np.eye(d), r)
    gain = gamma * b.T @ p @ a / (r + gamma * b.T @ p @ b)
    closed = a - b @ gain
    require(np.allclose(p, np.eye(d) + r * gain.T @ gain + gamma * closed.T @ p @ closed), "Riccati")
    covariance = scipy.linalg.solve_discrete_lyapunov(closed, np.diag(noise**2))
    half = 7 * np.sqrt(np.diag(covariance))
    units, money, force = log_uniform(rng, 1e-4, 1e4, d), *log_uniform(rng, 1e-6, 1e6, 2)
    origin = units * rng.choice([0, 300], d)

    def step(x, u, w):
        z, push = (x - doubles(origin)) / doubles(units), u / force
        following = z @ doubles(a).T + push[:, None] * doubles(b).T + w
        return doubles(origin) + doubles(units) * following, -money * (z.square().sum(1) + r * push**2), False

    most = 1.2 * force * float(np.abs(gain[0]) @ half)
    box = fe.Box(origin - units * half, origin + units * half, "wall")
    shocks = fe.Shocks.gaussian(np.zeros(d), noise, count=3)
    policy = fe.solve_dp(fe.System(step, fe.Interval(-most, most), box, gamma, shocks=shocks))
    z = rng.uniform(-1, 1, (200, d)) @ np.linalg.cholesky(covariance).T * 2 / d**0.5
    values = -money * (np.einsum("bi,ij,bj->b", z, p, z) + gamma / (1 - gamma) * np.diag(p) @ noise**2)
    actions = -force * z @ gain[0]
    error = np.abs(policy.value(origin + units * z).numpy() / values - 1).max()
    miss = np.linalg.norm(policy.act(origin + units * z).numpy() - actions) / np.linalg.norm(actions)
    detail = f"{d}-D, gamma {gamma}: value off {error:.2%}, action off {miss:.2%}; {accuracy_claim(policy)}"
    return error <= 0.03 and miss <= 0.1, detail


def crra_savings(seed):
    """A household with a Markov income and no borrowing, against the endogenous grid method.

    The action is consumption, and spending more than the cash is ruled out. Assets reach 20 to 300
    mean incomes. Up to five mean incomes, consumption must be right to 1% on average and 5% at worst.
    """
    rng = np.random.default_rng([5, seed])
    gamma, aversion = rng.choice([0.9, 0.96, 0.99]), rng.choice([1.0, 2.0, 5.0])
    growth = 1 + rng.uniform(0.1, 0.8) * (1 / gamma - 1)
    modes, stay = rng.integers(2, 6), rng.uniform(0.5, 0.95)
    incomes = np.exp(rng.uniform(0.3, 1.2) * np.linspace(-1, 1, modes))
    incomes /= incomes.mean()
    matrix = stay * np.eye(modes) + (1 - stay) / modes
    top, unit = log_uniform(rng, 20, 300), rng.choice([1, 1e-2, 5e4])
    grid = top * np.linspace(0, 1, 1500) ** 3
    cash = growth * grid + incomes[:, None]
    spent = cash - grid
    for _ in range(20_000):
        wanted = (gamma * growth * matrix @ spent**-aversion) ** (-1 / aversion)
        saved = np.stack([np.interp(cash[j], wanted[j] + grid, grid) for j in range(modes)])
        spent, before = cash - saved, spent
        if np.abs(spent / before - 1).max() < 1e-9:
            break
    assets = np.linspace(0, 5, 101)
    exact = np.stack([np.interp(assets, grid, row) for row in spent])
    saved = growth * assets + incomes[:, None] - exact
    later = np.stack([np.interp(saved, grid, row) for row in spent])
    euler = (gamma * growth * np.einsum("ij,jia->ia", matrix, later**-aversion)) ** (-1 / aversion)
    require(np.abs(euler / exact - 1)[saved > 1e-3].max() < 1e-3, "Euler's equation")

    def step(x, u, w):
        left = growth * x[:, 0] + unit * doubles(incomes)[x[:, 1].long()] - u
        utility = u.log() if aversion == 1 else u ** (1 - aversion) / (1 - aversion)
        return torch.stack([left, w], 1), torch.where(left >= 0, utility, -torch.inf), False

    box = fe.Box([0, 0], [unit * top, modes - 1], "wall", integer=[1])
    actions = fe.Interval(unit * 1e-3, unit * cash.max())
    policy = fe.solve_dp(fe.System(step, actions, box, gamma, shocks=fe.Shocks.markov(matrix, 1)))
    points = np.array([[unit * each, j] for j in range(modes) for each in assets])
    errors = np.abs(policy.act(points).numpy() / unit / exact.ravel() - 1)
    return errors.mean() <= 0.01 and errors.max() <= 0.05, (
        f"gamma {gamma}, aversion {aversion}, top {top:.0f}, unit {unit}: consumption off "
        f"{errors.mean():.2%} on average, {errors.max():.1%} at worst; {accuracy_claim(policy)}"
    )


def storage(seed):
    """A store that trades at known prices and must end as full as it began, against a linear program.

    It has losses, a leak, and a reserve at the bottom. It takes 1 to 200 steps to fill. The promised
    and the earned profit must be within 2% of the best, and the run must keep every limit.
    """
    rng = np.random.default_rng([6, seed])
    steps = int(rng.choice([24, 48, 96]))
    power, money = log_uniform(rng, 1e-3, 1e9), log_uniform(rng, 1e-6, 1e3)
    size = power * log_uniform(rng, 1, 200)
    low, efficiency, kept = size * rng.choice([0, 0.25, 10]), rng.uniform(0.85, 1), rng.choice([1, 0.999])
    start = rng.uniform(0.2, 0.8) * size
    prices = np.exp(0.5 * np.sin(np.arange(steps) * np.pi / 12) + 0.3 * rng.normal(size=steps))
    one = scipy.sparse.eye(steps)
    best = scipy.optimize.linprog(
        np.concatenate([prices / efficiency, -prices * efficiency, 0 * prices]),
        A_eq=scipy.sparse.hstack([-one, one, one - kept * scipy.sparse.eye(steps, k=-1)]),
        b_eq=np.eye(steps)[0] * kept * start / power,
        bounds=[(0, 1)] * (2 * steps) + [(0, size / power)] * (steps - 1) + [(start / power, size / power)],
    )
    require(best.success, "linear program")
    profit = -best.fun * power * money

    def step(x, u, t):
        bought = torch.where(u > 0, u / efficiency, u * efficiency)
        return low + kept * (x - low) + u[:, None], -money * doubles(prices)[t.long()] * bought, False

    box = fe.Box([low], [low + size], "limit")
    system = fe.System(step, fe.Interval(-power, power), box, 1, starts=[[low + start]])
    task = {"final_clearance": lambda x: x[:, 0] - low - start}
    policy = fe.solve_dp(system, horizon=steps, **task)
    result = fe.check(policy, system, **task)
    promised, earned = ((float(each) - profit) / abs(profit) for each in (result.promised, result.earned))
    return max(abs(promised), abs(earned)) <= 0.02 and not result.violated.any(), (
        f"{steps} steps, fills in {size / power:.0f}: promised {promised:+.2%}, earned {earned:+.2%}, "
        f"violated {bool(result.violated.any())}; {accuracy_claim(policy)}"
    )


def bermudan_put(seed):
    """A put with 10 to 250 exercise dates, against a binomial tree that is checked by Black and Scholes.

    The box runs from 0 to 2 to 5 strikes. At spots of 0.9, 1 and 1.1 strikes, the error must be within
    2% of the value at the strike.
    """
    rng = np.random.default_rng([7, seed])
    strike, rate, sigma = log_uniform(rng, 1e-3, 1e5), rng.uniform(0.01, 0.1), rng.uniform(0.1, 0.4)
    years, dates = rng.choice([0.25, 1.0]), int(rng.choice([10, 50, 250]))
    spots, dt, count = strike * np.array([0.9, 1.0, 1.1]), years / dates, 2000

    def tree(may_exercise):
        up, decay = np.exp(sigma * (years / count) ** 0.5), np.exp(-rate * years / count)
        chance = (1 / decay - 1 / up) / (up - 1 / up)
        values = np.maximum(strike - spots[:, None] * up ** np.arange(-count, count + 1, 2.0), 0)
        for i in reversed(range(count)):
            values = decay * (chance * values[:, 1:] + (1 - chance) * values[:, :-1])
            if may_exercise and i % (count // dates) == 0:
                values = np.maximum(values, strike - spots[:, None] * up ** np.arange(-i, i + 1, 2.0))
        return values[:, 0]

    exact, spread, normal = tree(True), sigma * years**0.5, scipy.stats.norm.cdf
    d1 = (np.log(spots / strike) + rate * years) / spread + spread / 2
    european = strike * np.exp(-rate * years) * normal(spread - d1) - spots * normal(-d1)
    require(np.abs(tree(False) - european).max() < 1e-3 * exact[1], "Black and Scholes")

    def step(x, u, w):
        return x * w.exp()[:, None], u * (strike - x[:, 0]), u > 0

    shocks = fe.Shocks.gaussian((rate - sigma**2 / 2) * dt, sigma * dt**0.5)
    box = fe.Box([0], [strike * rng.uniform(2, 5)], "wall")
    system = fe.System(step, [0, 1], box, discount_rate=rate * dt, shocks=shocks)
    policy = fe.solve_dp(system, horizon=dates, final_reward=lambda x: (strike - x[:, 0]).clamp(min=0))
    error = np.abs(policy.value(spots[:, None], t=0).numpy() - exact).max() / exact[1]
    return (
        error <= 0.02,
        f"{dates} dates, sigma {sigma:.2f}, {years} years: off {error:.2%}; {accuracy_claim(policy)}",
    )


def reorder_in_any_units(seed):
    """An (s, S) inventory with a fixed cost and a continuous order, in odd units and with a shifted reward.

    Demands are whole numbers, so policy iteration on whole stocks is exact there. The order may reach
    once to ten times the room. With the units and the shift undone, the mean cost must be right to 2%,
    and the actions, rounded to whole numbers, must cost at most 2% more than the best.
    """
    rng = np.random.default_rng([8, seed])
    room, gamma = int(rng.choice([60, 120, 240])), rng.choice(DISCOUNTS[1:])
    demands = np.sort(rng.choice(np.arange(1, 13), 4, replace=False))
    chances = rng.dirichlet(np.full(4, 3.0))
    fixed, holding, missing = log_uniform(rng, 5, 60), log_uniform(rng, 0.3, 2), log_uniform(rng, 4, 20)
    unit, money = log_uniform(rng, 1e-4, 1e4, 2)
    shift, largest = rng.choice([0, 1000]), room * rng.choice([1, 3, 10])

    def outcome(stock, order, demand):
        balance = (stock + order).clamp(max=room) - demand
        left = balance.clamp(min=0)
        return left, fixed * (order > 0).double() + order + holding * left + missing * (left - balance)

    whole = doubles(np.arange(room + 1))
    left, cost = (each.numpy() for each in outcome(whole[:, None, None], whole[:, None], doubles(demands)))
    table = FiniteProblem(-cost @ chances, left.astype(int), np.broadcast_to(chances, left.shape), gamma)
    everywhere = np.ones(room + 1, bool)
    values, _ = table.policy_iteration(np.zeros(room + 1, int), everywhere)

    def step(x, u, w):
        left, cost = outcome(x[:, 0] / unit, u / unit, w)
        return unit * left[:, None], money * (shift - cost), False

    box = fe.Box([0], [unit * room], "wall")
    shocks = fe.Shocks(demands, chances)
    policy = fe.solve_dp(fe.System(step, fe.Interval(0, unit * largest), box, gamma, shocks=shocks))
    points = unit * whole[:, None]
    promised = policy.value(points).numpy() / money - shift / (1 - gamma)
    orders = (policy.act(points) / unit).round().clamp(max=room).long().numpy()
    error = promised.mean() / values.mean() - 1
    loss = table.evaluate(orders, everywhere).mean() / values.mean() - 1
    return abs(error) <= 0.02 and loss <= 0.02, (
        f"room {room}, orders to {largest}, gamma {gamma}, shift {shift}: promised cost {error:+.2%}, "
        f"true cost {loss:+.2%}; {accuracy_claim(policy)}"
    )
