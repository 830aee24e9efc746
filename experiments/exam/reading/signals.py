"""The signals that the logs are made of."""

import numpy as np


def lag(inputs, rate, gain=1, start=0, rng=None, noise=0):
    """The response of a first-order lag, which closes `rate` of its gap to `gain * input` in each step."""
    states = np.empty(len(inputs))
    state = start
    for row, value in enumerate(inputs):
        states[row] = state
        kick = rng.normal() * noise if noise else 0
        state += rate * (gain * value - state) + kick
    return states


def held(rng, rows, steps, levels):
    """Random levels, each held for `steps` rows."""
    return np.repeat(rng.choice(levels, rows // steps + 1), steps)[:rows].astype(float)


def delayed(signal, steps=1):
    """The signal `steps` rows later, with zeros before it."""
    return np.pad(signal[:-steps], (steps, 0))
