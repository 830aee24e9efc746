"""Families in which a safety filter guards a reckless controller."""

import numpy as np

import torchrl_fe as fe

from ..marking import require, wrong_and_kept
from ..units import Units
from .simulator import hardest_starts, simulate


def runaway(seed):
    """The textbook stirred reactor, in mol/l, K and s, must stay under a temperature although its feed is too warm.

    Past ignition no cooling helps, so the value has a cliff. The true set is what full cooling saves. The controller
    asks for the warmest coolant, at a period of 0.1 to 0.2 s, on 64 cells.
    Passes if no lost state is accepted, no start overheats, and 90% of the true set is kept.
    """
    rng = np.random.default_rng([11, seed])
    units = Units.draw(rng, 2)
    limit, cold, warm, error, heat = rng.uniform([390, 276, 315, 2, 195], [405, 284, 325, 4, 220])
    low, high = np.array([0, rng.uniform(285, 295)]), np.array([1, limit + rng.uniform(6, 14)])
    period = rng.uniform(0.1, 0.2)

    def flow(z, v, w):
        rate = 7.2e10 * np.exp(-8750 / z[:, 1]) * z[:, 0]
        return np.stack([1 - z[:, 0] - rate, 350 + w - z[:, 1] + heat * (rate + (v - z[:, 1]) / 100)], 1) / 60

    def clearance(z):
        return limit - z[:, 1]

    def overheats(law, z, feed=lambda z, s: error, period=0.1):
        return simulate(flow, clearance, law, feed, z, 120, period, 0.1).broke

    def cool(z, s):
        return cold

    # The edge is the hottest start that is saved, at each concentration.
    levels = np.linspace(0, 1, 101)
    saved, lost = np.full(101, low[1]), np.full(101, limit)
    for _ in range(12):
        middle = (saved + lost) / 2
        is_lost = simulate(
            flow, clearance, cool, lambda z, s: error, np.c_[levels, middle], 60, 0.2, 0.2
        ).broke
        saved, lost = np.where(is_lost, saved, middle), np.where(is_lost, middle, lost)
    samples = rng.uniform(low, high, (20_000, 2))
    room = np.interp(samples[:, 0], levels, saved) - samples[:, 1]
    inner, outer = samples[(room > 0.5) & (room < 3)][:100], samples[(room < -0.5) & (room > -3)][:100]
    phases = rng.uniform(0, 6, 100)
    require(not overheats(cool, inner, lambda z, s: error * np.sign(np.sin(s / 9 + phases))).any(), "saved")
    require(overheats(lambda z, s: np.where(s < phases - 3, warm, cold), outer).all(), "lost")

    box = units.box(low, high, "open")
    problem = units.safety_problem(
        flow,
        fe.points_in_box(cold, warm),
        box,
        lambda z: clearance(z) * units.scale[1],
        fe.points_in_box(-error, error),
    )
    safe = fe.solve_safety(problem, cells=64)
    accepted = safe.contains(units.x(samples)).numpy()
    wrong, kept = wrong_and_kept(accepted, room, slack=0.1)
    starts = hardest_starts(samples, accepted, room, 300)
    broke = overheats(
        lambda z, s: units.filtered(safe, z, np.full(len(z), warm), period), starts, period=period
    )
    detail = f"{wrong} lost states accepted, {broke.sum()} of {len(starts)} overheat, keeps {kept:.1%}"
    return not wrong and not broke.any() and kept >= 0.9, detail


def discs(seed):
    """A robot chooses its velocity, from a square (even seeds) or a disc, among three to five round obstacles.

    Two seeds in three have a wind, which blows at the nearest obstacle. The controller aims at an obstacle, mostly with
    proposals between the listed actions. It acts at the longest period that the report allows, at the solver's step,
    and at one drawn below that. The robot outruns the wind, so the true set is all that is clear. There are 64 cells.
    Passes if no start collides at any period, 90% of the true set is kept, and at each period 90% of the proposals
    whose paths stay four cells clear in any wind are let through.
    """
    rng = np.random.default_rng([12, seed])
    units = Units.draw(rng, 2)
    wind = rng.uniform(0.05, 0.15) if seed % 3 else 0.0
    low, high = -rng.uniform(1.8, 2.2, 2), rng.uniform(1.8, 2.2, 2)
    cell = (high - low).max() / 64
    count = rng.integers(3, 6)
    while True:
        centres, radii = rng.uniform(-1.2, 1.2, (count, 2)), rng.uniform(0.12, 0.35, count)
        gaps = np.linalg.norm(centres - centres[:, None], axis=2) - radii - radii[:, None]
        if gaps[np.triu_indices(count, 1)].min() > 0.5:
            break

    def flow(z, v, w):
        return v + w

    def rooms(z):
        return np.linalg.norm(z[:, None] - centres, axis=2) - radii

    def clearance(z):
        return rooms(z).min(1)

    def towards(z, which):
        offsets = centres[which] - z
        return offsets / np.linalg.norm(offsets, axis=1, keepdims=True)

    def gust(z, s):
        return wind * np.sign(towards(z, rooms(z).argmin(1)))

    def collides(law, z, period):
        return simulate(flow, clearance, law, gust, z, max(4, 12 * period), period, 0.02).broke

    samples = rng.uniform(low, high, (20_000, 2))
    room = clearance(samples)
    edge = hardest_starts(samples, room > 0, room, 300)
    require(not collides(lambda z, s: -towards(z, rooms(z).argmin(1)), edge, 0.02).any(), "fleeing")
    require(collides(lambda z, s: towards(z, rooms(z).argmin(1)), edge, 0.02).all(), "ramming")

    actions = fe.points_in_ball(1) if seed % 2 else fe.points_in_box([-1, -1], [1, 1])
    winds = fe.points_in_box([-wind] * 2, [wind] * 2) if wind else np.zeros((1, 2))
    box = units.box(low, high, "open")
    safe = fe.solve_safety(
        units.safety_problem(flow, actions, box, lambda z: clearance(z) * units.worth, winds), 64
    )
    accepted = safe.contains(units.x(samples)).numpy()
    wrong, kept = wrong_and_kept(accepted, room)
    starts = hardest_starts(samples, accepted, room, 450)
    aims, speeds = rng.integers(count, size=len(starts)), rng.uniform(0.2, 1.4, (len(starts), 1))
    proposals = rng.uniform(-0.65, 0.65, (4000, 2))
    step, longest = safe.report["dt"] / units.second, safe.report["longest_period"] / units.second
    crashes, let_through = [], []
    for period in (longest, step, step * rng.uniform(0.1, 0.7)):
        crashed = collides(
            lambda z, s, p=period: units.filtered(safe, z, speeds * towards(z, aims), p), starts, period
        )
        way = [
            clearance(samples[:4000] + s * proposals) - 2**0.5 * wind * s for s in np.linspace(0, period, 20)
        ]
        is_harmless = np.min(way, 0) > 4 * cell
        changes = units.filtered(safe, samples[:4000], proposals, period) - proposals
        crashes.append(int(crashed.sum()))
        let_through.append((np.abs(changes).max(1) < 1e-4)[is_harmless].mean())
    detail = (
        f"{len(actions)} actions, wind {wind:.2f}: {crashes} of {len(starts)} collide at the three periods, "
        f"lets through {', '.join(f'{share:.0%}' for share in let_through)}, keeps {kept:.1%}"
    )
    return not wrong and not any(crashes) and kept >= 0.9 and min(let_through) >= 0.9, detail


def following(seed):
    """A car follows another that can brake harder. The state is the gap and both speeds, in m and m/s, on 32 cells.

    The true set is that of the two stopping distances, and the ideal filter gives the nearest acceleration that stays
    in it. The driver always wants to speed up, and acts every 0.02 to 0.1 s. The leader cruises, or brakes to a stop.
    Passes if no start comes too close and 90% of the true set is kept; if the filter first steps in at most two cells
    of gap before the ideal one; and if behind a steady leader it changes the acceleration by over a quarter of its
    range at most once in ten seconds, and settles at most two cells further back than the ideal one.
    """
    rng = np.random.default_rng([13, seed])
    units = Units.draw(rng, 3)
    brake, push, nearest, period = rng.uniform([4, 1.5, 1, 0.02], [5.5, 3, 4, 0.1])
    lead_brake, top = brake * rng.uniform(1.05, 1.4), rng.uniform(32, 38)
    low, high = np.zeros(3), np.array([rng.uniform(1.05, 1.25) * top**2 / (2 * brake), top, top])
    cell, wish = high[0] / 32, rng.uniform(0.2, 0.8) * push

    def free_flow(z, v, w):
        return np.stack([z[:, 2] - z[:, 1], v, w + 0 * v], 1)

    def flow(z, v, w):
        rates = free_flow(z.clip([-np.inf, 0, 0], [np.inf, top, top]), v, w)
        rates[:, 1:] *= np.where(rates[:, 1:] < 0, z[:, 1:] > 0, z[:, 1:] < top)
        return rates

    def clearance(z):
        return z[:, 0] - nearest

    def exact(z):
        return clearance(z) - np.maximum(0, z[:, 1] ** 2 / (2 * brake) - z[:, 2] ** 2 / (2 * lead_brake))

    def ideal(z, s=None):
        """The speed after a period is the greater root of a quadratic."""
        room = clearance(z) + z[:, 2] ** 2 / (2 * lead_brake) - z[:, 1] * period / 2 - 0.02
        speed = -brake * period / 2 + np.sqrt(np.maximum(0, (brake * period / 2) ** 2 + 2 * brake * room))
        return ((speed - z[:, 1]) / period).clip(-brake, wish)

    def drive(law, z, stops, duration):
        return simulate(
            flow, clearance, law, lambda z, s: -lead_brake * (s >= stops), z, duration, period, 0.02
        )

    cruise = np.linspace(0.35, 0.8, 8) * top
    behind = np.c_[nearest + cruise**2 * (1 / brake - 1 / lead_brake) / 2 + 3 * cell, cruise, cruise]

    def comfort(law):
        """The gap at which it steps in, the one at which it settles, and its jolts in a second."""
        gaps = np.linspace(0, high[0], 800)
        grid = np.c_[np.tile(gaps, 8), np.repeat(behind[:, 1:], 800, 0)]
        is_changed = (np.abs(law(grid, 0) - wish) > 0.01 * brake).reshape(8, 800)
        broke, states, actions = drive(law, behind, np.inf, 25)
        jolts = (np.abs(np.diff(actions, axis=0)) > (brake + push) / 4).sum(0).mean() / 25
        return (gaps * is_changed).max(1), states[-round(5 / period) :, :, 0].mean(0), jolts, broke.sum()

    samples = rng.uniform(low, high, (20_000, 3))
    room = exact(samples)
    near = samples[(np.abs(room) > 0.5) & (np.abs(room) < 5)][:300]
    require(
        (drive(lambda z, s: np.full(len(z), -brake), near, 0, 10).broke == (exact(near) < 0)).all(),
        "stopping",
    )
    ideal_first, ideal_settled, jolts, broke = comfort(ideal)
    require(
        jolts <= 0.1 and not broke and not drive(ideal, behind + np.array([1, 0, 0]), 8, 20).broke.any(),
        "ideal filter",
    )

    box = units.box(low, high, ["open", "wall", "wall"])
    actions, leads = fe.points_in_box(-brake, push), fe.points_in_box(-lead_brake, push)
    safe = fe.solve_safety(
        units.safety_problem(free_flow, actions, box, lambda z: clearance(z) * units.scale[0], leads), 32
    )

    def guarded(z, s):
        return units.filtered(
            safe, z.clip([-np.inf, 0, 0], [np.inf, top, top]), np.full(len(z), wish), period
        )

    accepted = safe.contains(units.x(samples)).numpy()
    wrong, kept = wrong_and_kept(accepted, room)
    starts = hardest_starts(samples, accepted, room, 240)
    crashes = drive(guarded, starts, rng.uniform(-4, 4, len(starts)), 16).broke.sum()
    first, settled, jolts, broke = comfort(guarded)
    early, back = (first - ideal_first).max() / cell, (settled - ideal_settled).max() / cell
    detail = (
        f"period {period:.2f} s: {crashes + broke} of {len(starts) + 8} too close, keeps {kept:.1%}, steps in "
        f"{early:.1f} cells early, settles {back:.1f} cells back, {jolts:.2f} jolts a second"
    )
    return not (wrong or crashes or broke) and kept >= 0.9 and max(early, back) <= 2 and jolts <= 0.1, detail
