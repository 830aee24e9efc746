"""Runs a control law against a disturbance in the true plant, and watches the clearance."""

from typing import NamedTuple

import numpy as np

from ..numerics import runge_kutta


class Paths(NamedTuple):
    broke: np.ndarray  # [starts]
    states: np.ndarray  # [periods, starts, d]
    actions: np.ndarray  # [periods, starts, ...]


def simulate(flow, clearance, law, disturbance, starts, duration, period, h):
    """The `Paths` from the starts, when each action is held for a period.

    The disturbance changes, and the clearance is watched, every `h` or less. A path stops where it breaks that.
    """
    z = np.array(starts, float)
    broke = clearance(z) < 0
    pieces = int(np.ceil(period / h - 1e-9))
    states, actions = [], []
    for s in period * np.arange(np.ceil(duration / period) if len(z) else 0):
        v = law(z, s)
        states.append(z)
        actions.append(v)
        for _ in range(pieces):
            with np.errstate(all="ignore"):
                z = np.where(broke[:, None], z, runge_kutta(flow, z, v, disturbance(z, s), h=period / pieces))
            broke |= clearance(z) < 0
    return Paths(broke, np.array(states), np.array(actions))


def hardest_starts(samples, accepted, room, count):
    """Accepted starts: two thirds are those with the least true room, and the rest are any."""
    inside = samples[accepted]
    return np.concatenate([inside[np.argsort(room[accepted])[: 2 * count // 3]], inside[: count // 3]])


def no_input(z, s):
    return 0.0
