"""Writes a log to a file, and counts the transitions that `fe.read_log` finds in it."""

import tempfile

import numpy as np
import pandas as pd

import torchrl_fe as fe


def as_family(kind):
    """The family that reads this kind of log. Odd seeds name the clock, and even ones leave it unnamed."""

    def family(seed):
        rows = 300 if seed % 4 < 2 else 2000
        states, actions = kind(np.random.default_rng(seed), rows)
        columns = {"time_s": 0.1 * np.arange(rows), **states, "u": actions, "reward": -np.abs(actions)}
        clock = {"time": "time_s"} if seed % 2 else {}
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/log.csv"
            pd.DataFrame(columns).to_csv(path, index=False)
            data = fe.read_log(path, state=list(states), action="u", **clock)
        return len(data) == rows - 1, f"{len(data)} of {rows - 1} transitions"

    family.__name__ = kind.__name__
    return family
