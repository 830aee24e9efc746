"""Families whose plant or best law is nonlinear."""

import numpy as np

import torchrl_fe as fe

from ..marking import require
from ..units import Units
from .marks import mark_policy, mean_error
from .simulator import simulate


def least_time(seed):
    """A mass with unequal push and brake is brought into a small window of position and speed.

    The window is convex, so the best path switches at most once. Its two arcs are in closed form, and the switch is
    searched for.
    Passes if every start arrives, the mean time is within 5% of the least, and `mark_policy` accepts the value.
    """
    rng = np.random.default_rng([3, seed])
    units = Units.draw(rng, 2)
    low, high = -rng.uniform(0.5, 1.5), rng.uniform(0.5, 1.5)
    window = rng.uniform(0.03, 0.12, 2)
    starts = rng.uniform([0.3, -0.6], [1, 0.6], (12, 2)) * rng.choice([-1, 1], (12, 1))

    def flow(z, v):
        return np.stack([z[:, 1], v], 1)

    def arrived(z):
        return (np.abs(z) <= window).all(-1)

    def best_plan(start):
        plans = []
        for first, then in ((low, high), (high, low)):
            switch = np.linspace(0, 4, 8001)[:, None]
            place, speed = start[0] + start[1] * switch + first * switch**2 / 2, start[1] + first * switch
            rest = np.maximum(0, (window[1] * np.linspace(-1, 1, 101) - speed) / then)
            end = np.stack([place + speed * rest + then * rest**2 / 2, speed + then * rest], -1)
            times = np.where(arrived(end * (1 - 1e-9)), switch + rest, np.inf).min(1)
            plans.append((times.min(), switch[times.argmin(), 0], first, then))
        return min(plans)

    exact, switches, firsts, thens = np.array([best_plan(start) for start in starts]).T

    def run(law, ends):
        return simulate(flow, lambda z, v, s: 1, law, starts, 10, 5000, ends=ends)

    planned = run(lambda z, s: np.where(s < switches, firsts, thens), lambda z: arrived(z * 0.8)).costs
    require(0 <= (exact - planned).mean() < 0.04 * exact.mean(), "bang-bang")
    problem = fe.ControlProblem(
        units.dynamics(flow),
        units.interval(low, high) if seed % 2 else units.u([low, 0, high]),
        units.box(-rng.uniform(1.8, 2.6, 2), rng.uniform(1.8, 2.6, 2), "wall"),
        gamma=1,
        running_reward=units.reward(lambda z, v: np.ones(len(z))),
        is_terminal=lambda x: arrived(units.z(x)),
        starts=units.x(starts),
    )
    policy = fe.solve_hjb(problem)
    times, last, _ = run(units.law(policy), arrived)
    excess = times.mean() / exact.mean() - 1
    passed, detail = mark_policy(policy, excess, 0.05, mean_error(units.cost_to_go(policy, starts), exact))
    kind = "interval" if seed % 2 else "list"
    worst = (times / exact).max() - 1
    return passed and arrived(
        last
    ).all(), f"{kind}: {arrived(last).sum()}/12 arrive, worst {worst:+.0%}, {detail}"


def manufactured(seed):
    """A nonlinear plant in 2-D or 3-D, with the running cost that makes a chosen wavy function its value.

    Every face is an exit that pays that function, so it is exact on the whole box.
    Passes if the mean errors of the value and of the closed-loop cost are within 2% of the function's range.
    """
    rng = np.random.default_rng([5, seed])
    d = 3 if seed % 3 == 2 else 2
    units = Units.draw(rng, d)
    a, bend, b = 0.7 * rng.normal(size=(d, d)), rng.normal(size=(d, d)), rng.normal(size=d)
    waves, phases = 1.5 * rng.normal(size=(d, 2)), rng.uniform(0, 6, 2)
    r, rate = 10 ** rng.uniform(-0.5, 0.5), rng.uniform(0.3, 1.5)
    low, high = -rng.uniform(0.8, 1.3, d), rng.uniform(0.8, 1.3, d)

    def value(z):
        return (z**2).sum(1) + 0.3 * np.sin(z @ waves + phases).sum(1)

    def gradient(z):
        return 2 * z + 0.3 * np.cos(z @ waves + phases) @ waves.T

    def authority(z):
        return (1 + 0.4 * np.sin(2 * z[:, :1])) * b

    def flow(z, v):
        return z @ a.T + 0.5 * np.sin(2 * z @ bend) + v[:, None] * authority(z)

    def best(z, s=None):
        return -(gradient(z) * authority(z)).sum(1) / (2 * r)

    def cost(z, v, s=None):
        return rate * value(z) - (gradient(z) * flow(z, 0 * v)).sum(1) + r * best(z) ** 2 + r * v**2

    def is_outside(z):
        return ((z < low) | (z > high)).any(1)

    samples = rng.uniform(low, high, (2000, d))
    starts, size, push = samples[:32], np.ptp(value(samples)), 1.5 * np.abs(best(samples)).max()

    def run(law):
        total, z, times = simulate(flow, cost, law, starts, 8 / rate, 2500, rate, is_outside)
        return total + np.exp(-rate * times) * value(z)

    require(np.abs(run(best) - value(starts)).mean() < 0.002 * size, "manufactured value")
    problem = fe.ControlProblem(
        units.dynamics(flow),
        units.interval(-push, push),
        units.box(low, high, "exit"),
        discount_rate=rate / units.second,
        running_reward=units.reward(cost),
        terminal_reward=lambda x: -value(units.z(x)) * units.worth,
    )
    policy = fe.solve_hjb(problem)
    excess = (run(units.law(policy)) - value(starts)).mean() / size
    value_error = np.abs(units.cost_to_go(policy, samples) - value(samples)).mean() / size
    _, detail = mark_policy(policy, excess, 0.02, value_error)
    return max(excess, value_error) <= 0.02, f"{d}-D: {detail}"


def set_point(seed):
    """A saturating heater holds a 1-D plant whose own decay is exponential in the state, as in a reactor.

    There is no discount. Odd seeds have "limit" faces, which never bind, and even ones walls. In 1-D the best cost is
    the integral, from the set point, of the least cost for each unit of progress.
    Passes if the cost is within 3% of the best, `mark_policy` accepts the value, and the offset is under
    0.2% of the box.
    """
    rng = np.random.default_rng([6, seed])
    units = Units.draw(rng, 1)
    steepness, decay, r = rng.uniform(2, 7), rng.uniform(0.1, 0.4), 10 ** rng.uniform(-1.5, 0)
    least, most = -rng.uniform(0.3, 1), rng.uniform(0.3, 1)
    low, high = -rng.uniform(0.8, 1.2), rng.uniform(0.8, 1.2)
    starts = np.array([[0.9 * low], [0.5 * low], [0.2 * low], [0.2 * high], [0.5 * high]])

    def flow(z, v):
        return v[:, None] - decay * np.expm1(steepness * z) / steepness

    def cost(z, v, s=None):
        return z[:, 0] ** 2 + r * v**2

    def best(z, s=None):
        drift = flow(z, np.zeros(len(z)))[:, 0]
        return np.clip(-drift - np.sign(z[:, 0]) * np.sqrt(drift**2 + z[:, 0] ** 2 / r), least, most)

    def run(law):
        return simulate(flow, cost, law, starts, 20, 4000)

    ways = [start * (np.arange(4000)[:, None] + 0.5) / 4000 for start in starts]
    exact = np.abs(starts[:, 0]) * [(cost(z, best(z)) / np.abs(flow(z, best(z))[:, 0])).mean() for z in ways]
    require(mean_error(run(best).costs, exact) < 0.003, "quadrature")
    faces = "limit" if seed % 2 else "wall"
    problem = fe.ControlProblem(
        units.dynamics(flow),
        units.interval(least, most),
        units.box([low], [high], faces),
        gamma=1,
        running_reward=units.reward(cost),
        starts=units.x(starts),
    )
    policy = fe.solve_hjb(problem)
    total, last, _ = run(units.law(policy))
    offset = np.abs(last).max() / (high - low)
    value_error = mean_error(units.cost_to_go(policy, starts), exact)
    passed, detail = mark_policy(policy, total.mean() / exact.mean() - 1, 0.03, value_error)
    return passed and offset < 0.002, f"{faces}: offset {offset:.2%}, {detail}"


def invariance(seed):
    """One weak pendulum is swung up twice: as drawn, and in other units, with swapped or mirrored axes and action,
    and a constant added to the reward.

    Both get 64 cells.
    Passes if the closed-loop costs differ on average by at most 2% of their size, and the values by 3%.
    """
    rng = np.random.default_rng([8, seed])
    torque, drag, r, rate = rng.uniform([0.3, 0.02, 0.05, 0.05], [0.9, 0.2, 0.5, 0.3])
    low, high = np.array([-np.pi, -rng.uniform(3.5, 4.5)]), np.array([np.pi, rng.uniform(3.5, 4.5)])
    starts = rng.uniform([-3, -1.5], [3, 1.5], (48, 2))

    def flow(z, v):
        return np.stack([z[:, 1], np.sin(z[:, 0]) + v - drag * z[:, 1]], 1)

    def cost(z, v, s=None):
        return 1 - np.cos(z[:, 0]) + 0.1 * z[:, 1] ** 2 + r * v**2

    def outcome(units, order, shift):
        """The closed-loop costs and the values of the starts. `order` is its own inverse."""
        problem = fe.ControlProblem(
            units.dynamics(lambda z, v: flow(z[:, order], v)[:, order]),
            units.interval(-torque, torque) if seed % 2 else units.u(np.linspace(-torque, torque, 5)),
            units.box(low[order], high[order], [("periodic", "wall")[axis] for axis in order]),
            discount_rate=rate / units.second,
            running_reward=units.reward(lambda z, v: cost(z[:, order], v) + shift),
        )
        policy = fe.solve_hjb(problem, cells=64)
        law = units.law(policy)
        total = simulate(flow, cost, lambda z, s: law(z[:, order], s), starts, 30, 1500, rate).costs
        return total, units.cost_to_go(policy, starts[:, order]) - shift / rate

    plain = outcome(Units(np.ones(2), np.zeros(2), 1.0, 0.0, 1.0, 1.0), [0, 1], 0.0)
    units, signs = Units.draw(rng, 2), rng.choice([-1, 1], 3)
    units.scale, units.gain = units.scale * signs[:2], units.gain * signs[2]
    order, shift = rng.permutation(2).tolist(), rng.choice([-1, 1]) * 10 ** rng.uniform(-1, 4)
    costs, values = map(mean_error, outcome(units, order, shift), plain)
    detail = f"order {order}, signs {signs.tolist()}, shift {shift:.3g}: costs differ {costs:.2%}, values {values:.2%}"
    return costs <= 0.02 and values <= 0.03, detail
