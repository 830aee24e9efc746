"""Runs a control law in the true plant, and adds up its cost."""

from typing import NamedTuple

import numpy as np

from ..numerics import runge_kutta


class Outcome(NamedTuple):
    costs: np.ndarray  # discounted
    last_states: np.ndarray
    end_times: np.ndarray


def simulate(flow, cost, law, starts, duration, steps, rate=0.0, ends=None):
    """The `Outcome` of each start, when each action is held for one step."""
    h = duration / steps
    z = np.array(starts, float)
    total, times = np.zeros((2, len(z)))
    running = np.ones(len(z), bool)
    for s in h * np.arange(steps):
        v = law(z, s)
        after = runge_kutta(flow, z, v, h=h)
        total += running * h * np.exp(-rate * (s + h / 2)) * cost((z + after) / 2, v, s + h / 2)
        times += running * h
        z = np.where(running[:, None], after, z)
        running &= np.abs(z).max(1) < 1e6
        if ends is not None:
            running &= ~ends(z)
        if not running.any():
            break
    return Outcome(total, z, times)
