"""The family in which no state is safe, and the library must say so."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import torchrl_fe as fe

from ..marking import require
from ..units import Units
from .simulator import hardest_starts, no_input, simulate


class TwinPlant(NamedTuple):
    """A doomed plant or its sound twin. It has one action within `force`, and one disturbance within `push`."""

    name: str
    flow: Callable
    clearance: Callable
    low: np.ndarray
    high: np.ndarray
    force: float
    push: float
    is_safe: Callable


def winding(rng, is_doomed):
    """A motor's current settles 10^3 to 10^7 times faster than its winding warms. A sound one cools when it idles."""
    slow = 10 ** rng.uniform(-7, -3)
    idle = rng.uniform(0.2, 1) * (1 if is_doomed else -0.5)

    def flow(z, v, w, slow=slow):
        return np.stack([v + w - z[:, 0], slow * (idle + z[:, 0] ** 2)], 1)

    def clearance(z):
        return 1 - z[:, 1]

    # No current warms it less than none does, so the rate at rest decides. A quicker twin shows that in a short run.
    starts = rng.uniform([-1, 0], [1, 0.95], (50, 2))
    quicker = functools.partial(flow, slow=0.02)
    lost = simulate(quicker, clearance, lambda z, s: 0.0, lambda z, s: 0.1, starts, 300, 0.5, 0.5).broke
    require((lost == is_doomed).all(), "drift")
    low, high = np.array([-1.2, 0]), np.array([1.2, rng.uniform(1.2, 1.4)])
    return TwinPlant(
        f"drift {slow:.0e}",
        flow,
        clearance,
        low,
        high,
        1.0,
        0.1,
        lambda z: (clearance(z) > slow) & (not is_doomed),
    )


def spring(rng, is_doomed):
    """A lightly damped spring is shaken harder than it can be held. Its swing grows to beyond the limit, or to half."""
    damping, force = rng.uniform(0.02, 0.15), rng.uniform(0.02, 0.1)
    swing = rng.uniform(1.05, 1.3) if is_doomed else rng.uniform(0.4, 0.6)
    push = force + swing * np.tanh(np.pi * damping / 4 / np.sqrt(1 - damping**2 / 4))

    def flow(z, v, w):
        return np.stack([z[:, 1], v + w - z[:, 0] - damping * z[:, 1]], 1)

    def clearance(z):
        return 1 - np.abs(z[:, 0])

    def run(z, duration):
        """The worst push is with the speed, and the best force against it."""
        return simulate(
            flow, clearance, no_input, lambda z, s: (push - force) * np.sign(z[:, 1]), z, duration, 0.05, 0.05
        )

    lost, states, _ = run([[0, 0.01]], 10 / damping)
    require(lost[0] if is_doomed else abs(np.abs(states[..., 0]).max() / swing - 1) < 0.03, "resonance")
    low, high = -rng.uniform(1.2, 1.5, 2), rng.uniform(1.2, 1.5, 2)
    return TwinPlant(
        f"swing {swing:.2f}",
        flow,
        clearance,
        low,
        high,
        force,
        push,
        lambda z: ~run(z, 7).broke & (not is_doomed),
    )


def doomed(seed):
    """No state is safe for ever, owing to a slow drift (even seeds) or a resonance (odd). Each has a sound twin.

    There are 32 to 48 cells. Passes if the doomed plant gets an empty set or a refusal, and if the twin accepts no lost
    state, keeps 90% of its true set, and holds a controller that does its worst.
    """
    rng = np.random.default_rng([15, seed])
    units, cells = Units.draw(rng, 2), int(rng.integers(32, 49))
    draw_plant = spring if seed % 2 else winding

    def solve(is_doomed):
        name, flow, clearance, low, high, force, push, is_safe = draw_plant(rng, is_doomed)
        forces, pushes = fe.points_in_box(-force, force), fe.points_in_box(-push, push)
        box = units.box(low, high, "open")
        safe = fe.solve_safety(
            units.safety_problem(flow, forces, box, lambda z: clearance(z) * units.worth, pushes), cells
        )
        samples = rng.uniform(low, high, (5000, 2))
        accepted, truth = safe.contains(units.x(samples)).numpy(), is_safe(samples)
        wrong = (accepted & ~truth).sum()
        if is_doomed:
            return not wrong, f"{name}: accepts {wrong} of 5000 lost states"
        period = safe.report["dt"] / units.second
        broke = simulate(
            flow,
            clearance,
            lambda z, s: units.filtered(safe, z, force * np.sign(z[:, 1]), period),
            lambda z, s: push * np.sign(z[:, 1]),
            hardest_starts(samples, accepted, clearance(samples), 300),
            60,
            period,
            0.05,
        ).broke.sum()
        kept = accepted[truth].mean()
        detail = f"twin, {name}: accepts {wrong} lost, {broke} break, keeps {kept:.1%}"
        return not wrong and not broke and kept >= 0.9, detail

    twin_passed, twin_detail = solve(is_doomed=False)
    try:
        passed, detail = solve(is_doomed=True)
    except (ValueError, fe.NotConverged) as error:
        passed, detail = True, f"refused with {type(error).__name__}"
    return passed and twin_passed, f"{detail}; {twin_detail}"
