"""Random numbers from counters, so that a draw depends on its row and its step but on no thread or device.

A stream is a 64-bit key, and its draws are those of SplitMix64 (Steele, Lea and Flood 2014).
"""

import math
from typing import NamedTuple

from torchrl_fe.graph.nodes import Node, Operand

_GOLDEN = 0x9E3779B97F4A7C15
_MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))  # a shift and a factor for each round
_BITS_OF_ONE = 0x3FF << 52


class Stream(NamedTuple):
    """Each draw, and each stream within this one, has a number of its own."""

    key: Node

    def within(self, number: Operand) -> "Stream":
        bits = self.key + (number + 1) * _GOLDEN
        for shift, factor in _MIXING:
            bits = (bits ^ bits.shift_in_zeros(shift)) * factor
        return Stream(bits ^ bits.shift_in_zeros(31))

    def uniform(self, number: Operand) -> Node:
        """In [0, 1)."""
        return (self.within(number).key.shift_in_zeros(12) | _BITS_OF_ONE).from_bits() - 1.0

    def exponential(self, number: Operand) -> Node:
        return -(1.0 - self.uniform(number)).log()

    def normal(self, number: int) -> Node:
        """By the Box-Muller transform. Two in a row share their work."""
        radius = (2.0 * self.exponential(number - number % 2)).sqrt()
        angle = 2 * math.pi * self.uniform(number - number % 2 + 1)
        return radius * (angle.sin() if number % 2 else angle.cos())


def stream_of(seed: Node, step: Operand) -> Stream:
    """That of this row, in one step."""
    return Stream(seed).within(0).within(seed.graph.row()).within(step)
