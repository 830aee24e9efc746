"""The settings of the `weigh` kernel, which turns the neighbours of state-action pairs into averages."""

from typing import NamedTuple

SOFTENING = 1e-3  # of the spacing, added to distances before they are inverted
FARTHEST = 1e150  # distances stay finite, so that a state beyond its float type still has weights


class Averaging(NamedTuple):
    """`fit_vrl` explains each of these."""

    neighbours: int
    uniform: bool
    penalty: float  # in reward, for each spacing of distance
    support: float
    spacing: float = 1.0  # the mean distance from the nodes to their neighbours
