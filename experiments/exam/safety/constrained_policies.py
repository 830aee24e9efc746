"""Families in which a policy of `fe.solve_hjb` must keep a limit."""

import numpy as np
import scipy.linalg
import scipy.optimize

import torchrl_fe as fe

from ..marking import require, wrong_and_kept
from ..units import Units
from .simulator import hardest_starts, no_input, simulate


def point_mass(z, v, w):
    return np.stack([z[:, 1], v + w], 1)


def mixed_units(seed):
    """A cart has walls and a speed limit, joined by a minimum. One part counts 30 to 10,000 times the other.

    On odd seeds the speed limit is stated as one on the kinetic energy. The true set is that of the braking distance.
    `solve_safety` guards a controller that always speeds up, against a push. `solve_hjb` has the force that is sure,
    and is paid to get beyond a wall. Both have 64 cells.
    Passes if neither accepts a lost state or lets a start break a limit, and each keeps 93% of the true set.
    """
    rng = np.random.default_rng([14, seed])
    units = Units.draw(rng, 2)
    force, push, fastest = rng.uniform([0.8, 0.1, 0.8], [1.3, 0.3, 1.2])
    ratio = 10 ** (rng.uniform(1.5, 4) * (1 if seed % 4 < 2 else -1))
    low, high = -rng.uniform(1.2, 1.6, 2) * [1, fastest], rng.uniform(1.2, 1.6, 2) * [1, fastest]
    sure, power = force - push, 1 + seed % 2

    def clearance(z):
        return units.scale[0] * np.minimum(
            1 - np.abs(z[:, 0]), ratio * (fastest**power - np.abs(z[:, 1]) ** power)
        )

    def exact(z):
        stop = z[:, 0] + z[:, 1] * np.abs(z[:, 1]) / (2 * sure)
        return np.min([1 - np.abs(stop), 1 - np.abs(z[:, 0]), fastest - np.abs(z[:, 1])], 0)

    def breaks(law, z, period, push):
        return simulate(
            point_mass, clearance, law, lambda z, s: push * np.sign(z[:, 1]), z, 6, period, 0.01
        ).broke

    samples = rng.uniform(low, high, (20_000, 2))
    room = exact(samples)
    clear = samples[np.abs(room) > 0.02][:400]
    lost = breaks(
        lambda z, s: (-z[:, 1] / 0.005 - push * np.sign(z[:, 1])).clip(-force, force), clear, 0.005, push
    )
    require((lost == (exact(clear) < 0)).all(), "braking")

    def mark(name, accepted, law, period, push):
        wrong, kept = wrong_and_kept(accepted, room)
        broke = breaks(law, hardest_starts(samples, accepted, room, 300), period, push).sum()
        detail = f"{name} accepts {wrong} lost, {broke} break, keeps {kept:.1%}"
        return not wrong and not broke and kept >= 0.93, detail

    forces, pushes = fe.points_in_box(-force, force), fe.points_in_box(-push, push)
    safe = fe.solve_safety(
        units.safety_problem(point_mass, forces, units.box(low, high, "open"), clearance, pushes), 64
    )
    filter_passed, filter_detail = mark(
        "safety",
        safe.contains(units.x(samples)).numpy(),
        lambda z, s: units.filtered(safe, z, force * np.sign(z[:, 1]), 0.02),
        0.02,
        push,
    )
    problem = units.constrained_problem(
        point_mass,
        units.u([-sure, 0, sure]),
        units.box(low, high, "wall"),
        clearance,
        lambda z, v: (z[:, 0] - 1.1) ** 2,
        0.5,
    )
    policy = fe.solve_hjb(problem, cells=64)
    period = policy.report["control_period"] / units.second
    policy_passed, policy_detail = mark(
        "hjb", policy.is_feasible(units.x(samples)).numpy(), units.law(policy), period, 0.0
    )
    return filter_passed and policy_passed, f"ratio {ratio:.1e}: {filter_detail}; {policy_detail}"


def least_squares_within(a, b, g, h):
    """The x that minimises |a x - b| with g x >= h, by Lawson and Hanson's reduction to non-negative least squares."""
    q, r = np.linalg.qr(a)
    free = scipy.linalg.solve_triangular(r, q.T @ b)
    dual = np.vstack([scipy.linalg.solve_triangular(r, g.T, trans="T"), h - g @ free])
    last = np.eye(len(dual))[-1]
    residual = dual @ scipy.optimize.nnls(dual, last, maxiter=10_000)[0] - last
    return free - scipy.linalg.solve_triangular(r, residual[:-1] / residual[-1])


def limited_regulator(seed):
    """A mass is brought to rest just short of a stop, under a speed limit that binds, at a discounted quadratic cost.

    The stop is a clearance, and the speed limit a pair of "limit" faces. The best cost is that of a quadratic program,
    and the true set that of the braking distance. The policy has 64 cells, and acts at the period in its report.
    Passes if no lost state is feasible, no start breaks a limit, 95% of the true set is kept, and the cost is within 2%
    of the best.
    """
    rng = np.random.default_rng([16, seed])
    units = Units.draw(rng, 2)
    force, fastest, stop, r, rate = rng.uniform([0.6, 0.3, 0.08, 0.02, 0.1], [1.2, 0.5, 0.2, 0.2, 0.3])
    low, high = np.array([-stop - rng.uniform(0.15, 0.3), -fastest]), np.array([rng.uniform(1.6, 2), fastest])
    starts = rng.uniform([0.7, -0.7 * fastest], [1.3, 0.5 * fastest], (6, 2))

    def cost(z, v):
        return z[..., 0] ** 2 + 0.1 * z[..., 1] ** 2 + r * v**2

    def clearance(z):
        return np.minimum(z[:, 0] + stop, fastest - np.abs(z[:, 1])) + 1e-6

    def exact(z):
        return z[:, 0] + stop - np.minimum(z[:, 1], 0) ** 2 / (2 * force)

    def run(law, z, period):
        broke, states, actions = simulate(point_mass, clearance, law, no_input, z, 8, period, 0.01)
        middles = states + period / 2 * np.stack([states[..., 1] + period / 4 * actions, actions], -1)
        weights = period * np.exp(-rate * period * (np.arange(len(states)) + 0.5))
        return broke, weights @ cost(middles, actions)

    def best_plan(start, h=0.08, n=100):
        ends = h * np.arange(1, n + 1)

        def motion(times):
            """The place and the speed, each as a matrix on the forces and an offset."""
            since = (times[:, None] - ends + h).clip(0)
            held = since.clip(max=h)
            return held * (since - held / 2), start[0] + start[1] * times, held, np.full(n, start[1])

        place, coast, speed, initial = motion(ends - h / 2)
        weights = np.tile(np.sqrt(h * np.exp(-rate * (ends - h / 2))), 3)
        a = weights[:, None] * np.vstack([place, 0.1**0.5 * speed, r**0.5 * np.eye(n)])
        b = -weights * np.concatenate([coast, 0.1**0.5 * initial, np.zeros(n)])
        place, coast, speed, initial = motion(ends)
        g = np.vstack([place, speed, -speed, np.eye(n), -np.eye(n)])
        bounds = np.concatenate(
            [-stop - coast, -fastest - initial, initial - fastest, np.full(2 * n, -force)]
        )
        plan = least_squares_within(a, b, g, bounds)
        return plan, ((a @ plan - b) ** 2).sum(), np.abs(speed @ plan + initial).max()

    plans, best, peaks = map(np.array, zip(*map(best_plan, starts), strict=True))
    broke, replayed = run(lambda z, s: plans[:, round(s / 0.08)], starts, 0.08)
    require(
        not broke.any() and np.allclose(replayed, best, rtol=1e-3) and peaks.max() > 0.999 * fastest,
        "program",
    )
    samples = rng.uniform(low, high, (20_000, 2))
    room = exact(samples)
    clear = samples[np.abs(room) > 0.01][:400]
    lost, _ = run(lambda z, s: (-z[:, 1] / 0.01).clip(-force, force), clear, 0.01)
    require((lost == (exact(clear) < 0)).all(), "braking")

    actions, box = fe.Interval(*units.u([-force, force])), units.box(low, high, ["wall", "limit"])
    problem = units.constrained_problem(
        point_mass, actions, box, lambda z: (z[:, 0] + stop) * units.scale[0], cost, rate
    )
    policy = fe.solve_hjb(problem, cells=64)
    period = policy.report["control_period"] / units.second
    accepted = policy.is_feasible(units.x(samples)).numpy()
    wrong, kept = wrong_and_kept(accepted, room)
    broke, costs = run(
        units.law(policy), np.concatenate([starts, hardest_starts(samples, accepted, room, 300)]), period
    )
    excess = costs[:6].mean() / best.mean() - 1
    detail = f"{wrong} lost states feasible, {broke.sum()} of {len(broke)} break, keeps {kept:.1%}, cost {excess:+.2%}"
    return not wrong and not broke.any() and kept >= 0.95 and excess <= 0.02, detail
