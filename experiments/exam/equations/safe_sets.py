"""The family whose answer is a safe set in closed form."""

import numpy as np

import torchrl_fe as fe

from ..marking import require, wrong_and_kept
from ..numerics import runge_kutta
from ..units import Units


def safe_set(seed):
    """A cart between two walls (even seeds), or an upright linear pendulum (odd), against a bounded push.

    The sets are those of the braking distance and of the capture point. The solver needs `cells`, and gets 64.
    Passes if `contains` accepts no lost state, and 95% of those that lie two cells inside the edge on both axes, and if
    no accepted start hits a wall when the filter guards a hostile controller against the worst push.
    """
    rng = np.random.default_rng([7, seed])
    units = Units.draw(rng, 2)
    least, most = -rng.uniform(0.6, 1.4), rng.uniform(0.6, 1.4)
    push = rng.uniform(0.05, 0.3)
    left, right = -least - push, most - push  # the force that is sure, each way
    tipping = rng.uniform(1.2, 1.8) if seed % 2 else 0.0
    speed = tipping + max(left, right) / tipping if tipping else 2 * max(left, right) ** 0.5
    low, high = -rng.uniform(1.2, 1.6, 2) * [1, speed], rng.uniform(1.2, 1.6, 2) * [1, speed]

    def flow(z, force):
        return np.stack([z[:, 1], tipping**2 * z[:, 0] + force], 1)

    def rooms(z):
        """The distances to the point of no return, below and above."""
        if tipping:
            capture = z[:, 0] + z[:, 1] / tipping
            return capture + right / tipping**2, left / tipping**2 - capture
        stop = z[:, 0] + z[:, 1] * np.abs(z[:, 1]) / (2 * np.where(z[:, 1] > 0, left, right))
        return 1 + stop, 1 - stop

    def exact(z):
        return np.minimum(np.minimum(*rooms(z)), 1 - np.abs(z[:, 0]))

    def crashes(law, z, h):
        crashed = np.zeros(len(z), bool)
        for _ in range(round(8 / h)):
            danger = np.sign(np.subtract(*rooms(z)))
            z = runge_kutta(flow, z, law(z, danger) + push * danger, h=h).clip(-9, 9)
            crashed |= np.abs(z[:, 0]) > 1
        return crashed

    samples = rng.uniform(low, high, (20_000, 2))
    clear = samples[(np.abs(exact(samples)) > 0.02) & (np.abs(samples[:, 0]) < 1)][:400]
    lost = crashes(lambda z, danger: np.where(danger > 0, least, most), clear, 0.005)
    require((lost == (exact(clear) < 0)).all(), "safe set")
    problem = fe.SafetyProblem(
        lambda x, u, d: flow(units.z(x), units.v(u) + d.numpy() / units.gain) * units.scale / units.second,
        fe.points_in_box(*units.u([least, most])),
        units.box(low, high, "open"),
        clearance=lambda x: (1 - np.abs(units.z(x)[:, 0])) * units.scale[0],
        disturbances=fe.points_in_box(-push * units.gain, push * units.gain),
    )
    safe = fe.solve_safety(problem, cells=64)
    accepted, truth = safe.contains(units.x(samples)).numpy(), exact(samples)
    wrong, kept = wrong_and_kept(accepted, truth)
    corners = 2 * (high - low) / 64 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    inner = accepted[np.all([exact(samples + corner) >= 0 for corner in corners], 0)]
    period = 0.01

    def guarded(z, danger):
        return units.filtered(safe, z, np.where(danger > 0, most, least), period)

    edge = samples[accepted][np.argsort(truth[accepted])[:300]]
    crashed = crashes(guarded, edge, period).sum() if len(edge) else 0
    detail = (
        f"{'pendulum' if tipping else 'cart'}: {wrong} lost states accepted, {crashed} crashes, "
        f"keeps {kept:.1%} of the set and {inner.sum()} of {len(inner)} inner states"
    )
    return not wrong and not crashed and inner.sum() >= 0.95 * len(inner), detail
